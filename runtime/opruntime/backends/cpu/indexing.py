"""Arguments for the kernels of pyx/kernels/indexing.cpp, scan.cpp and sorting.cpp."""

from collections.abc import Iterable

import numpy as np

from opruntime.backends.axes import Axis, merged
from opruntime.backends.base import KernelMod
from opruntime.backends.cpu.library import single_launch
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product

# These two follow the enums of pyx/kernels/elements.h.
_ELEMENTS = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
_COMBINERS = ("add", "multiply", "maximum", "minimum")


def element_type(op: str, dtype: np.dtype) -> int:
    name = f"{dtype.kind}{dtype.itemsize}"
    if name not in _ELEMENTS:
        raise TypeError(f"{op}: the CPU has no kernel for {dtype}")
    return _ELEMENTS.index(name)


def merged_axes(ref: Ref, order: Iterable[int]) -> list[tuple[Size, Size]]:
    """The size and the byte stride of these axes, as few as describe them, and at least one."""
    axes = merged([Axis(ref.shape[axis], (ref.strides[axis] * ref.dtype.itemsize,)) for axis in order])
    return [(size, stride) for size, (stride,) in axes] or [(1, ref.dtype.itemsize)]


def _selection(x: Ref, indices: list[Ref], dense: Ref) -> list[Size | Ref]:
    """The words of a `Selection`: the slices of `x` that `indices` pick, and the row-major array of them."""
    itemsize = x.dtype.itemsize
    axes = merged_axes(x, range(len(indices), len(x.shape)))
    has_one_slice = not any(dense.strides[: len(indices[0].shape)])
    words: list[Size | Ref] = [
        x,
        dense,
        int(has_one_slice),
        itemsize,
        product(indices[0].shape),
        len(indices),
        len(axes),
    ]
    for index, stride in zip(indices, x.strides, strict=False):
        words += [index, stride * itemsize]
    return words + [number for axis in axes for number in axis]


def scatter_kernel(spec: KernelSpec) -> KernelMod:
    (values, *indices), (x,), (combine,) = spec.inputs, spec.outputs, spec.attributes
    words, work = _selection(x, indices, values), product(values.shape)
    if combine is None:
        return single_launch("scatter", words, work)
    return single_launch("scatter_combine", [element_type(spec.op, x.dtype), _COMBINERS.index(combine), *words], work)


def true_positions_kernel(spec: KernelSpec) -> KernelMod:
    (mask,), (positions, count) = spec.inputs, spec.outputs
    return single_launch("true_positions", [mask, positions.shape[0], positions, count], 1)


def reinterpret_kernel(spec: KernelSpec) -> KernelMod:
    (x,), (out,) = spec.inputs, spec.outputs
    return single_launch("copy_bytes", [x, out, product(x.shape) * x.dtype.itemsize], product(x.shape))


def _rows(spec: KernelSpec) -> list[Size | Ref]:
    (x,), (out,) = spec.inputs, spec.outputs
    return [element_type(spec.op, x.dtype), x, out, product(x.shape[:-1]), x.shape[-1]]


def scan_kernel(spec: KernelSpec) -> KernelMod:
    return single_launch("scan", [*_rows(spec), _COMBINERS.index(spec.attributes[0])], product(spec.inputs[0].shape))


def ordered_product_kernel(spec: KernelSpec) -> KernelMod:
    (x,), (out,) = spec.inputs, spec.outputs
    return single_launch("ordered_product", [element_type(spec.op, x.dtype), x, out, *x.shape], product(out.shape))


def argsort_kernel(spec: KernelSpec) -> KernelMod:
    return single_launch("argsort", _rows(spec), product(spec.inputs[0].shape))


def searchsorted_kernel(spec: KernelSpec) -> KernelMod:
    (table, x), (out,), (right,) = spec.inputs, spec.outputs, spec.attributes
    count = product(x.shape)
    words: list[Size | Ref] = [element_type(spec.op, x.dtype), table, table.shape[0], x, out, count, int(right)]
    return single_launch("searchsorted", words, count)
