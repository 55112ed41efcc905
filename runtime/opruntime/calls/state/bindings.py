"""The variables and attributes that hold stand-ins while a step is traced, and get their own values back after."""

import operator
import os
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from opruntime.calls.guards.recipe import Place
from opruntime.jit._guard import ABSENT


class Access(NamedTuple):
    """How to get at one kind of variable, with none of the owner's own hooks in the way."""

    get: Callable[[Any, Any], Any]
    set: Callable[[Any, Any, Any], None]
    delete: Callable[[Any, Any], None]

    def put(self, owner: Any, key: Any, value: Any) -> None:
        if value is not ABSENT:
            self.set(owner, key, value)
        elif self.get(owner, key) is not ABSENT:
            self.delete(owner, key)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty cell raises the latter
        return ABSENT


def value_in_context(variable: Any, _: Any = None) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


ITEM = Access(lambda mapping, key: dict.get(mapping, key, ABSENT), operator.setitem, operator.delitem)
ATTRIBUTE = Access(_attribute, object.__setattr__, object.__delattr__)
CLASS_ATTRIBUTE = Access(lambda kind, name: vars(kind).get(name, ABSENT), type.__setattr__, type.__delattr__)
CONTEXT = Access(value_in_context, lambda variable, _, value: variable.set(value), lambda *_: None)  # none can be unset


def dict_of(owner: Any) -> Any:
    """Its `__dict__`, or ABSENT."""
    return vars(owner) if issubclass(type(owner), threading.local) else ATTRIBUTE.get(owner, "__dict__")


@dataclass(eq=False, repr=False)
class Binding:
    owner: Place
    key: Any
    access: Access
    real: Any
    shown: Any  # what the step was given in place of `real`
    is_stored: bool = False  # it is a closure cell that the step's code may rebind

    @property
    def variable(self) -> Any:
        """Its name in the user's code."""
        return self.owner.name.rpartition(" ")[2] if self.key == "cell_contents" else self.key

    def current(self) -> Any:
        return self.access.get(self.owner.value, self.key)

    def put(self, value: Any) -> None:
        self.access.put(self.owner.value, self.key, value)


class Busy(BaseException):
    """Another thread's trace has stand-ins in the same state. No handler in the user's step should catch this."""

    def __init__(self, finished: threading.Event) -> None:
        self.finished = finished


class Claims:
    """The variables that one trace is using, which no other may use at the same time."""

    lock = threading.RLock()  # held while stand-ins are put in or taken out
    _owners: dict[Hashable, "Claims"] = {}  # noqa: RUF012 - shared by all traces

    def __init__(self) -> None:
        self._keys: list[Hashable] = []
        self._finished = threading.Event()
        self._thread = threading.get_ident()

    def check(self, owner: Any, key: Any = None) -> None:
        other = self._owners.get((id(owner), key), self)
        if other._thread != self._thread:
            raise Busy(other._finished)

    def take(self, owner: Any, key: Any = None) -> None:
        if self._owners.setdefault((id(owner), key), self) is self:
            self._keys.append((id(owner), key))

    def release(self) -> None:
        for key in self._keys:
            self._owners.pop(key, None)
        self._finished.set()

    @classmethod
    def _forget_other_threads(cls) -> None:
        cls.lock, cls._owners = threading.RLock(), {}


os.register_at_fork(after_in_child=Claims._forget_other_threads)
