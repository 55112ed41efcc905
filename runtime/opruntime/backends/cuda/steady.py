"""A whole run that repeats the one before: the same CUDA graph, between copies whose arguments are ready."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Array
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.staging import LARGEST_READ_BY_KERNEL, SOURCE, TARGET, Copies, Span, room_for
from opruntime.backends.cuda.stream import CudaStream, Timeline


class StagedInput(NamedTuple):
    """How one input reached its fixed buffer in the run before. It keeps no array alive."""

    position: int
    is_on_host: bool
    written: bool
    span: Span
    start: int
    layout: tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]]  # shape, dtype, strides

    def is_simple(self) -> bool:
        """Whether copying its span serves, with no wait. The gaps in a span must not be written back."""
        shape, dtype, _ = self.layout
        return not self.written if self.is_on_host else self.span.size == math.prod(shape) * dtype.itemsize


class SteadyRun:
    """`still_holds(arrays)` says whether the graph and the resident inputs are as they were. If not, or if a staged
    input is of another kind, a call does nothing and returns None.
    """

    def __init__(
        self,
        stream: CudaStream,
        timeline: Timeline,
        graph: driver.Graph,
        inputs: Sequence[StagedInput],
        results: Sequence[tuple[DeviceAddress, tuple[int, ...]]],
        still_holds: Callable[[list[Array]], bool],
    ) -> None:
        self._stream, self._timeline, self._graph = stream, timeline, graph
        self._still_holds = still_holds
        self._copies_in, self._copies_out = Copies(stream, guarded=False), Copies(stream, guarded=True)
        self._results = []
        for slot, shape in results:
            size = math.prod(shape) * slot.dtype.itemsize
            self._results.append((shape, slot.dtype, size, self._copies_out.add_result(0, slot.ptr, size, slot.dtype)))
        self._on_device, self._on_host, self._pinned_size = [], [], 0
        for staged in inputs:
            position, is_on_host, written, span, start, _ = staged
            if is_on_host:
                copy = self._copies_in.add(start, 0, span.size) if span.size <= LARGEST_READ_BY_KERNEL else None
                self._on_host.append((staged, self._pinned_size, copy))
                self._pinned_size += room_for(span)
            else:
                back = self._copies_out.add(0, start, span.size * written)
                self._on_device.append((position, span.lead, self._copies_in.add(start, 0, span.size), back))

    def __call__(self, arrays: list[Array]) -> list[Array] | None:
        if not (self._still_holds(arrays) and self._takes(arrays)):
            return None
        stream, index = self._stream, self._stream.gpu.index
        if stream.status is not None:
            stream.status.raise_reported()
        callers_device = driver.use_device(index)
        try:
            current = stream.current = self._timeline.begin_run()
            try:
                return self._run(arrays, current)
            finally:
                self._timeline.end_run(current)
        finally:
            if callers_device != index:
                driver.use_device(callers_device)

    def _takes(self, arrays: list[Array]) -> bool:
        """It also points the copies at the arrays that are on the device."""
        for staged, _, _ in self._on_host:
            if not isinstance(arrays[staged.position], np.ndarray):
                return False
        for position, lead, copy, back in self._on_device:
            array = arrays[position]
            if isinstance(array, np.ndarray) or array.data.device_id != self._stream.gpu.index:
                return False
            copy[SOURCE] = back[TARGET] = array.data.ptr - lead
        return True

    def _run(self, arrays: list[Array], current: driver.Stream) -> list[Array]:
        results = []
        for shape, dtype, size, copy in self._results:
            results.append(result := driver.empty(shape, dtype, size))
            copy[TARGET] = result.data.ptr
        if self._stream.status is not None:
            self._stream.status.lower_flag(current)
        if self._on_host:
            self._copy_in_with_host(arrays, current)
        else:
            self._copies_in.launch()
        driver.launch_graph(self._graph, current)
        self._copies_out.launch()
        return results

    def _copy_in_with_host(self, arrays: list[Array], current: driver.Stream) -> None:
        gpu = self._stream.gpu
        memory, address = gpu.allocate_pinned(self._pinned_size)
        try:
            for (position, _, _, span, start, (shape, dtype, strides)), offset, copy in self._on_host:
                np.ndarray(shape, dtype, memory, offset + span.lead, strides)[...] = arrays[position]
                if copy is None:
                    driver.copy(start, address + offset, span.size, current)
                else:
                    copy[SOURCE] = address + offset
            self._copies_in.launch()
        finally:
            gpu.keep_while_in_use(memory, current)
