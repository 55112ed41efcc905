"""Tracing a branch or a loop's body: its nodes are recorded in the step's trace, and then cut out of it."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import state, using
from opruntime.tracing.tensor import Storage, Tensor

Application = tuple[Primitive, tuple[Value, ...], tuple[Any, ...], tuple[Value, ...]]

_TRACE_CACHES = ("recorded", "_late_sizes", "_late_guards")  # what they learn in a region holds only there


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


class _Tracked:
    """The serials of the values that may carry a gradient for one of `tapes`."""

    def __init__(self, tapes: list[Any]) -> None:
        self.tapes = tapes
        self.derived: set[int] = set()

    def __contains__(self, serial: int) -> bool:
        return serial in self.derived or any(serial in tape.tracked for tape in self.tapes)


class Region:
    """`nodes` compute what a function did. Its writes to outer storages are undone, and listed in `writes`.

    While gradients are being taken it is also the only tape, and keeps `applications` for a real one to read.
    """

    def __init__(self, before: "Region | None" = None) -> None:
        self.nodes: list[Node] = list(before.nodes) if before else []
        self.applications: list[Application] = list(before.applications) if before else []
        self.writes: dict[Storage, Value] = {}
        self.depth = sum(tape.depth for tape in state.tapes)
        self.tracked = _Tracked([*state.tapes, *filter(None, [before])])

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Region":
        """For nodes that were recorded earlier, and have been taken out of the trace's graph."""
        region = cls()
        region.nodes = list(nodes)
        for node in nodes:
            region.record(node.primitive, node.operands, node.attributes, node.outputs)
        return region

    def record(self, *application: Any) -> None:
        self.applications.append(application)
        _, operands, _, outputs = application
        if any(operand.serial in self.tracked for operand in operands):
            self.tracked.derived.update(output.serial for output in outputs if output.dtype.kind not in "biu")

    def run(self, function: Callable[[], Any]) -> Any:
        trace = state.context
        context: Any = _Context(trace)
        nodes = trace.graph.nodes
        start = len(nodes)
        caches = {name: getattr(trace, name) for name in _TRACE_CACHES}
        for name, cache in caches.items():
            setattr(trace, name, {} if name == "recorded" else dict(cache))
        try:
            with using(context, (self,) if state.tapes else ()):
                return function()
        finally:
            for name, cache in caches.items():
                setattr(trace, name, cache)
            self.nodes += nodes[start:]
            del nodes[start:]
            for storage, before in context.touched.items():
                if storage.value is not before:
                    self.writes[storage], storage.value = storage.value, before
