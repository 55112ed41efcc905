"""Arguments for the kernels of pyx/kernels/gemm.cpp, and constant weights packed ahead of time."""

import ctypes
from typing import Any
from weakref import WeakValueDictionary

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu import memory
from opruntime.backends.cpu._binding import address
from opruntime.backends.cpu.library import LIBRARY, single_launch
from opruntime.ir.kernel import Home, KernelSpec, Ref
from opruntime.ir.panels import PANELS, panel_count
from opruntime.ir.symbolic import Size, product

PANEL_BYTES: int = LIBRARY.gemm_panel_bytes()
_slabs = memory.Slabs()


class _PackedWeights:
    """A constant right operand, laid out as the kernel reads it fastest."""

    def __init__(self, b: Ref, count: int) -> None:
        self.source = b.buffer.contents  # its id is in the cache's key, and must not be reused
        self.panels = _slabs.allocate(count * b.dtype.itemsize)
        start = address(self.source) + b.offset * b.dtype.itemsize
        words: tuple[Any, ...] = (start, *b.strides[-2:], *b.shape[-2:], address(self.panels))
        LIBRARY[f"pack_{b.dtype.type.__name__}"]((ctypes.c_int64 * len(words))(*words), None)


_packed: WeakValueDictionary[tuple, _PackedWeights] = WeakValueDictionary()


def _packed_weights(b: Ref, c: Ref) -> _PackedWeights | None:
    """The graphs and nodes that use one constant share one packed copy."""
    if b.buffer.home is not Home.CONSTANT or not (count := panel_count(b, c, PANEL_BYTES)):
        return None
    key = (id(b.buffer.contents), *b.shape[-2:], *b.strides[-2:], b.offset)
    return _packed.get(key) or _packed.setdefault(key, _PackedWeights(b, count))


def pack_kernel(spec: KernelSpec) -> KernelMod:
    (b,), (panels,) = spec.inputs, spec.outputs
    return single_launch(
        f"pack_{b.dtype.type.__name__}", [b, *b.strides[-2:], *b.shape[-2:], panels], panels.buffer.count
    )


def matmul_kernel(spec: KernelSpec) -> KernelMod:
    (a, b, *addends), (c,), (relu,) = spec.inputs, spec.outputs, spec.attributes
    if c.dtype.char not in "fd":
        raise TypeError(f"matmul: the CPU has no kernel for {c.dtype}")
    packed = _packed_weights(b, c)
    panels: Size | Ref = address(packed.panels) if packed else 0
    if addends and addends[-1].buffer.format == PANELS:
        panels = addends.pop()
    operands = [a, b, c, addends[0] if addends else None]
    batch_axes = [axis for axis, size in enumerate(c.shape[:-2]) if size != 1]
    words: list[Size | Ref] = [*c.shape[-2:], a.shape[-1], int(relu), panels]
    for operand in operands:
        words += [operand, *operand.strides[-2:]] if operand else [0, 0, 0]
    words.append(len(batch_axes))
    for axis in batch_axes:
        words += [c.shape[axis], *[operand.strides[axis] if operand else 0 for operand in operands]]
    module = single_launch(f"matmul_{c.dtype.type.__name__}", words, product(c.shape))
    module.keep_alive = packed
    return module
