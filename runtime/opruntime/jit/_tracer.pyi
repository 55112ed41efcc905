from collections.abc import Callable, Sequence
from typing import Any

from opruntime.errors import Line
from opruntime.jit.block_trace import BlockTrace
from opruntime.jit.interpreter import Frame
from opruntime.jit.places import Place, ScriptWriter

HANDLERS: dict[int, Callable[..., Any]]
PLAIN: frozenset[type]

def is_plain(item: Any) -> bool: ...
def real_type(item: Any) -> type: ...

class Operations:
    trace: BlockTrace
    package: str
    script: ScriptWriter
    frames: list[Frame]
    is_single: bool
    stop_at: int | None
    number: int
    operations: int
    numpy_time: int
    idle_operations: int
    state_reads: int
    depth: int
    nodes_before: int
    operation: tuple[Any, Sequence[Any], dict[str, Any]]
    is_undone: bool
    runs_users_code: bool
    finalisable: frozenset[int]
    watched: dict[int, Any]
    def __init__(self, trace: BlockTrace, package: str, is_single: bool, stop_at: int | None) -> None: ...
    def close(self) -> None: ...
    @property
    def may_stop(self) -> bool: ...
    def apply(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any: ...
    def call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any] = ...) -> Any: ...
    def value(self, item: Any) -> Any: ...
    def globals_of(self, frame: Frame) -> Place: ...
    def is_users(self, frame: Frame) -> bool: ...
    def line(self) -> Line: ...
    def natively(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any] = ...,
        *,
        is_composite: bool = False,
    ) -> Any: ...

class BinaryOperator:
    def __init__(self, function: Callable[[Any, Any], Any], otherwise: Callable[..., Any]) -> None: ...
    def __call__(self, t: Operations, a: Any, b: Any) -> Any: ...
