"""Reductions and running totals: sums, extremes and where they lie."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout, inverse_permutation
from opruntime.ir.symbolic import hint
from opruntime.ops.operands import (
    BOOL,
    DType,
    as_mask,
    as_operand,
    as_target,
    axes_of,
    deliver,
    order_like,
    require_elements,
    result_order,
    size_along,
    value_as,
    widened,
)
from opruntime.ops.registry import NoNativeRule, implements, ufunc_method
from opruntime.ops.selection.masks import before_selection, flat
from opruntime.ops.shape_arguments import check_cast, one_axis, replaced
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import FIND_EXTREME, first_extreme
from opruntime.primitives.dispatch import apply
from opruntime.primitives.reductions import reduce, scan
from opruntime.primitives.views import (
    INDEX,
    RESHAPE,
    STOP_GRADIENT,
    broadcast_to,
    concatenate,
    full,
    reshape,
    transpose,
)
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import Tensor, as_tensor, read

Axes = tuple[int, ...]

_IDENTITY = object()  # the default `initial`. With None, NumPy starts from the first element
_LONG_ROW = 128  # in shorter ones, a fused loop finds an extreme sooner than a call for each row

_COMBINES: dict[np.ufunc, str] = {np.add: "add", np.multiply: "multiply", np.maximum: "maximum", np.minimum: "minimum"}
_BOOL_COMBINES: dict[np.ufunc, str] = {
    **dict.fromkeys((np.add, np.maximum, np.fmax, np.logical_or, np.bitwise_or), "maximum"),
    **dict.fromkeys((np.multiply, np.minimum, np.fmin, np.logical_and, np.bitwise_and), "minimum"),
}


def reduced(
    source: Tensor, value: Value, axes: Axes, keepdims: Any = False, out: Any = None, where: Any = True
) -> Tensor:
    """The result of a reduction of `source`, from a value that still has `axes` with size 1."""
    kept = [axis for axis in range(value.ndim) if keepdims or axis not in axes]
    shape = tuple([value.shape[axis] for axis in kept])
    order = None
    if len(kept) > 1 + (len(axes) if keepdims else 0):
        layouts = [source._layout]
        if where is not True:
            layouts.append(as_tensor(where)._layout.broadcast(source._layout.shape))
        order = order_like(shape, *[Layout(shape, tuple([x.strides[axis] for axis in kept])) for x in layouts])
    return deliver(value if shape == value.shape else apply(RESHAPE, (value,), shape), out, order)


def reduction_axes(x: Tensor, axis: Any) -> Axes:
    """As `axes_of`, but a 0-d array may be reduced along axis 0 or -1."""
    return () if not x.ndim and type(axis) is int and axis in (0, -1) else axes_of(axis, x.ndim)


@lru_cache(maxsize=512)
def _total_dtype(ufunc: np.ufunc, given: DType, asked: DType | None) -> DType:
    return ufunc.reduce(np.zeros(1, given if asked is None else asked), dtype=asked).dtype


def total_dtype(ufunc: np.ufunc, x: Tensor, dtype: Any, out: Any) -> DType:
    given = x._dtype if out is None else np.promote_types(x._dtype, as_target(out)._dtype)
    return _total_dtype(ufunc, given, None if dtype is None else np.dtype(dtype))


def extreme_identity(combine: str, dtype: DType) -> Any:
    """The number that a maximum or minimum ignores."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max
    return combine == "minimum" if dtype == BOOL else math.inf if combine == "minimum" else -math.inf


def combine_for(ufunc: np.ufunc, dtype: DType) -> str:
    combine = (_BOOL_COMBINES if dtype == BOOL else _COMBINES).get(ufunc)
    if combine is None or (dtype.kind == "c" and ufunc.identity is None):
        raise NoNativeRule
    return combine


def _extreme_of_numbers(combine: str, x: Value, axes: Axes) -> Value:
    """NaN only where everything is."""
    if x.dtype.kind != "f":
        return reduce(combine, x, axes)
    missing = ew.isnan(x)
    best = reduce(combine, ew.where(missing, extreme_identity(combine, x.dtype), x), axes)
    return ew.where(reduce("minimum", missing, axes), math.nan, best)


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    peak = reduce("maximum", apply(STOP_GRADIENT, (x,)), axes)
    shift = ew.where(ew.isfinite(peak), peak, 0)
    return ew.add(ew.log(reduce("add", ew.exp(ew.subtract(x, shift)), axes)), shift)


def _parity(x: Value, axes: Axes) -> Value:
    return ew.cast(ew.remainder(reduce("add", ew.cast(x, INDEX), axes), 2), BOOL)


def _product(x: Value, axes: list[int], start: Value | None) -> Value:
    """NumPy multiplies `start` by the elements as they lie in memory, which decides whether the product overflows."""
    if start is None:
        return reduce("multiply", x, axes)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = tuple([x.shape[axis] for axis in kept])
    factors = reshape(transpose(x, [*kept, *axes]), (*rows, size_along(x.shape, axes)))
    total = reduce("multiply", concatenate([broadcast_to(start, (*rows, 1)), factors], len(rows)), [len(rows)])
    return reshape(total, tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]))


def _reducer(ufunc: np.ufunc, dtype: DType) -> tuple[Callable[[Value, Axes], Value], Any]:
    """What reduces values of `dtype` by `ufunc`, and the number that it ignores."""
    if ufunc is np.logaddexp:
        return _log_sum_exp, -math.inf
    if dtype == BOOL and ufunc in (np.logical_xor, np.bitwise_xor):
        return _parity, False
    if ufunc in (np.fmax, np.fmin) and dtype.kind != "c":
        combine = "maximum" if ufunc is np.fmax else "minimum"
        ignored = math.nan if dtype.kind == "f" else extreme_identity(combine, dtype)
        return partial(_extreme_of_numbers, combine), ignored
    combine = combine_for(ufunc, dtype)
    return partial(reduce, combine), extreme_identity(combine, dtype) if ufunc.identity is None else ufunc.identity


@ufunc_method("reduce")
def reduce_by(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = _IDENTITY,
    where: Any = True,
) -> Tensor:
    x = as_tensor(array)
    axes = reduction_axes(x, axis)
    dtype = total_dtype(ufunc, x, dtype, out)
    reducer, ignored = _reducer(ufunc, widened(dtype))
    value = ew.cast(value_as(x, dtype), widened(dtype))
    if initial is None or (initial is _IDENTITY and ufunc.identity is None):
        name = ufunc.__name__
        if where is not True:
            raise ValueError(f"reduction operation '{name}' has no identity, so a where mask needs 'initial'")
        message = f"zero-size array to reduction operation {name} which has no identity"
        require_elements(size_along(value.shape, axes), message)
    value, mask = before_selection(value, axes) if where is True else (value, broadcast_to(as_mask(where), value.shape))
    if mask is not None:
        value = ew.where(mask, value, ignored)
    start = (
        None if initial is None or initial is _IDENTITY else ew.cast(value_as(as_operand(initial), dtype), value.dtype)
    )
    if ufunc is np.multiply and value.dtype.kind in "fc":
        order = x._layout.axis_order()
        total = _product(transpose(value, order), [at for at, axis in enumerate(order) if axis in axes], start)
        total = transpose(total, inverse_permutation(order))
    else:
        total = reducer(value, axes) if start is None else ew.primitive_for(ufunc)(reducer(value, axes), start)
    return reduced(x, ew.cast(total, dtype), axes, keepdims, out, where)


def _total(ufunc: np.ufunc) -> Callable[..., Tensor]:
    return lambda a, axis=None, *arguments, **keywords: reduce_by(ufunc, a, axis, *arguments, **keywords)


def _in_own_dtype(ufunc: np.ufunc) -> Callable[..., Tensor]:
    return lambda a, axis=None, *arguments, **keywords: reduce_by(ufunc, a, axis, None, *arguments, **keywords)


def _logical(ufunc: np.ufunc) -> Callable[..., Tensor]:
    def rule(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Tensor:
        return reduce_by(ufunc, a, axis, None, out, keepdims, where=where)

    return rule


sum_of = implements(np.sum, method="sum")(_total(np.add))
product_of = implements(np.prod, method="prod")(_total(np.multiply))
max_of = implements(np.max, np.amax, method="max")(_in_own_dtype(np.maximum))
min_of = implements(np.min, np.amin, method="min")(_in_own_dtype(np.minimum))
implements(np.any, method="any")(_logical(np.logical_or))
implements(np.all, method="all")(_logical(np.logical_and))
implements(np.nanmax)(_in_own_dtype(np.fmax))
implements(np.nanmin)(_in_own_dtype(np.fmin))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return np.subtract(max_of(a, axis, None, keepdims), min_of(a, axis, None, keepdims), out=out)


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Tensor:
    x = as_tensor(a).astype(BOOL, copy=False)
    axes = reduction_axes(x, axis)
    return reduce_by(np.add, x, axes, INDEX, None, keepdims)


def position_of_extreme(combine: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Tensor:
    x = as_tensor(a)
    if x._dtype.kind == "c":
        raise NoNativeRule
    axes = reduction_axes(x, axis if axis is None or type(axis) is int else one_axis(axis, x.ndim))
    if out is not None:
        check_cast(as_target(out)._dtype, INDEX, "safe")
    value = value_as(x, widened(x._dtype))
    count = size_along(value.shape, axes)
    require_elements(count, f"attempt to get arg{combine[:3]} of an empty sequence")
    is_along_rows = axes[-1:] == (x.ndim - 1,) and not order_like(value.shape, x._layout)
    if is_along_rows and not is_late(count) and hint(count) >= _LONG_ROW:
        first = apply(FIND_EXTREME[combine], (reshape(value, (*value.shape[: axes[0]], count)),))
    else:
        first = first_extreme(combine, value, axes)
    shape = tuple(
        [1 if axis in axes else size for axis, size in enumerate(value.shape) if keepdims or axis not in axes]
    )
    return deliver(reshape(first, shape), out)


implements(np.argmax, method="argmax")(partial(position_of_extreme, "maximum"))
implements(np.argmin, method="argmin")(partial(position_of_extreme, "minimum"))


def _scanned(ufunc: np.ufunc, value: Value, axis: int, dtype: DType) -> Value:
    combine = combine_for(ufunc, dtype)
    axis_last = (*range(axis), *range(axis + 1, value.ndim), axis)
    totals = scan(combine, transpose(ew.cast(ew.cast(value, dtype), widened(dtype)), axis_last))
    return ew.cast(transpose(totals, inverse_permutation(axis_last)), dtype)


@ufunc_method("accumulate")
def accumulate_by(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Tensor:
    x = as_tensor(array)
    if not x.ndim:
        raise TypeError("cannot accumulate on a scalar")
    axes = axes_of(axis, x.ndim)
    if len(axes) != 1:
        raise ValueError("accumulate does not allow multiple axes")
    totals = _scanned(ufunc, read(x), axes[0], total_dtype(ufunc, x, dtype, out))
    return deliver(totals, out, result_order(totals.shape, [x]))


def running_total(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Tensor:
    x = as_tensor(a)
    if axis is not None and x.ndim:
        return accumulate_by(ufunc, x, one_axis(axis, x.ndim), dtype, out)
    along = 0 if axis is None else one_axis(axis, 1)
    return deliver(_scanned(ufunc, flat(read(x)), along, total_dtype(ufunc, x, dtype, out)), out)


def _cumulative(
    ufunc: np.ufunc, x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> Tensor:
    if axis is None and as_tensor(x).ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    if not include_initial:
        return running_total(ufunc, x, axis, dtype, out)
    tensor = running_total(ufunc, x, axis, dtype)
    totals = read(tensor)
    along = 0 if axis is None else one_axis(axis, totals.ndim)
    start = full(replaced(totals.shape, along, 1), ufunc.identity, totals.dtype)
    return deliver(concatenate([start, totals], along), out, tensor._layout.axis_order())


implements(np.cumsum, method="cumsum")(partial(running_total, np.add))
implements(np.cumprod, method="cumprod")(partial(running_total, np.multiply))
implements(np.cumulative_sum)(partial(_cumulative, np.add))
implements(np.cumulative_prod)(partial(_cumulative, np.multiply))
