"""Which axes of the inputs are free, which are fixed, and which must agree. Each trace's guards narrow them."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from opruntime.ir.symbolic import Call, Expr, Shape, Symbol, evaluate, symbols_of


class Dimensions:
    """`shapes` has each input's shape. Every axis starts as a symbol of its own."""

    def __init__(self, examples: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes: dict[str, Shape] = {
            name: tuple([Symbol(f"{name}_dim{axis}", size) for axis, size in enumerate(shape)])
            for name, shape in examples.items()
        }

    def free(self, first_axis: int = 0) -> frozenset[Symbol]:
        return symbols_of(size for shape in self.shapes.values() for size in shape[first_axis:])

    def fix(self, symbols: Iterable[Symbol]) -> bool:
        """Give these the example's sizes. Return whether any was still free."""
        return self._replace({symbol: symbol.example for symbol in symbols})

    def narrow(self, guards: Mapping[Expr, Any]) -> bool:
        """Declare what a shape can say of `guards`. Return whether that changed any."""
        fixed: set[Symbol] = set()
        groups = {symbol: {symbol} for symbol in self.free()}
        for guard, value in guards.items():
            if guard.kind is not bool:  # Python read the number
                fixed |= guard.symbols
            elif isinstance(guard, Call) and guard.function is (operator.eq if value else operator.ne):
                a, b = guard.arguments
                if a in groups and b in groups:
                    joined = groups[a] | groups[b]
                    groups.update(dict.fromkeys(joined, joined))
                else:
                    fixed |= _pinned(guard, value)
        sizes = {
            symbol: symbol.example if group & fixed else min(group, key=lambda member: member.serial)
            for symbol, group in groups.items()
        }
        return self._replace(sizes)

    def _replace(self, sizes: Mapping[Any, Any]) -> bool:
        before = self.shapes
        self.shapes = {name: tuple([sizes.get(size, size) for size in shape]) for name, shape in before.items()}
        return self.shapes != before


def _pinned(equation: Call, value: bool) -> set[Symbol]:
    """The symbols that an equation ties to a number, as `n*h*w == n*784` does h and w.

    A symbol that can grow alone is not tied, and those on opposite sides can change together.
    """

    def survives(symbol: Symbol, factor: int) -> bool:
        sizes: dict[Expr, int] = {other: other.example for other in equation.symbols}
        sizes[symbol] = max(symbol.example, 1) * factor
        try:
            return bool(evaluate(equation, sizes.get) == value)
        except (ArithmeticError, ValueError):
            return False

    tied = {symbol for symbol in equation.symbols if not any(survives(symbol, factor) for factor in (4, 7))}
    return set() if all(tied & symbols_of([side]) for side in equation.arguments) else tied
