"""The simulated GPUs: memory, queues of work, and capture.

Work runs as late as CUDA allows, when something waits for it. So a missing wait gives a wrong answer here too.
"""

import os
import threading
from collections import defaultdict, deque
from itertools import chain

import numpy as np

from support.simulated import toolchain

DEVICE_COUNT = int(os.environ.get("SIMULATED_GPUS", "2"))
NUMPY = dict(vars(np))  # NumPy's functions as they are outside a trace
_LONGEST_QUEUE = 2048
_MOST_IDLE_BYTES = 1 << 26
_ALIGNMENT = 512
_FENCE = b"\xfe" * 64
_UNWRITTEN = 0xCD

lock = threading.RLock()
capturing = set()  # streams
queues = {}  # those with work pending, as an ordered set


class CUDARuntimeError(RuntimeError):
    pass


class CUDADriverError(RuntimeError):
    pass


class _ThreadState(threading.local):
    def __init__(self):
        self.device = 0
        self.has_context = False
        self.capturing = None  # the stream
        self.current_streams = {}  # by device
        self.entered_streams = defaultdict(list)


thread = _ThreadState()


class Queue:
    def __init__(self):
        self._pending = deque()
        self.submitted = self.finished = 0

    def submit(self, work):
        with lock:
            self._pending.append(work)
            self.submitted += 1
            queues[self] = None
            if getattr(work, "is_awaited", False):  # by another process, for which nothing here would run it
                self.run_until(self.submitted)
            elif len(self._pending) > _LONGEST_QUEUE:
                self.run_until(self.submitted - _LONGEST_QUEUE // 2)

    def run_until(self, count):
        with lock:
            while self.finished < count:
                self.finished += 1
                self._pending.popleft()()
            if not self._pending:
                queues.pop(self, None)

    def drain(self):
        self.run_until(self.submitted)
        _check_fences()


def drain_all():
    with lock:
        for queue in reversed(list(queues)):
            queue.drain()


class Block:
    """Memory between two fences that nothing may write."""

    def __init__(self, size):
        self._bytes = np.ndarray((size + _ALIGNMENT + 2 * len(_FENCE),), np.uint8)
        self._bytes.fill(_UNWRITTEN)
        address = self._bytes.ctypes.data
        start = len(_FENCE) + -(address + len(_FENCE)) % _ALIGNMENT
        self.ptr, self.size = address + start, size
        self.contents = self._bytes[start : start + size]
        self._fences = self._bytes.data[start - len(_FENCE) : start], self._bytes.data[start + size :][: len(_FENCE)]
        for fence in self._fences:
            fence[:] = _FENCE
        toolchain.scheduler().simulated_allocate(self.ptr, size)

    def check(self):
        if any(fence != _FENCE for fence in self._fences):
            for fence in self._fences:
                fence[:] = _FENCE
            raise AssertionError(f"something wrote just outside an allocation of {self.size} bytes")


_idle = defaultdict(list)
_unchecked = {}


def _check_fences():
    while _unchecked:
        _unchecked.popitem()[0].check()


def _free_idle_blocks():
    drain_all()
    for block in [*chain(*_idle.values())]:
        toolchain.scheduler().simulated_free(block.ptr, block.size)
    _idle.clear()
    PooledMemory.idle_bytes = 0


class PooledMemory:
    """As in CuPy, a freed block goes at once to the next request on the stream that it was allocated on."""

    idle_bytes = used_bytes = 0

    def __init__(self, size, pool, device_id):
        self.block = None
        assert thread.capturing is None, "memory was allocated during a capture, though a graph keeps none alive"
        self.size, self.device_id = -(-size // 16) * 16, device_id
        self._key = (pool, device_id, self.size)
        with lock:
            if _idle[self._key]:
                self.block = _idle[self._key].pop()
                PooledMemory.idle_bytes -= self.size
            elif size:
                if PooledMemory.idle_bytes > _MOST_IDLE_BYTES:
                    _free_idle_blocks()
                self.block = Block(self.size)
        self.ptr = self.block.ptr if size else 0
        PooledMemory.used_bytes += self.size

    def __del__(self, idle=_idle, unchecked=_unchecked):
        if self.block is not None:
            idle[self._key].append(self.block)
            unchecked[self.block] = None
            type(self).idle_bytes += self.size
            type(self).used_bytes -= self.size


class _Interface:
    def __init__(self, interface, owner):
        self.__array_interface__ = interface
        self.owner = owner


def host_view(address, shape, dtype, strides=None, owner=None):
    """A NumPy array on simulated device memory."""
    if 0 in shape:
        return np.ndarray(shape, dtype)
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides}
    return NUMPY["asarray"](_Interface({**interface, "typestr": f"|V{dtype.itemsize}"}, owner)).view(dtype)


def owner_of(array):
    """What `host_view` was given, if `array` is a view of its result."""
    while array is not None and not isinstance(array, _Interface):
        array = getattr(array, "base", None)
    return array and array.owner
