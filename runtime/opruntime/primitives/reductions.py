"""Reductions and scans with add, multiply, maximum or minimum, in the operand's own dtype.

Note [Order of products]. Regrouping a sum changes its rounding, but regrouping a product makes it overflow: the vector
lanes of `[4, 0.25, 4, 0.25, ...]` hold infinity and zero. So floats are multiplied one after another, as in NumPy, by
a kernel of their own. A gradient leaves factors out, so it carries the powers of two apart, as integers.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import ArrayType, Node, Primitive, Value, refuse_complex
from opruntime.ir.symbolic import Shape, Size, product
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import (
    STOP_GRADIENT,
    batch_by_merging,
    broadcast_to,
    concatenate,
    flipped,
    full,
    iota,
    reshape,
    take_slice,
    transpose,
)

_NAMES = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_FLOAT64, _EXPONENT = np.dtype(np.float64), np.dtype(np.intc)
_TINY_EXPONENT, _HUGE_EXPONENT, _BAND_SHIFT = -900, 1000, 1200
_WIDEST_EXPONENT = 2**20  # far beyond any float's


class Reduce(Primitive):
    """Its attribute is the sorted axes, which it keeps with size 1."""

    def __init__(self, combine: str) -> None:
        self.combine = combine
        self.name = _NAMES[combine]
        self.differentiates_complex = combine == "add"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        (x,), (axes,) = operands, attributes
        return [(tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]), x.dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        return () if self.combine == "add" else None

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,), (out,), (axes,) = node.operands, node.outputs, node.attributes
        if self.combine == "add":
            return broadcast_to(cotangent, x.shape)
        winners = ew.cast(ew.equal(x, out), x.dtype)  # ties share the gradient
        return ew.multiply(winners, ew.divide(cotangent, reduce("add", winners, axes)))

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        return [tangents[0] and reduce("add", tangents[0], *node.attributes)] if self.combine == "add" else None

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return [apply(self, tuple(operands), tuple([axis + 1 for axis in node.attributes[0]]))]


class _OrderedProduct(Primitive):
    """Along the middle one of three axes, which it keeps with size 1."""

    name = "ordered_product"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        outer, _, inner = operands[0].shape
        return [((outer, 1, inner), operands[0].dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        return (0,)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        scaled, own, _ = _balanced(transpose(node.operands[0], (0, 2, 1)))
        others = ew.multiply(transpose(cotangent, (0, 2, 1)), _product_of_others(scaled, (2,)))
        return transpose(_times_two_to(others, ew.subtract(reduce("add", own, (2,)), own)), (0, 2, 1))

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return batch_by_merging(operands, node, size, 1)


def _times_two_to(x: Value, exponent: Value) -> Value:
    return ew.ldexp(x, ew.cast(ew.maximum(ew.minimum(exponent, _WIDEST_EXPONENT), -_WIDEST_EXPONENT), _EXPONENT))


def _balanced(x: Value) -> tuple[Value, Value, Value]:
    """`x` as `scaled * 2**own`, and the running sums of `own` along the last axis.

    The running products of `scaled` stay near 1, apart from its zeros, infinities and NaNs.
    """
    bits = ew.multiply(ew.cast(ew.log(ew.absolute(apply(STOP_GRADIENT, (x,)))), _FLOAT64), 1 / math.log(2))
    bits = ew.where(ew.isfinite(bits), bits, 0)
    whole = ew.rint(bits)
    # Rounded one by one, the exponents would leave fractions that add up without bound.
    carried = ew.rint(scan("add", ew.subtract(bits, whole)))
    own = ew.add(whole, ew.subtract(carried, _shifted(carried)))
    return _times_two_to(x, ew.negative(own)), own, scan("add", own)


def _shifted(x: Value) -> Value:
    """Each element's predecessor along the last axis, or 0."""
    padded = concatenate([full((*x.shape[:-1], 1), 0, x.dtype), x], x.ndim - 1)
    return take_slice(padded, (0,) * x.ndim, (1,) * x.ndim, x.shape)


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
    differentiates_complex = True

    def saves(self, position: int, *attributes: Any) -> Sequence[int] | None:
        return () if attributes[0] == "add" else None

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,), (out,), (combine,) = node.operands, node.outputs, node.attributes
        if combine == "add":
            return _suffix_sums(cotangent)
        refuse_complex(node)
        if combine == "multiply":
            return ew.cast(_running_product_gradient(ew.cast(cotangent, _FLOAT64), x), x.dtype)
        holder = scan("maximum", ew.where(ew.equal(x, out), iota(x.shape[-1]), 0))
        rows = [reshape(iota(n), (n,) + (1,) * (x.ndim - 1 - axis)) for axis, n in enumerate(x.shape[:-1])]
        indices = [broadcast_to(index, x.shape) for index in (*rows, holder)]
        return scatter(full(x.shape, 0, x.dtype), indices, cotangent, "add")

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        return [tangents[0] and scan("add", tangents[0])] if node.attributes[0] == "add" else None

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return [apply(self, tuple(operands), *node.attributes)]


def _suffix_sums(x: Value) -> Value:
    return flipped(scan("add", flipped(x, -1)), -1)


def _running_product_gradient(cotangent: Value, x: Value) -> Value:
    """For each element, the sum of the later products over it. Those may lie beyond the range of float64 where that
    quotient does not, so the tiny and the huge ones are summed apart, each moved into range.
    """
    may_leave_range, x = x.dtype == _FLOAT64, ew.cast(x, _FLOAT64)
    zero = ew.equal(x, 0)
    first_zero = ew.logical_and(zero, ew.equal(scan("add", ew.cast(zero, x.dtype)), 1))
    scaled, own, exponents = _balanced(x)
    tiny, huge = ew.less(exponents, _TINY_EXPONENT), ew.greater(exponents, _HUGE_EXPONENT)
    bands = {0: ew.logical_not(ew.logical_or(tiny, huge)), -_BAND_SHIFT: tiny, _BAND_SHIFT: huge}

    def later_terms(factors: Value) -> Value:
        terms = ew.multiply(cotangent, scan("multiply", factors))

        def quotients(terms: Value, shift: int) -> Value:
            sums = _suffix_sums(_times_two_to(terms, ew.subtract(exponents, shift)))
            return _times_two_to(ew.divide(sums, ew.where(zero, 1, scaled)), ew.subtract(shift, own))

        if not may_leave_range:
            return quotients(terms, 0)
        # Where a band has no term, its shift would only make a further derivative overflow.
        parts = [
            ew.where(ew.greater(_suffix_sums(ew.cast(band, x.dtype)), 0), quotients(ew.where(band, terms, 0), shift), 0)
            for shift, band in bands.items()
        ]
        return functools.reduce(ew.add, parts)

    return ew.where(first_zero, later_terms(ew.where(first_zero, 1, scaled)), later_terms(scaled))


REDUCTIONS = {combine: Reduce(combine) for combine in _NAMES}
ORDERED_PRODUCT, SCAN = _OrderedProduct(), _Scan()


def reduce(combine: str, x: Value, axes: Iterable[int]) -> Value:
    """Over non-negative `axes`, which stay with size 1. An empty reduction gives the identity.

    Floats are multiplied in the order of `axes`, the last one fastest.
    """
    axes = [axis for axis in axes if x.shape[axis] != 1]
    if not axes:  # a sum starts from +0.0, which changes the sign of -0.0
        return ew.add(x, 0) if combine == "add" and x.dtype.kind in "fc" else x
    if combine == "multiply" and x.dtype.kind in "fc":
        return _ordered_product(x, axes)
    return apply(REDUCTIONS[combine], (x,), tuple(sorted(axes)))


def _ordered_product(x: Value, axes: list[int]) -> Value:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    groups = [axis for axis in kept if axis < axes[0]], axes, [axis for axis in kept if axis > axes[0]]
    sizes = tuple([product([x.shape[axis] for axis in group]) for group in groups])
    result = apply(ORDERED_PRODUCT, (reshape(transpose(x, [axis for group in groups for axis in group]), sizes),))
    return reshape(result, tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]))


def scan(combine: str, x: Value) -> Value:
    return apply(SCAN, (x,), combine)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo a broadcast of a floating value from `shape`. Halves are added up in float32."""
    extra = x.ndim - len(shape)
    wide = ew.cast(x, np.dtype(np.float32)) if x.dtype.itemsize == 2 else x
    axes = [a for a in range(x.ndim) if (a < extra or shape[a - extra] == 1) and x.shape[a] != 1]
    return reshape(ew.cast(reduce("add", wide, axes), x.dtype) if axes else x, shape)
