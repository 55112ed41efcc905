"""Counting into bins, and converting between flat and per-axis indices."""

import operator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint, product
from opruntime.ops.arrangement.creation import linspace
from opruntime.ops.conversion import asarray
from opruntime.ops.operands import elementwise_result, leave_large_to_numpy, refuse, require, size_as, widened
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.keys import index_tensor
from opruntime.ops.selection.masks import flat, unravelled
from opruntime.ops.selection.sorting import in_common_dtype, orderable, predecessors
from opruntime.ops.selection.taking import in_range, integers, is_within
from opruntime.ops.shape_arguments import is_sequence, listed, order_letter, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, is_tracing, same_shape, shape_error, state
from opruntime.primitives.indexing import assume_below, gather, scatter, searchsorted
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, full, reshape, size_value, sliced
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

_DOUBLE = np.dtype(np.float64)
_MOST_SAMPLES = 2**20  # of a histogram. Each takes 16 bytes here, where NumPy goes through them in blocks
_BINS_NEED_WIDTH = np.lib.NumpyVersion(np.__version__) >= "2.2.0"


def _tallied(bins: Value, count: Size, weights: Value | None) -> Value:
    """The sum of the weights, or the number of elements, in each of `count` bins."""
    if weights is not None and not same_shape(weights.shape, bins.shape):
        raise shape_error("the weights must have the shape of the values that they weigh")
    amounts = full(bins.shape, 1, INDEX) if weights is None else reshape(weights, bins.shape)
    return scatter(full((count,), 0, amounts.dtype), [bins], amounts, "add")


def _sized(bins: Value, least: Size) -> tuple[Value, Size]:
    """The bins, and how many there are.

    Callers give `minlength` to fix the length. If it does so in this call, the graph assumes that it will again.
    """
    context = state.context
    needed = ew.maximum(ew.add(reshape(reduce("maximum", bins, [0]), ()), 1), size_value(least))
    if least != 0 and is_tracing() and not needed.constant and int(context.evaluate([needed])[0]) == hint(least):
        # A GPU's fault may surface after the call, too late to trace again. So may one that follows an exchange.
        if context.device.name == "cpu" and not context.has_collectives:
            return assume_below(bins, least, "bincount found {index}, beyond its minlength of {size}"), least
        if holds(context.size_from(needed), operator.eq, least):
            return bins, least
    return bins, context.size_from(needed)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Tensor:
    bins, (least,) = integers(x), sizes_of((minlength,))
    if bins.ndim != 1:
        raise shape_error(f"bincount: x must be 1-d, not {bins.ndim}-d")
    require(ew.greater_equal(bins, 0), "bincount: x must have no negative elements")
    if weights is not None and not is_late(bins.shape[0]) and holds(bins.shape[0], operator.eq, 0):
        weights = None  # NumPy then gives integers
    amounts = None if weights is None else ew.cast(orderable(read(as_tensor(weights))), _DOUBLE)
    return wrap(_tallied(*_sized(ew.maximum(bins, 0), least), amounts))


def _outer_edges(x: Value, limits: Any) -> tuple[Any, Any]:
    if limits is not None:
        first, last = limits
    elif holds(x.shape[0], operator.eq, 0):
        first, last = 0, 1
    else:
        first, last = (wrap(reshape(reduce(extreme, x, [0]), ()), scalar=True) for extreme in ("minimum", "maximum"))
    is_valid = np.isfinite(first) & np.isfinite(last) & (first <= last)
    require(read(as_tensor(is_valid)), "histogram: the range must be finite, and must not decrease")
    margin = 0.5 * (first == last)
    if hasattr(margin, "astype"):
        margin = margin.astype(np.result_type(first, last, 1.0))
    return first - margin, last + margin


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Tensor:
    x = orderable(flat(read(asarray(a))))
    if isinstance(bins, str) or x.dtype == bool:
        raise NoNativeRule
    if is_sequence(bins):
        edges = asarray(bins)
        if edges.ndim != 1:
            raise shape_error("`bins` must be 1d, when an array")
        require(ew.logical_not(ew.less(read(edges), predecessors(read(edges)))), "`bins` must increase monotonically")
        return edges
    if bins < 1:
        raise ValueError("`bins` must be positive, when an integer")
    first, last = _outer_edges(x, range)
    edges = linspace(first, last, bins + 1, dtype=np.result_type(first, last, x.dtype, 1.0))
    if _BINS_NEED_WIDTH:
        refuse(read(edges[:-1] >= edges[1:]), "Too many bins for data range. Cannot create finite-sized bins.")
    return edges


def _edge(edges: Value, place: Size) -> Value:
    return reshape(sliced(edges, 0, place, 1), ())


def _is_counted(edges: Value, x: Value) -> Value:
    return ew.logical_and(ew.greater_equal(x, _edge(edges, 0)), ew.less_equal(x, _edge(edges, edges.shape[0] - 1)))


def _searched_slots(edges: Value, x: Value) -> Value:
    """The bin of each element. One more slot, after the bins, takes what lies in none."""
    count = edges.shape[0] - 1
    found = ew.subtract(searchsorted(sliced(edges, 0, 0, count), x, right=True), 1)
    return ew.where(_is_counted(edges, x), found, size_value(count))


def _even_slots(edges: Value, x: Value) -> Value:
    """As `_searched_slots`, by division. Rounding may put that one bin off, which the edges set right."""
    count, is_counted = edges.shape[0] - 1, _is_counted(edges, x)
    edges, x = (ew.cast(value, widened(x.dtype)) for value in (edges, x))
    share = ew.divide(ew.subtract(x, _edge(edges, 0)), ew.subtract(_edge(edges, count), _edge(edges, 0)))
    is_within_range = ew.logical_and(ew.greater_equal(share, 0), ew.less_equal(share, 1))
    place = ew.multiply(ew.where(is_within_range, share, 0), size_as(count, x.dtype))
    last = size_value(count - 1)
    guess = ew.minimum(ew.cast(place, INDEX), last)
    is_below = ew.less(x, gather(edges, [guess]))
    is_above = ew.greater_equal(x, gather(sliced(edges, 0, 1, count), [guess]))
    found = ew.minimum(ew.add(ew.subtract(guess, ew.cast(is_below, INDEX)), ew.cast(is_above, INDEX)), last)
    return ew.where(is_counted, found, size_value(count))


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if hint(product((samples := read(as_tensor(a))).shape)) > _MOST_SAMPLES:
        leave_large_to_numpy(samples)
    edges = histogram_bin_edges(a, bins, range)
    ordered, x = in_common_dtype(edges, a)
    count = ordered.shape[0] - 1
    slots = _searched_slots(ordered, x) if is_sequence(bins) else _even_slots(ordered, x)
    amounts = None if weights is None else read(as_tensor(weights))
    totals = wrap(sliced(_tallied(slots, count + 1, amounts), 0, 0, count))
    if density:
        totals = totals / (edges[1:] - edges[:-1]).astype(float) / totals.sum()
    return totals, edges


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> tuple[Tensor, ...]:
    positions, sizes = integers(indices), sizes_of(shape)
    require(is_within(positions, product(sizes)), "unravel_index: an index is out of bounds for the shape")
    direction = -1 if order_letter(order) == "F" else 1
    found = unravelled(positions, sizes[::direction])[::direction] if sizes else []
    return tuple([elementwise_result(index, index_tensor(indices)) for index in found])


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Tensor:
    sizes, modes = sizes_of(dims), listed(mode)
    modes = modes if is_sequence(mode) else modes * len(sizes)
    coordinates = [index_tensor(item) for item in multi_index]
    axes = list(zip(map(integers, coordinates), sizes, modes, strict=True))
    position = size_value(0)
    for index, size, own_mode in axes[::-1] if order_letter(order) == "F" else axes:
        if own_mode == "raise":
            require(is_within(index, size), "invalid entry in coordinates array")
        else:
            index = in_range(index, size, own_mode)
        position = ew.add(ew.multiply(position, size_value(size)), index)
    return elementwise_result(position, *coordinates)
