"""Primitives that a formula of others can stand in for. A back end gives one a kernel only where that is quicker."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import ArrayType, Composite, Node, Value
from opruntime.ir.symbolic import Size, product
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, apply_many
from opruntime.primitives.host import LibraryCall
from opruntime.primitives.indexing import argsort, gather, scatter
from opruntime.primitives.matmul import turned
from opruntime.primitives.reductions import reduce, scan
from opruntime.primitives.views import (
    INDEX,
    RESHAPE,
    Fold,
    all_mapped,
    broadcast_to,
    full,
    index_along,
    iota,
    reshape,
    size_value,
    take_slice,
)


class _OnRows(Composite):
    """It treats each row along the last axis of its operand alone."""

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return [apply(self, tuple(operands), *node.attributes)]


def _within_rows(order: Value) -> list[Value]:
    return [*[index_along(order.shape, axis) for axis in range(order.ndim - 1)], order]


def reordered(x: Value, order: Value) -> Value:
    """Each row of `x` in the order that the same row of `order` gives."""
    return gather(x, _within_rows(order))


class _Sort(_OnRows):
    def __init__(self, name: str) -> None:
        self.name = name

    def formula(self, node: Node) -> Sequence[Value]:
        return [reordered(node.operands[0], argsort(node.operands[0]))]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return (0,)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,) = node.operands
        return scatter(full(x.shape, 0, x.dtype), _within_rows(argsort(x)), cotangent, "add")

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None]:
        return [tangents[0] and reordered(tangents[0], argsort(node.operands[0]))]


class _UnstableArgsort(_OnRows):
    name = "unstable_argsort"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[0].shape, INDEX)]

    def formula(self, node: Node) -> Sequence[Value]:
        return [argsort(node.operands[0])]


def first_extreme(combine: str, x: Value, axes: Sequence[int]) -> Value:
    """The first place along `axes` that holds the extreme or a NaN. Made of two reductions, so that it fuses."""
    count = product([x.shape[axis] for axis in axes])
    found = ew.equal(x, reduce(combine, x, axes))
    if x.dtype.kind == "f":
        found = ew.logical_or(found, ew.isnan(x))
    places = reshape(iota(count), tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)]))
    return reduce("minimum", ew.where(found, places, size_value(count)), axes)


class _FindExtreme(_OnRows):
    """`first_extreme` along the last axis."""

    def __init__(self, combine: str) -> None:
        self.combine, self.name = combine, f"arg{combine[:3]}"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [((*operands[0].shape[:-1], 1), INDEX)]

    def formula(self, node: Node) -> Sequence[Value]:
        return [first_extreme(self.combine, node.operands[0], [node.operands[0].ndim - 1])]


class _TruePositions(Composite):
    """The row-major positions of a mask's true elements, with anything after them up to its size, and their count."""

    name = "true_positions"

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [((product(operands[0].shape),), INDEX), ((), INDEX)]

    def formula(self, node: Node) -> Sequence[Value]:
        (size,) = node.outputs[0].shape
        ones = ew.cast(reshape(node.operands[0], (size,)), INDEX)
        # True elements go to slots 1, 2, ..., and all the others to slot 0.
        slots = scatter(full((size + 1,), 0, INDEX), [ew.multiply(scan("add", ones), ones)], iota(size))
        return [take_slice(slots, (1,), (1,), (size,)), reshape(reduce("add", ones, [0]), ())]


def product_by_sums(a: Value, b: Value) -> Value:
    """Of two stacks of matrices with the same leading axes, in their own dtype. It fuses."""
    (*stack, rows, inner), columns = a.shape, b.shape[-1]
    left = apply(RESHAPE, (a,), (*stack, rows, 1, inner))
    right = apply(RESHAPE, (turned(b),), (*stack, 1, columns, inner))
    times, combine = (ew.logical_and, "maximum") if a.dtype == bool else (ew.multiply, "add")
    return apply(RESHAPE, (reduce(combine, times(left, right), [a.ndim]),), (*stack, rows, columns))


class _NumpyMatmul(Composite):
    """`product_by_sums`, for the dtypes that `MATMUL` does not take."""

    name = "numpy_matmul"
    strided_operands = (0, 1)
    differentiates_complex = True

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        a, b = operands
        return [((*a.shape[:-1], b.shape[-1]), a.dtype)]

    def formula(self, node: Node) -> Sequence[Value]:
        return [product_by_sums(*node.operands)]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        a, b = node.operands
        return apply(self, (turned(a), cotangent) if position else (cotangent, turned(b)))

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return [apply(self, tuple(all_mapped(operands, node.operands, size)))]


class _Reinterpret(Composite):
    """The operand's bytes as an array of another shape and dtype, which are its attributes.

    It is differentiated only between complex numbers and pairs of their parts.
    """

    name = "reinterpret"
    differentiates_complex = True

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(attributes[0], attributes[1])]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x,) = node.operands
        if x.dtype.kind == "c":
            return ew.conjugate(apply(self, (cotangent,), x.shape, x.dtype))
        return apply(self, (ew.conjugate(cotangent),), x.shape, x.dtype)

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        shape, dtype = node.attributes
        return [apply(self, tuple(operands), (size, *shape), dtype)]

    def formula(self, node: Node) -> Sequence[Value]:
        shape, dtype = node.attributes
        types = [((product(shape),), dtype)]
        call = LibraryCall("view", lambda array: [array.flatten().view(dtype)], types)
        return [reshape(call(node.operands)[0], shape)]


class _UfuncPair(Composite):
    """One of NumPy's ufuncs with two results. Each operand has their shape, or is 0-d."""

    def __call__(self, *operands: Value) -> tuple[Value, ...]:
        operands = ew.aligned(self.name, operands)
        ((shape, _),) = ew.where.infer(operands)
        return apply_many(self, tuple([broadcast_to(x, shape) if x.shape else x for x in operands]))

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        loop = getattr(np, self.name).resolve_dtypes((*[x.dtype for x in operands], None, None))
        return [(max([x.shape for x in operands], key=len), dtype) for dtype in loop[-2:]]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        rank = node.outputs[0].ndim
        pairs = zip(operands, node.operands, strict=True)
        return self(*[reshape(x, (size, *[1] * rank)) if x.ndim and not own.ndim else x for x, own in pairs])


class _Divmod(_UfuncPair):
    name = "divmod"

    def formula(self, node: Node) -> Sequence[Value]:
        return ew.floor_divide(*node.operands), ew.remainder(*node.operands)

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        rest = cotangents[1]
        return [rest and Fold(ew.negative(ew.multiply(rest, node.outputs[0])) if at else rest) for at in positions]


class _Modf(_UfuncPair):
    name = "modf"

    def formula(self, node: Node) -> Sequence[Value]:
        (x,) = node.operands
        whole = ew.trunc(x)
        return ew.where(ew.equal(x, whole), ew.copysign(0, x), ew.subtract(x, whole)), whole

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return [cotangents[0]]


class _Frexp(_UfuncPair):
    name = "frexp"

    def formula(self, node: Node) -> Sequence[Value]:
        (x,), dtype = node.operands, node.outputs[1].dtype
        magnitude = ew.where(ew.logical_and(ew.isfinite(x), ew.not_equal(x, 0)), ew.absolute(x), 0.5)
        guess = ew.cast(ew.rint(ew.log2(magnitude)), dtype)  # the exponent, or one less
        too_small = ew.greater_equal(ew.ldexp(magnitude, ew.negative(guess)), 1)
        exponent = ew.add(guess, ew.cast(too_small, dtype))
        return ew.ldexp(x, ew.negative(exponent)), exponent

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return ew.ldexp(cotangent, ew.negative(node.outputs[1]))


SORT, STABLE_SORT, UNSTABLE_ARGSORT = _Sort("sort"), _Sort("stable_sort"), _UnstableArgsort()
FIND_EXTREME = {combine: _FindExtreme(combine) for combine in ("maximum", "minimum")}
TRUE_POSITIONS, REINTERPRET, NUMPY_MATMUL = _TruePositions(), _Reinterpret(), _NumpyMatmul()
divmod_of, modf, frexp = _Divmod(), _Modf(), _Frexp()
