"""The tracer's forms of the objects that a step makes and that cannot hold stand-ins themselves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any, ClassVar

import numpy as np

from opruntime.ir.symbolic import Size
from opruntime.jit.places import Stop, Unlike


@dataclass(eq=False)
class Closure:
    """A function. `parts` are what it was made with, such as `__closure__`, and `attributes` were set later."""

    code: CodeType
    scope: dict[str, Any]
    parts: dict[str, Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    apparent_type: ClassVar[type] = FunctionType


@dataclass(eq=False)
class Bound:
    """A method. For one of an array, a string or a random generator, `function` is its name."""

    function: Any
    owner: Any
    apparent_type: ClassVar[type] = MethodType


@dataclass(eq=False)
class Range:
    """A range with a run-time bound."""

    bounds: tuple[Any, ...]
    apparent_type: ClassVar[type] = range


@dataclass(eq=False)
class View:
    """What a dict's method `keys`, `values` or `items` returns."""

    mapping: Any
    method: Callable[[Any], Any]

    @property
    def apparent_type(self) -> type:
        return type(self.method(self.method.__objclass__()))  # type: ignore[attr-defined]


@dataclass(eq=False)
class ObjectVector:
    """A one-dimensional array with `dtype=object`."""

    elements: list[Any]
    apparent_type: ClassVar[type] = np.ndarray


@dataclass(eq=False)
class Super:
    kind: type
    owner: Any
    apparent_type: ClassVar[type] = super


@dataclass
class Text:
    """A string that only the host can make, by `recipe`. See `reports.py`."""

    recipe: list[Any]
    apparent_type: ClassVar[type] = str


class Cursor:
    """An iterator over `source`, which `zip` and its kin can take. `fetch` gives an item, or raises StopIteration."""

    apparent_type: type = type(iter([0]))

    def __init__(self, source: Any, fetch: Callable[[Any], Any], position: Size = 0, step: int = 1) -> None:
        self.source, self.position, self.step = source, position, step
        self.size: Size | None = None  # where it ends, if any position will do for `fetch`
        self.is_positional = False  # whether `position` is all that advancing changes in it
        self.is_private = False  # whether only the iterator that it was made for can advance it
        self._fetch = fetch
        self.is_intact: Callable[[], bool] = lambda: True  # whether a new iterator over `source` could take its place
        self.number = 0  # of the operation that made it

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self.source is None:
            raise StopIteration
        try:
            item = self._fetch(self.position)
        except StopIteration:
            self.source = None
            raise
        self.position += self.step
        return item


@dataclass(eq=False)
class Either:
    """A Python number on the runs where `is_number`, and else a NumPy scalar. `tensor` holds it on all runs."""

    tensor: Any
    number: Any
    is_number: Any

    @property
    def apparent_type(self) -> type:
        raise Stop("the type of a number that a loop or a branch decides")


class Unknown:
    """What an earlier iteration of a rolled loop has left, and that the loop does not carry."""

    @property
    def apparent_type(self) -> type:
        raise Unlike


class Callback:
    """How opruntime's own code, such as `rt.grad`, holds one of the step's callables."""

    def __init__(self, tracer: Any, target: Any, example: Any) -> None:
        self.tracer, self.target = tracer, target
        self.real: Any = None  # for calls that are not traced, once the block is kept for this very function
        code = example.code if type(example) is Closure else getattr(example, "__code__", None)
        self.__name__ = code.co_name if code else type(example).__name__
        self.__code__ = code

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self.tracer is not None and self.tracer.is_current():
            return self.tracer.call_back(self.target, arguments, keywords)
        return self.pinned()(*arguments, **keywords)

    def pinned(self) -> Any:
        if self.real is None:
            self.real = self.tracer.pin(self.target)
        return self.real

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`."""
        return self.tracer.likeness(self.target)

    def _as_tree(self) -> Any:
        return self.tracer.opened(self.target)


class Setting:
    """How opruntime's own code holds an object's attribute that has no array in it, and so need not be read."""

    def __init__(self, target: Any) -> None:
        self.target = target


WRAPPERS = (Callback, Setting)
STAND_INS = (Closure, Bound, Range, View, ObjectVector, Super, Cursor, Either, Unknown, Text)
