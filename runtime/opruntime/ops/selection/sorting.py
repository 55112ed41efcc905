"""Sorting, and searching in sorted arrays."""

import operator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import hint, minimum, product
from opruntime.ops.conversion import asarray
from opruntime.ops.operands import leave_large_to_numpy, require
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.keys import checked
from opruntime.ops.selection.masks import flat
from opruntime.ops.selection.taking import integers, with_axis
from opruntime.ops.shape_arguments import listed, memory_order, one_axis
from opruntime.primitives import elementwise as ew
from opruntime.primitives import indexing
from opruntime.primitives.composites import SORT, STABLE_SORT, UNSTABLE_ARGSORT, reordered
from opruntime.primitives.dispatch import apply, holds, same_shape, shape_error, state
from opruntime.primitives.host import HostPartition
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, concatenate, reshape, size_value, sliced, transpose
from opruntime.tracing.scalars import as_shape, as_size
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap, write


def orderable(x: Value) -> Value:
    if x.dtype.kind not in "biuf":
        raise NoNativeRule
    return x


def predecessors(line: Value) -> Value:
    """The element before each one. The first stands in for its own."""
    first = minimum(line.shape[0], 1)
    return concatenate([sliced(line, 0, 0, first), sliced(line, 0, 0, line.shape[0] - first)], 0)


def _last(axis: int, ndim: int) -> tuple[int, ...]:
    return (*range(axis), *range(axis + 1, ndim), axis)


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    np.empty(0).sort(kind=kind, order=order, stable=stable)
    return bool(stable) or (str(kind)[0].lower() != "q" and kind is not None)


@implements(np.argsort, method="argsort")
def argsort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    primitive = indexing.ARGSORT if _is_stable(kind, order, stable) else UNSTABLE_ARGSORT
    x, axis = with_axis(a, axis)
    axes = _last(axis, x.ndim)
    return wrap(transpose(apply(primitive, (transpose(orderable(x), axes),)), inverse_permutation(axes)))


@implements(np.sort)
def sort(a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    primitive = STABLE_SORT if _is_stable(kind, order, stable) else SORT
    tensor = as_tensor(a)
    x = orderable(flat(read(tensor)) if axis is None else read(tensor))
    axes = _last(one_axis(-1 if axis is None else axis, x.ndim), x.ndim)
    result = transpose(apply(primitive, (transpose(x, axes),)), inverse_permutation(axes))
    return wrap(result, order=None if axis is None else memory_order("K", x.ndim, tensor._layout))


@implements(method="sort")
def _sort_in_place(tensor: Tensor, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> None:
    write(tensor, read(as_tensor(np.sort(tensor, one_axis(axis, tensor.ndim), kind, order, stable=stable))))


def _check_partition(a: Any, kth: Any, axis: Any, kind: Any) -> None:
    np.empty(1).partition(0, kind=kind)
    x, axis = with_axis(a, axis)
    for position in map(as_size, listed(kth)):
        is_outside = holds(position, operator.ge, x.shape[axis]) or holds(position, operator.lt, -x.shape[axis])
        if is_outside and holds(product(x.shape), operator.gt, 0):
            raise shape_error(f"kth(={hint(position)}) out of bounds ({hint(x.shape[axis])})")


def _is_numpys_to_do(a: Any) -> bool:
    """A sorted row is a partitioned one, but only NumPy's own selection leaves its order, and picks its ties."""
    x = read(as_tensor(a))
    return x.dtype.kind in "biuf" and state.context.device_for("partition", x).name == "cpu"


def _selected(function: Any, a: Any, kth: Any, axis: Any) -> Value:
    x, axis = with_axis(a, axis)
    leave_large_to_numpy(x)  # which spares a copy of the result
    axes = _last(axis, x.ndim)
    rows, gives_indices = transpose(x, axes), function is np.argpartition
    call = HostPartition(function.__name__, [(rows.shape, INDEX if gives_indices else x.dtype)])
    return transpose(call([rows], as_shape(listed(kth)))[0], inverse_permutation(axes))


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tensor:
    _check_partition(a, kth, axis, kind)
    tensor = as_tensor(a)
    if order is not None or tensor._is_tracked() or not _is_numpys_to_do(tensor):
        return sort(a, axis, order=order)
    layout = None if axis is None else memory_order("K", tensor.ndim, tensor._layout)
    return wrap(_selected(np.partition, tensor, kth, axis), order=layout)


@implements(method="partition")
def _partition_in_place(tensor: Tensor, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> None:
    write(tensor, read(partition(tensor, kth, one_axis(axis, tensor.ndim), kind, order)))


@implements(np.argpartition, method="argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Tensor:
    _check_partition(a, kth, axis, kind)
    if order is not None or not _is_numpys_to_do(a):
        return argsort(a, axis, order=order)
    return wrap(_selected(np.argpartition, a, kth, axis))


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Tensor:
    columns = [orderable(read(as_tensor(key))) for key in keys]
    if not columns:
        raise TypeError("need sequence of keys with len > 0 in lexsort")
    shape = columns[0].shape
    if not shape:
        raise NoNativeRule
    if not all(same_shape(column.shape, shape) for column in columns):
        raise shape_error("lexsort: all keys need to be the same shape")
    axes = _last(one_axis(axis, len(shape)), len(shape))
    least, *others = [transpose(reshape(column, shape), axes) for column in columns]
    order = indexing.argsort(least)
    for key in others:
        order = reordered(order, indexing.argsort(reordered(key, order)))
    return wrap(transpose(order, inverse_permutation(axes)))


def in_common_dtype(*items: Any) -> list[Value]:
    values = [orderable(read(asarray(item))) for item in items]
    dtype = np.result_type(*[value.dtype for value in values])
    return [ew.cast(value, dtype) for value in values]


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Tensor:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right', not {side!r}")
    ordered, x = in_common_dtype(a, v)
    if ordered.ndim != 1:
        raise shape_error(f"searchsorted: the sorted array must be 1-d, not {ordered.ndim}-d")
    if sorter is not None:
        ordered = indexing.gather(ordered, [checked(reshape(integers(sorter), ordered.shape), ordered.shape[0])])
    return wrap(indexing.searchsorted(ordered, x, side == "right"), scalar=True)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    edges, points = in_common_dtype(bins, x)
    if edges.ndim != 1:
        raise shape_error(f"digitize: bins must be 1-d, not {edges.ndim}-d")
    (count,) = edges.shape
    falls = reshape(reduce("maximum", ew.less(edges, predecessors(edges)), [0]), ())
    rising = ew.where(falls, sliced(edges, 0, count - 1, count, -1), edges)
    require(
        ew.logical_not(ew.less(rising, predecessors(rising))), "bins must be monotonically increasing or decreasing"
    )
    found = indexing.searchsorted(rising, points, not right)
    return wrap(ew.where(falls, ew.subtract(size_value(count), found), found), scalar=True)
