"""Writers of convolution and pooling.

ONNX's own ops serve where they and ONNX Runtime's kernels fit. The rest, float64 and most gradients among them,
go through the windows' patches.
"""

import math

import numpy as np

from opruntime.ir.graph import Node
from opruntime.ir.sliding import Slides, named, window_counts
from opruntime.ir.symbolic import Shape, Size, product
from opruntime.onnx.exporting.formulas import isnan
from opruntime.onnx.exporting.terms import FLOAT32, INT64, Term
from opruntime.onnx.exporting.translation import Translator, writes
from opruntime.onnx.exporting.views import broadcast, padded
from opruntime.primitives import convolution, pooling


class _Patches:
    """Between images and their patches, shaped (batch, channels, taps, windows)."""

    def __init__(self, out: Translator, image: Shape, slides: Slides) -> None:
        self.out, self.image, self.area = out, image, product(image[2:])
        self.taps, self.counts = product(slide.taps for slide in named(slides)), window_counts(slides, image)
        self.windows = product(self.counts)
        rank = len(slides)
        places, is_inside = out.integers(0), out.constant(True)
        for axis, (slide, size, count) in enumerate(zip(named(slides), image[2:], self.counts, strict=True)):
            taps = np.arange(slide.taps).reshape(-1, *[1] * (2 * rank - axis - 1)) * slide.dilation
            starts = out.count_to(count).op("Reshape", [-1, *[1] * (rank - axis - 1)]) * slide.stride
            line = starts - out.scalar(slide.before) + out.integers(taps)
            places, is_inside = places * out.scalar(size) + line, is_inside & (line >= 0) & (line < out.scalar(size))
        # Padding reads and writes a spare element that follows each channel.
        self.places = self.shaped(is_inside.choose(places, out.scalar(self.area)), self.taps, self.windows)

    def shaped(self, x: Term, *sizes: Size) -> Term:
        return x.op("Reshape", self.out.shape(sizes), allowzero=1)

    def of(self, x: Term, fill: float = 0) -> Term:
        channels = padded(self.out, self.shaped(x, *self.image[:2], self.area), [0, 0, 0, 0, 0, 1], x.like(fill))
        return channels.op("Gather", self.places, axis=2)

    def summed(self, values: Term, places: Term, count: Size) -> Term:
        """Images that hold the sums of `count` values a channel, each at its place."""
        zeros = broadcast(self.out, values.like(0), (), (*self.image[:2], self.area + 1))
        values = self.shaped(values, *self.image[:2], count)
        places = places.op("Expand", self.out.shape((*self.image[:2], count)))
        sums = zeros.op("ScatterElements", places, values, axis=2, reduction="add")
        return self.shaped(sums.op("Slice", [0], [-1], [2]), *self.image)

    def spread(self, patches: Term) -> Term:
        return self.summed(patches, self.places.op("Reshape", [-1]), self.taps * self.windows)

    def winners(self, x: Term) -> Term:
        """The place of each window's first maximum, or of its last NaN."""
        patches = self.of(x, _lowest(x))
        is_real = self.places < self.out.scalar(self.area)
        is_best = patches.equals(patches.op("ReduceMax", [2])) & is_real
        first = is_best.choose(self.places, self.out.scalar(self.area)).op("ReduceMin", [2], keepdims=0)
        last_nan = isnan(patches).choose(self.places, -1).op("ReduceMax", [2], keepdims=0)
        return (last_nan < 0).choose(first, last_nan)


def _lowest(x: Term) -> float:
    return -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min


def _geometry(slides: Slides, *, pooled: bool = False) -> dict[str, list[Size]] | None:
    """The attributes of ONNX's ops, or None for a padding that they cannot take."""
    taps, strides, dilations, before, after = map(list, zip(*slides, strict=True))
    for pad, count in zip(before + after, taps * 2, strict=True):
        if not isinstance(pad, int) or pad < 0 or (pooled and pad >= count):
            return None
    spaced = {"dilations": dilations} if max(dilations) > 1 else {}
    return {"kernel_shape": taps, "strides": strides, "pads": before + after, **spaced}


def _with_bias(y: Term, rank: int, bias: list[Term]) -> Term:
    return y + bias[0].op("Unsqueeze", list(range(1, rank - 1))) if bias else y


@writes(convolution.CONV)
def _conv(out: Translator, node: Node, *operands: Term) -> Term:
    (slides, groups, _), (result,) = node.attributes, node.outputs
    x, weight, *bias = [term.cast(result.dtype) for term in operands]
    if result.dtype == FLOAT32 and (geometry := _geometry(slides)):
        return x.op("Conv", weight, *bias, group=groups, **geometry)
    patches = _Patches(out, node.operands[0].shape, slides)
    outputs, inputs = node.operands[1].shape[:2]
    rows = patches.shaped(weight, groups, outputs // groups, inputs * patches.taps)
    columns = patches.shaped(patches.of(x), result.shape[0], groups, inputs * patches.taps, patches.windows)
    return _with_bias(patches.shaped(rows.op("MatMul", columns), *result.shape), result.ndim, bias)


@writes(convolution.CONV_TRANSPOSE)
def _conv_transpose(out: Translator, node: Node, *operands: Term) -> Term:
    (slides, groups, _, spatial), (result,), source = node.attributes, node.outputs, node.operands[0].shape
    y, weight, *bias = [term.cast(result.dtype) for term in operands]
    axes = zip(named(slides), source[2:], spatial, strict=True)
    extra = [size - (count - 1) * s.stride - s.reach + s.before + s.after for s, count, size in axes]
    is_plain = all(isinstance(more, int) and 0 <= more < s.stride for more, s in zip(extra, named(slides), strict=True))
    if result.dtype == FLOAT32 and is_plain and (geometry := _geometry(slides)):
        return y.op("ConvTranspose", weight, *bias, group=groups, output_padding=extra, **geometry)
    patches = _Patches(out, result.shape, slides)
    inputs, outputs = node.operands[1].shape[:2]
    rows = patches.shaped(weight, groups, inputs // groups, outputs * patches.taps).op("Transpose", perm=[0, 2, 1])
    columns = patches.shaped(y, source[0], groups, inputs // groups, patches.windows)
    return _with_bias(patches.spread(rows.op("MatMul", columns)), result.ndim, bias)


@writes(convolution.CONV_WEIGHT_GRADIENT)
def _conv_weight_gradient(out: Translator, node: Node, x: Term, y: Term) -> Term:
    (slides, groups), (result,), image = node.attributes, node.outputs, node.operands[0].shape
    patches = _Patches(out, image, slides)
    rows = patches.shaped(y.cast(result.dtype), image[0], groups, result.shape[0] // groups, patches.windows)
    taken = patches.of(x.cast(result.dtype))
    columns = patches.shaped(taken, image[0], groups, result.shape[1] * patches.taps, patches.windows)
    products = rows.op("MatMul", columns.op("Transpose", perm=[0, 1, 3, 2]))
    return patches.shaped(products.op("ReduceSum", [0]), *result.shape)


@writes(pooling.MAX_POOL)
def _max_pool(out: Translator, node: Node, x: Term) -> Term:
    if x.dtype != INT64 and (geometry := _geometry(*node.attributes, pooled=True)):
        return x.op("MaxPool", **geometry)
    patches = _Patches(out, node.operands[0].shape, *node.attributes)
    return patches.shaped(patches.of(x, _lowest(x)).op("ReduceMax", [2]), *node.outputs[0].shape)


@writes(pooling.MAX_POOL_INDICES)
def _max_pool_indices(out: Translator, node: Node, x: Term) -> Term:
    patches = _Patches(out, node.operands[0].shape, *node.attributes)
    return patches.shaped(patches.winners(x), *node.outputs[0].shape)


@writes(pooling.MAX_POOL_GRADIENT)
def _max_pool_gradient(out: Translator, node: Node, cotangent: Term, x: Term) -> Term:
    patches = _Patches(out, node.outputs[0].shape, *node.attributes)
    return patches.summed(cotangent, patches.winners(x), patches.windows)


@writes(pooling.SUM_POOL)
def _sum_pool(out: Translator, node: Node, x: Term) -> Term:
    geometry = _geometry(*node.attributes, pooled=True)
    if x.dtype == FLOAT32 and geometry and "dilations" not in geometry:
        return x.op("AveragePool", count_include_pad=1, **geometry) * product(geometry["kernel_shape"])
    patches = _Patches(out, node.operands[0].shape, *node.attributes)
    return patches.shaped(patches.of(x).op("ReduceSum", [2]), *node.outputs[0].shape)


@writes(pooling.SUM_POOL_GRADIENT)
def _sum_pool_gradient(out: Translator, node: Node, cotangent: Term) -> Term:
    patches = _Patches(out, node.outputs[0].shape, node.attributes[0])
    rows = patches.shaped(cotangent, *patches.image[:2], 1, patches.windows)
    return patches.spread(rows.op("Expand", [1, 1, patches.taps, 1]))
