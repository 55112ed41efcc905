"""New arrays from sizes and fill values, any of which may be symbolic."""

import math
import operator
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size
from opruntime.ops.arrangement.shaping import moveaxis
from opruntime.ops.conversion import array, asarray, converted, new_dtype
from opruntime.ops.operands import as_operand, refuse, result_order, size_as
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.indexing import with_rank
from opruntime.ops.selection.keys import open_grid, progression, range_length
from opruntime.ops.shape_arguments import is_sequence, memory_order, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives import views
from opruntime.primitives.dispatch import holds, state
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.scalars import as_size, unwrapped
from opruntime.tracing.tensor import Tensor, as_tensor, is_tensor, read, wrap


def _filling(item: Any, dtype: np.dtype[Any]) -> Value:
    """A fill value is cast as an array would be, so NaN may fill integers. Only a Python int must fit."""
    needs_no_cast = isinstance(item, int) or (isinstance(item, float) and dtype.kind == "f")
    return converted(item if needs_no_cast else as_tensor(item), dtype)


@implements(np.full)
def full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tensor:
    sizes = sizes_of(shape)
    value = read(as_tensor(fill_value)) if dtype is None else _filling(fill_value, new_dtype(dtype))
    return wrap(views.broadcast_to(with_rank(value, len(sizes)), sizes), order=memory_order(order, len(sizes)))


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Tensor:
    model = as_tensor(a)
    sizes = model._layout.shape if shape is None else sizes_of(shape)
    value = _filling(fill_value, model._dtype if dtype is None else new_dtype(dtype))
    axes = memory_order(order or "K", len(sizes), model._layout)
    return wrap(views.broadcast_to(with_rank(value, len(sizes)), sizes), order=axes)


@implements(np.zeros, np.empty)
def zeros(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tensor:
    return full(shape, 0, np.dtype(dtype), order)


@implements(np.ones)
def ones(shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None) -> Tensor:
    return full(shape, 1, np.dtype(dtype), order)


@implements(np.empty_like)
def empty_like(prototype: Any, *options: Any, **named_options: Any) -> Tensor:
    return full_like(prototype, 0, *options, **named_options)


@implements(np.zeros_like)
def zeros_like(a: Any, *options: Any, **named_options: Any) -> Tensor:
    return full_like(a, 0, *options, **named_options)


@implements(np.ones_like)
def ones_like(a: Any, *options: Any, **named_options: Any) -> Tensor:
    return full_like(a, 1, *options, **named_options)


@implements(np.arange)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Tensor:
    if stop is None:
        start, stop = None, start
    if stop is None:
        raise TypeError("arange() requires stop to be specified.")
    bounds = (0 if start is None else start, stop, 1 if step is None else step)
    kinds = [bound.dtype if hasattr(bound, "dtype") else bound.__class__ for bound in bounds]
    natural = np.result_type(views.INDEX, *kinds)
    dtype = natural if dtype is None else new_dtype(dtype)
    if natural.kind == "i":
        first, last, stride = (int(bound) if type(bound) is bool else as_size(bound) for bound in bounds)
        if holds(stride, operator.eq, 0):
            raise ZeroDivisionError("division by zero")
        count = range_length(first, last, stride)
        if dtype.kind in "iu" and dtype != views.INDEX:
            _check_first_elements(first, stride, count, dtype)
        return wrap(ew.cast(progression(first, stride, count), dtype))
    if not any(isinstance(bound, Overrides) for bound in bounds):
        return array(np.arange(*bounds, dtype=dtype))
    if dtype.kind != "f":
        raise NoNativeRule
    return wrap(_float_range(*bounds, dtype=dtype))


def _check_first_elements(first: Size, stride: Size, count: Size, dtype: np.dtype[Any]) -> None:
    """NumPy assigns two elements, which must fit, and lets the rest wrap around."""
    lowest, highest = np.iinfo(dtype).min, min(np.iinfo(dtype).max, np.iinfo(views.INDEX).max)
    for place, number in enumerate((first, first + stride)):
        if not (type(number) is int and lowest <= number <= highest):
            value = size_as(number, views.INDEX)
            is_outside = ew.logical_or(ew.less(value, lowest), ew.greater(value, highest))
            is_assigned = ew.greater(size_as(count, views.INDEX), place)
            refuse(ew.logical_and(is_outside, is_assigned), f"arange: integer out of bounds for {dtype}", OverflowError)


def _float_range(start: Any, stop: Any, step: Any, dtype: np.dtype[Any]) -> Value:
    steps = (stop - start) / step
    if is_tensor(steps):
        count = state.context.size_from(ew.maximum(ew.cast(read(np.ceil(steps)), views.INDEX), 0))
    else:
        count = symbolic.maximum(unwrapped(math.ceil(steps)), 0)
    first = converted(start, dtype)
    stride = ew.subtract(converted(start + step, dtype), first)  # NumPy steps by the rounded difference
    return ew.add(first, ew.multiply(ew.cast(views.iota(count), dtype), stride))


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    if all(
        isinstance(item, int | float | np.generic) and not isinstance(item, Overrides) for item in (start, stop, num)
    ):
        line, spacing = np.linspace(start, stop, num, endpoint, retstep=True, dtype=dtype)
        return (array(line), spacing) if retstep else array(line)
    (count,) = sizes_of((num,))
    working = np.result_type(*[asarray(end) if is_sequence(end) else end for end in (start, stop)], 1.0)
    first, last = ew.aligned("linspace", [converted(end, working) for end in (start, stop)])
    span = ew.subtract(last, first)
    order = result_order(span.shape, map(as_operand, (start, stop)))
    if np.lib.NumpyVersion(np.__version__) >= "2.6.0":  # equal infinities are 0 apart, in a new row-major array
        is_void = ew.primitive_for(np.logical_and)(ew.equal(first, last), ew.primitive_for(np.isnan)(span))
        span, order = ew.where(is_void, views.full(span.shape, 0, working), span), None
    gaps = count - 1 if endpoint else count
    place = views.reshape(views.iota(count), (count,) + (1,) * span.ndim)
    step = ew.divide(span, ew.cast(views.size_value(symbolic.maximum(gaps, 1)), working))
    points = ew.add(ew.multiply(ew.cast(place, working), step), first)
    if endpoint:
        points = ew.where(ew.equal(place, views.size_value(symbolic.maximum(gaps, 1))), last, points)
    if dtype is not None:
        is_floored = new_dtype(dtype).kind in "iu"
        points = ew.cast(ew.primitive_for(np.floor)(points) if is_floored else points, np.dtype(dtype))
    steps = wrap(step, scalar=True, order=order)
    result = moveaxis(wrap(points, order=result_order(points.shape, [steps])), 0, axis)
    return (result, steps if holds(gaps, operator.gt, 0) else math.nan) if retstep else result


def diagonal_mask(relation: ew.Ufunc, rows: Size, columns: Size, offset: Any) -> Value:
    """Where `relation(column, row + offset)` holds."""
    row = views.reshape(progression(as_size(offset), 1, rows), (rows, 1))
    return relation(views.iota(columns), row)


@implements(np.eye)
def eye(
    N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C", *, device: Any = None, like: Any = None
) -> Tensor:
    rows, columns = sizes_of((N, N if M is None else M))
    return wrap(ew.cast(diagonal_mask(ew.equal, rows, columns, k), new_dtype(dtype)), order=memory_order(order, 2))


@implements(np.identity)
def identity(n: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


@implements(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, *, like: Any = None) -> Tensor:
    rows, columns = sizes_of((N, N if M is None else M))
    return wrap(ew.cast(diagonal_mask(ew.less_equal, rows, columns, k), new_dtype(dtype)))


@implements(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = sizes_of(dimensions)
    lines = [ew.cast(line, new_dtype(dtype)) for line in open_grid(shape)]
    if sparse:
        return tuple(map(wrap, lines))
    return array([wrap(views.broadcast_to(line, shape)) for line in lines], dtype)
