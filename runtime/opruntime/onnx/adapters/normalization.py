"""Softmax and the normalisation layers."""

from collections.abc import Callable

import numpy as np

from opruntime import nn
from opruntime.nn.resampling import laid_along
from opruntime.onnx.adapters.common import Array, DType, axes_in, axis_in, log_of_sum, wide
from opruntime.onnx.adapters.reductions import hardmax
from opruntime.onnx.adapters.shaping import flatten
from opruntime.onnx.registry import register
from opruntime.transforms.gradients import stop_gradient


@register("Softmax", since=13)
def softmax(x: Array, *, axis: int) -> Array:
    return nn.softmax(x, axis)


@register("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = wide(x) - stop_gradient(np.max(x, axis, keepdims=True, initial=-np.inf))
    return (shifted - log_of_sum(np.exp(shifted), (axis,))).astype(x.dtype)


def _over_trailing_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Before opset 13, `axis` is the first of those that are taken together."""

    def adapter(x: Array, *, axis: int) -> Array:
        is_last = axis_in(axis, x.ndim) == x.ndim - 1
        return function(x, axis=-1) if is_last else function(flatten(x, axis=axis), axis=-1).reshape(x.shape)

    return adapter


register("Softmax")(_over_trailing_axes(softmax))
register("LogSoftmax")(_over_trailing_axes(log_softmax))
register("Hardmax")(_over_trailing_axes(hardmax))


def _per_channel(line: Array, x: Array) -> Array:
    return laid_along(wide(line), 1, x.ndim)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    mean = np.mean(x, axes, keepdims=True)
    return mean, np.mean(np.square(x - mean), axes, keepdims=True)


@register("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int, epsilon: float, stash_type: DType, output_count: int
) -> tuple[Array, ...]:
    shape = x.shape[axis_in(axis, x.ndim) :]
    if output_count == 1 and all(weight is None or weight.shape == shape for weight in (scale, bias)):
        return (nn.layer_norm(x, shape, scale, bias, epsilon),)
    mean, variance = _moments(wide(x), tuple(range(-len(shape), 0)))
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    y = ((x - mean) * inverse_deviation).astype(x.dtype) * scale
    return y if bias is None else y + bias, mean.astype(stash_type), inverse_deviation.astype(stash_type)


@register("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    mean, variance = _moments(wide(x), tuple(range(2, x.ndim)))
    return ((x - mean) * (_per_channel(scale, x) / np.sqrt(variance + epsilon)) + _per_channel(bias, x)).astype(x.dtype)


@register("MeanVarianceNormalization")
def mean_variance_norm(x: Array, *, axes: list[int]) -> Array:
    """ONNX's function for it has float32 constants, and a variance that cancels."""
    mean, variance = _moments(wide(x), tuple(axes_in(axes, x.ndim)))
    return ((x - mean) / (np.sqrt(variance) + 1e-9)).astype(x.dtype)


@register("BatchNormalization", training=True)
def batch_norm_in_training(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float, momentum: float,
    training_mode: int = 1,
) -> tuple[Array, ...]:  # fmt: skip
    """It updates the running `mean` and `variance` in place."""
    batch_mean, batch_variance = _moments(wide(x), (0, *range(2, x.ndim)))
    y = (x - batch_mean) * (_per_channel(scale, x) / np.sqrt(batch_variance + epsilon)) + _per_channel(bias, x)
    found = [moment.ravel().astype(mean.dtype) for moment in (batch_mean, batch_variance)]
    for running, moment in zip((mean, variance), found, strict=True):
        running[...] = stop_gradient(running * momentum + moment * (1 - momentum))
    return y.astype(x.dtype), mean, variance, *found


@register("BatchNormalization", training=False)
def batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, *, epsilon: float, momentum: float,
    training_mode: int = 0, output_count: int,
) -> Array:  # fmt: skip
    """With constant weights it is one multiplication and one addition, which a convolution before it absorbs."""
    if training_mode or output_count > 1:
        return batch_norm_in_training(x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum)
    factor = wide(scale) / np.sqrt(wide(variance) + epsilon)
    return (x * _per_channel(factor, x) + _per_channel(bias - mean * factor, x)).astype(x.dtype)


@register("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = np.linalg.vector_norm(wide(x), axis=axis, keepdims=True, ord=p)
    return (x / np.where(norm == 0, 1, norm)).astype(x.dtype)


@register("LRN")
def local_response_norm(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    squares = np.pad(np.square(wide(x)), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    sums = np.lib.stride_tricks.sliding_window_view(squares, size, axis=1).sum(-1)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)
