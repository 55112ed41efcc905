"""Lists, tuples, deques, dicts and sets, whether the block made them or finds them outside."""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from opruntime.ir.symbolic import Size, hint, traced_value
from opruntime.jit import polyfills
from opruntime.jit._steps import (
    ABSENT,
    Gather,
    ReadItem,
    ReadItemAt,
    UnpackDict,
    UnpackSequence,
    item_of,
    lookup,
)
from opruntime.jit._tracer import real_type as real_type
from opruntime.jit.heap import is_run_time
from opruntime.jit.interpreter import Generator
from opruntime.jit.operations import EXHAUSTED
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import Closure, Cursor, ObjectVector, Range, View
from opruntime.jit.tracer import Tracer, is_plain, is_stateless
from opruntime.primitives.dispatch import decide
from opruntime.tracing.held_numbers import held
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, read

SEQUENCES = (list, tuple, deque)
CONTAINERS = (*SEQUENCES, dict, OrderedDict, defaultdict, set, frozenset)
_LONGEST_UNROLLED = 2048  # items of a container from outside; the host goes through a longer one
_LONGEST_REWRITTEN = 256
_ITEMS_FOR_A_READ = 16
_LENGTH, _KEYS, _ITEMS = object(), object(), object()
ELEMENTS = object()  # as a key: all that a vector of objects holds


def constant(t: Tracer, item: Any) -> Any:
    """A number, a string or a slice as its value in this call, for which the block is then kept."""
    kind = type(item)
    if kind is str or kind is int:
        return item
    kind = type(item := t.value(item))
    if kind is Symbolic or kind is Range:
        if t.splits or (kind is Symbolic and item.expr.late and t.may_stop):
            raise Stop
        return range(*[constant(t, x) for x in item.bounds]) if kind is Range else t.natively(decide, [item.expr])
    if kind is Tensor and item._is_scalar:
        if place := t.trace.early(item):
            return t.fixed(Place(place.register, place.value, place.name, place.key))
        return t.natively(item._on_host, ["A key or an index", ""])[()]
    if kind is slice:
        return slice(constant(t, item.start), constant(t, item.stop), constant(t, item.step))
    return t.fixed(item) if kind is Place and type(item.value) is str else item


def as_key(t: Tracer, key: Any, *, run_time: bool = False) -> Any:
    """Something that hashes and compares as `key` does. With `run_time`, its parts may change from call to call."""
    if type(key) is int or type(key) is str:
        return key
    key = t.value(key)
    kind = real_type(key)
    if kind is tuple:
        return tuple([as_key(t, part, run_time=run_time) for part in items(t, key)])
    if run_time and (kind is str or (kind is Symbolic and not key.expr.late)):
        return key
    if run_time and kind is Tensor and key._is_scalar and (place := t.trace.early(key)):
        return place
    key = constant(t, key)
    if is_plain(key) or is_stateless(key) or kind is Closure:
        return key
    if not _is_itself_alone(kind):
        raise Stop(f"a {kind.__name__} as a key")
    if type(key) is Place and not run_time:
        t.heap.tell_apart(key)
    elif type(key) is not Place and run_time:
        raise Stop("a new object as a key")
    return key


def _is_itself_alone(kind: type) -> bool:
    return lookup(kind, "__eq__") is object.__eq__ and lookup(kind, "__hash__") in (object.__hash__, Enum.__hash__)


def is_key(t: Tracer, item: Any) -> bool:
    """Whether it compares without running any of the step's code or array work."""
    return is_plain(item := t.value(item)) or _is_itself_alone(real_type(item))


def place_of(t: Tracer, key: Any) -> Place:
    """A register for a run-time key or number."""
    if type(key) is Symbolic:
        return Place(t.script.number(key.expr), traced_value(key.expr), str(key.expr), None)
    if type(key) is not tuple or is_plain(key):
        return key if type(key) is Place else t.script.constant(key, repr(key)[:40])
    parts = [place_of(t, part) for part in key]
    t.script.steps.append(Gather([part.register for part in parts], register := t.script.register()))
    return Place(register, tuple([part.value for part in parts]), f"({', '.join(x.name for x in parts)})", None)


def item(t: Tracer, container: Any, key: Any, name: str | None = None) -> Any:
    """What a dict or a sequence holds at `key`, or ABSENT. `name` is for an item that the user sees as a variable."""
    if type(key) is str and (known := t.heap.unchanged(container, key)) is not ABSENT:
        return known
    if type(container := t.heap.current(container)) is not Place:
        return item_of(container, key if name else _index(t, container, as_key(t, key)))
    if name is None:
        key = _index(t, container, as_key(t, key, run_time=True))
        appended = t.heap.appended(container) if issubclass(type(container.value), list) else ()
        if appended and (beyond := key - length(t, container) + len(appended)) >= 0:
            return item_of(appended, constant(t, beyond))

    def find() -> Any:
        if not is_run_time(key):
            found = item_of(container.value, key)
            return t.script.read(
                ReadItem, container, key, name or f"{container.name}[{key!r}]", found, is_item=not name
            )
        at = place_of(t, key)
        found = item_of(container.value, at.value)
        place = Place(t.script.register(), found, f"{container.name}[{at.name}]", t.site())
        t.script.guard(ReadItemAt(container.register, at.register, place.register, found is not ABSENT), place, "there")
        return ABSENT if found is ABSENT else place

    return t.heap.read(container, key, find)


def _item_name(t: Tracer, container: Place, key: Any) -> str:
    if container not in t.item_names:
        return f"{container.name}[{key!r}]"
    names = t.item_names[container]
    return names[key] if names else str(key)


def _index(t: Tracer, container: Any, key: Any, *, is_store: bool = False) -> Any:
    """Once a sequence is stored to, each of its items goes by one index."""
    if issubclass(real_type(container), dict):
        return key
    if type(key) is not int and not issubclass(t.type_of(key), int | np.integer):
        raise Stop("an index that is no integer")
    if type(container) is not Place:
        return key
    appended = t.heap.appended(container)
    if appended and (is_store or (is_run_time(key) and (type(key) is Place or key < 0))):
        raise Stop(f"reading {container.name} after changing it")
    is_counted_back = not is_run_time(key) and key < 0 and (is_store or appended or t.heap.stored_keys(container))
    if is_counted_back and (key := length(t, container) + key) < 0:
        raise Stop
    return key


def store(t: Tracer, container: Any, key: Any, new: Any, function: Callable[..., Any] = dict.__setitem__) -> None:
    if not t.may_change(container) and type(new) is Tensor and t.value(item(t, container, key)) is new:
        return  # as after `state["x"] *= 2`, in a branch
    _with_appended(t, container)
    if type(container := to_change(t, container)) is not Place:
        function(container, as_key(t, key), new)
        return
    key = _index(t, container, as_key(t, key, run_time=True), is_store=True)
    if not issubclass(type(container.value), dict) and item(t, container, key) is ABSENT:
        raise Stop
    t.heap.store(container, key, function, key, new)


def length(t: Tracer, container: Any) -> Any:
    if type(container := t.heap.current(container)) is not Place:
        return _base(container).__len__(container)
    is_changed = t.heap.stored_keys(container, is_resize_known=True) or t.heap.deleted(container)
    if is_changed and issubclass(type(container.value), dict):
        return len(entries(t, container))

    def find() -> Place:
        size = _base(container.value).__len__
        register = t.script.call(size, [container.register])
        return Place(register, size(container.value), f"len({container.name})", (container.key, _LENGTH))

    return t.value(t.heap.read(container, _LENGTH, find)) + len(t.heap.appended(container))


def _base(container: Any) -> Any:
    return next(base for base in type(container).__mro__ if base in CONTAINERS)


def has_changing_length(t: Tracer, container: Place) -> bool:
    size = _base(container.value).__len__(container.value)
    return t.trace.symbols.varies(((container.key, _LENGTH), int), size)


def rewritten(t: Tracer, container: Any) -> Any:
    """As `Heap.current`, once a short list that the block has changed is taken over, as a tape or a stack is."""
    is_list = type(t.heap.current(container)) is Place and issubclass(type(container.value), list)
    is_list = is_list and t.may_change(container)
    is_short = is_list and list.__len__(container.value) <= _LONGEST_REWRITTEN and not t.heap.is_blurred(container)
    if is_short and t.heap.is_changed(container) and not has_changing_length(t, container):
        t.heap.rewrite(container, _unpacked(t, container))
    return t.heap.current(container)


def to_change(t: Tracer, container: Any) -> Any:
    if (target := t.heap.current(container)) is not container and not t.may_change(target):
        raise Stop("a branch or a loop's body that changes an object from outside it")
    t.changing(container)
    return target


def _with_appended(t: Tracer, container: Any) -> Any:
    is_list = type(container) is Place and issubclass(type(container.value), list)
    return rewritten(t, container) if is_list and t.heap.appended(container) else t.heap.current(container)


def _check_unrolling(t: Tracer, container: Place) -> None:
    is_long = _base(container.value).__len__(container.value) > _LONGEST_UNROLLED
    if (is_long and t.may_stop) or (has_changing_length(t, container) and t.splits and t.number > 1):
        raise Stop


def entries(t: Tracer, mapping: Any) -> dict[Any, Any]:
    """A dict's items, in order."""
    if type(mapping) is not Place:
        return dict(_base(mapping).items(mapping))
    stores, real = t.heap.stores(mapping, is_resize_known=True), mapping.value

    def find() -> list[Any]:
        _check_unrolling(t, mapping)
        keys = tuple(_base(real).keys(real))
        if isinstance(real, OrderedDict) or not is_plain(keys):
            return [as_key(t, key) for key in items(t, t.derived(tuple, [t.derived(_base(real).keys, [mapping])]))]
        places = [t.script.child(mapping, k, _item_name(t, mapping, k), item_of(real, k), is_item=True) for k in keys]
        t.script.guard(UnpackDict(mapping.register, keys, places[0].register if keys else 0), mapping, line=t.line())
        for key, place in zip(keys, places, strict=True):
            t.heap.found(mapping, key, place)
        return list(keys)

    deleted = set(t.heap.deleted(mapping))
    return {key: item(t, mapping, key) for key in t.heap.read(mapping, _KEYS, find) if key not in deleted} | stores


def items(t: Tracer, iterable: Any) -> list[Any]:
    """All that a loop over it would get."""
    iterable = t.value(iterable)
    if type(iterable) in (list, tuple):
        return list(iterable)
    kind = real_type(iterable)
    is_sequence = type(iterable) is Place and issubclass(kind, SEQUENCES)
    if is_sequence and (
        kind in SEQUENCES or t.value(t.heap.lookup(kind, "__iter__")) is _base(iterable.value).__iter__
    ):
        return _unpacked(t, iterable)
    return list(iterator(t, iterable))


def _unpacked(t: Tracer, sequence: Place) -> list[Any]:
    if (current := t.heap.current(sequence)) is not sequence:
        return list(current)
    stores = t.heap.stores(sequence, is_resize_known=True)

    def find() -> list[Place]:
        _check_unrolling(t, sequence)
        found = list(_base(sequence.value).__iter__(sequence.value))
        places = [t.script.child(sequence, i, _item_name(t, sequence, i), x, is_item=True) for i, x in enumerate(found)]
        unpack = UnpackSequence(sequence.register, len(found), places[0].register if places else 0)
        t.script.guard(unpack, sequence, line=t.line())
        return [t.heap.found(sequence, index, place) for index, place in enumerate(places)]

    before = t.heap.read(sequence, _ITEMS, find)
    return [stores.get(index, place) for index, place in enumerate(before)] + t.heap.appended(sequence)


def _unpacked_length(t: Tracer, sequence: Place) -> int:
    if (current := t.heap.current(sequence)) is not sequence:
        return len(current)
    t.heap.stored_keys(sequence, is_resize_known=True)
    return _base(sequence.value).__len__(sequence.value) + len(t.heap.appended(sequence))


def is_object_vector(item: Any) -> bool:
    """Whether it is an array of objects that the block made, or one from outside that is no view."""
    return type(item) is ObjectVector or (type(item) is Place and _owns_objects(item.value))


def _owns_objects(array: Any) -> bool:
    is_vector = type(array) is np.ndarray and array.ndim == 1 and array.dtype == object
    return is_vector and array.base is None and array.flags.writeable


def elements(t: Tracer, vector: Any) -> list[Any]:
    if type(vector) is ObjectVector:
        return vector.elements
    found: list[Any] = t.heap.read(vector, ELEMENTS, lambda: items(t, t.derived(_elements_of, [vector])))
    return found


def element(t: Tracer, vector: Any, index: Any) -> Any:
    if type(vector) is Place and not t.heap.is_changed(vector):
        return t.derived(_element_of, [vector, place_of(t, t.value(index))])
    return elements(t, vector)[constant(t, index)]


def _elements_of(vector: Any) -> Any:
    return vector.tolist() if _owns_objects(vector) else None


def _element_of(vector: Any, index: int) -> Any:
    if not _owns_objects(vector):
        raise TypeError("it is no longer a vector of objects")
    return vector[index]


def is_iterator(item: Any) -> bool:
    """Whether it is one that the block made, and that `next` can advance as it is."""
    return type(item) in (Cursor, Generator, zip, map, filter)


def over_compiled(t: Tracer, compiled: Iterator[Any]) -> Cursor:
    """For an iterator whose state is its own secret."""

    def fetch(_: Size) -> Any:
        t.changing(made)
        return next(compiled)

    made: Cursor = t.unbuildable(Cursor(compiled, fetch))
    made.apparent_type = type(compiled)
    return made


def iterator(t: Tracer, iterable: Any) -> Iterator[Any]:
    """One that compiled code can advance, inside the current operation."""
    if not is_lazy(t, iterable):
        made = cursor(t, iterable)
        made.is_private = True
        return made
    found = t.value(t.finished_call(iter, [iterable]))
    if is_iterator(found):
        t.is_undone &= type(found) is Cursor and found is not iterable
        return found
    if type(lookup(real_type(found), "__next__")) is not type(iterator):
        raise Stop("an iterator from outside")
    return t.unbuildable(Cursor(found, lambda _: _next(t, found)))


def is_lazy(t: Tracer, iterable: Any) -> bool:
    """Whether taking an item may run code, so that each has to be taken just when Python would."""
    iterable = t.value(iterable)
    return real_type(iterable) not in (*CONTAINERS, range, str, Tensor, View, Range) and not is_object_vector(iterable)


def _next(t: Tracer, source: Any) -> Any:
    if (found := t.finished_call(next, [source, EXHAUSTED])) is EXHAUSTED:
        raise StopIteration
    return found


def cursor(t: Tracer, source: Any, step: int = 1) -> Cursor:
    """What the built-in type's own `__iter__` gives, or with a step of -1 its `__reversed__`."""
    source = t.value(source)
    if type(source) in (range, Range, Tensor):
        return (_over_rows if type(source) is Tensor else _over_range)(t, source, step)
    source = constant(t, source)
    kind = real_type(source)
    size: Callable[[], Any] = partial(len, source)
    fetch: Callable[[int], Any] = partial(lambda index: source[index])
    if is_object_vector(source):
        size, fetch = partial(len, elements(t, source)), lambda index: elements(t, source)[index]
    elif issubclass(kind, SEQUENCES):
        if type(source) is Place:
            _unpacked(t, source)
            size = partial(_unpacked_length, t, source)
        else:
            size = partial(length, t, source)
        fetch = partial(item, t, source)
    elif kind is not str:
        return _cursor_by_key(t, source, step)

    def is_intact() -> bool:
        return not t.heap.is_blurred(source) if type(source) is Place else made.position + (step < 0) <= size()

    witness = iter(source) if isinstance(source, deque) else iter(())

    def checked(index: int) -> Any:
        t.changing(made)
        next(witness, None)  # a deque's own iterator refuses to go on after any change
        if not 0 <= index < size():
            raise StopIteration
        return fetch(index)

    made = t.made(Cursor(source, checked, 0 if step > 0 else size() - 1, step))
    if issubclass(kind, SEQUENCES):
        made.is_intact, made.number = is_intact, t.number
    return t.unbuildable(made) if issubclass(kind, deque) and (step < 0 or type(source) is not Place) else made


def counting_cursor(t: Tracer, source: Any, size: Size, fetch: Callable[[Size], Any]) -> Cursor:
    """One whose size and position may be run-time values, so that a loop over it can roll."""
    if is_late(size) and t.may_stop:
        raise Stop

    def checked(position: Size) -> Any:
        t.changing(made)
        if not t.has_item(made):
            raise StopIteration
        return fetch(position)

    made: Cursor = t.made(Cursor(source, checked))
    made.size, made.is_positional = size, True
    return made


def over_grid(t: Tracer, axes: list[range]) -> Cursor:
    """For `itertools.product` of ranges."""

    def point(position: Size) -> tuple[Any, ...]:
        inner = [math.prod(map(len, axes[axis + 1 :])) for axis in range(len(axes))]
        return tuple(
            [wrapped(x.start + position // size % len(x) * x.step) for x, size in zip(axes, inner, strict=True)]
        )

    made: Cursor = t.unbuildable(counting_cursor(t, axes, math.prod(map(len, axes)), point))
    return made


def _over_range(t: Tracer, source: Any, direction: int) -> Cursor:
    if type(source) is range:
        source = source[::direction]
        start, stop, step = source.start, source.stop, source.step
    else:
        start, stop, step = unwrapped(source.bounds[0]), unwrapped(source.bounds[1]), constant(t, source.bounds[2])
    if step == 0:
        raise Stop
    size = (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step
    if direction < 0 and type(source) is Range:
        start, stop, step = start + (size - 1) * step, start - step, -step
        source = Range((wrapped(start), wrapped(stop), step))
    return counting_cursor(t, source, size, lambda position: wrapped(start + position * step))


def _over_rows(t: Tracer, source: Tensor, direction: int) -> Cursor:
    size = unwrapped(t.natively(lambda: source.shape[0] if source.ndim else len(source), []))
    rows = source if direction > 0 else t.natively(source.__getitem__, [slice(None, None, -1)])
    return counting_cursor(t, rows, size, lambda position: t.natively(rows.__getitem__, [wrapped(position)]))


def _cursor_by_key(t: Tracer, source: Any, step: int) -> Cursor:
    mapping, method = (source.mapping, source.method.__name__) if type(source) is View else (source, "keys")
    is_set = issubclass(real_type(mapping), set | frozenset)
    if not (is_set or issubclass(real_type(mapping), dict)):
        raise Stop(f"a loop over a {real_type(mapping).__name__}")
    keys = (members(t, mapping) if is_set else list(entries(t, mapping)))[::step]
    known, witness = set(keys), None
    if type(mapping) is not Place:  # its own iterator knows of any change
        witness = getattr(_base(mapping), "__iter__" if step > 0 else "__reversed__")(mapping)

    def changes() -> tuple[int, int]:
        stored = t.heap.stored_keys(mapping, is_resize_known=not is_set)
        return 0 if known.issuperset(stored) else len(set(stored) - known), len(t.heap.deleted(mapping))

    before = changes() if type(mapping) is Place else None

    def is_intact() -> bool:
        if type(mapping) is not Place:
            return list(map(id, members(t, mapping)))[::step] == list(map(id, keys))
        return not t.heap.is_blurred(mapping) and changes() == before

    def fetch(index: int) -> Any:
        t.changing(made)
        key = keys[index] if index < len(keys) else EXHAUSTED
        if not (is_intact() if witness is None else next(witness, EXHAUSTED) is key):
            raise Stop
        if key is EXHAUSTED:
            raise StopIteration
        if method == "keys":
            return key
        if (found := item(t, mapping, key)) is ABSENT:
            raise Stop
        return found if method == "values" else (key, found)

    made = t.made(Cursor(source, fetch))
    made.is_intact, made.number = is_intact, t.number
    return t.unbuildable(made) if step < 0 or (is_set and type(mapping) is not Place) else made


def members(t: Tracer, group: Any) -> list[Any]:
    if type(group) is not Place:
        return list(_base(group).__iter__(group))
    t.heap.stores(group)
    _check_unrolling(t, group)
    return items(t, t.derived(tuple, [t.derived(_base(group.value).__iter__, [group])]))


def shallow_copy(t: Tracer, container: Any) -> Any:
    """One that the block made, of the built-in type that the container is or derives from."""
    base = _base(container.value if type(container) is Place else container)
    if issubclass(base, dict):
        factory = t.field(container, "default_factory") if base is defaultdict else None
        return t.made(base(*[as_factory(t, factory)] * (base is defaultdict), entries(t, container)))
    if issubclass(base, set | frozenset):
        return t.made(base(as_key(t, member) for member in members(t, container)))
    found = _unpacked(t, container) if type(container) is Place else base.__iter__(container)
    return t.made(deque(found, constant(t, t.field(container, "maxlen"))) if base is deque else base(found))


def as_factory(t: Tracer, function: Any) -> Any:
    return None if t.is_same(function, None) else t.callback(function)


def subscript(t: Tracer, container: Any, key: Any) -> Any:
    key = t.value(key)
    is_mapping = issubclass(real_type(container), dict)
    if type(key) is slice and not is_mapping:
        if type(container := _with_appended(t, container)) is not Place:
            return t.made(_base(container).__getitem__(container, constant(t, key)))
        if t.heap.stored_keys(container) or (type(container.value) is tuple and not has_changing_length(t, container)):
            return subscript(t, shallow_copy(t, container), key)
        bounds = [place_of(t, as_key(t, part, run_time=True)) for part in (key.start, key.stop, key.step)]
        return t.derived(_base(container.value).__getitem__, [container, t.derived(slice, bounds)])
    is_by_counter = t.is_rolling and type(key) is Symbolic and key.expr.late and type(container) is Place
    if is_by_counter and not t.heap.is_changed(container) and _is_worth_converting(t, container.value):
        numbers = t.value(t.heap.read(container, _numbers_in, lambda: t.derived(_numbers_in, [container])))
        return wrapped(held(read(t.natively(numbers.__getitem__, [key]))))
    found = item(t, container, key)
    if found is not ABSENT:
        return found
    if is_mapping and t.heap.lookup(real_type(container), "__missing__") is not ABSENT:
        return t.call(t.heap.lookup(real_type(container), "__missing__"), [container, key])
    if is_run_time(key := as_key(t, key, run_time=type(container) is Place)):
        raise Stop
    raise t.raising(KeyError(key) if is_mapping else IndexError(f"{real_type(container).__name__} index out of range"))


def _is_worth_converting(t: Tracer, items: Any) -> bool:
    """Each call converts the whole list, so the loops around have to read a fair part of it."""
    reads = math.prod(max(hint(x.counter.count or 1), 1) if x.counter else math.inf for x in t.iterations)
    return type(items) is list and len(items) <= _ITEMS_FOR_A_READ * reads and _numbers_in(items) is not None


def _numbers_in(items: Any) -> Any:
    """A list of ints or of floats as an array, which a rolled loop can index."""
    kinds = set(map(type, items)) if type(items) is list else None
    return np.array(items) if kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**63) else None


def contains(t: Tracer, container: Any, member: Any) -> Any:
    kind = real_type(container)
    if issubclass(kind, dict):
        return item(t, container, member) is not ABSENT
    if issubclass(kind, SEQUENCES):
        found, member = items(t, shallow_copy(t, container)), t.value(member)
        return member in found if is_plain(member) and is_plain(found) else t.call(polyfills.contains, [found, member])
    if type(container) is not Place:
        return _base(container).__contains__(container, as_key(t, member))
    t.heap.stores(container)
    return t.derived(_base(container.value).__contains__, [container, place_of(t, as_key(t, member, run_time=True))])
