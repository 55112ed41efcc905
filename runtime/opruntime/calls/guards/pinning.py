"""Lets Python read a traced value that follows from the step's settings alone, as in `range(DEPTHS[0])`.

Settings are sizes, scalars, and small hidden arrays that the step leaves alone. The graph is kept for their values.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.errors import TraceError, trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr, expressions_in
from opruntime.jit._guard import Equals
from opruntime.primitives.dispatch import decide

_LARGEST_SETTING = 1024  # elements


def _is_setting(place: Place) -> bool:
    is_table = type(place.value) is np.ndarray and not place.is_argument and place.value.size <= _LARGEST_SETTING
    return is_table or isinstance(place.value, np.generic)


class Pins:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._refusals: dict[int, TraceError] = {}  # by the id of the setting, should the step go on to change it

    def pin(self, value: Value, places: Mapping[Value, Place], scalars: Mapping[Value, Expr]) -> bool:
        """Guard the inputs that `value` follows from, if all are settings. The mappings say what each input is."""
        expressions, settings = [], []
        pending, seen = [value], {value}
        while pending:
            part = pending.pop()
            if part in scalars:
                expressions.append(scalars[part])
            elif part in places and _is_setting(places[part]):
                settings.append(places[part])
                expressions += expressions_in(part.shape)
            elif part.node is None or part.node.primitive.has_effect(*part.node.attributes):
                return False
            else:
                expressions += expressions_in(part.node.attributes)
                pending += {operand for operand in part.node.operands if not operand.constant} - seen
                seen.update(part.node.operands)
        if any(expression.late for expression in expressions):
            return False
        for expression in expressions:
            decide(expression)
        for place in settings:
            if id(place.value) not in self._refusals:
                self._guard(place)
        return True

    def _guard(self, place: Place) -> None:
        contents = self._recipe.derived(place, type(place.value).tobytes)
        self._recipe.guard.expect(
            Equals(contents.register, contents.value), f"Python reads {place.name}, which changed"
        )
        problem = f"Python needs a value that depends on {place.name}, which the step changes on each call"
        self._refusals[id(place.value)] = trace_error(problem, "Use np.where, rt.cond or rt.while_loop.")

    def refuse_changes(self, changed: Iterable[Any]) -> None:
        """A setting that the step writes or replaces would need a new trace on every call."""
        for item in changed:
            if id(item) in self._refusals:
                raise self._refusals[id(item)]
