"""Reading and writing at integer indices, and the primitives that find indices."""

from collections.abc import Sequence
from typing import Any

from opruntime.errors import AssumptionFailed
from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.symbolic import Size, product
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply
from opruntime.primitives.views import INDEX, Sprinkle, full, iota, reshape, size_value


class _Gather(Primitive):
    name = "gather"
    strided_operands = (0,)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        x, *indices = operands
        return [(indices[0].shape + x.shape[len(indices) :], x.dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return range(1, 1 + attributes[0])

    def gradient(self, cotangent: Value, position: int, node: Node) -> Sprinkle:
        return Sprinkle(node.operands[1:], cotangent)


class _Scatter(Primitive):
    name = "scatter"
    strided_operands = (0,)
    overwrites_first = True

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[0].shape, operands[0].dtype)]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (x, values, *indices), (out,), (combine,) = node.operands, node.outputs, node.attributes
        if combine == "add":
            return gather(cotangent, indices) if position else cotangent
        if combine is None:
            if position == 0:
                return scatter(cotangent, indices, full(values.shape, 0, x.dtype))
            return ew.where(_is_last_write(x, indices), gather(cotangent, indices), 0)
        if combine == "multiply":
            raise NotImplementedError("multiply.at has no gradient rule")
        kept, won = (ew.cast(ew.equal(a, b), x.dtype) for a, b in ((x, out), (values, gather(out, indices))))
        share = ew.divide(cotangent, scatter(kept, indices, won, "add"))
        return ew.multiply(won, gather(share, indices)) if position else ew.multiply(kept, share)


def _is_last_write(x: Value, indices: Sequence[Value]) -> Value:
    shape = indices[0].shape
    ordinal = reshape(iota(product(shape)), shape)
    last = scatter(full(x.shape[: len(indices)], 0, INDEX), indices, ordinal)
    return reshape(ew.equal(gather(last, indices), ordinal), shape + (1,) * (x.ndim - len(indices)))


class _FindIndices(Primitive):
    def __init__(self, name: str) -> None:
        self.name = name

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(operands[-1].shape, INDEX)]


class _AssumeIndex(ew.Elementwise):
    """A `check_index` whose fault has the step traced again, as a failed guard does."""

    foldable = False
    assumes = True

    def has_effect(self, *attributes: Any) -> bool:
        return True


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
