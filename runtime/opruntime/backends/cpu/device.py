"""The CPU as a `Device`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Array, Binding, Device, KernelMod, Launch, Stream
from opruntime.backends.cpu import indexing, library, memory
from opruntime.backends.cpu._binding import HostSlots, WholeRun, address, view
from opruntime.backends.cpu._tape import DirectStream, LaunchTape
from opruntime.backends.cpu.loops import fused_kernel
from opruntime.backends.cpu.matmul import matmul_kernel
from opruntime.ir.kernel import Buffer, KernelSpec, Ref

BUILDERS: dict[str, Callable[[KernelSpec], KernelMod]] = {
    "fused": fused_kernel,
    "matmul": matmul_kernel,
    "gather": indexing.gather_kernel,
    "scatter": indexing.scatter_kernel,
    "scan": indexing.scan_kernel,
    "ordered_product": indexing.ordered_product_kernel,
    "argsort": indexing.argsort_kernel,
    "searchsorted": indexing.searchsorted_kernel,
}


def _builder(op: str) -> Callable[[KernelSpec], KernelMod]:
    if op not in BUILDERS:  # most steps need none of these, so they load at first use
        from opruntime.backends.cpu import convolution, custom, pooling

        BUILDERS.update(convolution.BUILDERS, **pooling.BUILDERS, custom=custom.custom_kernel)
    if op not in BUILDERS:
        raise NotImplementedError(f"{op} has no CPU kernel")
    return BUILDERS[op]


class CpuBinding(Binding):
    """Kernels work on the caller's arrays where they lie, and have finished when a launch returns."""

    def __init__(self, inputs: Sequence[DeviceAddress], results: Sequence[DeviceAddress]) -> None:
        self.stream = DirectStream()
        self._slots = HostSlots(inputs, results)

    def enter(self, arrays: Sequence[Array]) -> None:
        self._slots.enter(arrays)

    def place_result(self, index: int, shape: tuple[int, ...]) -> None:
        self._slots.place_result(index, shape)

    def capture(self, walk: Callable[[Stream], None]) -> LaunchTape:
        tape = LaunchTape(library.kernel("work_alone"))
        walk(tape)
        return tape

    def wait(self) -> None:
        """A launch that faults has raised already."""

    def leave(self) -> list[Array]:
        return self._slots.leave()

    def abandon(self) -> None:
        self._slots.release()

    def whole_run(
        self, steps: Sequence[Callable[[], None]], result_shapes: Sequence[tuple[int, ...]], otherwise: Any = None
    ) -> WholeRun:
        return WholeRun(self._slots, steps, result_shapes)


class CpuDevice(Device):
    name = "cpu"
    xp = np
    sums_columns = True

    def kernels(self, specs: Sequence[KernelSpec]) -> list[KernelMod]:
        return [_builder(spec.op)(spec) for spec in specs]

    def zero_fill(self, buffer: Buffer) -> Launch:
        whole = Ref(buffer, (buffer.count,), (1,))
        return Launch(library.kernel("zero_fill"), [whole, buffer.count * buffer.dtype.itemsize])

    def binding(
        self, inputs: Sequence[DeviceAddress], written: Sequence[bool], results: Sequence[DeviceAddress], arena: Any
    ) -> CpuBinding:
        return CpuBinding(inputs, results)

    def allocate(self, size: int) -> Array:
        return memory.allocate(size)

    def address(self, array: Array) -> int:
        return address(array)

    def view(
        self, owner: Any, address: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        return view(owner, address, dtype, shape, strides)

    def upload(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    def download(self, array: Array) -> np.ndarray:
        return array

    def synchronize(self) -> None:
        """Nothing runs in the background."""
