from typing import Any

from opruntime._guard import Program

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
    notes: Any
    def match(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[Any] | None: ...
    def arrays(self, registers: list[Any]) -> list[Any]: ...
    def run(self, registers: list[Any]) -> Any: ...

class Dispatcher:
    _entries: list[Entry]
    _hits: int
    _eager: Any
    _diverted: bool
    def _acquire(self) -> int: ...
    def _release(self) -> None: ...
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...
    def _call_compiled(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
