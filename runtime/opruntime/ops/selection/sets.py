"""Distinct elements and membership, by sorting. How many there are is known only after launch."""

from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.arrangement.joining import append
from opruntime.ops.operands import leave_large_to_numpy
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.masks import compressed, flat, true_positions
from opruntime.ops.selection.sorting import in_common_dtype, orderable, predecessors, sort
from opruntime.ops.shape_arguments import one_axis
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import SORT
from opruntime.primitives.dispatch import apply
from opruntime.primitives.indexing import argsort, gather, scatter, searchsorted
from opruntime.primitives.reductions import scan
from opruntime.primitives.views import INDEX, full, iota, reshape, sliced
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

_MOST_COMPARED = 16  # with so few members, comparing with each fuses and beats searching


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = orderable(read(as_tensor(ar)))
    if axis is not None and (one_axis(axis, x.ndim) or x.ndim > 1):
        raise NoNativeRule
    line = flat(x)
    order = argsort(line)  # dropped if nothing needs it
    needs_order = return_index or return_inverse or as_tensor(ar)._is_tracked()
    ascending = gather(line, [order]) if needs_order else read(sort(wrap(line)))
    previous = predecessors(ascending)
    differs = ew.not_equal(ascending, previous)
    if equal_nan and x.dtype.kind == "f":
        differs = ew.logical_and(differs, ew.logical_not(ew.isnan(previous)))
    is_first = ew.logical_or(differs, ew.equal(iota(line.shape[0]), 0))
    firsts = true_positions(is_first)
    results = [gather(ascending, [firsts])]
    if return_index:
        results.append(gather(order, [firsts]))
    if return_inverse or return_counts:
        group, zeros = ew.subtract(scan("add", ew.cast(is_first, INDEX)), 1), full(line.shape, 0, INDEX)
        if return_inverse:
            results.append(reshape(scatter(zeros, [order], group), x.shape))
        if return_counts:
            results.append(sliced(scatter(zeros, [group], full(line.shape, 1, INDEX), "add"), 0, 0, firsts.shape[0]))
    return tuple(map(wrap, results)) if results[1:] else wrap(results[0])


@implements(np.unique_values)
def unique_values(x: Any) -> Tensor:
    return unique(x, equal_nan=False)


def _register_named(function: Any, **wanted: bool) -> None:
    @implements(function)
    def rule(x: Any) -> Any:
        return type(function(0))(*unique(x, equal_nan=False, **wanted))


_register_named(np.unique_counts, return_counts=True)
_register_named(np.unique_inverse, return_inverse=True)
_register_named(np.unique_all, return_index=True, return_inverse=True, return_counts=True)


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Tensor:
    x, members = in_common_dtype(element, test_elements)
    if x.dtype.kind == "f" and {as_tensor(item)._dtype.kind for item in (element, test_elements)} == {"i", "u"}:
        raise NoNativeRule  # as floats, large integers that differ would be equal
    found = _is_among(x, flat(members))
    return wrap(ew.logical_not(found) if invert else found)


def _is_among(x: Value, members: Value) -> Value:
    (count,) = members.shape
    if isinstance(count, int) and 0 < count <= _MOST_COMPARED:
        return reduce(ew.logical_or, [ew.equal(x, reshape(sliced(members, 0, at, 1), ())) for at in range(count)])
    leave_large_to_numpy(x, members)  # it looks integers up in a table, and merges the rest
    members = apply(SORT, (members,))
    if isinstance(count, int) and count:
        return ew.equal(x, gather(members, [ew.minimum(searchsorted(members, x, right=False), count - 1)]))
    found = ew.less(searchsorted(members, x, right=False), searchsorted(members, x, right=True))
    return ew.logical_and(found, ew.logical_not(ew.isnan(x))) if x.dtype.kind == "f" else found


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Tensor:
    return unique(append(ar1, ar2))


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Tensor:
    kept = wrap(compressed(read(as_tensor(ar1)), read(isin(ar1, ar2, invert=True))))
    return kept if assume_unique else unique(kept)


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Tensor:
    if return_indices:
        raise NoNativeRule
    if assume_unique:  # where that is untrue, NumPy gives every repetition
        merged = sort(append(ar1, ar2))
        return wrap(compressed(read(merged[:-1]), read(merged[:-1] == merged[1:])))
    return unique(wrap(compressed(in_common_dtype(ar1, ar2)[0], read(isin(ar1, ar2)))))
