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


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return ew.divide(reduce("add", x, axes), size_as(size_along(x.shape, axes), x.dtype))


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
    axes = range(x.ndim - len(shape), x.ndim)
    deviations = ew.subtract(x, _mean(x, axes))
    result = ew.multiply(deviations, _inverse_deviation(_mean(ew.square(deviations), axes), eps))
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
        x, mean, variance = _batch_statistics(x, running_mean, running_var, momentum)
    elif mean is None or variance is None:
        raise shape_error(f"{name}: needs running_mean and running_var unless training=True")
    else:
        mean, variance = stopped(mean), stopped(variance)
    # As one scale and one shift, which a convolution with constant weights can take in.
    scale = _inverse_deviation(variance, eps)
    scale = scale if gain is None else ew.multiply(scale, gain)
    offset = ew.subtract(0 if shift is None else shift, ew.multiply(mean, scale))
    return ew.cast(ew.add(ew.multiply(x, scale), offset), dtype)


def _batch_statistics(x: Value, running_mean: Array, running_var: Array, momentum: Any) -> tuple[Value, Value, Value]:
    """`x` less a first estimate of its mean, and the mean and variance of that. The running statistics are updated.

    The estimate needs no gradient, so the backward pass reads the images twice and not three times.
    """
    axes = [0, *range(2, x.ndim)]
    count = size_along(x.shape, axes)
    if holds(count, operator.eq, 1):
        raise shape_error(f"batch_norm: training needs more than one value in each channel, not shape {shown(x.shape)}")
    estimate = _mean(stopped(x), axes)
    centred = ew.subtract(x, estimate)
    mean = _mean(centred, axes)
    variance = ew.clip_below(ew.subtract(_mean(ew.square(centred), axes), ew.square(mean)), 0)
    if running_mean is not None and holds(count, operator.gt, 0):
        for running in (running_mean, running_var):
            if not (is_tensor(running) or is_array(running)) or running.dtype.kind in "biuc":
                raise dtype_error("batch_norm", "the running statistics must be floating-point arrays, to be updated")
        unbiased = ew.multiply(stopped(variance), ew.divide(size_as(count, x.dtype), size_as(count - 1, x.dtype)))
        _move_towards(running_mean, ew.add(estimate, stopped(mean)), momentum)
        _move_towards(running_var, unbiased, momentum)
    return centred, mean, variance


def _move_towards(running: Array, latest: Value, momentum: Any) -> None:
    old, share = stopped(working(running, running.dtype)), working(momentum, running.dtype)
    new = ew.cast(reshape(latest, old.shape), old.dtype)
    write(as_tensor(running), ew.add(ew.multiply(old, ew.subtract(1, share)), ew.multiply(new, share)))
