"""The one path that every primitive takes: executed or recorded, then noted on the gradient tapes."""

import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from opruntime.errors import Line, at_line, user_line
from opruntime.ir.graph import Graph, Node, Primitive, Value, concrete
from opruntime.ir.symbolic import Expr, Shape, Size, compare, evaluate, expressions_in, hint


class Context:
    """What becomes of a primitive: eager mode executes it, a recorder adds it to a graph."""

    def apply(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]
    ) -> tuple[Value, ...]:
        raise NotImplementedError

    def decide(self, expression: Expr) -> Any:
        """The expression's value in this call. What is recorded from now on holds only for that value."""
        return evaluate(expression, lambda part: getattr(part, "example", None))


class Recorder(Context):
    """Adds nodes to `graph`, one for each distinct piece of work."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.recorded: dict[Any, tuple[Value, ...]] = {}
        self.has_symbols = False

    def apply(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]
    ) -> tuple[Value, ...]:
        key = (primitive, operands, attributes)
        outputs = self.recorded.get(key)
        if outputs is not None:
            return outputs
        node = Node(primitive, operands, attributes, state.line or user_line())
        constant = primitive.foldable
        for operand in operands:
            if not operand.constant:
                constant = False
                break
        if constant and self.has_symbols and expressions_in(attributes):
            constant = False
        types = primitive.infer(operands, *attributes)
        outputs = node.outputs = tuple([Value(shape, dtype, node, constant) for shape, dtype in types])
        self.graph.nodes.append(node)
        if primitive.mergeable:
            self.recorded[key] = outputs
        return outputs

    def decide(self, expression: Expr) -> Any:
        value = self.graph.guards[expression] = super().decide(expression)
        return value


class _ThreadState(threading.local):
    context: Any = None  # the class attribute is eager mode, which installs itself
    tapes: tuple[Any, ...] = ()
    line: Line | None = None  # in a backward pass, the line of the forward op
    autocast: np.dtype[Any] | None = None


state = _ThreadState()


def set_default_context(context: Context) -> None:
    _ThreadState.context = context


@contextmanager
def using(context: Context, tapes: tuple[Any, ...] = ()) -> Iterator[None]:
    """Send this thread's primitives to `context`, and note them on `tapes` alone."""
    outer = state.context, state.tapes
    state.context, state.tapes = context, tapes
    try:
        yield
    finally:
        state.context, state.tapes = outer


def note(primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: Any) -> None:
    """Tell the tapes that `outputs` are the primitive's results, without applying it."""
    for tape in state.tapes:
        tape.record(primitive, operands, attributes, outputs)


def apply_many(primitive: Primitive, operands: tuple[Value, ...], *attributes: Any) -> tuple[Value, ...]:
    outputs: tuple[Value, ...] = state.context.apply(primitive, operands, attributes)
    for tape in state.tapes:
        tape.record(primitive, operands, attributes, outputs)
    return outputs


def apply(primitive: Primitive, operands: tuple[Value, ...], *attributes: Any) -> Value:
    return apply_many(primitive, operands, *attributes)[0]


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


def literal(number: Any, dtype: np.dtype[Any]) -> Value:
    """A 0-d constant. Equal literals are one value, so that work on them merges."""
    return _literal(number, repr(number), dtype)  # repr tells 0.0 from -0.0


@lru_cache(maxsize=1024)
def _literal(number: Any, _spelling: str, dtype: np.dtype[Any]) -> Value:
    with np.errstate(all="ignore"):
        return concrete(dtype.type(number))


def shown(shape: Shape) -> tuple[int, ...]:
    """A shape as the user's call has it, for a message."""
    return tuple(map(hint, shape))


def shape_error(message: str) -> ValueError:
    return ValueError(at_line(message, state.line or user_line()))
