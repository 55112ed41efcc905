"""Merges axes that every operand walks as one, since each axis costs a kernel a loop or a division."""

from collections.abc import Iterable
from typing import NamedTuple

from opruntime.ir.symbolic import Shape, Size


class Axis(NamedTuple):
    size: Size
    strides: Shape  # one for each operand


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk, outermost axis first, with no axis of size 1."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1].strides == tuple([stride * axis.size for stride in axis.strides]):
            result[-1] = Axis(result[-1].size * axis.size, axis.strides)
        else:
            result.append(axis)
    return result


def merged_layout(shape: Shape, strides: Shape) -> list[tuple[Size, Size]]:
    """The (size, stride) pairs of a single operand."""
    axes = merged(Axis(size, (stride,)) for size, stride in zip(shape, strides, strict=True))
    return [(axis.size, axis.strides[0]) for axis in axes]
