"""Diagonals, triangles and windows: views whose strides are sums of the array's own."""

import operator
from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from opruntime.errors import trace_error
from opruntime.ir.layout import Layout, row_major
from opruntime.ir.symbolic import exact_quotient, product
from opruntime.ops.arrangement.creation import diagonal_mask
from opruntime.ops.arrangement.shaping import permuted, ravel, reshaped
from opruntime.ops.conversion import asarray, converted
from opruntime.ops.registry import implements
from opruntime.ops.selection.keys import larger, smaller
from opruntime.ops.selection.masks import true_indices
from opruntime.ops.selection.taking import Flat, cycled
from opruntime.ops.shape_arguments import distinct_axes, listed, one_axis, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown
from opruntime.primitives.views import DIAGONAL, SLICE, STRIDED, WINDOWS, full, iota
from opruntime.tracing.scalars import as_shape, as_size
from opruntime.tracing.tensor import Tensor, as_tensor, handle, read, view, wrap, write


def _diagonal_view(tensor: Tensor, offset: Any = 0, *, writeable: bool = True) -> Tensor:
    """Of the last two axes."""
    *batch, rows, columns = tensor._layout.shape
    offset = as_size(offset)
    row, column = larger(-offset, 0), larger(offset, 0)
    count = larger(smaller(rows - row, columns - column), 0)
    if (count, count) != (rows, columns):
        corner = (0,) * len(batch) + ((row, column) if count != 0 else (0, 0))
        tensor = view(tensor, SLICE, corner, (1,) * tensor.ndim, (*batch, count, count))
    return view(tensor, DIAGONAL, writeable=writeable)


@implements(np.diagonal, method="diagonal")
def diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Tensor:
    tensor = as_tensor(a)
    if tensor.ndim < 2:
        raise shape_error("diagonal requires an array of at least two dimensions")
    pair = distinct_axes((axis1, axis2), tensor.ndim)
    others = [axis for axis in range(tensor.ndim) if axis not in pair]
    return _diagonal_view(permuted(tensor, others + pair), offset, writeable=False)


@implements(np.linalg.diagonal)
def _matrix_diagonal(x: Any, *, offset: Any = 0) -> Tensor:
    return diagonal(x, offset, -2, -1)


@implements(np.diag)
def diag(v: Any, k: Any = 0) -> Tensor:
    tensor = as_tensor(v)
    if tensor.ndim == 2:
        return diagonal(tensor, k)
    if tensor.ndim != 1:
        raise shape_error("diag: the input must be 1- or 2-d")
    side = tensor._layout.shape[0] + larger(as_size(k), -as_size(k))
    result = wrap(full((side, side), 0, tensor._dtype))
    write(_diagonal_view(result, k), read(tensor))
    return result


@implements(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Tensor:
    return diag(ravel(v), k)


def _cube_side(tensor: Tensor) -> Any:
    shape = tensor._layout.shape
    if len(shape) < 2 or not same_shape(shape, shape[:1] * len(shape)):
        raise shape_error(f"the array must have two or more axes of one size, not shape {shown(shape)}")
    return shape[0]


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    target = as_tensor(a)
    if target.ndim != 2:
        _cube_side(target)
    elif wrap:
        Flat(target)[:: target.shape[1] + 1] = val
        return
    while target.ndim > 1:
        target = _diagonal_view(target)
    write(target, cycled(converted(val, target._dtype), target._layout.shape[0]))


@implements(np.diag_indices_from)
def diag_indices_from(arr: Any) -> tuple[Tensor, ...]:
    return (wrap(iota(_cube_side(arr))),) * arr.ndim


def _register_triangle(part: Any, indices_from: Any, relation: ew.Ufunc) -> None:
    @implements(part)
    def triangle(m: Any, k: Any = 0) -> Any:
        tensor = as_tensor(m)
        if not tensor.ndim:
            raise TypeError(f"{part.__name__} needs an array with at least one axis")
        rows, columns = (tensor._layout.shape * 2)[-2:]
        return np.where(wrap(diagonal_mask(relation, rows, columns, k)), tensor, tensor._dtype.type())

    @implements(indices_from)
    def triangle_indices(arr: Any, k: Any = 0) -> tuple[Tensor, ...]:
        if arr.ndim != 2:
            raise shape_error("input array must be 2-d")
        rows, columns = arr._layout.shape
        return tuple(map(wrap, true_indices(diagonal_mask(relation, rows, columns, k))))


_register_triangle(np.tril, np.tril_indices_from, ew.less_equal)
_register_triangle(np.triu, np.triu_indices_from, ew.greater_equal)


@implements(stride_tricks.sliding_window_view)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    tensor, widths = asarray(x), sizes_of(window_shape)
    axes = range(tensor.ndim) if axis is None else [one_axis(item, tensor.ndim) for item in listed(axis)]
    if len(axes) != len(widths):
        raise shape_error(f"sliding_window_view: {len(widths)} window sizes were given for {len(axes)} axes")
    for number, width in zip(axes, widths, strict=True):
        if holds(width, operator.gt, tensor._layout.shape[number]):
            raise shape_error("window shape cannot be larger than input array shape")
        tensor = view(tensor, WINDOWS, number, width, writeable=writeable)
    return tensor


@implements(stride_tricks.as_strided)
def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Tensor:
    tensor = asarray(x)
    sizes = tensor._layout.shape if shape is None else sizes_of(shape)
    if strides is None:
        steps: Any = row_major(sizes).strides if tensor._layout.is_row_major() else tensor._layout.strides
    else:
        steps = tuple([exact_quotient(stride, tensor.itemsize) for stride in as_shape(strides)])
    if len(steps) != len(sizes):
        raise shape_error("as_strided: mismatch in length of strides and shape")
    memory = handle(tensor._storage)
    rewrite = "Use sliding_window_view, or call as_strided on a contiguous copy."
    if None in steps or not memory._layout.is_dense():
        raise trace_error("as_strided would read between the array's elements", rewrite)
    layout = Layout(sizes, steps, tensor._layout.offset - memory._layout.offset)
    (low, high), count = layout.reach(), product(memory._layout.shape)
    if (holds(low, operator.lt, 0) or holds(high, operator.gt, count)) and holds(product(sizes), operator.gt, 0):
        raise trace_error("as_strided would read outside the array", rewrite)
    line = reshaped(permuted(memory, memory._layout.axis_order()), (count,))
    return view(line, STRIDED, steps, layout.offset, sizes, writeable=writeable and tensor._writeable)
