from collections.abc import Callable
from typing import Any, TypeVar

from opruntime.jit._guard import Program

_Result = TypeVar("_Result")

class Entry:
    blank: list[Any]
    guard: Program
    prepare: Program
    finish: Program
    executor: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: int
    result: int
    rewind: Any
    hidden_writes: dict[str, tuple[int, int]]
    notes: Any
    def complete(self, executor: Any, blank: list[Any]) -> None: ...
    def run(self, registers: list[Any]) -> Any: ...

class Dispatcher:
    _entries: list[Entry]
    _hits: int
    _eager: Any
    _diverted: bool
    def _exclusively(self, function: Callable[..., _Result], *arguments: Any) -> _Result: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
    def _call_compiled(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
