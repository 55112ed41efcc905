from collections.abc import Sequence
from typing import Any, TypeVar, final

from opruntime.backends._slots import DeviceAddress, SizeTable
from opruntime.backends.base import Array, Binding
from opruntime.ir.symbolic import Expr
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.plan import Plan

_Entry = TypeVar("_Entry")
_Results = tuple[tuple[int, tuple[int, ...]], ...]

class ShapeCache:
    atoms: tuple[Expr, ...]
    def __init__(self, atoms: Sequence[Expr], known: dict[Expr, Any]) -> None: ...
    def get(self) -> Any: ...
    def put(self, entry: _Entry) -> _Entry: ...
    def clear(self) -> None: ...

@final
class Placement:
    results: _Results
    bytes: int
    def __init__(
        self, slots: list[DeviceAddress], sizes: SizeTable, positions: list[int], results: _Results, bytes: int
    ) -> None: ...

class Placements(ShapeCache):
    current: Placement | None
    def select(self, plan: Plan) -> Placement: ...

@final
class Segment(ShapeCache):
    nodes: list[KernelNode]
    bind_host: Any
    target: int
    def __init__(self, nodes: list[KernelNode], atoms: Sequence[Expr], known: Any, bind_host: Any) -> None: ...

@final
class Replayer:
    plan: Plan
    def __init__(self, plan: Plan, binding: Binding, segments: list[Segment], waits: bool) -> None: ...
    def arena_moved(self) -> None: ...
    def run(self, executor: Any, arrays: list[Array], parameters: tuple[Any, ...]) -> list[Array]: ...
