"""Convolution, its transpose and its weights' gradient. The gradients of each are the other two.

Images are shaped (batch, channels, *spatial) and weights (outputs, inputs of a group, *taps), for one to three
spatial axes. The attributes begin with the `Slides` and the number of groups. As with `matmul`, float16 or bfloat16
operands give float32.

`conv` and `conv_transpose` may take a 1-d bias as a third operand. Their third attribute is False in a traced graph.
`passes/convolutions.py` sets it to rectify the result, and may append a residual of the result's shape.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.sliding import Slides, named, window_counts
from opruntime.ir.symbolic import Shape, Size
from opruntime.primitives.dispatch import apply
from opruntime.primitives.elementwise import add, cast
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import batch_by_merging, broadcast_to, reshape


def result_dtype(operand: np.dtype[Any]) -> np.dtype[Any]:
    return operand if operand.itemsize > 2 else np.dtype(np.float32)


class _Bilinear(Primitive):
    strided_operands = (0,)

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return (1 - position,) if position < 2 else ()

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        """The bias comes first, so that its sum joins the loop that makes the cotangent."""
        return super().backward(cotangents, positions[::-1], node)[::-1]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        if position == 2:
            return reshape(reduce("add", cotangent, (0, *range(2, cotangent.ndim))), node.operands[2].shape)
        (a, b), (slides, groups) = node.operands[:2], node.attributes[:2]
        return cast(self.factor_gradient(cast(cotangent, a.dtype), position, a, b, slides, groups), a.dtype)

    def factor_gradient(self, g: Value, position: int, a: Value, b: Value, slides: Slides, groups: int) -> Value:
        raise NotImplementedError

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value]:
        (a, b), (of_a, of_b, *of_bias), (out,) = node.operands[:2], tangents, node.outputs
        terms = [apply(self, (x, y), *node.attributes) for x, y in ((of_a, b), (a, of_b)) if x and y]
        terms += [reshape(cast(x, out.dtype), x.shape + (1,) * (out.ndim - 2)) for x in of_bias if x]
        return [broadcast_to(functools.reduce(add, terms), out.shape)]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value] | None:
        shares_weights = all(x.ndim == own.ndim for x, own in zip(operands[1:], node.operands[1:], strict=True))
        return batch_by_merging(operands, node, size, 1) if shares_weights and self.format == "NHWC" else None


class _Conv(_Bilinear):
    name = "conv"
    format = "NHWC"
    image_operands = (2, 3)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        x, weight = operands[:2]
        return [((x.shape[0], weight.shape[0], *window_counts(attributes[0], x.shape)), result_dtype(x.dtype))]

    def factor_gradient(self, g: Value, position: int, x: Value, weight: Value, slides: Slides, groups: int) -> Value:
        if position == 0:
            return conv_transpose(g, weight, slides, groups, x.shape[2:])
        return conv_weight_gradient(x, g, slides, groups)


class _ConvTranspose(_Bilinear):
    """From the output of a `conv` to its input, whose spatial sizes are the last attribute."""

    name = "conv_transpose"
    format = "NHWC"
    image_operands = (2, 3)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        (y, weight), (_, groups, _, spatial) = operands[:2], attributes
        return [((y.shape[0], groups * weight.shape[1], *spatial), result_dtype(y.dtype))]

    def factor_gradient(self, g: Value, position: int, y: Value, weight: Value, slides: Slides, groups: int) -> Value:
        return conv_weight_gradient(g, y, slides, groups) if position else conv(g, weight, slides, groups)


class _ConvWeightGradient(_Bilinear):
    """Of the input of a `conv` and the cotangent of its output."""

    name = "conv_weight_gradient"
    image_operands = (1,)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        (x, y), (slides, groups) = operands, attributes
        return [((y.shape[1], x.shape[1] // groups, *[slide.taps for slide in named(slides)]), result_dtype(x.dtype))]

    def factor_gradient(self, g: Value, position: int, x: Value, y: Value, slides: Slides, groups: int) -> Value:
        return conv(x, g, slides, groups) if position else conv_transpose(y, g, slides, groups, x.shape[2:])


CONV, CONV_TRANSPOSE, CONV_WEIGHT_GRADIENT = _Conv(), _ConvTranspose(), _ConvWeightGradient()


def conv(x: Value, weight: Value, slides: Slides, groups: int, bias: Value | None = None) -> Value:
    return apply(CONV, (x, weight) if bias is None else (x, weight, bias), slides, groups, False)


def conv_transpose(
    y: Value, weight: Value, slides: Slides, groups: int, spatial: Shape, bias: Value | None = None
) -> Value:
    return apply(CONV_TRANSPOSE, (y, weight) if bias is None else (y, weight, bias), slides, groups, False, spatial)


def conv_weight_gradient(x: Value, y: Value, slides: Slides, groups: int) -> Value:
    return apply(CONV_WEIGHT_GRADIENT, (x, y), slides, groups)
