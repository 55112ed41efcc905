"""What all the graphs on one GPU share: kernels, the cuBLAS handle, memory that outlives a run, and capturing."""

import threading
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from opruntime.backends.base import Array
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.compiler import Library

_MOST_PINNED_IN_FLIGHT = 16  # how far the host may run ahead of the copies from its batches


class Gpu:
    """Its methods expect the device to be current."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.capability = driver.compute_capability(index)
        self.blas_workspace_size = driver.blas_workspace_size(self.capability)
        self.library = Library(self.capability)
        self._pool_stream = driver.new_stream()
        self._capture_stream = driver.new_stream()
        self._capture_lock = threading.Lock()
        self._only_stream: object = None
        self._has_seen_several_streams = False
        self._in_flight: deque[tuple[driver.Event, Any]] = deque()
        self._pinned_lock = threading.Lock()

    @cached_property
    def blas(self) -> driver.Blas:
        return driver.Blas()

    @cached_property
    def spare(self) -> Array:
        """Where empty inputs lie. CuPy gives them no memory and strides of 0, so a loop may load one as a scalar."""
        return self.allocate(16)

    def capture(self, enqueue: Callable[[driver.Stream], None]) -> driver.Graph:
        with self._capture_lock:
            return driver.capture(self._capture_stream, lambda: enqueue(self._capture_stream))

    def synchronize(self) -> None:
        with self._capture_lock:  # waiting for the device would invalidate another thread's capture
            driver.synchronize_device()

    def allocate(self, size: int) -> Array:
        """Memory that may be used on any stream.

        CuPy gives a freed block to the next request on the stream that it was allocated on, even while another
        stream still uses it. These blocks come from a stream of their own, so only this method reuses them.
        """
        self.note_stream(driver.stream_identity(driver.current_stream(self.index)))
        memory = driver.allocate_apart(size, self._pool_stream)
        if self._has_seen_several_streams:
            self.synchronize()
        return memory

    def note_stream(self, identity: object) -> None:
        """While all work is on one stream, its order alone makes reusing memory safe."""
        if self._only_stream is None:
            self._only_stream = identity
        elif not self._has_seen_several_streams and identity != self._only_stream:
            self._has_seen_several_streams = True
            self.synchronize()

    def allocate_pinned(self, size: int) -> tuple[np.ndarray[Any, Any], int]:
        """Host memory and its address. It must go to `keep_until` if the GPU may still be using it."""
        with self._pinned_lock:
            while self._in_flight:
                event = self._in_flight[0][0]
                if len(self._in_flight) >= _MOST_PINNED_IN_FLIGHT:
                    driver.wait_for(event)
                elif not driver.has_happened(event):
                    break
                self._in_flight.popleft()
        return driver.allocate_pinned(size)

    def keep_while_in_use(self, memory: Any, stream: driver.Stream) -> None:
        """Until the work that is now on `stream` has finished."""
        event = driver.new_event()
        driver.record(event, stream)
        self.keep_until(event, memory)

    def keep_until(self, event: driver.Event, memory: Any) -> None:
        """It takes no lock, so that a finalizer may call it."""
        self._in_flight.append((event, memory))
