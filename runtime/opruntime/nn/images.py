"""Convolution and pooling of images shaped (batch, channels, height, width), or one such without its batch axis."""

from collections.abc import Callable
from typing import Any

from opruntime.ir.graph import Value
from opruntime.nn import sliding
from opruntime.nn.arguments import Array, layer
from opruntime.ops.shape_arguments import fixed_int, listed
from opruntime.primitives.dispatch import shape_error, shown
from opruntime.primitives.views import reshape
from opruntime.tracing.tensor import Tensor, as_tensor, read


def _pair(name: str, role: str, given: Any) -> tuple[int, ...]:
    numbers = tuple(map(fixed_int, listed(given)))
    if len(numbers) not in (1, 2):
        raise shape_error(f"{name}: {role} must be one integer or two, not {numbers}")
    return numbers * (2 // len(numbers))


def _pads(name: str, padding: Any) -> list[tuple[int, int]]:
    widths = _pair(name, "padding", padding)
    if min(widths) < 0:
        raise shape_error(f"{name}: padding must not be negative, but it is {widths}")
    return [(width, width) for width in widths]


def _on_batch(function: Callable[..., Tensor], input: Array, *arguments: Any, name: str, **options: Any) -> Value:
    x = as_tensor(input)
    if x.ndim not in (3, 4):
        raise shape_error(f"{name}: the input must be shaped (N, C, H, W) or (C, H, W), not {shown(read(x).shape)}")
    result = read(function(x if x.ndim == 4 else x[None], *arguments, name=name, **options))
    return result if x.ndim == 4 else reshape(result, result.shape[1:])


@layer
def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """`weight` is shaped (outputs, inputs / groups, height, width). `padding` may also be "valid" or "same"."""
    name, filters = "conv2d", as_tensor(weight)
    if filters.ndim != 4:
        raise shape_error(f"{name}: the weight must have 4 axes, not shape {shown(read(filters).shape)}")
    strides, dilations = _pair(name, "stride", stride), _pair(name, "dilation", dilation)
    if not isinstance(padding, str):
        pads = _pads(name, padding)
    elif padding == "valid":
        pads = _pads(name, 0)
    elif padding != "same":
        raise shape_error(f"{name}: padding must be 'valid', 'same' or integers, not {padding!r}")
    elif strides != (1, 1):
        raise shape_error(f"{name}: padding='same' needs a stride of 1, not {strides}")
    else:
        totals = [(fixed_int(taps) - 1) * spacing for taps, spacing in zip(filters.shape[2:], dilations, strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return _on_batch(sliding.convolve, input, filters, bias, name=name, **options)


def _pooling(name: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> dict[str, Any]:
    window, pads = _pair(name, "kernel_size", kernel_size), _pads(name, padding)
    if any(0 < taps < 2 * width for taps, (width, _) in zip(window, pads, strict=True)):
        raise shape_error(f"{name}: padding must be at most half the kernel size {window}, not {padding}")
    strides = window if stride is None or not listed(stride) else _pair(name, "stride", stride)
    options = {"window": window, "strides": strides, "pads": pads, "dilations": _pair(name, "dilation", dilation)}
    return options | {"ceil_mode": bool(ceil_mode), "name": name}


@layer
def max_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Array:
    """The maximum of each window. With `return_indices`, also its row-major place in its channel."""
    options = _pooling("max_pool2d", kernel_size, stride, padding, dilation, ceil_mode)
    maxima = _on_batch(sliding.max_pool, input, **options)
    return (maxima, _on_batch(sliding.max_pool_indices, input, **options)) if return_indices else maxima


@layer
def avg_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """The mean of each window, or its sum over `divisor_override`."""
    if divisor_override is not None and divisor_override == 0:
        raise shape_error("avg_pool2d: divisor_override must not be 0")
    options = _pooling("avg_pool2d", kernel_size, stride, padding, 1, ceil_mode)
    return _on_batch(
        sliding.average_pool, input, count_include_pad=count_include_pad, divisor=divisor_override, **options
    )
