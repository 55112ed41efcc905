from collections.abc import Callable
from typing import Any, TypeVar

from opruntime.jit._steps import Script

_Result = TypeVar("_Result")

class Point:
    frames: Any
    blocks: list[Block]
    hits: int
    traces: int
    last_traced: int | None
    misses: int
    def __init__(self, frames: Any, is_in_try: bool = False) -> None: ...

class Block:
    blank: list[Any]
    check: Script
    finish: Script
    executor: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    parameters: int
    result: int
    successor: Point | None
    caller: Any
    gain: int
    autocast: Any
    is_differentiated: bool
    has_effects: bool
    draws_from_state: bool
    locks: tuple[int, ...]
    fallback: Any
    rewind: Any
    notes: Any
    summary: Any
    stores: list[Any]
    route: tuple[int, ...] | None
    def complete(self, executor: Any, blank: list[Any]) -> None: ...
    def run_graph(self, values: list[Any]) -> bool: ...
    def run_finish(self) -> Any: ...

class Dispatcher:
    _start: Point
    _function: Callable[..., Any]
    _hits: int
    _traces: int
    _is_diverted: bool
    _is_plain: bool
    def _exclusively(self, function: Callable[..., _Result], *arguments: Any) -> _Result: ...
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...
    def _call_compiled(self, arguments: tuple[Any, ...], keywords: dict[str, Any], watcher: Any = None) -> Any: ...
