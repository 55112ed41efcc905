"""The built-in containers' own methods. The finish calls those that change a container from outside."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

from opruntime.jit import polyfills
from opruntime.jit._steps import ABSENT
from opruntime.jit.containers import (
    SEQUENCES,
    as_factory,
    as_key,
    constant,
    contains,
    cursor,
    entries,
    is_key,
    is_lazy,
    item,
    items,
    iterator,
    length,
    real_type,
    rewritten,
    shallow_copy,
    store,
    subscript,
    to_change,
)
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import View
from opruntime.jit.tracer import Tracer, is_plain

_TAKE_ITEMS_AS_THEY_ARE = ("append", "appendleft", "popleft", "clear", "reverse", "popitem")
_TAKE_A_KEY = ("__delitem__", "pop", "insert", "rotate", "add", "discard", "remove", "move_to_end")
_TAKE_ITERABLES = ("extend", "extendleft", "__iadd__", "update", "__ior__", "__init__")
_SET_ALGEBRA = ("union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint")
_ONE_AT_A_TIME = {"extend": "append", "__iadd__": "append", "extendleft": "appendleft", "update": "add"}
_TAKE_KEYWORDS = ("sort", "update", "__init__", "popitem", "move_to_end")
_CANNOT_FAIL = ("append", "appendleft", "clear", "reverse", "extend", "extendleft", "__iadd__", "add", "discard")


def call_method(t: Tracer, method: Any, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    name, base, owner = method.__name__, method.__objclass__, t.value(owner)
    if not issubclass(real_type(owner), base) or (keywords and name not in _TAKE_KEYWORDS):
        raise Stop
    match name, arguments:
        case "__getitem__", [key]:
            return subscript(t, owner, key)
        case "__setitem__", [key, new] if type(t.value(key)) is not slice:
            return store(t, owner, key, new, method)
        case "__len__", []:
            return length(t, owner)
        case "__contains__", [member]:
            return contains(t, owner, member)
        case "__iter__" | "__reversed__", []:
            return cursor(t, owner, 1 if name == "__iter__" else -1)
        case "__missing__", [key]:
            return t.call(polyfills.missing, [owner, key])
        case "keys" | "values" | "items", []:
            return View(owner, method)
        case "get", [key, *default] if len(default) < 2:
            found = item(t, owner, key)
            return (default[0] if default else None) if found is ABSENT else found
    if base in (OrderedDict, defaultdict, deque) and real_type(owner) is not base and (arguments or keywords):
        raise Stop  # their C code would call a subclass's methods
    match name, arguments:
        case "copy" | "__copy__", [] if real_type(owner) is base:
            return shallow_copy(t, owner)
        case "setdefault", [key, *default] if len(default) < 2:
            if (found := item(t, owner, key)) is ABSENT:
                store(t, owner, key, found := default[0] if default else None, base.__setitem__)
            return found
        case "index" | "count" | "remove", [member] if base in SEQUENCES:
            return _search(t, method, owner, member)
        case "sort", [] if type(rewritten(t, owner)) is not Place:
            target = to_change(t, owner)
            found, target[:] = target[:], []  # as the key function finds it
            found = in_order(t, found, **keywords)
            if target:
                raise Stop
            return target.extend(found)
        case "update" | "__ior__" | "__init__", _ if issubclass(base, dict):
            return _update(t, method, owner, list(arguments), keywords)
        case _, [source] if name in _ONE_AT_A_TIME and is_lazy(t, source) and not keywords:
            for part in iterator(t, source):  # it may read the owner
                _change(t, getattr(base, _ONE_AT_A_TIME[name]), owner, [part], {})
            return owner if name == "__iadd__" else None
        case "intersection" | "issuperset" | "isdisjoint", _ if any(is_lazy(t, source) for source in arguments):
            raise Stop  # they may leave some items untaken
    if name in _SET_ALGEBRA:
        return t.made(method(shallow_copy(t, owner), *[_converted(t, base, part) for part in arguments]))
    return _change(t, method, owner, list(arguments), {key: constant(t, part) for key, part in keywords.items()})


def _search(t: Tracer, method: Any, owner: Any, member: Any) -> Any:
    name, base = method.__name__, method.__objclass__
    if name == "remove" and type(rewritten(t, owner)) is Place:
        raise Stop
    found = items(t, shallow_copy(t, owner))
    if name != "count" and not is_key(t, member):
        return t.call(polyfills.search, [method, owner, found, member])
    keys = [as_key(t, part) for part in found]
    answer = (keys.count if name == "count" else keys.index)(as_key(t, member))
    return call_method(t, base.__delitem__, owner, answer) if name == "remove" else answer


def _converted(t: Tracer, base: type, iterable: Any) -> list[Any]:
    found = items(t, iterable)
    return [as_key(t, member) for member in found] if issubclass(base, set | frozenset) else found


def _change(t: Tracer, method: Any, owner: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    name, base = method.__name__, method.__objclass__
    if name == "__setitem__":
        arguments = [constant(t, arguments[0]), items(t, arguments[1])]
    if base is list and type(t.heap.current(owner)) is Place and t.may_change(owner):
        if (name == "clear" and not arguments) or (name == "__setitem__" and arguments[0] == slice(None)):
            t.changing(owner)
            t.heap.rewrite(owner, [])
        elif name not in ("append", "extend", "__iadd__"):
            rewritten(t, owner)
    is_outside = type(t.heap.current(owner)) is Place
    if name in _TAKE_A_KEY and arguments:
        key = t.value(arguments[0])
        arguments[0] = constant(t, key) if type(key) is slice else as_key(t, key, run_time=is_outside)
    elif name in _TAKE_ITERABLES and arguments:
        if is_outside and name not in _CANNOT_FAIL:
            raise Stop
        arguments = [_converted(t, base, arguments[0]), *[constant(t, part) for part in arguments[1:]]]
    elif name not in ("__setitem__", *_TAKE_ITEMS_AS_THEY_ARE, *_TAKE_A_KEY, *_TAKE_ITERABLES):
        raise Stop
    if name in ("add", "discard"):
        hash(arguments[0] if is_plain(arguments[0]) else None)  # the finish must not fail
    target = to_change(t, owner)
    if not is_outside:
        try:
            result = method(target, *arguments, **keywords)
            return owner if name == "__iadd__" else result
        except (LookupError, ValueError) as error:
            raise t.raising(error) from None
    if name in ("pop", "__delitem__") and base is dict and arguments:
        found = item(t, owner, arguments[0])
        if found is ABSENT and len(arguments) == 2:
            return arguments[1]
        if found is not ABSENT:
            t.heap.delete(owner, arguments[0])
            return found if name == "pop" else None
    if name not in _CANNOT_FAIL or keywords or len(arguments) != (name not in ("clear", "reverse")):
        raise Stop
    if method is list.append:
        return t.heap.append(owner, *arguments)
    if method in (list.extend, list.__iadd__):
        for part in arguments[0]:
            t.heap.append(owner, part)
    else:
        t.heap.change(owner, method, *arguments)
    return owner if name == "__iadd__" else None


def _update(t: Tracer, method: Any, owner: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    base = method.__objclass__
    if base is defaultdict and method.__name__ == "__init__" and arguments:
        if type(owner) is Place:
            raise Stop
        owner.default_factory = as_factory(t, arguments.pop(0))
    if len(arguments) > 1:
        raise Stop
    for key, new in chain(*[pairs_of(t, source) for source in arguments], keywords.items()):
        store(t, owner, key, new, base.__setitem__)
    return owner if method.__name__ == "__ior__" else None


def pairs_of(t: Tracer, source: Any) -> Iterable[Any]:
    """What `dict(source)` takes from it."""
    source = t.value(source)
    if issubclass(real_type(source), dict) and t.value(t.heap.lookup(real_type(source), "__iter__")) in (
        dict.__iter__,
        OrderedDict.__iter__,
    ):
        return list(entries(t, source).items())
    if hasattr(real_type(source), "keys"):
        return t.finished_call(polyfills.pairs, [source])
    return (items(t, pair) for pair in iterator(t, source))


def in_order(t: Tracer, iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    found = items(t, iterable)
    ranks = ranks_of(t, found, key)
    return t.made([found[i] for i in sorted(range(len(found)), key=ranks.__getitem__, reverse=constant(t, reverse))])


def ranks_of(t: Tracer, found: list[Any], key: Any) -> list[Any]:
    """Constants that compare as the items or their keys do. Of pairs, distinct constants at the start are enough."""
    ranks = [t.value(part if t.is_same(key, None) else t.finished_call(key, [part])) for part in found]
    if all(real_type(rank) is tuple for rank in ranks):
        firsts = [t.value(parts[0]) for rank in ranks if (parts := items(t, rank))]
        if is_plain(firsts) and len(set(firsts)) == len(ranks):
            return firsts
    if not is_plain(ranks):
        raise Stop("ordering by values that change")
    return ranks
