"""A reading of the clock in a step. It is a symbol, so that the trace can tell whether it is more than printed."""

import operator
import sys
import warnings
from opcode import opname
from types import FrameType
from typing import Any

from opruntime.calls.guards.symbols import Symbols
from opruntime.errors import Line, user_line
from opruntime.ir.symbolic import Call, Expr, Symbol
from opruntime.tracing.scalars import Symbolic

KEY = "the clock"  # among the keys of numbers that must stay static
_CONVERSIONS = frozenset({"int", "float", "range"})


class Clock:
    """Unless it `is_followed`, the step gets plain numbers, and so each reading warns."""

    def __init__(self, symbols: Symbols) -> None:
        self.is_followed = False
        self.readings: dict[Symbol, Line | None] = {}
        self._symbols = symbols

    def reading(self, name: str, number: float) -> Any:
        if not self.is_followed:
            _warn(name, user_line())
            return number
        symbol = self._symbols.fixed(KEY, name, number)
        self.readings[symbol] = user_line()
        return Symbolic(symbol)

    def is_only_shown(self, expression: Expr) -> bool:
        """Whether it follows from a reading, and Python asks for its value only to make text of it."""
        if expression.symbols.isdisjoint(self.readings):
            return False
        if expression.kind is bool:  # a division tests its divisor
            return isinstance(expression, Call) and expression.function is operator.eq and 0 in expression.arguments
        frame: FrameType | None = sys._getframe()
        while frame is not None and str(frame.f_globals.get("__name__")).startswith("opruntime."):
            frame = frame.f_back
        if frame is None or "CALL" not in opname[frame.f_code.co_code[frame.f_lasti]]:
            return True
        return _CONVERSIONS.isdisjoint(frame.f_code.co_names)

    def note_use(self, expression: Expr) -> None:
        """The graph, a guard or a result needs `expression` on each call."""
        for symbol in expression.symbols & self.readings.keys():
            _warn(symbol.name, self.readings[symbol])


def _warn(name: str, line: Line | None) -> None:
    problem = f"{name} runs only while the step is traced, so later calls reuse this reading"
    warnings.warn_explicit(f"{problem}. Read the clock outside the step.", RuntimeWarning, *(line or (__file__, 0)))
