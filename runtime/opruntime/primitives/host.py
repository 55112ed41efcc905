"""Nodes that call back into Python between replayed segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opruntime.errors import AssumptionFailed, TraceError
from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.symbolic import Size, Symbol
from opruntime.primitives.dispatch import apply_many, state


@dataclass(eq=False, repr=False)
class HostCall(Primitive):
    """`function(*arrays, *sizes)` on the device's own arrays, which view cached addresses and must not be kept.

    It returns an array for each of `types`, then a number for each late symbol in `defines`. Those
    symbols may appear in `types`. A node's one attribute is the tuple of sizes (any expressions).
    """

    name: str
    function: Callable[..., Sequence[Any]]
    types: Sequence[ArrayType] = ()
    defines: Sequence[Symbol] = ()
    effect: bool = False  # never merged, dropped or reordered
    # It may raise AssumptionFailed, as it does by itself when its results do not fit `types`. The caller's
    # arrays are written only after the last such node, so that the call can be traced and run again.
    assumes: bool = False
    # For a call with an effect: stands in for `function` while tracing evaluates a value, and changes nothing.
    rehearsal: Callable[..., Sequence[Any]] | None = None
    vjp: Callable[[Sequence[Value | None], Sequence[int], Node], list[Any]] | None = None  # as `Primitive.backward`
    meaning: tuple[Any, ...] = ()  # for whoever translates the graph: a word for what `function` does, then details

    foldable = False

    def __post_init__(self) -> None:
        self.mergeable = not self.effect

    def __call__(self, operands: Sequence[Value], sizes: Sequence[Size] = ()) -> tuple[Value, ...]:
        if self.defines:
            state.context.has_symbols = True
        call = self._without_second_try() if self.assumes and state.context.has_collectives else self
        return apply_many(call, tuple(operands), tuple(sizes))

    def _without_second_try(self) -> "HostCall":
        """Running the step again would repeat its exchange with the other ranks, which have moved on."""

        def function(*arguments: Any) -> Sequence[Any]:
            try:
                return self.function(*arguments)
            except AssumptionFailed as error:
                problem = f"A size changed after an exchange between ranks, which cannot be repeated: {error}"
                raise TraceError(f"{problem}. Split the step in two after the exchange.") from None

        return replace(self, function=function, assumes=False)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return self.types

    def has_effect(self, *attributes: Any) -> bool:
        return self.effect or bool(self.defines) or not self.types

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        if self.vjp is None:
            raise NotImplementedError(f"{self.name} has no gradient rule")
        return self.vjp(cotangents, positions, node)
