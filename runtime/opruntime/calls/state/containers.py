"""The dicts, lists and deques that a step reaches: what it reads of them, and what it changes.

A small one is opened at once: every item gets its stand-in and its guard. A large one, or a list that may
grow, is watched instead: the step gets a subclass that enters items as they are asked for, and opens it only when
it is used as a whole. So data that goes unread costs nothing, and neither does a list that only grows.
"""

import array
import copy
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any, Protocol

from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.jit._guard import ABSENT, UnpackDict, UnpackSequence
from opruntime.primitives.dispatch import decide
from opruntime.tracing.scalars import unwrapped

COPIED_WHOLE = (set, bytearray, array.array)  # these hold no arrays, and are compared with a copy


class Walker(Protocol):
    recipe: Recipe
    is_open: bool

    def enter(self, place: Place) -> Any: ...
    def enter_keys(self, keys: Iterable[Any]) -> None: ...
    def later(self, task: Callable[[], None]) -> None: ...


class Container:
    """`shown` is what the step gets: a copy, or for a subclass the real thing with its items swapped.

    If the step only appends to it, a log grows while tracing, and any other list on each call. One that the step
    reads is no log.
    """

    def __init__(self, walker: Walker, place: Place, *, watched: bool, is_log: bool) -> None:
        self.is_log = is_log
        self.walker = walker
        self.place = place
        self.real: Any = place.value
        self.base: Any = next(kind for kind in (dict, list, deque, tuple) if isinstance(self.real, kind))
        self.before = self.items_of(self.real)
        self.given: Any = None  # the items that the step was given, once it is open
        self.items_read: dict[Any, Any] = {}
        self._length: Any = None
        self._was_bypassed = False
        self._thread = threading.get_ident()
        if watched:
            limit = (self.real.maxlen,) if self.base is deque else ()
            self.shown = _WATCHED[self.base](self.before, *limit)
            self.shown._container = self
        else:
            self.shown = copy.copy(self.real) if type(self.real) is self.base else self.real
        self.appended: list[Any] = []

    def items_of(self, container: Any) -> Any:
        if self.base is dict:
            return dict(dict.items(container) if is_watched(container) else container.items())
        return list(self.base.__iter__(container))

    def is_watching(self) -> bool:
        return self.walker.is_open and threading.get_ident() == self._thread

    def is_changed(self) -> bool:
        """Whether the step has changed it so far, other than as a log."""
        if self.given is None:
            return bool(self.appended) and not self.is_log
        return self.base is not tuple and not is_same(self.given, self.items_of(self.shown))

    def is_bypassed(self) -> bool:
        """Whether compiled code, such as `heapq`'s, has changed it without a call of any of its methods."""
        if self.given is not None or self.base is not list or not is_watched(self.shown):
            return self._was_bypassed
        return not is_same(self.before, self.items_of(self.shown))

    def open(self) -> None:
        if self.given is not None:
            return
        self._was_bypassed = self.is_bypassed()
        places = unpack(self.walker.recipe, self.place, self.before)
        shown = [self.walker.enter(place) for place in places]
        self.walker.enter_keys(self.before if self.base is dict else ())
        self.given = dict(zip(self.before, shown, strict=True)) if self.base is dict else shown
        if self.base is not tuple:
            self.fill(self.given if self.base is dict else [*shown, *self.appended])

    def fill(self, items: Any) -> None:
        if self.base is dict and not is_watched(self.shown):
            refill(self.shown, items)
        else:
            self.base.clear(self.shown)
            (dict.update if self.base is dict else self.base.extend)(self.shown, items)

    def restore(self) -> None:
        if self.shown is self.real and self.given is not None:
            self.fill(self.before)

    def read(self, key: Any) -> Any:
        """One item, or ABSENT, with no guard on the others."""
        self.is_log = False
        if key not in self.items_read:
            try:
                item = self.before[key]
            except LookupError:
                item = ABSENT
            self.walker.enter_keys([key])
            self.items_read[key] = self.walker.enter(self.walker.recipe.item(self.place, key, item))
        return self.items_read[key]

    def length(self) -> Any:
        """With what the step has appended. Like any number, it becomes a run-time value once it is seen to change."""
        self.is_log = False
        if self._length is None:
            self._length = self.walker.enter(self.walker.recipe.derived(self.place, len, f"len({self.place.name})"))
        return self._length + len(self.appended)

    def from_end(self, index: int) -> Any:
        """The item of a list at a negative index, or ABSENT, with no guard on the length."""
        self.is_log = False
        return self.appended[index] if -index <= len(self.appended) else self.read(index + len(self.appended))


def unpack(recipe: Recipe, place: Place, items: Any, names: Callable[[Any], str] | None = None) -> list[Place]:
    """A place for each item of a dict or sequence, whose keys or length are guarded."""
    is_dict = isinstance(items, dict)
    spell = names or (lambda key: f"{place.name}[{key!r}]")
    first = len(recipe.examples)
    pairs = items.items() if is_dict else enumerate(items)
    places = [recipe.child(place, key, spell(key), item, is_item=True) for key, item in pairs]
    if is_dict and type(place.value).__iter__ is not dict.__iter__:  # an OrderedDict keeps an order of its own
        source = recipe.derived(place, as_dict)
        recipe.guard.check(UnpackDict(source.register, tuple(items), first), place)
    else:
        step = UnpackDict(place.register, tuple(items), first) if is_dict else None
        recipe.guard.check(step or UnpackSequence(place.register, len(items), first), place, place)
    return places


def as_dict(mapping: Any) -> dict[Any, Any]:
    return dict(mapping.items())


def refill(container: Any, items: Any) -> None:
    if isinstance(container, bytearray | array.array):
        container[:] = items
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


class _Watched:
    _container: Container

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._container.base

    def _is_closed(self) -> bool:
        """Whether single items can still be read without the rest."""
        container = self._container
        return container.given is None and not container.appended and container.is_watching()

    def _is_growing(self) -> bool:
        """Whether it is a list that the step has at most appended to, so that its end can be read without the rest."""
        container = self._container
        return container.given is None and container.base is list and container.is_watching()

    def _whole(self) -> Any:
        """The object whose own items are right to use: for other threads, and afterwards, the real one."""
        container = self._container
        if not container.is_watching():
            return container.real
        container.open()
        return tuple(container.given) if container.base is tuple else self

    def __getitem__(self, key: Any) -> Any:
        key = _decided(key)
        if self._is_closed() and (isinstance(self, dict) or type(key) is int):
            item = self._container.read(key)
            if item is ABSENT:
                raise KeyError(key) if isinstance(self, dict) else IndexError("index out of range")
            return item
        return self._container.base.__getitem__(self._whole(), key)

    def __len__(self) -> int:
        return operator.index(self._size())

    def __bool__(self) -> bool:
        return bool(self._size())

    def _size(self) -> Any:
        container = self._container
        return container.length() if self._is_closed() or self._is_growing() else container.base.__len__(self._whole())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._container.base, (self._container.items_of(self._whole()),)


class _WatchedDict(_Watched):
    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __contains__(self, key: Any) -> bool:
        return self.get(key, ABSENT) is not ABSENT


class _WatchedSequence(_Watched):
    def __radd__(self, other: Any) -> Any:
        return other + self._container.base(self._whole()) if isinstance(other, self.__class__) else NotImplemented


class _WatchedLog(_WatchedSequence):
    def __getitem__(self, key: Any) -> Any:
        if self._is_growing() and type(key) is int and key < 0:
            if (item := self._container.from_end(key)) is ABSENT:
                raise IndexError("list index out of range")
            return item
        if self._is_growing() and _is_tail(key):  # as in `losses[-10:]`
            backwards = map(self._container.from_end, range((key.stop or 0) - 1, key.start - 1, -1))
            return list(takewhile(lambda item: item is not ABSENT, backwards))[::-1]
        return super().__getitem__(key)

    def extend(self, items: Any) -> None:
        container, items = self._container, list(items)
        if container.given is None and container.is_watching():
            container.appended += items
        else:
            container.base.extend(self._whole(), items)

    def append(self, item: Any) -> None:
        self.extend([item])

    def __iadd__(self, items: Any) -> Any:
        self.extend(items)
        return self


def _decided(key: Any) -> Any:
    return tuple(map(_decided, key)) if type(key) is tuple else decide(unwrapped(key))


def _is_tail(key: Any) -> bool:
    if type(key) is not slice or key.step is not None:
        return False
    return all(type(end) is int and end < 0 for end in (key.start, -1 if key.stop is None else key.stop))


def is_watched(item: Any) -> bool:
    return issubclass(type(item), _Watched)


def _on_whole(method: Any) -> Callable[..., Any]:
    def opened(*operands: Any, **keywords: Any) -> Any:
        return method(*(item._whole() if is_watched(item) else item for item in operands), **keywords)

    return opened


def _watched_class(mixin: type, base: type) -> type:
    kept = {"__new__", "__init__", "__getattribute__", "__class_getitem__", "__sizeof__", "fromkeys"}
    kept.update(*map(vars, mixin.__mro__[:-1]))
    methods = {name: _on_whole(item) for name, item in vars(base).items() if callable(item) and name not in kept}
    return type(base.__name__, (mixin, base), methods)


_MIXINS = {dict: _WatchedDict, list: _WatchedLog, deque: _WatchedLog, tuple: _WatchedSequence}
_WATCHED = {base: _watched_class(mixin, base) for base, mixin in _MIXINS.items()}


def is_same(a: Any, b: Any) -> bool:
    """Whether two lists, or two dicts, hold the same objects in the same order."""
    if len(a) != len(b) or (isinstance(a, dict) and list(a) != list(b)):
        return False
    return all(map(operator.is_, *((a.values(), b.values()) if isinstance(a, dict) else (a, b))))
