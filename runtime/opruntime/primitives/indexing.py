"""Reading and writing at integer indices, and the primitives that find indices."""

from collections.abc import Sequence
from typing import Any

from opruntime.errors import AssumptionFailed
from opruntime.ir.graph import ArrayType, Node, Primitive, Value, refuse_complex
from opruntime.ir.symbolic import Size, product
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply
from opruntime.primitives.views import (
    INDEX,
    Linear,
    Sprinkle,
    all_mapped,
    empty,
    full,
    index_along,
    iota,
    or_zeros,
    reshape,
    size_value,
)


class _Gather(Linear):
    name = "gather"
    strided_operands = (0,)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        x, *indices = operands
        return [(indices[0].shape + x.shape[len(indices) :], x.dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return range(1, 1 + attributes[0])

    def gradient(self, cotangent: Value, position: int, node: Node) -> Sprinkle:
        return Sprinkle(node.operands[1:], cotangent)

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        x, indices = operands[0], all_mapped(operands[1:], node.operands[1:], size)
        return [gather(x, [index_along(indices[0].shape, 0), *indices] if x.ndim > node.operands[0].ndim else indices)]


class _Scatter(Primitive):
    name = "scatter"
    strided_operands = (0,)
    overwrites_first = True
    differentiates_complex = True

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        """The values come first, so that the cotangent can then be overwritten in place."""
        return super().backward(cotangents, positions[::-1], node)[::-1]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x, values, *indices), (out,), (combine,) = node.operands, node.outputs, node.attributes
        if combine == "add":
            return gather(cotangent, indices) if position else cotangent
        if combine is None:
            if position == 0:
                return scatter(cotangent, indices, full(values.shape, 0, x.dtype))
            written = gather(cotangent, indices)
            return ew.where(_is_last_write(x, indices), written, 0) if indices[0].shape else written
        refuse_complex(node)
        if combine == "multiply":
            raise NotImplementedError("multiply.at has no gradient rule")
        kept, won = (ew.cast(ew.equal(a, b), x.dtype) for a, b in ((x, out), (values, gather(out, indices))))
        share = ew.divide(cotangent, scatter(kept, indices, won, "add"))
        return ew.multiply(won, gather(share, indices)) if position else ew.multiply(kept, share)

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value] | None:
        if node.attributes[0] not in ("add", None):
            return None
        x, values = map(or_zeros, tangents[:2], node.operands)
        return [scatter(x, node.operands[2:], values, *node.attributes)]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        x, values, *indices = all_mapped(operands, node.operands, size)
        return [scatter(x, [index_along(indices[0].shape, 0), *indices], values, *node.attributes)]


def _is_last_write(x: Value, indices: Sequence[Value]) -> Value:
    shape = indices[0].shape
    ordinal = reshape(iota(product(shape)), shape)
    last = scatter(empty(x.shape[: len(indices)], INDEX), indices, ordinal)
    return reshape(ew.equal(gather(last, indices), ordinal), shape + (1,) * (x.ndim - len(indices)))


class _FindIndices(Primitive):
    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[-1].shape, INDEX)]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value] | None:
        has_many_tables = len(operands) > 1 and operands[0].ndim > node.operands[0].ndim
        return None if has_many_tables else [apply(self, tuple(operands), *node.attributes)]


class _AssumeIndex(ew.Elementwise):
    """A `check_index` whose fault has the step traced again, as a failed guard does."""

    foldable = False
    assumes = checks = True


ASSUME_INDEX = _AssumeIndex("check_index")
GATHER, SCATTER = _Gather(), _Scatter()
ARGSORT, SEARCHSORTED = _FindIndices("argsort"), _FindIndices("searchsorted")


def gather(x: Value, indices: Sequence[Value]) -> Value:
    """`x[tuple(indices)]`, for int64 indices of one shape that lie in [0, size): see `check_index`."""
    return apply(GATHER, (x, *indices), len(indices))


def scatter(x: Value, indices: Sequence[Value], values: Value, combine: str | None = None) -> Value:
    """`x` with `values`, shaped as `gather` would give them, assigned or combined in by a ufunc's name."""
    return apply(SCATTER, (x, values, *indices), combine)


def assume_below(index: Value, size: Size, message: str) -> Value:
    """`index`, in a graph that holds only while it is below `size`. The device must report faults within the call."""
    return apply(ASSUME_INDEX, (index, size_value(size)), AssumptionFailed, message)


def argsort(x: Value) -> Value:
    """Stable, along the last axis."""
    return apply(ARGSORT, (x,))


def searchsorted(ordered: Value, x: Value, right: bool) -> Value:
    return apply(SEARCHSORTED, (ordered, x), right)
