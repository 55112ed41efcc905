"""Compiled kernels on disk. A cache that is damaged, full or read-only only costs a compile."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def default_folder() -> Path:
    if chosen := os.environ.get("OPRUNTIME_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "opruntime")


class DiskCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def read(self, key: str) -> bytes | None:
        try:
            stored = (self.folder / key).read_bytes()
        except OSError:
            return None
        contents = stored[_CHECKSUM_SIZE:]
        return contents if stored[:_CHECKSUM_SIZE] == _checksum(key, contents) else None

    def write(self, key: str, contents: bytes) -> None:
        """Other processes see the whole entry or none of it."""
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=self.folder, suffix=".partial")
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(key, contents) + contents)
                os.replace(partial, self.folder / key)
            except BaseException:
                os.unlink(partial)
                raise


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()
