"""Primitives that run in Python, between replayed segments."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.errors import AssumptionFailed
from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.symbolic import Expr, Size, Symbol
from opruntime.primitives.dispatch import apply_many, is_tracing, state
from opruntime.primitives.views import all_mapped


class Opaque(Primitive):
    """A primitive that is no kernel, and that no check or write to the caller's memory moves across.

    Each node has an instance of its own. Its one attribute is the tuple of the sizes (any expressions) that it uses.
    """

    types: Sequence[ArrayType] = ()
    mergeable = foldable = False

    def __call__(self, operands: Sequence[Value], sizes: Sequence[Size] = ()) -> tuple[Value, ...]:
        if self.defines and is_tracing():  # eager values have plain shapes
            state.context.has_symbols = True
        return apply_many(self, tuple(operands), tuple(sizes))

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return self.types

    @property
    def must_run(self) -> bool:
        """That holds for a library's function too, which a program may call just to see whether it raises."""
        return super().must_run or self.assumes or bool(self.defines) or not self.types

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        raise NotImplementedError(f"{self.name} has no gradient rule")


class HostPrimitive(Opaque):
    takes_stacks = False  # it treats a further leading axis of all its operands as a batch

    def run(self, *arrays_and_sizes: Any) -> Sequence[Any]:
        """An array for each of `types`, then a number for each of `defines`, which may appear in `types`.

        The arrays are the device's own. They view cached addresses, and must not be kept.
        """
        raise NotImplementedError

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value] | None:
        if not self.takes_stacks:
            return None
        stacked = copy(self)
        stacked.types = [((size, *shape), dtype) for shape, dtype in self.types]
        return stacked(all_mapped(operands, node.operands, size), *node.attributes)


@dataclass(eq=False, repr=False)
class LibraryCall(HostPrimitive):
    """Code that is not ours. If it `assumes`, results that do not fit `types` fail that assumption."""

    name: str
    function: Callable[..., Sequence[Any]]
    types: Sequence[ArrayType] = ()
    defines: Sequence[Symbol] = ()
    effect: bool = False
    assumes: bool = False
    rehearsal: Callable[..., Sequence[Any]] | None = None  # stands in for one with an effect while tracing evaluates
    vjp: Callable[[Sequence[Value | None], Sequence[int], Node], list[Any]] | None = None  # as `Primitive.backward`
    takes_stacks: bool = False
    routine: str = ""  # on the CPU, the function of `numpy.linalg` that it calls on just its operands, if a kernel can
    differentiates_complex = True

    def run(self, *arrays_and_sizes: Any) -> Sequence[Any]:
        return self.function(*arrays_and_sizes)

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return (self.vjp or super().backward)(cotangents, positions, node)


@dataclass(eq=False, repr=False)
class HostPartition(HostPrimitive):
    """NumPy's own selection along the last axis, at the positions that are its sizes."""

    name: str  # partition or argpartition
    types: Sequence[ArrayType]
    takes_stacks = True

    def run(self, rows: Any, *positions: int) -> Sequence[Any]:
        return [getattr(np, self.name)(rows, np.array(positions, np.intp))]


class ReadNumber(HostPrimitive):
    """Gives a late symbol the number that its 0-d operand holds."""

    def __init__(self, symbol: Symbol) -> None:
        self.name = "read_size" if symbol.kind is int else "read_number"
        self.defines = (symbol,)

    def run(self, array: Any) -> Sequence[Any]:
        return [self.defines[0].kind(array)]


class Allocate(HostPrimitive):
    """Allocates the graph's results with these indices and ranks. Its operand holds their shapes, end to end."""

    name = "allocate"

    def __init__(self, ranks: dict[int, int]) -> None:
        self.ranks = ranks


class Scalar(HostPrimitive):
    """A 0-d array of its one late expression."""

    name = "scalar"

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.types = [((), dtype)]

    def run(self, number: Any) -> Sequence[Any]:
        return [np.array(number, self.types[0][1])]


class SizeGuard(HostPrimitive):
    """Its one late expression must be as `expected`. `label` becomes `AssumptionFailed.guard`."""

    name = "assume"
    assumes = True

    def __init__(self, expression: Expr, expected: Any, label: Any = None) -> None:
        self.expression, self.expected, self.label = expression, expected, label

    def run(self, found: Any) -> Sequence[Any]:
        if found != self.expected:
            raise AssumptionFailed(f"{self.expression} was {self.expected}, and is now {found}", self.label)
        return []
