"""Normalisation layers. They are fused loops, so they run in whatever layout their input has."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape
from opruntime.nn.arguments import Array, dtype_error, float_dtype, layer, shaped, stopped, working
from opruntime.ops.operands import size_along, size_as, widened
from opruntime.ops.shape_arguments import fixed_int, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import reshape
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, write


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return ew.divide(reduce("add", x, axes), size_as(size_along(x.shape, axes), x.dtype))


def _inverse_deviation(variance: Value, eps: Any) -> Value:
    return ew.divide(1, ew.sqrt(ew.add(variance, working(eps, variance.dtype))))


def _normalized_shape(name: str, given: Any) -> Shape:
    if (is_array(given) or is_tensor(given)) and given.dtype.kind not in "iu":
        raise dtype_error(name, "the second argument is normalized_shape, such as x.shape[-1:], and the weight follows")
    return sizes_of(given)


def _last_axes(name: str, x: Value, shape: Shape) -> range:
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise shape_error(f"{name}: the input's shape {shown(x.shape)} does not end in normalized_shape {shown(shape)}")
    return range(x.ndim - len(shape), x.ndim)


def _standardised(x: Value, axes: Sequence[int], eps: Any) -> Value:
    deviations = ew.subtract(x, _mean(x, axes))
    return ew.multiply(deviations, _inverse_deviation(_mean(ew.square(deviations), axes), eps))


def _affine(name: str, x: Value, weight: Array, bias: Array, shape: Shape, broadcast_shape: Shape) -> Value:
    for role, array, combine in (("weight", weight, ew.multiply), ("bias", bias, ew.add)):
        if array is not None:
            x = combine(x, reshape(shaped(name, role, working(array, x.dtype), shape), broadcast_shape))
    return x


@layer
def layer_norm(
    input: Array, normalized_shape: Any, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """Normalises over the last axes, whose sizes are `normalized_shape`."""
    name, dtype = "layer_norm", float_dtype("layer_norm", input, weight, bias)
    shape = _normalized_shape(name, normalized_shape)
    x = working(input, dtype)
    result = _standardised(x, _last_axes(name, x, shape), eps)
    return ew.cast(_affine(name, result, weight, bias, shape, shape), dtype)


@layer
def rms_norm(input: Array, normalized_shape: Any, weight: Array = None, eps: float | None = None) -> Array:
    """Divides by the root mean square over the last axes. `eps` is by default that of the dtype it is computed in."""
    name, dtype = "rms_norm", float_dtype("rms_norm", input, weight)
    shape = _normalized_shape(name, normalized_shape)
    x, eps = working(input, dtype), float(np.finfo(widened(dtype)).eps) if eps is None else eps
    result = ew.multiply(x, _inverse_deviation(_mean(ew.square(x), _last_axes(name, x, shape)), eps))
    return ew.cast(_affine(name, result, weight, None, shape, shape), dtype)


@layer
def group_norm(input: Array, num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """Normalises each sample over each of `num_groups` runs of its channels (axis 1), with the axes that follow."""
    name, dtype, groups = "group_norm", float_dtype("group_norm", input, weight, bias), fixed_int(num_groups)
    x = working(input, dtype)
    if x.ndim < 2 or groups < 1 or holds(x.shape[1] % groups, operator.ne, 0):
        raise shape_error(f"{name}: num_groups={groups} must divide axis 1 of the input {shown(x.shape)}")
    grouped = reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    result = reshape(_standardised(grouped, range(2, grouped.ndim), eps), x.shape)
    return ew.cast(_affine(name, result, weight, bias, x.shape[1:2], x.shape[1:2] + (1,) * (x.ndim - 2)), dtype)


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
