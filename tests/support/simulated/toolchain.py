"""Compiles CUDA C++ for the host with g++, and loads the result."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opruntime-simulated")

# A misaligned access is fatal on a GPU, so it is here too.
_FLAGS = "-std=c++17 -O0 -w -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables"
_FLAGS += " -fno-threadsafe-statics -fsanitize=alignment -fsanitize-undefined-trap-on-error"
CHECKS_ACCESSES = "SIMULATED_CHECK_ACCESSES" in os.environ  # by accesses.cpp, which slows kernels down
_REPORTING_ACCESSES = " -fsanitize=thread --param=tsan-instrument-func-entry-exit=0"
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\([^)]*\)\s*)?(\w+)\s*\(")


class CompileError(Exception):
    pass


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


@cache
def fingerprint():
    """Changes whenever compiled kernels go stale."""
    sources = [path for suffix in ("h", "cuh", "cpp") for path in sorted(HERE.glob(f"*.{suffix}"))]
    return _digest(_gxx(["--version"]), Path(__file__).read_text(), [path.read_text() for path in sources])


def _gxx(arguments, source=None):
    # A sanitizer that the tests preload is not meant for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["g++", *map(str, arguments)], input=source, text=True, capture_output=True, env=environment)
    if done.returncode:
        raise CompileError(done.stderr)
    return done.stdout


def _built_once(name, build):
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


@cache
def scheduler():
    def build(folder):
        flags = ["-O2", "-fPIC", "-shared", "-fno-ipa-ra", "-fcf-protection=none", "-Wl,--no-as-needed"]
        _gxx([*flags, *HERE.glob("*.cpp"), "-lm", "-lgcc_s", "-o", folder / "scheduler.so"])

    # Kernels find the thread indices, the maths library and the float16 helpers through this.
    library = ctypes.CDLL(_built_once(f"scheduler-{fingerprint()}", build) / "scheduler.so", ctypes.RTLD_GLOBAL)
    library.simulated_launch.restype = ctypes.c_char_p
    library.simulated_allocate.argtypes = library.simulated_free.argtypes = [ctypes.c_size_t] * 2
    return library


@cache
def _include_folder(headers):
    def build(folder):
        for name, text in headers:
            (folder / name).write_text(text)
        for name in ("ptx.cuh", "builtins.h", "scheduler.h"):
            shutil.copy(HERE / name, folder)

    return _built_once(f"include-{_digest(fingerprint(), headers)}", build)


def compile_source(source, headers):
    """The bytes of a shared library with the kernels of `source`."""
    include = _include_folder(tuple(headers.items()))
    namespaces = "".join(f"using namespace {name};\n" for name in re.findall(r"^namespace (\w+) \{", source, re.M))
    exports = "".join(f"SIMULATED_KERNEL({name})\n" for name in _KERNEL.findall(source))
    flags = (_FLAGS + _REPORTING_ACCESSES * CHECKS_ACCESSES).split()
    with tempfile.NamedTemporaryFile(suffix=".so") as output:
        _gxx(
            [*flags, "-pipe", "-shared", "-nostdlib", "-s", "-I", include, "-xc++", "-", "-o", output.name],
            f'#include "builtins.h"\n{source}\n{namespaces}{exports}',
        )
        return Path(output.name).read_bytes()


def load_image(image):
    scheduler()
    # The loader knows libraries by name, so the name must follow from the contents.
    with tempfile.NamedTemporaryFile(suffix=f"{_digest(image)}.so") as file:
        file.write(image)
        file.flush()
        return ctypes.CDLL(file.name)
