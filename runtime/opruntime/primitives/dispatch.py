"""The one path that every primitive takes: executed or recorded, then noted on the gradient tapes."""

import operator
import threading
from collections.abc import Callable
from typing import Any

from opruntime.errors import at_line, user_line
from opruntime.ir._reuse import Reuses
from opruntime.ir.graph import Graph, Primitive, Value
from opruntime.ir.symbolic import Expr, Shape, Size, compare, hint, traced_value
from opruntime.primitives._dispatch import apply as apply
from opruntime.primitives._dispatch import apply_many as apply_many
from opruntime.primitives._dispatch import literal as literal
from opruntime.primitives._dispatch import note as note
from opruntime.primitives._dispatch import open_tapes as open_tapes
from opruntime.primitives._dispatch import record_node, tapes_abroad
from opruntime.primitives._dispatch import set_default_context as set_default_context
from opruntime.primitives._dispatch import state as state
from opruntime.primitives._dispatch import using as using
from opruntime.primitives._dispatch import without_collection as without_collection


class Context:
    """What becomes of a primitive: eager mode executes it, a recorder adds it to a graph."""

    is_for_one_call = False  # whether the user's code runs anew on each call, with no tracer watching it
    in_control_flow = False  # whether the code that is being traced will run another number of times than once
    may_stop = False  # whether the current operation can be left to the host, with no gradient or loop around it
    has_collectives = False  # whether an exchange with other ranks has been recorded
    library_shapes_vary = False  # whether a library call has given another shape than when it was traced

    def apply(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]
    ) -> tuple[Value, ...]:
        raise NotImplementedError

    def decide(self, expression: Expr) -> Any:
        """The expression's value in this call. What is recorded from now on holds only for that value."""
        return traced_value(expression)

    def attempt(self, expression: Expr) -> None:
        """Raise here what Python would raise here, and keep the graph for no value."""
        if not expression.late:
            Context.decide(self, expression)


class Recorder(Context):
    """Adds nodes to `graph`, one for each distinct piece of work."""

    most_nodes = 1_000_000  # so that an endless loop ends in an error before it fills the memory

    def __init__(self) -> None:
        self.graph = Graph()
        self.recorded: dict[Any, tuple[Value, ...]] = {}
        self.reuses = Reuses()
        self.has_symbols = False

    apply = record_node

    def decide(self, expression: Expr) -> Any:
        value = self.graph.guards[expression] = super().decide(expression)
        return value


def is_tracing() -> bool:
    return isinstance(state.context, Recorder)


def is_tracked(value: Value) -> bool:
    """Whether a gradient would be lost if this thread took the value's contents out of the tapes' sight."""
    tapes = [*state.tapes, *[tape for tape in tapes_abroad() if threading.get_ident() not in tape.peers]]
    return any(value.serial in tape.tracked for tape in tapes)


def decide(item: Any) -> Any:
    """A Python number for a size or scalar expression, recording the guard."""
    return state.context.decide(item) if isinstance(item, Expr) else item


def holds(a: Size, relation: Callable[[Any, Any], bool], b: Size) -> bool:
    """Compare two sizes by value. Every such comparison comes here, so that its guard is recorded."""
    if type(a) is int and type(b) is int:
        return relation(a, b)
    return bool(decide(compare(relation, a, b)))


def same_shape(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(holds(x, operator.eq, y) for x, y in zip(a, b, strict=True)))


def shown(shape: Shape) -> tuple[int, ...]:
    """A shape as the user's call has it, for a message."""
    return tuple(map(hint, shape))


def shape_error(message: str) -> ValueError:
    return ValueError(at_line(message, state.line or user_line()))
