"""Convolution and pooling of arrays shaped (batch, channels, *spatial), or one such without its batch axis."""

from collections.abc import Callable
from typing import Any

from opruntime.ir.graph import Value
from opruntime.nn import sliding
from opruntime.nn.arguments import Array, layer
from opruntime.ops.shape_arguments import fixed_int, listed
from opruntime.primitives.dispatch import shape_error, shown
from opruntime.primitives.views import reshape
from opruntime.tracing.tensor import Tensor, as_tensor, read


def _per_axis(name: str, role: str, given: Any, rank: int = 2) -> tuple[int, ...]:
    numbers = tuple(map(fixed_int, listed(given)))
    if len(numbers) not in (1, rank):
        raise shape_error(f"{name}: {role} must be one integer{' or two' * (rank - 1)}, not {numbers}")
    return numbers * (rank // len(numbers))


def _pads(name: str, padding: Any, rank: int = 2) -> list[tuple[int, int]]:
    widths = _per_axis(name, "padding", padding, rank)
    if min(widths) < 0:
        raise shape_error(f"{name}: padding must not be negative, but it is {widths}")
    return [(width, width) for width in widths]


def _on_batch(function: Callable[..., Tensor], input: Array, *arguments: Any, name: str, **options: Any) -> Value:
    x, rank = as_tensor(input), len(options["strides"])
    if x.ndim - rank not in (1, 2):
        axes = "H, W" if rank == 2 else "L"
        raise shape_error(f"{name}: the input must be shaped (N, C, {axes}) or (C, {axes}), not {shown(read(x).shape)}")
    has_batch = x.ndim == rank + 2
    result = read(function(x if has_batch else x[None], *arguments, name=name, **options))
    return result if has_batch else reshape(result, result.shape[1:])


def _convolved(
    rank: int, input: Array, weight: Array, bias: Array, stride: Any, padding: Any, dilation: Any, groups: int
) -> Value:
    name, filters = f"conv{rank}d", as_tensor(weight)
    if filters.ndim != rank + 2:
        raise shape_error(f"{name}: the weight must have {rank + 2} axes, not shape {shown(read(filters).shape)}")
    strides, dilations = _per_axis(name, "stride", stride, rank), _per_axis(name, "dilation", dilation, rank)
    if not isinstance(padding, str):
        pads = _pads(name, padding, rank)
    elif padding == "valid":
        pads = _pads(name, 0, rank)
    elif padding != "same":
        raise shape_error(f"{name}: padding must be 'valid', 'same' or integers, not {padding!r}")
    elif set(strides) != {1}:
        raise shape_error(f"{name}: padding='same' needs a stride of 1, not {strides}")
    else:
        totals = [(fixed_int(taps) - 1) * spacing for taps, spacing in zip(filters.shape[2:], dilations, strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return _on_batch(sliding.convolve, input, filters, bias, name=name, **options)


@layer
def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """`weight` is shaped (outputs, inputs / groups, length). `padding` may also be "valid" or "same"."""
    return _convolved(1, input, weight, bias, stride, padding, dilation, groups)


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
    return _convolved(2, input, weight, bias, stride, padding, dilation, groups)


@layer
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Array:
    """The gradient of `conv2d` for its input. `weight` is shaped (inputs, outputs / groups, height, width)."""
    name = "conv_transpose2d"
    strides, dilations = _per_axis(name, "stride", stride), _per_axis(name, "dilation", dilation)
    extras = _per_axis(name, "output_padding", output_padding)
    if not all(0 <= extra < max(limits) for extra, *limits in zip(extras, strides, dilations, strict=True)):
        raise shape_error(f"{name}: output_padding must be at least 0 and less than the stride or dilation: {extras}")
    pads = [(before, after - extra) for (before, after), extra in zip(_pads(name, padding), extras, strict=True)]
    options = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    return _on_batch(sliding.convolve_transposed, input, weight, bias, name=name, **options)


def _pooling(name: str, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> dict[str, Any]:
    window, pads = _per_axis(name, "kernel_size", kernel_size), _pads(name, padding)
    if any(0 < taps < 2 * width for taps, (width, _) in zip(window, pads, strict=True)):
        raise shape_error(f"{name}: padding must be at most half the kernel size {window}, not {padding}")
    strides = window if stride is None or not listed(stride) else _per_axis(name, "stride", stride)
    options = {"window": window, "strides": strides, "pads": pads, "dilations": _per_axis(name, "dilation", dilation)}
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
