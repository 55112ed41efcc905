"""The CPU as a `Device`."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Array, Binding, Device, KernelMod, Launch
from opruntime.backends.cpu import indexing, journals, library, memory, numpy_routines, sizes
from opruntime.backends.cpu._binding import CpuBinding, address, view
from opruntime.backends.cpu._tape import JUMP
from opruntime.backends.cpu.loops import fused_kernels
from opruntime.backends.cpu.matmul import PANEL_BYTES, matmul_kernel, pack_kernel
from opruntime.ir.graph import Node
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Symbol


def _jump_kernel(spec: KernelSpec) -> KernelMod:
    label, target, when, _ = spec.attributes
    return KernelMod(1, Launch(JUMP, [spec.inputs[0] if spec.inputs else 0, label, target, int(when)]))


BUILDERS: dict[str, Callable[[KernelSpec], KernelMod]] = {
    "jump": _jump_kernel,
    "save": journals.save_kernel,
    "forget": journals.forget_kernel,
    "matmul": matmul_kernel,
    "pack": pack_kernel,
    "scatter": indexing.scatter_kernel,
    "scan": indexing.scan_kernel,
    "ordered_product": indexing.ordered_product_kernel,
    "argsort": indexing.argsort_kernel,
    "searchsorted": indexing.searchsorted_kernel,
    "true_positions": indexing.true_positions_kernel,
    "reinterpret": indexing.reinterpret_kernel,
    **numpy_routines.BUILDERS,
}
_LATE_MODULES = {  # most steps need none of these, so each loads at first use
    "draw": "draws",
    "linalg": "linalg",
    "custom": "custom",
    **dict.fromkeys(["attention", "attention_gradient"], "attention"),
    **dict.fromkeys(["conv", "conv_transpose", "conv_weight_gradient"], "convolution"),
    **dict.fromkeys(["max_pool", "max_pool_indices", "sum_pool", "max_pool_gradient", "sum_pool_gradient"], "pooling"),
}


def _builder(op: str) -> Callable[[KernelSpec], KernelMod]:
    if op not in BUILDERS and op not in _LATE_MODULES:
        raise NotImplementedError(f"{op} has no CPU kernel")
    if op not in BUILDERS:
        BUILDERS.update(import_module(f"{__package__}.{_LATE_MODULES[op]}").BUILDERS)
    return BUILDERS[op]


class CpuDevice(Device):
    name = "cpu"
    xp = np
    zeroing = library.kernel("zero_fill")
    sums_columns = gathers_in_loops = captures_jumps = joins_small_loops = undoes_writes = reads_sizes = True
    repeats_scattered_slices = True
    shortest_blocked_attention = 32 if library.VECTOR_BYTES == 64 else 64
    panel_bytes, loop_threads = PANEL_BYTES, library.THREADS
    max_loop_operands = 1024  # what the registers cannot hold stays in the first-level cache
    allocate, address, view = staticmethod(memory.allocate), staticmethod(address), staticmethod(view)

    def kernels(self, specs: Sequence[KernelSpec]) -> list[KernelMod]:
        fused = iter(fused_kernels([spec for spec in specs if spec.op == "fused"]))
        return [next(fused) if spec.op == "fused" else self._kernel(spec) for spec in specs]

    def _kernel(self, spec: KernelSpec) -> KernelMod:
        if spec.op != "side_by_side":
            return _builder(spec.op)(spec)
        from opruntime.backends.cpu.side_by_side import side_by_side_kernel  # most steps have no loop

        return side_by_side_kernel(spec, self.kernels)

    def has_kernel(self, node: Node) -> bool:
        return not numpy_routines.lacks_routine(node.primitive.name, node.operands[0].dtype)

    undoer = staticmethod(journals.undoer)
    can_evaluate = staticmethod(sizes.can_evaluate)
    read_sizes_at_launch = staticmethod(sizes.read_sizes_at_launch)

    def program_kernel(
        self, parts: Sequence[tuple[KernelSpec, KernelMod]], cells: Mapping[Symbol, Ref], overflow: int
    ) -> KernelMod:
        from opruntime.backends.cpu.scalar import program_kernel  # most steps have no loop

        return program_kernel(parts, cells, overflow)

    def binding(
        self, inputs: Sequence[DeviceAddress], written: Sequence[bool], results: Sequence[DeviceAddress], arena: Any
    ) -> Binding:
        return CpuBinding(inputs, results, library.kernel("set_sharing"))

    def upload(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    def download(self, array: Array) -> np.ndarray:
        return array

    def synchronize(self) -> None:
        """Nothing runs in the background."""
