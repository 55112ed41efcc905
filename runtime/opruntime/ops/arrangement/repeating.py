"""Arrays made by repeating, shifting, adding or dropping another's elements."""

import operator
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import hint, product
from opruntime.ops.arrangement.shaping import broadcast_arrays, moveaxis, reshaped
from opruntime.ops.conversion import array, asarray
from opruntime.ops.operands import leave_large_to_numpy, require
from opruntime.ops.registry import implements
from opruntime.ops.selection.indexing import getitem, setitem, with_rank
from opruntime.ops.selection.keys import checked, index_tensor, is_counter
from opruntime.ops.selection.masks import flat, true_positions
from opruntime.ops.selection.taking import cycled, in_range, integers, is_within, taken, with_axis
from opruntime.ops.shape_arguments import is_sequence, listed, memory_order, one_axis, replaced, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown, state
from opruntime.primitives.indexing import argsort, gather, scatter, searchsorted
from opruntime.primitives.reductions import reduce, scan
from opruntime.primitives.views import (
    INDEX,
    broadcast_to,
    concatenate,
    full,
    iota,
    reshape,
    size_value,
    sliced,
)
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import as_size, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, is_tensor, read, wrap

_FEWEST_WORTH_SLICES = 4096  # elements; fewer are gathered, which fuses


def order_kept_by(tensor: Tensor, ndim: int) -> Any:
    """Column-major for a column-major source, else row-major."""
    return memory_order("A", ndim, tensor._layout)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    counts = sizes_of(reps)
    tensor = array(A, ndmin=len(counts))
    if all(count == 1 for count in counts):
        return tensor
    pairs = list(zip((1,) * (tensor.ndim - len(counts)) + counts, tensor._layout.shape, strict=True))
    if is_tensor(A) and not A.flags.writeable and holds(product(tensor._layout.shape), operator.eq, 0):
        return A.reshape(tuple(map(product, pairs)))  # NumPy does not copy an empty array, so this is read-only too
    spread = reshape(read(tensor), tuple([size for _, own in pairs for size in (1, own)]))
    copies = broadcast_to(spread, tuple([size for pair in pairs for size in pair]))
    return wrap(reshape(copies, tuple(map(product, pairs))))


@implements(np.repeat, method="repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Tensor:
    x, axis = with_axis(a, axis)
    size = x.shape[axis]
    if not is_sequence(repeats):
        (count,) = sizes_of(int(repeats) if isinstance(repeats, float | np.floating) else repeats)
        copies = broadcast_to(reshape(x, replaced(x.shape, axis, size, 1)), replaced(x.shape, axis, size, count))
        return wrap(reshape(copies, replaced(x.shape, axis, size * count)))
    counts = broadcast_to(integers(array(repeats, INDEX) if isinstance(repeats, list | tuple) else repeats), (size,))
    require(ew.greater_equal(counts, 0), "repeats may not contain negative values")
    counts = ew.maximum(counts, 0)
    total = state.context.size_from(reshape(reduce("add", counts, [0]), ()))
    # An element's source is the number of runs that have ended at its place or before.
    places = ew.check_index(scan("add", counts), total + 1, "repeat: the result is too large", ValueError)
    ends = scatter(full((total + 1,), 0, INDEX), [places], full((size,), 1, INDEX), "add")
    return wrap(taken(x, scan("add", sliced(ends, 0, 0, total)), axis))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Tensor:
    x, shape = read(as_tensor(a)), sizes_of(new_shape)
    is_empty = holds(product(x.shape), operator.eq, 0)
    return wrap(full(shape, 0, x.dtype) if is_empty else reshape(cycled(x, product(shape)), shape))


def _rolled(x: Value, shift: Any, axis: int) -> Value:
    size = x.shape[axis]
    period = symbolic.maximum(size, 1)
    if is_tensor(shift) or is_counter(unwrapped(shift)):
        steps = ew.remainder(integers(shift), size_value(period))
        if hint(product(x.shape)) < _FEWEST_WORTH_SLICES or not state.context.device_for("roll", x, steps).reads_sizes:
            source = ew.subtract(iota(size), steps)
            return taken(x, ew.where(ew.less(source, 0), ew.add(source, size_value(size)), source), axis)
        shift = wrapped(state.context.size_from(reshape(steps, ())))
    tail = as_size(shift) % period
    return x if tail == 0 else concatenate([sliced(x, axis, size - tail, tail), sliced(x, axis, 0, size - tail)], axis)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(a)
    x = flat(read(tensor)) if axis is None else read(tensor)
    shifts, axes = listed(shift), [one_axis(item, x.ndim) for item in listed(0 if axis is None else axis)]
    if len(shifts) != len(axes):
        shifts, axes = (shifts * len(axes), axes) if len(shifts) == 1 else (shifts, axes * len(shifts))
    for amount, number in zip(shifts, axes, strict=True):
        x = _rolled(x, amount, number)
    order = None if axis is None else memory_order("K", x.ndim, tensor._layout)
    return wrap(reshape(x, tensor._layout.shape), order=order)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids: Any = [
        reshaped(line, replaced((1,) * len(xi), axis, product(line._layout.shape)))
        for line, axis in zip(map(asarray, xi), axes, strict=True)
    ]
    if xi and not sparse:
        grids = broadcast_arrays(*grids)
    return tuple([wrap(read(grid)) for grid in grids]) if copy else grids


def _is_single(indices: Tensor) -> bool:
    count = product(indices._layout.shape)
    return not is_late(count) and holds(count, operator.eq, 1)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Tensor:
    x, axis = with_axis(arr, axis)
    size = x.shape[axis]
    key: Any = obj if isinstance(obj, slice) else index_tensor(obj)
    is_mask = is_tensor(key) and key._dtype.kind == "b"
    if is_mask and not same_shape(key._layout.shape, (size,)):
        raise shape_error(f"delete: a boolean index must have shape {shown((size,))}")
    if type(obj) is int and isinstance(size, int) and -size <= obj < size:
        at = obj % size
        rest = concatenate([sliced(x, axis, 0, at), sliced(x, axis, at + 1, size - at - 1)], axis)
        return wrap(rest, order=order_kept_by(as_tensor(arr), x.ndim))
    if is_tensor(key) and not key.ndim:
        dropped, kept = checked(integers(key), size, axis), iota(size - 1)
        kept = ew.add(kept, ew.cast(ew.greater_equal(kept, dropped), INDEX))
    else:
        keeps = wrap(full((size,), True, np.dtype(bool)))
        setitem(keeps, key, False)
        if x.ndim > 1 and is_tensor(key) and (is_mask or not _is_single(key)):
            return getitem(as_tensor(arr), (*[slice(None)] * axis, keeps))  # as NumPy does, so in its memory order
        kept = true_positions(read(keeps))
    return wrap(taken(x, kept, axis), order=order_kept_by(as_tensor(arr), x.ndim))


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Tensor:
    x, axis = with_axis(arr, axis)
    size = x.shape[axis]
    if isinstance(obj, slice) or index_tensor(obj)._dtype.kind == "b":
        obj = getitem(wrap(iota(size)), obj)
    before, new = integers(obj), array(values, x.dtype, ndmin=x.ndim)
    order_of_result = order_kept_by(as_tensor(arr), x.ndim)
    if type(at := obj[0] if type(obj) is list and len(obj) == 1 else obj) is int and holds(abs(at), operator.le, size):
        part, at = read(new if before.ndim else moveaxis(new, 0, axis)), at + size * (at < 0)
        part = broadcast_to(with_rank(part, x.ndim), replaced(x.shape, axis, part.shape[axis]))
        parts = [sliced(x, axis, 0, at), part, sliced(x, axis, at, size - at)]
        return wrap(concatenate(parts, axis), order=order_of_result)
    leave_large_to_numpy(x)
    if before.ndim > 1:
        raise shape_error("index array argument obj to insert must be one dimensional or scalar")
    before = ew.where(ew.less(before, 0), ew.add(before, size_value(size)), before)
    require(is_within(before, size + 1), f"insert: an index is out of bounds for axis {axis}", IndexError)
    if not before.ndim:
        new = moveaxis(new, 0, axis)
    if not before.ndim or holds(before.shape[0], operator.eq, 1):
        before = broadcast_to(before, (new._layout.shape[axis],))
    before = in_range(before, size + 1, "clip")
    (count,), order = before.shape, argsort(before)
    ascending = gather(before, [order])
    new_places = scatter(before, [order], ew.add(ascending, iota(count)))
    old_places = ew.add(iota(size), searchsorted(ascending, iota(size), right=True))
    shape = replaced(x.shape, axis, size + count)
    result = wrap(full(shape, 0, x.dtype), order=order_of_result)
    for places, source in ((new_places, new), (old_places, wrap(x))):
        setitem(result, (*[slice(None)] * axis, wrap(places)), source)
    return result
