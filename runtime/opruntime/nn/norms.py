"""Batch and layer normalisation. They are fused loops, so they run in whatever layout their input has."""

import operator
from collections.abc import Sequence
from typing import Any

from opruntime.ir.graph import Value
from opruntime.nn.arguments import Array, dtype_error, float_dtype, layer, shaped, stopped, working
from opruntime.ops.operands import size_along, size_as
from opruntime.ops.shape_arguments import sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import reshape
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, write


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the deviations from it, and the biased variance."""
    count = size_as(size_along(x.shape, axes), x.dtype)
    mean = ew.divide(reduce("add", x, axes), count)
    deviations = ew.subtract(x, mean)
    return mean, deviations, ew.divide(reduce("add", ew.square(deviations), axes), count)


def _inverse_deviation(variance: Value, eps: Any) -> Value:
    return ew.divide(1, ew.sqrt(ew.add(variance, working(eps, variance.dtype))))


@layer
def layer_norm(
    input: Array, normalized_shape: Any, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """Normalises over the last axes, whose sizes are `normalized_shape`."""
    name, dtype, shape = "layer_norm", float_dtype("layer_norm", input, weight, bias), sizes_of(normalized_shape)
    x = working(input, dtype)
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise shape_error(f"{name}: the input's shape {shown(x.shape)} does not end in normalized_shape {shown(shape)}")
    _, deviations, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    result = ew.multiply(deviations, _inverse_deviation(variance, eps))
    if weight is not None:
        result = ew.multiply(result, shaped(name, "weight", working(weight, dtype), shape))
    if bias is not None:
        result = ew.add(result, shaped(name, "bias", working(bias, dtype), shape))
    return ew.cast(result, dtype)


@layer
def batch_norm(
    input: Array,
    running_mean: Array,
    running_var: Array,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel (axis 1) by the running statistics.

    In `training` it uses the batch's own, and moves the running ones, which may then be None, towards them in place.
    """
    name, dtype = "batch_norm", float_dtype("batch_norm", input, weight, bias)
    x = working(input, dtype)
    if x.ndim < 2:
        raise shape_error(f"{name}: the input must be shaped (N, C, ...), not {shown(x.shape)}")

    def per_channel(role: str, array: Array) -> Value | None:
        if array is None:
            return None
        return reshape(shaped(name, role, working(array, dtype), x.shape[1:2]), (1, x.shape[1]) + (1,) * (x.ndim - 2))

    gain, shift = per_channel("weight", weight), per_channel("bias", bias)
    mean, variance = per_channel("running_mean", running_mean), per_channel("running_var", running_var)
    if (mean is None) != (variance is None):
        raise shape_error(f"{name}: give both running_mean and running_var, or neither")
    if training:
        x, variance = _centred_on_batch(x, running_mean, running_var, momentum)
    elif mean is None or variance is None:
        raise shape_error(f"{name}: needs running_mean and running_var unless training=True")
    else:
        variance = stopped(variance)
    scale = _inverse_deviation(variance, eps)
    scale = scale if gain is None else ew.multiply(scale, gain)
    if not training:  # as one scale and one shift, which a convolution with constant weights can take in
        assert mean is not None
        shift = ew.subtract(0 if shift is None else shift, ew.multiply(stopped(mean), scale))
    result = ew.multiply(x, scale)
    return ew.cast(result if shift is None else ew.add(result, shift), dtype)


def _centred_on_batch(x: Value, running_mean: Array, running_var: Array, momentum: Any) -> tuple[Value, Value]:
    """The deviations from the batch's mean, and its variance. The running statistics are updated."""
    axes = [0, *range(2, x.ndim)]
    count = size_along(x.shape, axes)
    if holds(count, operator.eq, 1):
        raise shape_error(f"batch_norm: training needs more than one value in each channel, not shape {shown(x.shape)}")
    mean, deviations, variance = _moments(x, axes)
    if running_mean is not None and holds(count, operator.gt, 0):
        for running in (running_mean, running_var):
            if not (is_tensor(running) or is_array(running)) or running.dtype.kind in "biuc":
                raise dtype_error("batch_norm", "the running statistics must be floating-point arrays, to be updated")
        unbiased = ew.multiply(stopped(variance), ew.divide(size_as(count, x.dtype), size_as(count - 1, x.dtype)))
        _move_towards(running_mean, stopped(mean), momentum)
        _move_towards(running_var, unbiased, momentum)
    return deviations, variance


def _move_towards(running: Array, latest: Value, momentum: Any) -> None:
    old, share = stopped(working(running, running.dtype)), working(momentum, running.dtype)
    new = ew.cast(reshape(latest, old.shape), old.dtype)
    write(as_tensor(running), ew.add(ew.multiply(old, ew.subtract(1, share)), ew.multiply(new, share)))
