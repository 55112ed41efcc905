"""Convolution and pooling over one to three spatial axes, on tensors shaped (batch, channels, *spatial).

`pads` has a (before, after) pair for each spatial axis. `name` is the op that errors speak of.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.sliding import Slide, Slides, named
from opruntime.ir.symbolic import Size, maximum, minimum
from opruntime.nn.arguments import Array, dtype_error, float_dtype, shaped, working
from opruntime.ops.operands import FLOAT32, value_as, value_of
from opruntime.ops.shape_arguments import fixed_int
from opruntime.primitives import elementwise as ew
from opruntime.primitives.convolution import conv, conv_transpose
from opruntime.primitives.dispatch import apply, decide, holds, shape_error, shown
from opruntime.primitives.pooling import MAX_POOL, MAX_POOL_INDICES, SUM_POOL
from opruntime.primitives.views import INDEX, iota, reshape, size_value
from opruntime.tracing.autocast import matmul_operands
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import Tensor, as_tensor, wrap

Numbers = Sequence[Any]
Pads = Sequence[tuple[Any, Any]]


def _slides(name: str, x: Value, window: Numbers, strides: Numbers, pads: Pads, dilations: Numbers) -> list[Slide]:
    rank = x.ndim - 2
    if not 1 <= rank <= 3:
        raise shape_error(f"{name}: needs a batch, channels and one to three spatial axes, not shape {shown(x.shape)}")
    columns = []
    for role, given in (("kernel size", window), ("stride", strides), ("dilation", dilations)):
        columns.append(tuple(map(fixed_int, given)))
        if len(given) != rank or min(columns[-1]) < 1:
            raise shape_error(f"{name}: the {role} must be {rank} positive integers, not {columns[-1]}")
    if len(pads) != rank:
        raise shape_error(f"{name}: the padding is for {len(pads)} axes, but the input has {rank} spatial ones")
    return [Slide(k, s, d, as_size(a), as_size(b)) for k, s, d, (a, b) in zip(*columns, pads, strict=True)]


def _fitting(name: str, x: Value, slides: Sequence[Slide]) -> Slides:
    """The slides as an attribute, once every axis is known to hold a window."""
    padded = tuple([size + slide.before + slide.after for size, slide in zip(x.shape[2:], slides, strict=True)])
    if any(holds(size, operator.lt, slide.reach) for size, slide in zip(padded, slides, strict=True)):
        reach = tuple([slide.reach for slide in slides])
        raise shape_error(f"{name}: the kernel spans {reach}, which is more than the padded input's {shown(padded)}")
    if any(holds(size, operator.eq, 0) for size in x.shape[1:]):
        raise shape_error(f"{name}: only the batch may be empty, but the input has shape {shown(x.shape)}")
    return _attribute(slides)


def _attribute(slides: Sequence[Slide]) -> Slides:
    return tuple([(*slide,) for slide in slides])


def _factors(name: str, x: Array, weight: Array, groups: int, dtype: np.dtype[Any]) -> tuple[Value, Value]:
    images, filters = (value_as(as_tensor(array), dtype) for array in (x, weight))
    if filters.ndim != images.ndim:
        raise shape_error(f"{name}: the weight must have {images.ndim} axes, not shape {shown(filters.shape)}")
    if groups < 1 or holds(filters.shape[0] % groups, operator.ne, 0):
        raise shape_error(f"{name}: groups={groups} must divide the first axis of the weight {shown(filters.shape)}")
    return matmul_operands(images, filters)


def _require_channels(name: str, x: Value, weight: Value, groups: int, channels: Size) -> None:
    if holds(x.shape[1], operator.ne, channels):
        problem = f"a weight of shape {shown(weight.shape)} with groups={groups} takes {shown((channels,))[0]} channels"
        raise shape_error(f"{name}: {problem}, but the input {shown(x.shape)} has {shown(x.shape)[1]}")


def convolve(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    strides: Numbers,
    pads: Pads,
    dilations: Numbers,
    groups: int = 1,
    name: str = "convolution",
) -> Tensor:
    """`weight` is shaped (outputs, inputs of a group, *window)."""
    dtype, groups = float_dtype(name, x, weight, bias), fixed_int(groups)
    images, filters = _factors(name, x, weight, groups, dtype)
    slides = _slides(name, images, [*map(decide, filters.shape[2:])], strides, pads, dilations)
    _require_channels(name, images, filters, groups, groups * filters.shape[1])
    addend = None if bias is None else shaped(name, "the bias", working(bias, dtype), filters.shape[:1])
    return wrap(ew.cast(conv(images, filters, _fitting(name, images, slides), groups, addend), dtype))


def convolve_transposed(
    x: Array,
    weight: Array,
    bias: Array = None,
    *,
    strides: Numbers,
    pads: Pads,
    dilations: Numbers,
    groups: int = 1,
    name: str = "transposed convolution",
) -> Tensor:
    """`weight` is shaped (inputs, outputs of a group, *window). `pads` crop the result, or if negative extend it."""
    dtype, groups = float_dtype(name, x, weight, bias), fixed_int(groups)
    images, filters = _factors(name, x, weight, groups, dtype)
    slides = _slides(name, images, [*map(decide, filters.shape[2:])], strides, pads, dilations)
    _require_channels(name, images, filters, groups, filters.shape[0])
    addend = None if bias is None else shaped(name, "the bias", working(bias, dtype), (groups * filters.shape[1],))
    pairs = zip(images.shape[2:], slides, strict=True)
    spatial = tuple([(size - 1) * slide.stride + slide.reach - slide.before - slide.after for size, slide in pairs])
    if any(holds(size, operator.lt, 1) for size in (*images.shape[1:], *spatial)):
        raise shape_error(f"{name}: an input of shape {shown(images.shape)} would give the sizes {shown(spatial)}")
    return wrap(ew.cast(conv_transpose(images, filters, _attribute(slides), groups, spatial, addend), dtype))


def _rounded_up(slide: Slide) -> Slide:
    """With room for a last window that hangs over the padding, unless that one would start in the padding."""
    return slide._replace(after=minimum(slide.after + slide.stride - 1, slide.reach - 1))


def _pooling_slides(name: str, x: Value, slides: list[Slide], ceil_mode: bool) -> Slides:
    return _fitting(name, x, [*map(_rounded_up, slides)] if ceil_mode else slides)


def _maxima(primitive: Any, name: str, x: Value, slides: list[Slide], ceil_mode: bool) -> Value:
    if x.dtype.kind == "c" or x.dtype == np.uint64:
        raise dtype_error(name, f"has no kernel for {x.dtype}")
    exact = x.dtype if x.dtype.kind == "f" else INDEX
    images = ew.cast(x, FLOAT32 if x.dtype.itemsize <= 2 else exact)
    return apply(primitive, (images,), _pooling_slides(name, x, slides, ceil_mode))


def max_pool(
    x: Array,
    window: Numbers,
    *,
    strides: Numbers,
    pads: Pads,
    dilations: Numbers,
    ceil_mode: bool = False,
    name: str = "max pooling",
) -> Tensor:
    images = value_of(x)
    slides = _slides(name, images, window, strides, pads, dilations)
    return wrap(ew.cast(_maxima(MAX_POOL, name, images, slides, ceil_mode), images.dtype))


def max_pool_indices(
    x: Array,
    window: Numbers,
    *,
    strides: Numbers,
    pads: Pads,
    dilations: Numbers,
    ceil_mode: bool = False,
    name: str = "max pooling",
) -> Tensor:
    """Where each maximum lies in its channel, counted in row-major order."""
    images = value_of(x)
    slides = _slides(name, images, window, strides, pads, dilations)
    return wrap(_maxima(MAX_POOL_INDICES, name, images, slides, ceil_mode))


def average_pool(
    x: Array,
    window: Numbers,
    *,
    strides: Numbers,
    pads: Pads,
    dilations: Numbers,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    divisor: Any = None,
    name: str = "average pooling",
) -> Tensor:
    dtype = float_dtype(name, x)
    images = working(x, dtype)
    slides = _slides(name, images, window, strides, pads, dilations)
    attribute = _pooling_slides(name, images, slides, ceil_mode)
    sums = apply(SUM_POOL, (images,), attribute)
    if divisor is not None:
        return wrap(ew.cast(ew.divide(sums, working(divisor, dtype)), dtype))
    counts = []
    for axis, (slide, used) in enumerate(zip(slides, named(attribute), strict=True), 2):
        size = images.shape[axis]
        low, high = (-slide.before, size + slide.after) if count_include_pad else (0, size)
        count = _taps_between(used, size, low, high)
        counts.append(count if isinstance(count, int) else reshape(count, count.shape + (1,) * (sums.ndim - 1 - axis)))
    whole_axes = math.prod([count for count in counts if isinstance(count, int)])
    terms = reduce(ew.multiply, [count for count in counts if not isinstance(count, int)], size_value(whole_axes))
    return wrap(ew.cast(ew.divide(sums, ew.cast(terms, sums.dtype)), dtype))


def _taps_between(slide: Slide, size: Size, low: Size, high: Size) -> Value | int:
    """How many taps of each window lie in [low, high), or one number if all of them do."""
    if low == -slide.before and maximum(high, size + slide.after) == high:
        return slide.taps
    starts = ew.subtract(ew.multiply(iota(slide.windows_in(size)), slide.stride), size_value(slide.before))

    def taps_before(bound: Size) -> Value:
        count = ew.floor_divide(ew.subtract(size_value(bound + slide.dilation - 1), starts), slide.dilation)
        return ew.minimum(ew.maximum(count, 0), slide.taps)

    return ew.subtract(taps_before(high), taps_before(low))
