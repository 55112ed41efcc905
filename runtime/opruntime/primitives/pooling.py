"""Maxima and sums over sliding windows of images shaped (batch, channels, *spatial), and their gradients.

The first attribute is the `Slides`. Padding takes no part. Images are float32 or float64, or for maxima int64.
The first of equal maxima wins, and the last NaN.
"""

from collections.abc import Sequence
from typing import Any

from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.sliding import window_counts
from opruntime.ir.symbolic import Size, product
from opruntime.primitives.dispatch import apply
from opruntime.primitives.indexing import gather
from opruntime.primitives.views import INDEX, batch_by_merging, index_along, reshape


class _Pool(Primitive):
    format = "NHWC"
    image_operands = (0, 1)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        (x,) = operands
        return [((*x.shape[:2], *window_counts(attributes[0], x.shape)), x.dtype)]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return batch_by_merging(operands, node, size, len(operands))


class _MaxPool(_Pool):
    name = "max_pool"

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return (0,)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return apply(MAX_POOL_GRADIENT, (cotangent, *node.operands), *node.attributes)


class _MaxPoolIndices(_Pool):
    """Where each maximum lies in its channel, counted in row-major order."""

    name = "max_pool_indices"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(shape, INDEX) for shape, _ in super().infer(operands, *attributes)]


class _MaxPoolGradient(_Pool):
    """Of the cotangent and the images. It finds the maxima again, which costs less than storing their places."""

    name = "max_pool_gradient"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[1].shape, operands[1].dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return () if position else (1,)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value | None:
        if position:
            return None
        places = apply(MAX_POOL_INDICES, node.operands[1:], *node.attributes)
        channels = reshape(cotangent, (*cotangent.shape[:2], product(cotangent.shape[2:])))
        return gather(channels, [index_along(places.shape, 0), index_along(places.shape, 1), places])


class _SumPool(_Pool):
    name = "sum_pool"

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return apply(SUM_POOL_GRADIENT, (cotangent,), *node.attributes, node.operands[0].shape[2:])


class _SumPoolGradient(_SumPool):
    """Its second attribute is the images' spatial sizes."""

    name = "sum_pool_gradient"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [((*operands[0].shape[:2], *attributes[1]), operands[0].dtype)]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return apply(SUM_POOL, (cotangent,), node.attributes[0])


MAX_POOL, MAX_POOL_INDICES, MAX_POOL_GRADIENT = _MaxPool(), _MaxPoolIndices(), _MaxPoolGradient()
SUM_POOL, SUM_POOL_GRADIENT = _SumPool(), _SumPoolGradient()
