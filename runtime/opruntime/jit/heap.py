"""What a block reads from the containers outside it, and what it stores there. No store happens until its finish."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from copy import copy
from typing import Any

from opruntime.jit._steps import ABSENT, Apart, Extent, LookUp, lookup
from opruntime.jit.places import Place, ScriptWriter, Stop
from opruntime.tracing.scalars import Symbolic

IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`: the built-in types, and most others that are written in C
WHOLE = object()  # as a key: the container's length, keys or order
_FIXED_KEYS = frozenset({str, int, type, object})
_UNDONE = ("stored", "appended", "deleted", "is_blurred")


class _Contents:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.found: dict[Hashable, Any] = {}
        self.stored: dict[Hashable, list[Any]] = {}  # the operands of each store, whose last is the item
        self.appended: list[Any] = []
        self.deleted: list[Any] = []  # keys, which may have been stored again since
        self.setters: dict[Hashable, tuple[Any, ...]] = {}  # the function of each store, and its operands but the item
        self.is_blurred = False  # a store may have changed any item but those in `stored`
        self.rewritten: list[Any] | None = None


def is_run_time(key: Any) -> bool:
    return type(key) in (Place, Symbolic) or (type(key) is tuple and any(map(is_run_time, key)))


def _is_vague(key: Any) -> bool:
    """Whether it may equal another key on some calls. An object does not, once it is told apart from the others."""
    if type(key) is Place:
        return lookup(type(key.value), "__eq__") is not object.__eq__
    return type(key) is Symbolic or (type(key) is tuple and any(map(is_run_time, key)))


def _identity(key: Any) -> Hashable:
    """Comparing a run-time number would add a guard."""
    return key.expr if type(key) is Symbolic else tuple(map(_identity, key)) if type(key) is tuple else key


def _stands_for(item: Any, place: Any) -> bool:
    return type(place) is Place and any(item is form for form in (place, place.shown, place.value))


class Heap:
    """An owner is the place of a container, a cell or an object with slots. `effects` are calls, in program order."""

    def __init__(self, script: ScriptWriter) -> None:
        self.effects: list[tuple[Callable[..., Any], list[Any]]] = []
        self._script = script
        self._contents: dict[Place, _Contents] = {}
        self._writers: dict[Hashable, set[Place]] = {}  # by key; under WHOLE, those whose keys cannot tell
        self._written: dict[Place, None] = {}
        self._suspects: dict[Place, None] = {}  # owners that must not turn out to be one of those
        self._keys: dict[Place, None] = {}  # the objects that are used as keys
        self._lookups: dict[tuple[type, str], Any] = {}
        self._class_stores: dict[str, tuple[type, Any]] = {}

    def _access(self, owner: Place, key: Hashable) -> _Contents:
        if type(key) is Place:
            self._keys[key] = None
        if self._written and owner not in self._suspects:
            for writers in [self._written] if key is WHOLE else [self._writers.get(key), self._writers.get(WHOLE)]:
                if writers and len(writers) > (owner in writers):
                    self._suspects[owner] = None
        return self._contents.get(owner) or self._contents.setdefault(owner, _Contents(owner))

    def read(self, owner: Place, key: Any, find: Callable[[], Any]) -> Any:
        """What is at `key` by now. `find` adds the step that reads what was there when the block began."""
        is_vague, identity = (False, key) if type(key) in _FIXED_KEYS else (_is_vague(key), _identity(key))
        contents = self._access(owner, WHOLE if is_vague else key)
        if identity in contents.stored:
            return contents.stored[identity][-1]
        if contents.is_blurred or (is_vague and contents.stored):
            raise Stop(f"reading {owner.name} after changing it")
        if identity not in contents.found:
            contents.found[identity] = find()
        return contents.found[identity]

    def unchanged(self, owner: Any, name: str) -> Any:
        """A quick `read`, of what has been read before and cannot have been stored to. Otherwise ABSENT."""
        contents = self._contents.get(owner) if type(owner) is Place else None
        if contents is None or owner in self._written:
            return ABSENT
        if owner not in self._suspects and (name in self._writers or WHOLE in self._writers):
            return ABSENT
        return contents.found.get(name, ABSENT)

    def found(self, owner: Place, key: Hashable, place: Place) -> Any:
        """The place of what was at `key` when the block began, which is `place` unless that has been read already."""
        return self._access(owner, key).found.setdefault(key, place)

    def is_changed(self, owner: Place) -> bool:
        self._access(owner, WHOLE)
        return owner in self._written

    def appended(self, owner: Place) -> list[Any]:
        return self._access(owner, WHOLE).appended

    def deleted(self, owner: Place) -> list[Any]:
        return self._access(owner, WHOLE).deleted

    def is_blurred(self, owner: Place) -> bool:
        """Whether the block can no longer tell which items it has."""
        return self._access(owner, WHOLE).is_blurred

    def stored_keys(self, owner: Place, *, is_resize_known: bool = False) -> Collection[Any]:
        """Where the block has stored or deleted. A resize stops it, unless the caller allows for that."""
        contents = self._access(owner, WHOLE)
        if contents.is_blurred or ((contents.appended or contents.deleted) and not is_resize_known):
            raise Stop(f"reading {owner.name} after changing it")
        return contents.stored.keys()

    def stores(self, owner: Place, *, is_resize_known: bool = False) -> dict[Any, Any]:
        """The items at `stored_keys`."""
        keys, stored = self.stored_keys(owner, is_resize_known=is_resize_known), self._contents[owner].stored
        return {key: stored[key][-1] for key in keys if stored[key][-1] is not ABSENT}

    def store(self, owner: Place, key: Any, function: Callable[..., Any], *operands: Any) -> None:
        """`function(owner, *operands)` puts the last operand at `key`. Only the last store at a key is done."""
        is_vague = _is_vague(key)
        identity = _identity(key)
        is_sequence = issubclass(type(owner.value), list | deque)  # another name for it may count from the other end
        contents = self._note_writer(owner, WHOLE if is_vague or is_sequence else key)
        if contents.stored.get(identity, [ABSENT])[-1] is not ABSENT:
            contents.stored[identity][-1] = operands[-1]
            return
        if is_vague or contents.is_blurred:
            contents.stored, contents.is_blurred = {}, True
        contents.stored.pop(identity, None)  # a key that was deleted goes last
        contents.stored[identity], contents.setters[identity] = [owner, *operands], (function, *operands[:-1])
        self.effects.append((function, contents.stored[identity]))

    def store_again(self, owner: Place, key: Hashable, item: Any) -> None:
        """As an earlier store at `key` did, though that may have been undone."""
        self.store(owner, key, *self._contents[owner].setters[key], item)

    def known(self, owner: Place, key: Hashable, default: Any) -> Any:
        """What is at `key`, if that needs no further step."""
        contents = self._contents[owner]
        found = contents.stored[key][-1] if key in contents.stored else contents.found.get(key, ABSENT)
        return default if found is ABSENT else found

    def snapshot(self, owner: Place) -> tuple[Any, Callable[[], None]]:
        """What stays as it is while items are only stored and appended, and a function that undoes all from now on."""
        contents = self._access(owner, WHOLE)
        fields = {name: copy(field) for name, field in vars(contents).items() if name in _UNDONE}
        items = [(operands, operands[-1]) for operands in contents.stored.values()]

        def restore() -> None:
            vars(contents).update(fields, rewritten=None)
            for operands, item in items:
                operands[-1] = item

        # Once it is blurred, a change shows only in the effects, or in the last operand of an earlier store.
        changes = [f for f, operands in self.effects if operands[0] is owner] if contents.is_blurred else []
        stored = [id(item) for _, item in items] if contents.is_blurred else None
        return (len(contents.deleted), len(changes) - changes.count(list.append), stored), restore

    def delete(self, owner: Place, key: Any) -> None:
        if _is_vague(key):
            return self.change(owner, dict.__delitem__, key)
        contents = self._note_writer(owner, key)
        contents.stored[_identity(key)] = [ABSENT]
        contents.deleted.append(key)
        self.effects.append((dict.__delitem__, [owner, key]))

    def append(self, owner: Place, item: Any, function: Callable[..., Any] = list.append) -> None:
        self._note_writer(owner, WHOLE).appended.append(item)
        self.effects.append((function, [owner, item]))

    def change(self, owner: Place, function: Callable[..., Any], *operands: Any) -> None:
        """A call that cannot fail, after which the block cannot tell what the owner holds."""
        contents = self._note_writer(owner, WHOLE)
        contents.stored, contents.appended, contents.is_blurred = {}, [], True
        self.effects.append((function, [owner, *operands]))

    def rewrite(self, owner: Place, items: list[Any]) -> None:
        """From now on `items` stands for this list, which the finish fills with what that holds by then."""
        self.effects[:] = [effect for effect in self.effects if effect[1][0] is not owner]
        self.change(owner, list.__setitem__, slice(None), items)
        self._contents[owner].rewritten = items

    def is_rewritten(self, item: Any) -> bool:
        """Whether it is a list that has been rewritten, or what stands for one."""
        if type(item) is Place:
            return self.current(item) is not item
        return type(item) is list and any(
            self._contents[owner].rewritten is item for owner in self._written if owner in self._contents
        )

    def current(self, container: Any) -> Any:
        """What to read or change for this container. The step itself must never get a rewritten list's stand-in."""
        contents = self._contents.get(container) if type(container) is Place else None
        return container if contents is None or contents.rewritten is None else contents.rewritten

    def _note_writer(self, owner: Place, key: Hashable) -> _Contents:
        contents = self._access(owner, key)
        self._writers.setdefault(key, set()).add(owner)
        self._written[owner] = None
        return contents

    def changed_reads(self) -> Iterator[tuple[str, Any]]:
        """The name and old value of what the block has read and then changed, so that the next call would differ."""
        for owner, contents in self._contents.items():
            if contents.found and contents.rewritten is not None:
                before = [contents.found.get(index) for index in range(list.__len__(owner.value))]
                if len(before) != len(contents.rewritten) or not all(map(_stands_for, contents.rewritten, before)):
                    yield owner.name, owner.value
            elif contents.found and (contents.appended or contents.is_blurred):
                yield owner.name, owner.value
            for key, operands in contents.stored.items():
                if (found := contents.found.get(key)) is ABSENT and operands[-1] is not ABSENT:
                    yield f"{key!r} in {owner.name}", ABSENT
                elif type(found) is Place and not _stands_for(operands[-1], found):
                    is_unused = found.shown is ABSENT and isinstance(owner.value, list | deque)  # but by the store
                    if not is_unused:
                        yield found.name, found.value

    def tell_apart(self, place: Place) -> None:
        """The block relies on this object being none of the others of which that is said."""
        self._written[place] = self._suspects[place] = None

    def lookup(self, kind: type, name: str) -> Any:
        """What `kind` or its bases hold at `name`."""
        if kind.__flags__ & IMMUTABLE_TYPE:
            return lookup(kind, name)
        if name in self._class_stores and (store := self._class_stores[name])[0] in kind.__mro__:
            if store[0] is not kind:
                raise Stop(f"reading {kind.__name__}.{name} after changing it in a base class")
            return store[1]
        if (kind, name) not in self._lookups:
            owner = self._script.constant(kind)
            self._lookups[kind, name] = self._script.read(
                LookUp, owner, name, f"{kind.__name__}.{name}", lookup(kind, name)
            )
        return self._lookups[kind, name]

    def store_in_class(self, kind: type, name: str, item: Any) -> None:
        if self._class_stores.get(name, (kind,))[0] is not kind:
            raise Stop(f"setting {name} in several classes")
        self._class_stores[name] = kind, item
        self.effects.append((type.__setattr__, [kind, name, item]))

    def guard_aliases(self) -> None:
        """The block takes objects that were distinct to be so again, wherever a store would show through."""
        if len(self._keys) > 1 and any(type(key) is Place for key in self._writers):
            for key in self._keys:
                self.tell_apart(key)
        if self._suspects:
            written = [Extent(place.register) for place in self._written]
            read = [Extent(place.register) for place in self._suspects if place not in self._written]
            self._script.steps += written + read
            self._script.guard(Apart(written, read), None, "one object is now reached where two were")
