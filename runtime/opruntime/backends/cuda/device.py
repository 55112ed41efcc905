"""One GPU, as the stages above see it."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Array, Binding, Device, KernelMod
from opruntime.backends.cuda import (
    attention,
    collective,
    convolution,
    custom,
    driver,
    indexing,
    loops,
    matmul,
    pooling,
    scan,
    sorting,
)
from opruntime.backends.cuda._binding import CudaBinding
from opruntime.backends.cuda._staging import COPY_SPANS
from opruntime.backends.cuda.gpu import Gpu
from opruntime.backends.cuda.stream import Timeline, ZeroFill
from opruntime.errors import DeviceError, at_line
from opruntime.ir.kernel import KernelSpec

BUILDERS: dict[str, Callable[[KernelSpec], KernelMod]] = {
    "fused": loops.fused,
    "matmul": matmul.matmul,
    "gather": indexing.gather,
    "scatter": indexing.scatter,
    "scan": scan.scan,
    "ordered_product": scan.ordered_product,
    "argsort": sorting.argsort,
    "searchsorted": sorting.searchsorted,
    "custom": custom.custom,
    "collective": collective.collective,
    **attention.BUILDERS,
    **convolution.BUILDERS,
    **pooling.BUILDERS,
}


class CudaDevice(Device):
    xp = driver.xp
    zeroing = ZeroFill()
    has_epilogues = False
    has_costly_launches = True
    runs_before_capture = 1
    shortest_blocked_attention = 256  # shorter ones would leave most of a GPU without a tile
    max_kernel_loops = 32
    max_loop_operands = 32  # a thread holds several elements of each in registers

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self.index = index
        with driver.on_device(index):
            self._gpu = Gpu(index)
        self.half_matmul = self._gpu.capability >= 80  # older GPUs have no bfloat16
        self._timelines: WeakValueDictionary[int, Timeline] = WeakValueDictionary()

    def kernels(self, specs: Sequence[KernelSpec]) -> list[KernelMod]:
        with driver.on_device(self.index):
            mods = [_build(spec) for spec in specs]
            operations = [launch.function for mod in mods for launch in mod.launches]
            self._gpu.library.load([COPY_SPANS, *(operation.kernel for operation in operations if operation.kernel)])
            if any(operation.multiplies for operation in operations):
                _ = self._gpu.blas  # a missing cuBLAS is reported before anything is written
        return mods

    def binding(
        self, inputs: Sequence[DeviceAddress], written: Sequence[bool], results: Sequence[DeviceAddress], arena: Any
    ) -> Binding:
        timeline = self._timelines.get(id(arena))
        if timeline is None:
            with driver.on_device(self.index):
                timeline = self._timelines.setdefault(id(arena), Timeline(self._gpu, arena))
        return CudaBinding(self._gpu, timeline, inputs, written, results)

    def allocate(self, size: int) -> Array:
        with driver.on_device(self.index):
            return self._gpu.allocate(size)

    def address(self, array: Array) -> int:
        return array.data.ptr

    def view(
        self, owner: Any, address: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        return driver.view(self.index, owner, address, dtype, shape, strides)

    def upload(self, array: Array) -> Array:
        return self._upload(array, driver.empty)

    def constant(self, array: Array) -> Array:
        def empty(shape: Any, dtype: np.dtype[Any], size: int, strides: Any) -> Array:
            memory = self._gpu.allocate(size)
            return self.view(memory, memory.data.ptr, dtype, shape, strides)

        return self._upload(array, empty)

    def _upload(self, array: Array, empty: Callable[..., Array]) -> Array:
        if isinstance(array, driver.xp.ndarray):
            if array.data.device_id == self.index:
                return array
            with driver.on_device(self.index):
                return driver.copy_to_current_device(array)
        if array.dtype.hasobject:
            raise TypeError(f"an array of dtype {array.dtype} cannot be put on the GPU")
        dense = array[...].astype(array.dtype.newbyteorder("="), order="K")
        with driver.on_device(self.index):
            result = empty(dense.shape, dense.dtype, dense.nbytes, dense.strides if dense.size else None)
            if dense.size:
                stream = driver.current_stream(self.index)
                driver.copy(result.data.ptr, dense.ctypes.data, dense.nbytes, stream)
                driver.wait_for(stream)  # it may be used on another stream next
        return result

    def download(self, array: Array) -> np.ndarray[Any, Any]:
        with driver.on_device(self.index):
            return driver.download(array)

    def synchronize(self) -> None:
        with driver.on_device(self.index):
            self._gpu.synchronize()


def _build(spec: KernelSpec) -> KernelMod:
    if spec.op not in BUILDERS:
        raise DeviceError(at_line(f"{spec.op} has no kernel for the GPU", spec.line))
    try:
        return BUILDERS[spec.op](spec)
    except TypeError as error:
        raise TypeError(at_line(str(error), spec.line)) from error
