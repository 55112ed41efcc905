"""Built-ins that call back into Python, written in Python. They are interpreted, so a block can end inside one."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from math import prod
from operator import attrgetter, eq, itemgetter
from typing import Any

from numpy import broadcast_shapes, errstate, shape

from opruntime.jit.operations import EXHAUSTED, MATCHES_ITSELF, as_returned, has_flag, matched

Function = Callable[..., Any]


def start(function: Function, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


def construct(kind: Any, /, *arguments: Any, **keywords: Any) -> Any:
    instance = kind.__new__(kind, *arguments, **keywords)
    if isinstance(instance, kind) and type(instance).__init__(instance, *arguments, **keywords) is not None:
        raise TypeError("__init__() should return None")
    return instance


def first_implemented(otherwise: Function, a: Any, b: Any, *methods: tuple[Function, bool]) -> Any:
    """A binary operator. Each method comes with whether it is reflected."""
    for method, is_reflected in methods:
        result = method(b, a) if is_reflected else method(a, b)
        if result is not NotImplemented:
            return result
    return on_host(otherwise, a, b)


def on_host(function: Function, /, *arguments: Any) -> Any:
    """The tracer does not look into this one."""
    return function(*arguments)


def after_reports(run: Function, reports: list[Any], result: Any) -> Any:
    on_host(run, reports)
    return result


def converted(conversion: Function, method: Function, /, *arguments: Any) -> Any:
    return conversion(method(*arguments))


def returned(kind: type, conversion: Function, name: str, method: Function, /, *arguments: Any) -> Any:
    """The result of a special method, which has to be of a certain kind."""
    result = method(*arguments)
    if type(result) is kind and (conversion is not len or result >= 0):  # type: ignore[operator]
        return result
    return on_host(as_returned, conversion, name, result)


def negated(function: Function, /, *arguments: Any) -> bool:
    return not function(*arguments)


def falsity(item: Any) -> bool:
    return False if item else True  # noqa: SIM211 - `not` is what this stands for


def unless_raises(kind: type[Exception], default: Any, function: Function, /, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except kind:
        return default


def attribute_or_fallback(get: Function, arguments: tuple[Any, ...], fallback: Function, owner: Any, name: str) -> Any:
    try:
        return get(*arguments)
    except AttributeError:
        pass
    return fallback(owner, name)


def has_attribute(owner: Any, name: str) -> bool:
    return getattr(owner, name, EXHAUSTED) is not EXHAUSTED


def by_index(sequence: Any) -> Iterator[Any]:
    index = 0
    while (item := unless_raises(IndexError, EXHAUSTED, type(sequence).__getitem__, sequence, index)) is not EXHAUSTED:
        yield item
        index += 1


def contains(items: Iterable[Any], member: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item is member or item == member:
            return True
    return False


def search(method: Any, owner: Any, items: list[Any], member: Any) -> Any:
    """`index` or `remove`."""
    for index, item in enumerate(items):
        if item is member or item == member:
            return index if method.__name__ == "index" else method.__objclass__.__delitem__(owner, index)
    return on_host(method, method.__objclass__(), member)


def spread_call(function: Function, arguments: Iterable[Any], keywords: dict[str, Any]) -> Any:
    """So that the host can make the call without taking over the generator of its arguments."""
    return function(*tuple(arguments), **keywords)


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    found = []
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise ValueError(f"mapping pattern checks duplicate key ({key!r})")
        found.append(item := subject.get(key, EXHAUSTED))
        if item is EXHAUSTED:
            return None
    return tuple(found)


def match_class(subject: Any, kind: Any, names: tuple[str, ...], count: int) -> tuple[Any, ...] | None:
    """The attributes for `count` positional patterns, and then those of `names`."""
    if not isinstance(kind, type):
        return on_host(matched, subject, kind, names, count)
    if not isinstance(subject, kind):
        return None
    found, positional = [], getattr(kind, "__match_args__", None) if count else ()
    if positional is None and count == 1 and has_flag(kind, MATCHES_ITSELF):
        found, positional, count = [subject], (), 0
    if type(positional) is not tuple or len({*positional[:count], *names}) < count + len(names):
        return on_host(matched, subject, kind, names, count + len(found))
    for name in (*positional[:count], *names):
        found.append(item := getattr(subject, name, EXHAUSTED))
        if item is EXHAUSTED:
            return None
    return tuple(found)


def missing(mapping: Any, key: Any) -> Any:
    """For a defaultdict."""
    if mapping.default_factory is None:
        raise KeyError(key)
    mapping[key] = item = mapping.default_factory()
    return item


def pairs(mapping: Any) -> list[tuple[Any, Any]]:
    return [(key, mapping[key]) for key in mapping.keys()]  # noqa: SIM118


def extreme(is_beyond: Function, items: list[Any]) -> Any:
    best = items[0]
    for item in items[1:]:
        if is_beyond(item, best):
            best = item
    return best


def choice(generator: Any, sequence: Any) -> Any:
    return sequence[generator.randrange(len(sequence))] if sequence else on_host(generator.choice, sequence)


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def fill_objects(vector: Any, elements: list[Any]) -> Any:
    for index, element in enumerate(elements):
        vector[index] = element
    return vector


def items_at(keys: tuple[Any, ...], container: Any) -> Any:
    """For an `operator.itemgetter`."""
    return container[keys[0]] if len(keys) == 1 else tuple([container[key] for key in keys])


def attributes_at(paths: tuple[str, ...], owner: Any) -> Any:
    """For an `operator.attrgetter`."""
    found = [_reduce(getattr, path.split("."), owner) for path in paths]
    return found[0] if len(paths) == 1 else tuple(found)


def keys_of(getter: Any) -> tuple[Any, ...]:
    keys: tuple[Any, ...] = getter.__reduce__()[1]
    return keys


class QuietErrstate:
    """An `np.errstate` that only silences warnings, which kernels do not issue anyway."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass


class StepsDevice:
    """The `device` of a CuPy array. Entering it changes nothing, since the graph runs on that GPU anyway."""

    def __init__(self, id: int) -> None:
        self.id = id

    def __enter__(self) -> "StepsDevice":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __eq__(self, other: object) -> Any:
        return self.id == other.id if type(other) is StepsDevice else on_host(eq, self, other)

    def __getattr__(self, name: str) -> Any:
        return on_host(getattr, self, name)


class Broadcast:
    """An `np.broadcast` that is asked only for its shape."""

    def __init__(self, *operands: Any) -> None:
        self.shape = broadcast_shapes(*[shape(operand) for operand in operands])
        self.nd = self.ndim = len(self.shape)
        self.size = prod(self.shape)

    def __getattr__(self, name: str) -> Any:
        return on_host(getattr, self, name)


def within_errstate(settings: Any, function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    """For `np.errstate` as a decorator."""
    kinds = {"all": settings._all, "divide": settings._divide, "over": settings._over, "under": settings._under}
    with errstate(**kinds, invalid=settings._invalid):
        return function(*arguments, **keywords)


def add_numbers(numbers: list[Any], start: Any) -> Any:
    return sum(numbers, start)


def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    numbers = []  # `sum` itself must add a run of floats, since it compensates for their rounding
    for item in iterable:
        if type(item) in (int, float, bool) and type(start) in (int, float):
            numbers.append(item)
            continue
        if numbers:
            start, numbers = add_numbers(numbers, start), []
        start = start + item
    return add_numbers(numbers, start) if numbers else start


def _any(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


def _all(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


def _reduce(function: Function, iterable: Iterable[Any], result: Any = EXHAUSTED, /) -> Any:
    for item in iterable:
        result = item if result is EXHAUSTED else function(result, item)
    return reduce(function, ()) if result is EXHAUSTED else result


GETTERS: dict[type, Function] = {itemgetter: items_at, attrgetter: attributes_at}
POLYFILLS: dict[Function, Function] = {sum: _sum, any: _any, all: _all, reduce: _reduce}
