"""Reductions and scans with add, multiply, maximum or minimum, in the operand's own dtype."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.symbolic import Shape
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import broadcast_to, full, iota, reshape, take_slice

_NAMES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


class Reduce(Primitive):
    """Its attribute is the sorted axes, which it keeps with size 1."""

    def __init__(self, combine: str) -> None:
        self.combine = combine
        self.name = _NAMES[combine]

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        (x,), (axes,) = operands, attributes
        return [(tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]), x.dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        return () if self.combine == "add" else None

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,), (out,), (axes,) = node.operands, node.outputs, node.attributes
        if self.combine == "add":
            return broadcast_to(cotangent, x.shape)
        if self.combine == "multiply":
            return ew.multiply(cotangent, _product_of_others(x, axes))
        winners = ew.cast(ew.equal(x, out), x.dtype)  # ties share the gradient
        return ew.multiply(winners, ew.divide(cotangent, reduce("add", winners, axes)))


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """Exact at zeros, in its own gradient too: the other zeros enter through their sum."""
    zero = ew.equal(x, 0)
    safe, zeros, counted = ew.where(zero, 1, x), ew.where(zero, x, 0), ew.cast(zero, x.dtype)
    other_zeros = ew.subtract(reduce("add", counted, axes), counted)
    one_other = ew.where(ew.equal(other_zeros, 1), ew.subtract(reduce("add", zeros, axes), zeros), 0)
    nonzero_others = ew.divide(reduce("multiply", safe, axes), safe)
    return ew.multiply(nonzero_others, ew.where(ew.equal(other_zeros, 0), 1, one_other))


class _Scan(Primitive):
    """Along the last axis. Its attribute is the combining ufunc's name."""

    name = "scan"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[0].shape, operands[0].dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        return () if attributes[0] == "add" else None

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,), (out,), (combine,) = node.operands, node.outputs, node.attributes
        if combine == "add":
            return _suffix_sums(cotangent)
        if combine == "multiply":
            return _running_product_gradient(cotangent, x, out)
        holder = scan("maximum", ew.where(ew.equal(x, out), iota(x.shape[-1]), 0))
        rows = [reshape(iota(n), (n,) + (1,) * (x.ndim - 1 - axis)) for axis, n in enumerate(x.shape[:-1])]
        indices = [broadcast_to(index, x.shape) for index in (*rows, holder)]
        return scatter(full(x.shape, 0, x.dtype), indices, cotangent, "add")


def _suffix_sums(x: Value) -> Value:
    def flipped(value: Value) -> Value:
        return take_slice(value, (0,) * (x.ndim - 1) + (x.shape[-1] - 1,), (1,) * (x.ndim - 1) + (-1,), x.shape)

    return flipped(scan("add", flipped(x)))


def _running_product_gradient(cotangent: Value, x: Value, out: Value) -> Value:
    zero = ew.equal(x, 0)
    zeros_so_far = scan("add", ew.cast(zero, x.dtype))
    first_zero = ew.logical_and(zero, ew.equal(zeros_so_far, 1))
    at_first_zero = _suffix_sums(ew.multiply(cotangent, scan("multiply", ew.where(first_zero, 1, x))))
    elsewhere = ew.divide(_suffix_sums(ew.multiply(cotangent, out)), ew.where(zero, 1, x))
    return ew.where(first_zero, at_first_zero, elsewhere)


REDUCTIONS = {combine: Reduce(combine) for combine in _NAMES}
SCAN = _Scan()


def reduce(combine: str, x: Value, axes: Iterable[int]) -> Value:
    """Over non-negative `axes`, which stay with size 1. An empty reduction gives the identity."""
    axes = tuple(sorted([axis for axis in axes if x.shape[axis] != 1]))
    return apply(REDUCTIONS[combine], (x,), axes) if axes else x


def scan(combine: str, x: Value) -> Value:
    return apply(SCAN, (x,), combine)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast of a floating value from `shape`. Halves are added up in float32."""
    extra = x.ndim - len(shape)
    wide = ew.cast(x, np.dtype(np.float32)) if x.dtype.itemsize == 2 else x
    total = reduce("add", wide, [a for a in range(x.ndim) if a < extra or shape[a - extra] == 1])
    return reshape(ew.cast(total, x.dtype), shape)
