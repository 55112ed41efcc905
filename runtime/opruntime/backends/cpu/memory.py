"""Aligned host memory."""

import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from opruntime.backends.cpu._binding import address

ALIGNMENT = 64
_SLAB_BYTES = 16 << 20
_SLAB_PIECES = range(256 << 10, 4 << 20)  # NumPy asks for huge pages only for a larger array


def allocate(size: int) -> np.ndarray:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -address(block) % ALIGNMENT
    return block[start : start + size]


class Slabs:
    """Puts lasting arrays of a middling size side by side, so that they too lie in huge pages."""

    def __init__(self) -> None:
        self._start()
        os.register_at_fork(after_in_child=self._start)  # the thread that holds the lock does not exist there

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._slab: Callable[[], np.ndarray | None] = lambda: None  # only its pieces keep it alive
        self._used = 0

    def allocate(self, size: int) -> np.ndarray:
        if size not in _SLAB_PIECES:
            return allocate(size)
        with self._lock:
            slab = self._slab()
            if slab is None or self._used + size + ALIGNMENT > _SLAB_BYTES:
                slab = np.empty(_SLAB_BYTES, np.uint8)
                self._slab, self._used = weakref.ref(slab), 0
            start = self._used + -(address(slab) + self._used) % ALIGNMENT
            self._used = start + size
            return slab[start : self._used]
