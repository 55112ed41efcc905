"""Joining arrays, and splitting them into views."""

import operator
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Size, product
from opruntime.ops.arrangement.shaping import at_least, expand_dims, flatten, moveaxis, transpose
from opruntime.ops.conversion import array, asarray, converted, new_dtype
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import WEAK, Order, delivered
from opruntime.ops.registry import implements
from opruntime.ops.selection.indexing import getitem
from opruntime.ops.selection.keys import smaller
from opruntime.ops.shape_arguments import check_cast, is_column_major, is_sequence, memory_order, one_axis, replaced
from opruntime.primitives import views
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

_MOST_THAT_BLOCK_CONCATENATES = 2 * 512 * 512  # above it NumPy fills a new array, which may lie in another order


def along(tensor: Tensor, axis: int, start: Any, stop: Any, step: Any = None) -> Tensor:
    """The view `start:stop:step` of one axis."""
    return getitem(tensor, (*[slice(None)] * axis, slice(wrapped(start), wrapped(stop), step)))


def _joined_order(parts: list[Tensor], axis: int) -> Order:
    if all(_strides_descend(part._layout) for part in parts):
        return None
    return numpys_order(parts[0].ndim, lambda *arrays: np.concatenate(arrays, axis), *parts)


def _strides_descend(layout: Layout) -> bool:
    strides = [length for size, length in zip(layout.shape, layout.stride_lengths(), strict=True) if size != 1]
    return strides == sorted(strides, reverse=True)


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Tensor:
    items = list(arrays)
    if not items:
        raise ValueError("need at least one array to concatenate")
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    parts = [as_tensor(item) for item in items]
    if dtype is None and out is None:
        is_weak = [type(item) in WEAK for item in items]
        kinds = [item.__class__() if weak else p._dtype for item, p, weak in zip(items, parts, is_weak, strict=True)]
        dtype, checked = np.result_type(*kinds), [] if casting == "same_kind" else parts
    else:
        dtype, checked = new_dtype(dtype) if out is None else out.dtype, parts
    for part in checked:
        check_cast(part._dtype, dtype, casting)
    if axis is None:
        parts, axis = [flatten(part) for part in parts], 0
    shape = parts[0]._layout.shape
    if not shape:
        raise shape_error("zero-dimensional arrays cannot be concatenated")
    axis = one_axis(axis, len(shape))
    values = []
    for part in parts:
        own = part._layout.shape
        if len(own) != len(shape) or not same_shape(replaced(own, axis), replaced(shape, axis)):
            raise shape_error(f"concatenate: shapes {shown(shape)} and {shown(own)} must match but for axis {axis}")
        values.append(views.reshape(converted(part, dtype), replaced(shape, axis, own[axis])))
    order = _joined_order(parts, axis)
    return delivered(wrap(views.concatenate(values, axis) if values[1:] else values[0], order=order), out)


@implements(np.stack)
def stack(arrays: Any, axis: Any = 0, out: Any = None, **options: Any) -> Tensor:
    parts = [asarray(item) for item in arrays]
    for part in parts:
        if not same_shape(part._layout.shape, parts[0]._layout.shape):
            shapes = f"{shown(parts[0]._layout.shape)} and {shown(part._layout.shape)}"
            raise shape_error(f"stack: all input arrays must have the same shape, not {shapes}")
    return concatenate([expand_dims(part, axis) for part in parts], axis, out, **options)


@implements(np.vstack)
def vstack(tup: Any, **options: Any) -> Tensor:
    return concatenate([at_least(item, 2) for item in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Any, **options: Any) -> Tensor:
    parts = [at_least(item, 1) for item in tup]
    return concatenate(parts, 0 if parts and parts[0].ndim == 1 else 1, **options)


@implements(np.dstack)
def dstack(tup: Any) -> Tensor:
    return concatenate([at_least(item, 3) for item in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Tensor:
    parts = map(asarray, tup)
    return concatenate([transpose(at_least(part, 2)) if part.ndim < 2 else part for part in parts], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Tensor:
    return concatenate([asarray(arr), asarray(values)], axis)


@implements(np.block)
def block(arrays: Any) -> Tensor:
    blocks: list[Tensor] = []

    def depth_and_rank(item: Any) -> tuple[int, int]:
        if isinstance(item, tuple):
            raise TypeError("block: only lists can be used to arrange blocks, not tuples")
        if not isinstance(item, list):
            blocks.append(as_tensor(item))
            return 0, blocks[-1].ndim
        found = [depth_and_rank(part) for part in item]
        if len({depth for depth, _ in found}) != 1:
            raise ValueError("block: lists cannot be empty, and their depths must match")
        return found[0][0] + 1, max(rank for _, rank in found)

    def joined(item: Any, depth: int) -> Tensor:
        return concatenate([joined(part, depth - 1) for part in item], -depth) if depth else array(item, ndmin=ndim)

    levels, rank = depth_and_rank(arrays)
    ndim = max(levels, rank)
    result = joined(arrays, levels)
    if result._layout.is_row_major():
        return result
    if levels and holds(levels * product(result._layout.shape), operator.le, _MOST_THAT_BLOCK_CONCATENATES):
        return result
    is_by_columns = levels and all(is_column_major(part._layout) for part in blocks)
    return wrap(read(result), order=memory_order("F" if is_by_columns else "C", ndim))


def _split(ary: Any, indices_or_sections: Any, axis: Any, *, evenly: bool) -> list[Tensor]:
    tensor = as_tensor(ary)
    axis = one_axis(axis, tensor.ndim)
    size = tensor._layout.shape[axis]
    cuts: Sequence[Size]
    if is_sequence(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        count = int(indices_or_sections)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        if evenly:
            if holds(size % count, operator.ne, 0):
                raise shape_error(f"split: axis {axis} of {shown(tensor._layout.shape)} has no {count} equal parts")
            edges = [part * (size // count) for part in range(count + 1)]
            return [along(tensor, axis, start, stop) for start, stop in pairwise(edges)]
        cuts = [part * (size // count) + smaller(part, size % count) for part in range(1, count)]
    return [along(tensor, axis, start, stop) for start, stop in pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    return _split(ary, indices_or_sections, axis, evenly=True)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tensor]:
    return _split(ary, indices_or_sections, axis, evenly=False)


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(ary, indices_or_sections, 1 if as_tensor(ary).ndim > 1 else 0)


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    if as_tensor(ary).ndim < 2:
        raise shape_error("vsplit only works on arrays of 2 or more dimensions")
    return split(ary, indices_or_sections, 0)


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    return split(ary, indices_or_sections, 2)


@implements(np.unstack)
def unstack(x: Any, *, axis: Any = 0) -> tuple[Tensor, ...]:
    return tuple(moveaxis(x, axis, 0))
