"""Makes machine code executable."""

import ctypes
import mmap
import os
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from opruntime.backends.cpu.library import LIBRARY

Built = TypeVar("Built")

_HAS_EMITTER = hasattr(LIBRARY, "loop_emit")


def is_enabled() -> bool:
    return _HAS_EMITTER and os.environ.get("OPRUNTIME_MACHINE_CODE") != "0"


def if_possible(build: Callable[[bool], Built]) -> Built:
    """`build(True)`, which loads machine code, or else `build(False)`."""
    if is_enabled():
        try:
            return build(True)
        except OSError as error:  # no executable memory is to be had
            if error.errno is None:  # such as a signal handler's TimeoutError
                raise
    return build(False)


_libc = ctypes.CDLL(None, use_errno=True)


class CodePages:
    """Written first and then made executable, so never both. They are private, and a child of `fork` has its own."""

    def __init__(self, code: bytes) -> None:
        self._memory = mmap.mmap(-1, len(code), flags=mmap.MAP_PRIVATE)
        self._memory.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if _libc.mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(len(code)), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "executable memory was refused")


_pages: WeakValueDictionary[bytes, CodePages] = WeakValueDictionary()


def load(code: bytes) -> CodePages:
    """Graphs with the same code share its pages, which go with the last of them. `OSError` if the system refuses."""
    return _pages.get(code) or _pages.setdefault(code, CodePages(code))
