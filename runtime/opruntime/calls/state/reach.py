"""What one function can get at, as it is at one moment of a trace."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from io import IOBase
from types import FunctionType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

from opruntime.calls.state.bindings import ATTRIBUTE, dict_of
from opruntime.calls.state.code import mentions
from opruntime.calls.state.containers import is_watched
from opruntime.calls.state.library_objects import WatchedSource
from opruntime.calls.state.variables import RECORD_MODULES, Variables, slots_of
from opruntime.jit._guard import ABSENT

Reader = Callable[[], dict[Any, Any]]  # what some variables, attributes or items hold at the moment


class Reach:
    """Snapshots of what the user's code can get at from `roots`, the step's own local variables included."""

    def __init__(self, variables: Variables, roots: Iterable[tuple[str, Any]]) -> None:
        self.snapshots: list[tuple[Callable[[Any], str], Reader, dict[Any, Any]]] = []
        self.iterators: list[str] = []  # the closure variables that hold one which the step made
        self._variables = variables
        self._pending = deque(roots)
        self.seen: dict[int, Any] = {}
        while self._pending:
            name, item = self._pending.popleft()
            if id(item) not in self.seen:
                self.seen[id(item)] = item
                self._visit(name, item)

    def _note(self, spell: Callable[[Any], str], read: Reader) -> None:
        self.snapshots.append((spell, read, found := read()))
        self._pending += [(spell(key), item) for key, item in found.items()]

    def _visit(self, name: str, item: Any) -> None:
        kind, user_code = type(item), self._variables.user_code
        spell_item = lambda key: f"{name}[{key!r}]"  # noqa: E731
        if is_watched(item):
            self._watched(spell_item, item._container)
        elif issubclass(kind, dict):
            self._note(spell_item, lambda: dict(item.items()))
        elif issubclass(kind, list | deque | tuple):
            self._note(spell_item, lambda: dict(enumerate(item)))
        elif issubclass(kind, set):
            self._note(lambda _: name, lambda: {id(member): member for member in item})
        elif kind is FunctionType:
            self._function(item)
        elif kind is MethodType:
            self._pending += [(name, item.__func__), ("self", item.__self__)]
        elif kind is partial:
            self._pending += [(name, item.func), (name, item.args), (name, item.keywords)]
        elif kind in (staticmethod, classmethod):
            self._pending.append((name, item.__func__))
        elif kind is property:
            self._pending += [(name, item.fget), (name, item.fset)]
        elif (
            kind.__module__ in RECORD_MODULES
            or (item.__name__ if kind is ModuleType else _class_of(item).__module__) in user_code
        ):
            self._note(lambda key: f"{name}.{key}", partial(self._attributes, item))
            self._pending += [(base.__name__, base) for base in _class_of(item).__mro__]

    def _watched(self, spell: Callable[[Any], str], container: Any) -> None:
        """Reading it whole would guard it whole. Any change but an append opens it, and `given` is how it was then."""
        real_items = dict if container.base is dict else lambda items: dict(enumerate(items))
        if container.given is not None:
            self._note(spell, lambda: real_items(container.items_of(container.shown)))
            return
        count = len(container.appended)

        def changes() -> dict[Any, Any]:
            if container.given is None or container.base is tuple:
                return {} if container.is_log or len(container.appended) == count else {-1: None}
            old = real_items(
                container.given if container.base is dict else container.given + container.appended[:count]
            )
            new = real_items(container.items_of(container.shown))
            return {key: None for key in old | new if old.get(key, ABSENT) is not new.get(key, ABSENT)}

        self.snapshots.append((spell, changes, {}))
        self._pending += [(spell(key), item) for key, item in container.items_read.items()]

    def _function(self, function: Any) -> None:
        if function.__globals__.get("__name__") not in self._variables.user_code:
            self._pending.append(("", getattr(function, "__wrapped__", None)))
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        names = mentions(function.__code__).globals - function.__builtins__.keys()
        self._note(str, lambda: {name: ATTRIBUTE.get(cell, "cell_contents") for name, cell in cells.items()})
        self._note(lambda key: f"{function.__name__}.{key}", lambda: dict(vars(function)))
        self._pending += [("a default", function.__defaults__), ("a default", function.__kwdefaults__)]
        self.iterators += [
            name for name, cell in cells.items() if _is_own_iterator(ATTRIBUTE.get(cell, "cell_contents"))
        ]
        self._note(str, lambda: {name: function.__globals__.get(name, ABSENT) for name in names})

    def _attributes(self, owner: Any) -> dict[str, Any]:
        variables = vars(owner) if isinstance(owner, type) else dict_of(owner)
        found = slots_of(owner) | ({} if variables is ABSENT else dict(variables))
        mentioned = self._variables.mentioned
        is_whole = not isinstance(owner, type | ModuleType) and (
            mentioned.is_reflective or type(owner).__module__ == "collections"
        )
        return {
            name: item
            for name, item in found.items()
            if is_whole or name in mentioned.attributes or (name.startswith("__") and type(item) is FunctionType)
        }


def _is_own_iterator(item: Any) -> bool:
    is_watched_or_file = issubclass(type(item), WatchedSource | IOBase)
    return not is_watched_or_file and type(getattr(type(item), "__next__", None)) is WrapperDescriptorType


def _class_of(item: Any) -> type:
    return item if issubclass(type(item), type) else type(item)
