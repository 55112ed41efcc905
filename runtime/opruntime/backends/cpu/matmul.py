"""Arguments for the kernels of pyx/kernels/gemm.cpp, and constant weights packed ahead of time."""

import ctypes
from typing import Any
from weakref import WeakValueDictionary

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu import memory
from opruntime.backends.cpu._binding import address
from opruntime.backends.cpu.library import LIBRARY, single_launch
from opruntime.ir.kernel import Home, KernelSpec, Ref
from opruntime.ir.symbolic import Size, product

_PANEL_BYTES: int = LIBRARY.gemm_panel_bytes()
_slabs = memory.Slabs()


class _PackedWeights:
    """A constant right operand, laid out as the kernel reads it fastest."""

    def __init__(self, b: Ref, matrix: tuple[int, ...]) -> None:
        self.source = b.buffer.contents  # its id is in the cache's key, and must not be reused
        depth, columns, row_stride, column_stride, offset = matrix
        itemsize = b.dtype.itemsize
        self.panels = _slabs.allocate(depth * -(-columns * itemsize // _PANEL_BYTES) * _PANEL_BYTES)
        start = address(self.source) + offset * itemsize
        words = (start, row_stride, column_stride, depth, columns, address(self.panels))
        LIBRARY[f"pack_{b.dtype.name}"]((ctypes.c_int64 * len(words))(*words), None)


_packed: WeakValueDictionary[tuple, _PackedWeights] = WeakValueDictionary()


def _packed_weights(b: Ref, c: Ref) -> _PackedWeights | None:
    """The graphs and nodes that use one constant share one packed copy."""
    if b.buffer.home is not Home.CONSTANT or c.strides[-1] != 1:
        return None
    matrix: tuple[Any, ...] = (*b.shape[-2:], *b.strides[-2:], b.offset)
    is_batched = any(size != 1 and stride != 0 for size, stride in zip(b.shape[:-2], b.strides, strict=False))
    if is_batched or not all(type(number) is int for number in matrix) or 0 in b.shape or 0 in b.strides[-2:]:
        return None
    if matrix[1] * b.dtype.itemsize < _PANEL_BYTES:  # its panel would be mostly padding
        return None
    key = (id(b.buffer.contents), *matrix)
    return _packed.get(key) or _packed.setdefault(key, _PackedWeights(b, matrix))


def matmul_kernel(spec: KernelSpec) -> KernelMod:
    (a, b, *addends), (c,), (relu,) = spec.inputs, spec.outputs, spec.attributes
    if c.dtype.name not in ("float32", "float64"):
        raise TypeError(f"matmul: the CPU has no kernel for {c.dtype}")
    packed = _packed_weights(b, c)
    operands = [a, b, c, addends[0] if addends else None]
    batch_axes = [axis for axis, size in enumerate(c.shape[:-2]) if size != 1]
    words: list[Size | Ref] = [*c.shape[-2:], a.shape[-1], int(relu), address(packed.panels) if packed else 0]
    for operand in operands:
        words += [operand, *operand.strides[-2:]] if operand else [0, 0, 0]
    words.append(len(batch_axes))
    for axis in batch_axes:
        words += [c.shape[axis], *[operand.strides[axis] if operand else 0 for operand in operands]]
    module = single_launch(f"matmul_{c.dtype.name}", words, product(c.shape))
    module.keep_alive = packed
    return module
