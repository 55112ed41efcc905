"""Guards on the files and environment variables that a step reads. When one changes, the step is traced again."""

import os
import sys
from collections.abc import Container
from io import FileIO
from os import stat
from stat import S_IFMT, S_ISREG
from types import FrameType
from typing import Any

from opruntime.calls.guards.recipe import Recipe
from opruntime.jit._guard import Equals

_LARGEST_FILE_COMPARED = 4096  # bytes. A rewrite within one tick of the kernel's clock leaves the times as they were.
# These read on their caller's behalf. What any other library reads is its own affair.
_READERS = frozenset(
    {
        *("os", "posixpath", "genericpath", "pathlib", "collections", "codecs", "configparser"),
        *("gzip", "bz2", "lzma", "zipfile", "numpy", "scipy", "pandas", "PIL"),
    }
)


class Surroundings:
    def __init__(self, recipe: Recipe, user_code: Container[object]) -> None:
        self._recipe, self._user_code = recipe, user_code
        self._guarded: set[tuple[Any, Any]] = set()

    def reads_file(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._guard(_file_state, os.fspath(path), f"the file {os.fsdecode(path)} changed")

    def reads_environment(self, name: str | None) -> None:
        """Without a name, the step goes through all of them."""
        if name is None:
            self._guard(_variable_names, None, "an environment variable was added or removed")
        elif isinstance(name, str):
            self._guard(os.getenv, name, f"the environment variable {name} changed")

    def _guard(self, read: Any, key: Any, reason_for_miss: str) -> None:
        if (read, key) not in self._guarded and self._is_for_user(sys._getframe()):
            self._guarded.add((read, key))
            found = self._recipe.derived(self._recipe.constant(key), read)
            self._recipe.guard.expect(Equals(found.register, found.value), reason_for_miss)

    def _is_for_user(self, frame: FrameType | None) -> bool:
        modules = []
        while frame is not None:
            modules.append(str(frame.f_globals.get("__name__")))
            frame = frame.f_back
        if any(module.startswith("opruntime.backends.") for module in modules):  # it is building a kernel
            return False
        askers = (m for m in modules if not (m.partition(".")[0] in _READERS or m.startswith("opruntime.calls.")))
        return next(askers, "builtins") in self._user_code


def _variable_names(_: None) -> tuple[str, ...]:
    return tuple(os.environ)


def _file_state(path: str | bytes) -> Any:
    try:
        status = stat(path)
        if not S_ISREG(status.st_mode):
            return S_IFMT(status.st_mode)
        marks = status.st_ino, status.st_size, status.st_mtime_ns
        if not 0 < status.st_size <= _LARGEST_FILE_COMPARED:
            return marks
        with FileIO(path) as file:
            return marks, file.readall()
    except (OSError, ValueError) as error:
        return type(error)
