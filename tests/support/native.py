"""Builds the native parts of the test devices with g++, once for all test processes."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opruntime-tests")


class CompileError(Exception):
    pass


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def gxx(arguments, source=None):
    # A sanitizer that the tests preload is not meant for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["g++", *map(str, arguments)], input=source, text=True, capture_output=True, env=environment)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def built_once(name, build):
    """A folder of the cache that `build` has filled. Several test processes may race to make it."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=CACHE))
        try:
            build(partial)
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder
