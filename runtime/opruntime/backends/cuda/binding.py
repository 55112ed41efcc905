"""Connects a graph to the caller's arrays and stream.

Note: loose and fixed addresses
A CUDA graph holds addresses, and a plain launch does not. So a binding starts loose: kernels work on the caller's
arrays and on fresh results, wherever those lie. Once it has been asked to capture enough launches to be worth a
CUDA graph, it is fixed from the next run on: an input that has been seen to move is staged through a buffer, and
results are copied out of buffers. The loose run shows which inputs move, and warms up cuBLAS outside any capture.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np

from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import DeviceAddress, point_at
from opruntime.backends.base import Array, Stream
from opruntime.backends.cuda import driver
from opruntime.backends.cuda._addresses import Addresses
from opruntime.backends.cuda.gpu import Gpu
from opruntime.backends.cuda.replay import graph_of, replay_for
from opruntime.backends.cuda.staging import Copies, FixedBuffer, Span, Staged, copy_in, fetch, span_of
from opruntime.backends.cuda.steady import StagedInput, SteadyRun
from opruntime.backends.cuda.stream import CudaStream, Launches, Operation, Timeline
from opruntime.errors import DeviceError

_MOST_FAILED_CAPTURES = 3
_SLOT_ADDRESS = attrgetter("ptr")


class _Recorder:
    def __init__(self) -> None:
        self.launches: list[tuple[Operation, PackedArguments]] = []

    def launch(self, function: Operation, arguments: PackedArguments) -> None:
        self.launches.append((function, arguments))


class _Input:
    __slots__ = ("buffer", "moves", "own_address", "slot", "written")

    def __init__(self, slot: DeviceAddress, written: bool) -> None:
        self.slot = slot
        self.written = written
        self.own_address: int | None = None
        self.moves = False
        self.buffer = FixedBuffer()


class _Residents:
    """The inputs that have never moved. A model has many, so a run checks them all at once."""

    def __init__(self, inputs: Sequence[_Input], arrays: Sequence[Array]) -> None:
        mask = [not held.moves and held.own_address not in (None, -1) for held in inputs]
        self._slots = [held.slot for held in compress(inputs, mask)]
        self._addresses = [held.own_address for held in compress(inputs, mask)]
        self.others = [position for position, is_resident in enumerate(mask) if not is_resident]
        self.are_in_place = Addresses(arrays, list(compress(range(len(mask)), mask))).hold_for

    def are_bound(self, arrays: Sequence[Array]) -> bool:
        """Another executor of the same graph may have pointed the slots elsewhere."""
        return self.are_in_place(arrays) and list(map(_SLOT_ADDRESS, self._slots)) == self._addresses


class CudaBinding:
    stream: Any  # a CudaStream
    generation = 0  # changes whenever earlier captures have become invalid

    def __init__(
        self,
        gpu: Gpu,
        timeline: Timeline,
        inputs: Sequence[DeviceAddress],
        written: Sequence[bool],
        results: Sequence[DeviceAddress],
    ) -> None:
        self.stream = CudaStream(gpu, timeline)
        self.slots = [*inputs, *results]
        self._gpu = gpu
        self._timeline = timeline
        self._inputs = [_Input(slot, is_written) for slot, is_written in zip(inputs, written, strict=True)]
        self._residents: _Residents | None = None
        self._result_slots = results
        self._result_buffers = [FixedBuffer() for _ in results]
        self._wants_graphs = self.is_fixed = False
        self._failed_captures = 0
        self._staged: list[StagedInput] = []  # in the latest run
        self._has_waited = False
        # These last for one run.
        self._callers_device: int | None = None
        self._bound: Sequence[int] = ()  # the inputs whose slots have been pointed
        self._results: list[Array] = []
        self._written_on_device: list[Staged] = []
        self._written_on_host: list[Staged] = []

    def enter(self, arrays: Sequence[Array]) -> None:
        self._raise_reported()
        self._callers_device = driver.use_device(self._gpu.index)
        try:
            self.stream.current = self._timeline.begin_run()
            if self.stream.status is not None:
                self.stream.status.lower_flag(self.stream.current)
            self.is_fixed = self._wants_graphs
            self._staged, self._has_waited = [], False
            self._results = [None] * len(self._result_slots)
            self._bind(arrays)
        except BaseException:
            self.abandon()
            raise

    def _bind(self, arrays: Sequence[Array]) -> None:
        on_device: list[Staged] = []
        on_host: list[Staged] = []
        if self._residents is not None and self._residents.are_bound(arrays):
            self._bound = self._residents.others
        else:
            self._residents, self._bound = None, range(len(self._inputs))
        for position in self._bound:
            held, array = self._inputs[position], arrays[position]
            is_on_host = isinstance(array, np.ndarray)
            address = -1 if is_on_host else array.data.ptr
            if address != held.own_address:
                self._note_address(held, array, address)
            if not (is_on_host or (held.moves and self.is_fixed)):
                point_at(held.slot, address or self._gpu.spare.data.ptr, array)
                continue
            span = span_of(array)
            self._reserve(held.buffer, span)
            point_at(held.slot, held.buffer.address or self._gpu.spare.data.ptr, held.buffer.memory)
            if span.size:
                staged = Staged(array, span, held.buffer.address - span.lead)
                layout = (array.shape, array.dtype, array.strides)
                self._staged.append(StagedInput(position, is_on_host, held.written, span, staged.start, layout))
                (on_host if is_on_host else on_device).append(staged)
                if held.written:
                    (self._written_on_host if is_on_host else self._written_on_device).append(staged)
        self._residents = self._residents or _Residents(self._inputs, arrays)
        if on_device or on_host:
            copy_in(self.stream, on_device, on_host)

    def _note_address(self, held: _Input, array: Array, address: int) -> None:
        # A kernel that met either of these would take the whole CUDA context down.
        if address > 0 and array.data.device_id != self._gpu.index:
            raise ValueError(
                f"an array on cuda:{array.data.device_id} was given to a graph on cuda:{self._gpu.index}; "
                "copy it there first"
            )
        if address > 0 and address % array.dtype.alignment:
            raise ValueError(f"a {array.dtype} array at {address:#x} is not aligned; pass a copy of it")
        if held.own_address is not None and not held.moves:
            held.moves = True
            self._invalidate_graphs()
        held.own_address = address

    def _reserve(self, buffer: FixedBuffer, span: Span) -> None:
        if buffer.reserve(self._gpu, span):
            self._invalidate_graphs()

    def _invalidate_graphs(self) -> None:
        if self.is_fixed:
            self.generation += 1

    def place_result(self, index: int, shape: tuple[int, ...]) -> None:
        slot = self._result_slots[index]
        size = math.prod(shape) * slot.dtype.itemsize
        result = self._results[index] = driver.empty(shape, slot.dtype, size)
        if self.is_fixed:
            buffer = self._result_buffers[index]
            self._reserve(buffer, Span(0, size))
            point_at(slot, buffer.address, buffer.memory)
        else:
            point_at(slot, result.data.ptr, result)

    def capture(self, walk: Callable[[Stream], None]) -> Callable[[], None]:
        # The walk ends before the CUDA capture begins, so nothing that it does can invalidate that.
        recorder = _Recorder()
        walk(recorder)
        for operation, _ in recorder.launches:  # if memory runs out, nothing has been written yet
            self.stream.provide_memory(operation)
        replay, is_worth_a_graph = replay_for(self, recorder.launches)
        if is_worth_a_graph and self._failed_captures < _MOST_FAILED_CAPTURES:
            self._wants_graphs = True
        return replay

    def try_capture(self, launches: Launches) -> driver.Graph | None:
        """Another thread can invalidate a capture, by waiting for the device. A later run tries again."""
        try:
            graph = self.stream.capture(launches)
        except DeviceError as error:
            self._failed_captures += 1
            if self._failed_captures == _MOST_FAILED_CAPTURES:
                self._wants_graphs = False
                warnings.warn(f"kernels are launched one by one, as captures keep failing: {error}", stacklevel=1)
            return None
        self._failed_captures = 0
        return graph

    def steady_run(self, step: Any, result_shapes: Sequence[tuple[int, ...]]) -> SteadyRun | None:
        """What repeats the run that has just ended, whose only replay was `step`, with less work on the host."""
        graph = graph_of(step) if self.is_fixed and not self._has_waited else None
        residents, generation = self._residents, self.generation
        if graph is None or residents is None or not all(staged.is_simple() for staged in self._staged):
            return None

        def still_holds(arrays: list[Array]) -> bool:
            return self.generation == generation and self.is_fixed and residents.are_in_place(arrays)

        results = list(zip(self._result_slots, result_shapes, strict=True))
        return SteadyRun(self.stream, self._timeline, graph, self._staged, results, still_holds)

    def wait(self) -> None:
        self._has_waited = True
        driver.wait_for(self.stream.current)
        self._raise_reported()

    def _raise_reported(self) -> None:
        if self.stream.status is not None:
            self.stream.status.raise_reported()

    def leave(self) -> list[Array]:
        results = self._results
        try:
            if self.is_fixed or self.stream.status is not None:
                self._copy_out()
            if self._written_on_host:
                values = fetch(self.stream, self._written_on_host)
                self._raise_reported()
                for staged, value in zip(self._written_on_host, values, strict=True):
                    staged.array[...] = value
        finally:
            self._end_run()
        return results

    def _copy_out(self) -> None:
        copies = Copies(self.stream, guarded=True)
        for result, slot in zip(self._results, self._result_slots, strict=True):
            if result is not None:
                copies.add_result(result.data.ptr, slot.ptr, result.nbytes, result.dtype)
        for array, span, start in self._written_on_device:
            copies.add_elements(array.data.ptr, start + span.lead, array, span)
        copies.launch()

    def abandon(self) -> None:
        if self._callers_device is not None:
            self._end_run()

    def _end_run(self) -> None:
        callers_device, self._callers_device = self._callers_device, None
        self._results, self._written_on_device, self._written_on_host = [], [], []
        for position in self._bound:  # the slots must not keep the caller's arrays alive
            slot = self._inputs[position].slot
            point_at(slot, slot.ptr, None)
        for slot in self._result_slots:
            point_at(slot, slot.ptr, None)
        try:
            self._timeline.end_run(self.stream.current)
        finally:
            if callers_device is not None and callers_device != self._gpu.index:
                driver.use_device(callers_device)
