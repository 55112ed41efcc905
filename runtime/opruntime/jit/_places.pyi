from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from opruntime.errors import Line
from opruntime.jit._steps import Read, Step

_Note = TypeVar("_Note")

class Place:
    register: int
    value: Any
    key: Hashable
    name: str
    parent: Place | None
    is_argument: bool
    is_typed: bool
    is_unsteady: bool
    shown: Any
    def __init__(self, register: int, value: Any, name: str, key: Hashable, is_argument: bool = False) -> None: ...
    def _as_tree(self) -> Any: ...

class Registers:
    checks: list[Step]
    shown: list[Place]
    blank: list[Any]
    def register(self, constant: Any = None) -> int: ...
    def constant(self, value: Any, name: str = "") -> Place: ...
    def child(self, parent: Place, route: Hashable, name: str, value: Any, is_item: bool = False) -> Place: ...
    def read(self, kind: type[Read], parent: Place, key: Any, name: str, value: Any, is_item: bool = False) -> Any: ...
    def guard(self, step: Step, place: Place | None, expected: str = "", line: Line | None = None) -> None: ...
    def notes_by(self, note: type[_Note], describe: Callable[[Any], str]) -> dict[Step, _Note]: ...
    def forget_values(self) -> None: ...
