from collections.abc import Sequence
from typing import Any

from opruntime.ir.graph import Node, Primitive, Value

def kept(value: Value) -> Value: ...
def outline(value: Value) -> Value: ...

class Entries:
    journal: Any
    @property
    def tracked(self) -> set[int]: ...
    @property
    def entries(self) -> list[tuple[Node, tuple[int, ...]]]: ...
    @property
    def bypassed(self) -> set[int]: ...
    def record(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None: ...
    def enter(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None: ...

def run_backward(
    entries: list[tuple[Node, tuple[int, ...]]],
    seeds: Sequence[tuple[Value, Value]],
    watched: Sequence[Value],
    zeros: bool,
) -> list[Any]: ...
