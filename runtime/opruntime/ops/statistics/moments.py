"""Means and variances, plain, weighted and ignoring NaN."""

import math
from functools import partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import (
    DType,
    as_mask,
    as_operand,
    as_target,
    axes_of,
    inexact,
    is_half,
    promoted,
    real_dtype,
    refuse,
    size_along,
    size_as,
    value_as,
    value_of,
    widened,
)
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.masks import before_selection
from opruntime.ops.statistics.reductions import Axes, reduced
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import same_shape, shape_error, shown
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, broadcast_to, reshape, transpose
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


class _Sample:
    """The elements that count towards a statistic along some axes."""

    def __init__(self, a: Any, axis: Any, dtype: Any, where: Any, skip_nan: bool, *, may_widen: bool = True) -> None:
        self.source = as_tensor(a)
        self.axes: Axes = axes_of(axis, self.source.ndim)
        self.dtype: DType = inexact(self.source._dtype) if dtype is None else np.dtype(dtype)
        self.value = value_as(self.source, widened(self.dtype))
        self.mask = None if where is True else broadcast_to(as_mask(where), self.value.shape)
        if self.mask is None and may_widen:
            self.value, self.mask = before_selection(self.value, self.axes)
        if skip_nan and self.source._dtype.kind in "fc":
            if self.dtype.kind not in "fc":
                raise TypeError("If a is inexact, then dtype must be inexact")
            self.source = self.source.copy("K")  # as NumPy does, whose result lies as that copy does
            present = ew.logical_not(ew.isnan(self.value))
            self.mask = present if self.mask is None else ew.logical_and(self.mask, present)

    def require_room_in(self, out: Any) -> None:
        """NumPy keeps the sum in `out` before it divides, so there it may wrap around or overflow."""
        dtype = self.dtype if out is None else as_target(out)._dtype
        if dtype != self.dtype and (dtype.kind in "biu" or is_half(dtype)):
            raise NoNativeRule

    def count(self, dtype: DType) -> Value:
        if self.mask is None:
            return size_as(size_along(self.value.shape, self.axes), dtype)
        return ew.cast(reduce("add", ew.cast(self.mask, INDEX), self.axes), dtype)

    def masked(self, value: Value) -> Value:
        return value if self.mask is None else ew.where(self.mask, value, 0)

    def mean(self) -> Value:
        dtype = inexact(self.value.dtype)
        return ew.divide(ew.cast(reduce("add", self.masked(self.value), self.axes), dtype), self.count(dtype))


def mean_of(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
    skip_nan: bool = False,
) -> Tensor:
    sample = _Sample(a, axis, dtype, where, skip_nan)
    sample.require_room_in(out)
    return reduced(sample.source, ew.cast(sample.mean(), sample.dtype), sample.axes, keepdims, out, where)


def squared_magnitude(x: Value) -> Value:
    return ew.cast(ew.multiply(x, ew.conjugate(x)), real_dtype(x.dtype)) if x.dtype.kind == "c" else ew.square(x)


def _spread(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: Any = None,
    root: bool = False,
    skip_nan: bool = False,
) -> Tensor:
    if correction is not None:
        if ddof != 0:
            raise ValueError("ddof and correction can't be provided simultaneously.")
        ddof = correction
    if mean is not None and not (skip_nan and as_tensor(a)._dtype.kind in "fc"):
        common = promoted(as_tensor(a), as_operand(mean))
        if common.kind in "biu":
            raise NoNativeRule  # NumPy subtracts and squares in integers, which wrap around
        a = as_tensor(a).astype(common, copy=False) if as_tensor(a)._dtype.kind in "fc" else a
    sample = _Sample(a, axis, dtype, where, skip_nan, may_widen=mean is None)
    sample.require_room_in(out)
    drops_imaginary = sample.source._dtype.kind == "c" and sample.dtype.kind != "c"
    if sample.dtype.kind in "biu" or drops_imaginary:
        raise NoNativeRule  # NumPy casts the mean to such a dtype, but not the elements
    centre = sample.mean() if mean is None else ew.cast(value_of(mean), inexact(sample.value.dtype))
    deviations = sample.masked(ew.subtract(ew.cast(sample.value, centre.dtype), centre))
    squares = reduce("add", squared_magnitude(deviations), sample.axes)
    freedom = sample.count(squares.dtype)
    if type(ddof) is not int or ddof:
        freedom = ew.maximum(ew.subtract(freedom, value_as(as_operand(ddof), squares.dtype)), 0)
        if skip_nan:
            freedom = ew.where(ew.equal(freedom, 0), math.nan, freedom)
    variance = ew.divide(squares, freedom)
    result = ew.cast(ew.root_of_squares(variance) if root else variance, real_dtype(sample.dtype))
    return reduced(sample.source, result, sample.axes, keepdims, out, where)


implements(np.mean, method="mean")(mean_of)
implements(np.var, method="var")(_spread)
implements(np.std, method="std")(partial(_spread, root=True))
implements(np.nanmean)(partial(mean_of, skip_nan=True))
implements(np.nanvar)(partial(_spread, skip_nan=True))
implements(np.nanstd)(partial(_spread, root=True, skip_nan=True))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    x = as_tensor(a)
    axes = axes_of(axis, x.ndim)
    if weights is None:
        sample = _Sample(x, axes, None, True, False)
        dtype, mean, scale = sample.dtype, sample.mean(), sample.count(sample.dtype)
    else:
        given = value_of(weights)
        dtype = np.result_type(inexact(x._dtype), given.dtype)
        value = value_as(x, widened(dtype))
        spread = _spread_weights(ew.cast(given, value.dtype), value, None if axis is None else axes)
        scale = reduce("add", spread, axes)
        refuse(ew.equal(scale, 0), "Weights sum to zero, can't be normalized", ZeroDivisionError)
        mean = ew.divide(reduce("add", ew.multiply(value, spread), axes), scale)
    parts = [mean, broadcast_to(scale, mean.shape)] if returned else [mean]
    results = [reduced(x, ew.cast(part, dtype), axes, keepdims) for part in parts]
    if results[0].ndim > 1 and (returned or weights is not None):
        operands = [x] if weights is None else [x, as_tensor(weights)]

        def in_numpy(place: int, a: Any, weights: Any = None) -> Any:
            return np.average(a, axes, weights, returned=True, keepdims=keepdims)[place]

        orders = [numpys_order(results[0].ndim, partial(in_numpy, place), *operands) for place in range(len(parts))]
        results = [wrap(read(result), order=order) for result, order in zip(results, orders, strict=True)]
    return tuple(results) if returned else results[0]


def _spread_weights(weights: Value, x: Value, axes: Axes | None) -> Value:
    """Weights that broadcast against `x`, from ones that have its shape or its sizes along `axes`."""
    if same_shape(weights.shape, x.shape):
        return weights
    if axes is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    if not same_shape(weights.shape, tuple([x.shape[axis] for axis in axes])):
        raise shape_error(f"average: weights of shape {shown(weights.shape)} do not fit {shown(x.shape)} along {axes}")
    ordered = transpose(weights, sorted(range(len(axes)), key=axes.__getitem__))
    return reshape(ordered, tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)]))
