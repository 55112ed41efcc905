"""Tracing a branch or a loop's body: its nodes are recorded in the step's trace, and then cut out of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opruntime.errors import trace_error
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import state, using
from opruntime.primitives.elementwise import is_differentiable
from opruntime.primitives.views import STOP_GRADIENT
from opruntime.tracing.tensor import Storage, Tensor

_TRACE_CACHES = ("recorded", "_late_sizes", "_late_guards", "numbers")  # what they learn in a region holds only there


class _Context:
    """The trace under another identity, so that a storage from outside the region is seen when it is first used."""

    enclosing: Any
    touched: dict[Storage, Value]

    def __init__(self, enclosing: Any) -> None:
        vars(self).update(enclosing=enclosing, touched={})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.enclosing.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self.enclosing, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.enclosing, name, value)

    def adopt(self, storage: Storage) -> Storage:
        if storage.owner is not self.enclosing:
            with using(self.enclosing, state.tapes):
                storage = self.enclosing.adopt(storage)
        if type(storage) is Storage:  # any other kind reads and writes through one of these
            self.touched.setdefault(storage, storage.value)
        return storage

    def capture(self, array: Any) -> Tensor:
        with using(self.enclosing, state.tapes):
            tensor: Tensor = self.enclosing.capture(array)
        return tensor


@contextmanager
def in_control_flow() -> Iterator[None]:
    context = state.context
    outer, context.in_control_flow = context.in_control_flow, True
    try:
        yield
    finally:
        context.in_control_flow = outer


def is_within(outer: Any) -> bool:
    """Whether the current context is `outer`, or a region in it."""
    context = state.context
    while context is not outer and type(context) is _Context:
        context = context.enclosing
    return context is outer


class Shadow:
    """Stands in for a tape in a region. It keeps nothing, and only tells which values may carry a derivative."""

    tape: Any
    derived: set[int]

    def __init__(self, tape: Any) -> None:
        vars(self).update(tape=tape, derived=set(), tracked=self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.tape, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.tape, name, value)

    def __contains__(self, serial: int) -> bool:
        return serial in self.derived or serial in self.tape.tracked

    def record(
        self, primitive: Primitive, operands: Sequence[Value], attributes: Any, outputs: Sequence[Value]
    ) -> None:
        if primitive is not STOP_GRADIENT and any(operand.serial in self for operand in operands):
            self.watch_all(outputs)

    def watch_all(self, values: Sequence[Value]) -> None:
        self.derived.update(value.serial for value in values if is_differentiable(value.dtype))


class Region:
    """`nodes` compute what a function did. Its writes to outer storages are undone, and listed in `writes`.

    `carried` are values that stand for those of any iteration, which may carry a derivative even if they do not.
    """

    def __init__(self, carried: Sequence[Value] = ()) -> None:
        self.nodes: list[Node] = []
        self.writes: dict[Storage, Value] = {}
        self._shadows = tuple(map(Shadow, state.tapes))
        for shadow in self._shadows:
            shadow.watch_all(carried)

    def run(self, function: Callable[[], Any]) -> Any:
        trace = state.context
        context: Any = _Context(trace)
        nodes = trace.graph.nodes
        start = len(nodes)
        caches = {name: getattr(trace, name) for name in _TRACE_CACHES}
        for name, cache in caches.items():
            setattr(trace, name, {} if name == "recorded" else dict(cache))
        try:
            with using(context, self._shadows):
                return function()
        finally:
            for name, cache in caches.items():
                setattr(trace, name, cache)
            self.nodes += nodes[start:]
            del nodes[start:]
            for storage, before in context.touched.items():
                if storage.value is not before:
                    self.writes[storage], storage.value = storage.value, before

    def derive(self, function: Callable[[], Any]) -> Any:
        """`run`, for a transform of nodes that are traced already. It has no place for what a user's rule writes."""
        result = self.run(function)
        if self.writes:
            problem = "A gradient rule draws or writes to an array, within a branch, a loop, rt.vmap or a Jacobian"
            raise trace_error(problem, "Do that in the forward function.")
        return result
