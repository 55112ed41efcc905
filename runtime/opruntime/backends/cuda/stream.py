"""Launches on the caller's current stream, or into a CUDA graph."""

import copy
import math
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.backends._arguments import PackedArguments
from opruntime.backends.base import Array, Fault, Launch
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.gpu import Gpu
from opruntime.backends.cuda.kernel import BLOCK, STATUS_WORDS, Kernel, blocks_for, define_kernel

_NO_STATUS = (0,) * STATUS_WORDS


class Operation(ABC):
    """The `function` of a `Launch`. Once the sizes are known it picks the geometry, and launches as often as needed."""

    kernel: Kernel | None = None  # compiled with the rest of its graph
    guarded = False  # whether it must do nothing after a fault
    checks = False  # whether it can fault
    multiplies = False  # whether it calls cuBLAS

    @abstractmethod
    def enqueue(self, stream: "CudaStream", words: list[int]) -> None:
        """It may change `words`. It must not allocate or wait, since the stream may be capturing."""


Launches = Sequence[tuple[Operation, PackedArguments]]


class Timeline:
    """Keeps the runs that share an arena in order, whichever streams and threads they come from."""

    def __init__(self, gpu: Gpu, arena: Any) -> None:
        self._gpu = gpu
        self._arena = arena  # timelines are looked up by its id, which must not be reused
        self._last_stream: object = None
        self.last_run_ended = driver.new_event()
        self.blas_workspace: Array = None

    def begin_run(self) -> driver.Stream:
        stream = driver.current_stream(self._gpu.index)
        identity = driver.stream_identity(stream)
        if identity is not self._last_stream:
            self._gpu.note_stream(identity)
            driver.order_after(stream, self.last_run_ended)
            self._last_stream = identity
        return stream

    def end_run(self, stream: driver.Stream) -> None:
        driver.record(self.last_run_ended, stream)


class Status:
    """The memory behind `Status` in common.cuh. The report lies on the host, so reading it waits for nothing."""

    def __init__(self, gpu: Gpu, timeline: Timeline) -> None:
        self._flag = gpu.allocate(8)
        memory, self.report_address = gpu.allocate_pinned(32)
        self.flag_address: int = self._flag.data.ptr
        self._report = memory.view(np.int64)
        self._report[0] = 0
        weakref.finalize(self, _retire_report, gpu, timeline.last_run_ended, self._report)

    def lower_flag(self, stream: driver.Stream) -> None:
        driver.clear(self.flag_address, 8, stream)

    def raise_reported(self) -> None:
        if self._report[0]:
            fault = Fault(*self._report[1:].tolist())
            self._report[0] = 0
            raise fault


def _retire_report(gpu: Gpu, last_run_ended: driver.Event, report: np.ndarray[Any, Any]) -> None:
    gpu.keep_until(last_run_ended, report)
    if report[0]:
        problem = f"a check failed in the last call of a function on the GPU (index {report[2]}, size {report[3]})"
        warnings.warn(f"{problem}, so its results were not valid", RuntimeWarning, stacklevel=1)


class CudaStream:
    def __init__(self, gpu: Gpu, timeline: Timeline) -> None:
        self.gpu = gpu
        self.current: driver.Stream = None  # CuPy's stream, during a run
        self.is_capturing = False
        self.status: Status | None = None  # made when a launch first needs it
        self.timeline = timeline

    def launch(self, function: Operation, arguments: PackedArguments) -> None:
        self.provide_memory(function)
        function.enqueue(self, arguments.resolve())

    def run(
        self, kernel: Kernel, blocks: int, words: Sequence[int], guarded: bool = False, checks: bool = False
    ) -> None:
        if blocks:
            parameter = kernel.pack(self.status_words(guarded, checks), words)
            driver.launch(self.gpu.library.function(kernel), blocks, BLOCK, parameter, self.current)

    def status_words(self, guarded: bool = False, checks: bool = False) -> Sequence[int]:
        """A `guarded` kernel returns at once after a fault. One that `checks` gets the status to use as it likes."""
        if self.status is None or not (guarded or checks):
            return _NO_STATUS
        return self.status.flag_address * guarded, self.status.flag_address, self.status.report_address

    def capture(self, launches: Launches) -> driver.Graph:
        """The launches as a CUDA graph, with the addresses and sizes that they have now."""

        def enqueue(stream: driver.Stream) -> None:
            capturing = copy.copy(self)
            capturing.current, capturing.is_capturing = stream, True
            for operation, arguments in launches:
                capturing.launch(operation, arguments)

        return self.gpu.capture(enqueue)

    def provide_memory(self, operation: Operation) -> None:
        # A capture needs a workspace. cuBLAS picks its algorithm by the size of that, so plain launches use it too.
        if operation.multiplies and self.timeline.blas_workspace is None:
            self.timeline.blas_workspace = self.gpu.allocate(self.gpu.blas_workspace_size)
        if self.status is None and (operation.checks or operation.guarded):
            status = Status(self.gpu, self.timeline)
            status.lower_flag(self.current)
            self.status = status


class PerElement(Operation):
    """A kernel with as many threads as the product of its words at `counts`."""

    kernel: Kernel

    def __init__(self, kernel: Kernel, counts: Sequence[int] = (0,), guarded: bool = False) -> None:
        self.kernel, self._counts, self.guarded = kernel, counts, guarded

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        stream.run(self.kernel, blocks_for(math.prod([words[place] for place in self._counts])), words, self.guarded)


def per_element(header: str, function: str, types: str, struct: str, words: Sequence[Any], **options: Any) -> Launch:
    """Of `function<types>(struct)`, with the `options` of `PerElement`."""
    body = f"{function}<{types}>(words.as<{struct}>());"
    return Launch(PerElement(define_kernel(function, header, len(words), body), **options), words)


class ZeroFill(Operation):
    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        address, size = words
        if size:
            driver.clear(address, size, stream.current)
