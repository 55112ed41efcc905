"""The steps that a trace leaves for later calls to follow, as they are put together."""

import reprlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import Line
from opruntime.jit._guard import ABSENT, Call, ReadAttribute, ReadItem, SameAs, Step
from opruntime.tracing.tensor import is_array, is_tensor

_LONGEST_NAME = 120


class Place(NamedTuple):
    """Where each call finds a value, and what the traced call found there."""

    register: int
    value: Any
    name: str  # as the user would spell it
    key: int  # the same for this route in every trace of the function
    parent: "Place | None" = None
    is_argument: bool = False  # it was passed, and is not state that the step reaches
    depth: int = 0  # how many containers lie directly around it

    def route(self) -> list[int]:
        """The registers that lead to it."""
        registers, place = [self.register], self.parent
        while place is not None:
            registers.append(place.register)
            place = place.parent
        return registers[::-1]


class Note(NamedTuple):
    """What a step expects of a register. It keeps none of the user's objects alive."""

    register: int | None  # None if `expected` is the whole reason for a miss
    name: str
    expected: str
    container: int | None = None  # the key of a place to read more sparingly, should the step fail
    line: Line | None = None  # where Python needed the number itself


def describe(value: Any) -> str:
    if value is ABSENT:
        return "absent"
    if is_tensor(value):
        return "a Tensor"
    if is_array(value):
        flags = value.flags
        order = "" if flags.c_contiguous else f" with strides {value.strides}"
        access = "" if getattr(flags, "writeable", True) else "read-only "
        return f"a {access}{type(value).__module__} {value.dtype.name} array of shape {value.shape}{order}"
    if isinstance(value, dict):
        return f"a {type(value).__name__} with the keys {reprlib.repr(list(dict.keys(value)))}"
    if type(value) in (list, tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if isinstance(value, np.generic):
        return repr(value)
    if value is None or type(value) in (bool, int, float, complex, str, bytes, range, slice, set, frozenset):
        return reprlib.repr(value)
    return f"the {type(value).__name__} at {id(value):#x}"


class Stage:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.notes: dict[Step, Note] = {}

    def check(self, step: Step, place: Place, container: Place | None = None, expected: str = "") -> None:
        self.steps.append(step)
        key = None if container is None else container.key
        self.notes[step] = Note(place.register, place.name, expected or describe(place.value), key)

    def expect(self, step: Step, reason_for_miss: str, *, first: bool = False) -> None:
        self.steps.insert(0 if first else len(self.steps), step)
        self.notes[step] = Note(None, "", reason_for_miss)


class Recipe:
    """`examples` holds the registers of the traced call, as they are once `guard` has run."""

    def __init__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.guard, self.prepare = Stage(), Stage()
        self.examples: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._constant_places: dict[int, Place] = {}
        self.arguments = Place(self.register(arguments), arguments, "the arguments", 0, is_argument=True)
        self.keywords = Place(self.register(keywords), keywords, "the keyword arguments", 1, is_argument=True)

    def register(self, example: Any = None) -> int:
        self.examples.append(example)
        return len(self.examples) - 1

    def constant(self, value: Any, name: str = "") -> Place:
        if id(value) not in self._constant_places:
            place = self._constant_places[id(value)] = Place(self.register(value), value, name, id(value))
            self.constants[place.register] = value
        return self._constant_places[id(value)]

    def child(self, parent: Place, route: Hashable, name: str, value: Any, *, is_item: bool = False) -> Place:
        """A place in a new register, which a step has yet to fill."""
        name = name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}"
        key = hash((parent.key, str(route)))  # the text tells -1 from -2, which hash alike
        is_argument, depth = (parent.is_argument, parent.depth + 1) if is_item else (False, 0)
        return Place(self.register(value), value, name, key, parent, is_argument, depth)

    def item(self, parent: Place, key: Any, value: Any, name: str | None = None) -> Place:
        place = self.child(parent, key, name or f"{parent.name}[{reprlib.repr(key)}]", value, is_item=name is None)
        self.guard.steps.append(ReadItem(parent.register, key, place.register))
        return place

    def attribute(self, parent: Place, attribute: str, name: str | None = None) -> Place:
        value = getattr(parent.value, attribute, ABSENT)
        place = self.child(parent, attribute, name or f"{parent.name}.{attribute}", value)
        self.guard.steps.append(ReadAttribute(parent.register, attribute, place.register))
        return place

    def derived(self, parent: Place, function: Callable[[Any], Any], name: str | None = None) -> Place:
        """`function` of what `parent` holds."""
        value = function(parent.value)
        place = self.child(parent, function.__name__, name or parent.name, value, is_item=True)
        self.guard.steps.append(Call(function, [parent.register], place.register))
        return place

    def same(self, place: Place, first: Place) -> None:
        self.guard.check(SameAs(place.register, first.register), place, expected=f"the same object as {first.name}")

    def blank(self) -> list[Any]:
        return [self.constants.get(register) for register in range(len(self.examples))]
