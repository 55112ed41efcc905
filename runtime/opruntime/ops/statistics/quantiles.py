"""Medians, quantiles and percentiles, read from sorted rows."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.algebra.contraction import regrouped
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import (
    FLOAT64,
    WEAK,
    DType,
    as_operand,
    axes_of,
    deliver,
    inexact,
    kind_of,
    refuse,
    size_along,
    value_as,
    widened,
)
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.masks import flat
from opruntime.ops.shape_arguments import replaced
from opruntime.primitives.dispatch import holds
from opruntime.primitives.views import INDEX, concatenate, full, transpose
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

# Hyndman and Fan's alpha and beta for each method that interpolates.
_PLOTTING_POSITIONS = {
    "linear": (1, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_LEAST_THAT_NANMEDIAN_LOOPS_OVER = 600  # NumPy then takes one row at a time, and its result is row-major


class _SortedRows:
    """An array with the reduced axes as one last axis, in order. Positions along it have one axis, their last."""

    def __init__(self, x: Tensor, axis: Any, dtype: DType, skip_nan: bool) -> None:
        self.shape, self.axes = x._layout.shape, axes_of(axis, x.ndim)
        others = [axis for axis in range(x.ndim) if axis not in self.axes]
        size = size_along(self.shape, self.axes)
        self.kept = tuple([self.shape[axis] for axis in others])
        rows = regrouped(transpose(value_as(x, dtype), (*others, *self.axes)), (*self.kept, size))
        self.dtype = dtype
        self.count: Any = as_tensor(wrapped(size))
        self.spoilt = None
        if dtype.kind == "f":
            missing: Any = np.isnan(wrap(rows))
            if skip_nan:
                self.count = self.count - missing.sum(-1, keepdims=True)
            else:
                self.spoilt = missing.any(-1, keepdims=True)
            if is_late(size) or holds(size, operator.eq, 0):  # the answer for no elements is NaN
                rows = concatenate([rows, full(replaced(rows.shape, len(others), 1), math.nan, dtype)], len(others))
        self.ordered: Any = np.sort(wrap(rows))

    def at(self, position: Any) -> Any:
        index: Any = np.maximum(np.minimum(position.astype(INDEX), self.count - 1), 0)
        return self.ordered[..., index] if index.ndim == 1 else np.take_along_axis(self.ordered, index, -1)

    def result(self, found: Any, leading: tuple[Any, ...], dtype: DType, keepdims: Any) -> Value:
        if self.spoilt is not None:
            found = np.where(self.spoilt, math.nan, found)
        value = transpose(value_as(found, dtype), (len(self.kept), *range(len(self.kept))))
        ones = tuple([1 if axis in self.axes else size for axis, size in enumerate(self.shape)])
        return regrouped(value, leading + (ones if keepdims else self.kept))


def _real_tensor(a: Any) -> Tensor:
    x = as_tensor(a)
    if x._dtype.kind not in "iuf":
        raise NoNativeRule
    return x


def _median(
    skip_nan: bool, a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: Any = False
) -> Tensor:
    x = _real_tensor(a)
    rows = _SortedRows(x, axis, widened(inexact(x._dtype)), skip_nan)
    count = rows.count if rows.count.ndim else rows.count[None]
    low, high = rows.at((count - 1) // 2), rows.at(count // 2)
    result = rows.result(np.where(count % 2 == 1, low, (low + high) / 2), (), inexact(x._dtype), keepdims)
    if x._layout.is_row_major():  # asking NumPy would import numpy.ma, which is slow
        return deliver(result, out)
    in_numpy = partial(np.nanmedian if skip_nan else np.median, axis=rows.axes, keepdims=keepdims)
    order = numpys_order(result.ndim, in_numpy, x)
    if order and skip_nan and holds(size_along(rows.shape, rows.axes), operator.ge, _LEAST_THAT_NANMEDIAN_LOOPS_OVER):
        order = None
    return deliver(result, out, order)


def _interpolated(rows: _SortedRows, fraction: Any, method: str) -> Any:
    last = rows.count - 1
    position = fraction * last
    if method in _ROUNDINGS:
        return rows.at(_ROUNDINGS[method](position))
    if method == "midpoint":
        position = (np.floor(position) + np.ceil(position)) / 2
    elif method != "linear":
        alpha, beta = _PLOTTING_POSITIONS[method]
        position = fraction * (rows.count + (1 - alpha - beta)) + (alpha - 1)
    below = np.floor(position)
    low, high, weight = rows.at(below), rows.at(below + 1), (position - below).astype(rows.dtype)
    step = high - low
    return np.where(weight < 0.5, low + step * weight, high - step * (1 - weight))  # exact at both ends


def _quantile_rule(function: Callable[..., Any], whole: int, skip_nan: bool) -> Callable[..., Tensor]:
    def rule(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: Any = False,
        **options: Any,
    ) -> Tensor:
        x, q = _real_tensor(a), as_operand(q)
        if any(option is not None for option in options.values()):
            raise NoNativeRule
        if method not in (*_PLOTTING_POSITIONS, *_ROUNDINGS, "midpoint"):
            raise NoNativeRule
        like_q = q.__class__() if type(q) in WEAK else np.zeros((1,) * q.ndim, q._dtype)
        dtype = function(np.zeros(1, x._dtype), like_q, method=method).dtype  # the rule differs between releases
        if method == "linear" and whole == 1 and np.dtype(kind_of(q)).kind in "biu":
            method = "lower"  # the least or the greatest element, which must not pass through floats
        asked = value_as(q, FLOAT64)
        fraction = wrap(flat(asked)) / whole
        noun = "Quantiles" if whole == 1 else "Percentiles"
        refuse(read(~((fraction >= 0) & (fraction <= 1))), f"{noun} must be in the range [0, {whole}]")
        rows = _SortedRows(x, axis, x._dtype if method in _ROUNDINGS else widened(inexact(dtype)), skip_nan)
        if not skip_nan:
            refuse(read(rows.count == 0), f"{function.__name__}: there are no elements along the axis", IndexError)
        result = rows.result(_interpolated(rows, fraction, method), asked.shape, dtype, keepdims)
        in_numpy = partial(function, axis=None if axis is None else rows.axes, keepdims=keepdims)
        return deliver(result, out, numpys_order(result.ndim, in_numpy, x, wrap(asked)))

    return rule


implements(np.median)(partial(_median, False))
implements(np.nanmedian)(partial(_median, True))
implements(np.quantile)(_quantile_rule(np.quantile, 1, False))
implements(np.percentile)(_quantile_rule(np.percentile, 100, False))
implements(np.nanquantile)(_quantile_rule(np.nanquantile, 1, True))
implements(np.nanpercentile)(_quantile_rule(np.nanpercentile, 100, True))
