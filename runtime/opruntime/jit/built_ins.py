"""The built-in functions and types that make, consume or ask about objects."""

import builtins
import copy
import functools
import itertools
import operator
import weakref
from abc import ABCMeta
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.jit import operations as ops
from opruntime.jit import polyfills
from opruntime.jit._steps import ABSENT, lookup
from opruntime.jit.containers import (
    CONTAINERS,
    SEQUENCES,
    as_key,
    constant,
    cursor,
    entries,
    has_changing_length,
    is_iterator,
    is_lazy,
    items,
    iterator,
    over_compiled,
    over_grid,
    real_type,
    store,
)
from opruntime.jit.interpreter import Generator
from opruntime.jit.methods import in_order, pairs_of, ranks_of
from opruntime.jit.operands import compute, for_rule
from opruntime.jit.operators import python_method
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import Bound, Closure, Cursor, Range, View
from opruntime.jit.tracer import Tracer, handles, is_plain, is_stateless
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor

Function = Callable[..., Any]

for _function in (ops.joined, chr, ord, bin, hex, oct, bytes, np.dtype, np.finfo, np.iinfo):
    handles(_function)(lambda t, *operands, _function=_function, **keywords: compute(t, _function, operands, keywords))
for _function, _polyfill in polyfills.POLYFILLS.items():
    handles(_function)(lambda t, *arguments, _polyfill=_polyfill, **keywords: t.call(_polyfill, arguments, keywords))


@handles(operator.call)
def _call(t: Tracer, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return t.call(function, arguments, keywords)


@handles(ops.call_spread)
def _call_spread(t: Tracer, function: Any, arguments: Any, keywords: Any) -> Any:
    named = {} if keywords is None else dict(_named(t, keywords))
    if type(t.value(arguments)) is Generator:
        return t.call(polyfills.spread_call, [function, arguments, t.made(named)])
    return t.call(function, items(t, arguments), named)


def _named(t: Tracer, mapping: Any) -> list[tuple[str, Any]]:
    pairs = [(constant(t, name), item) for name, item in pairs_of(t, mapping)]
    if not hasattr(real_type(t.value(mapping)), "keys") or any(type(name) is not str for name, _ in pairs):
        raise Stop
    return pairs


@handles(ops.merge_keywords)
def _merge_keywords(t: Tracer, keywords: Any, more: Any) -> None:
    keywords, pairs = t.value(keywords), _named(t, more)
    if not entries(t, keywords).keys().isdisjoint(dict(pairs)):
        raise Stop
    for name, item in pairs:
        store(t, keywords, name, item)


@handles(ops.merge_mapping)
def _merge_mapping(t: Tracer, mapping: Any, more: Any) -> Any:
    if not hasattr(real_type(t.value(more)), "keys"):
        raise Stop
    return t.call(dict.update, [mapping, more])


@handles(ops.unpacked)
def _unpacked(t: Tracer, iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    found = ops.unpacked(iterator(t, iterable) if is_lazy(t, iterable) else items(t, iterable), before, after)
    return found if after is None else (*found[:before], t.made(found[before]), *found[before + 1 :])


@handles(ops.exit_with)
def _exit_with(t: Tracer, exit_method: Any, error: BaseException) -> Any:
    return t.call(exit_method, [type(error), error, t.unbuildable(error.__traceback__)])


@handles(ops.throw)
def _throw(t: Tracer, error: Any = ABSENT, cause: Any = None) -> None:
    error = t.handled if error is ABSENT else t.value(error)
    if isinstance(error, type) and issubclass(error, BaseException):
        error = t.finished_call(error, [])
    if not issubclass(type(error), BaseException) or not issubclass(t.type_of(cause), BaseException | NoneType):
        raise Stop
    raise t.raising(error)


@handles(type)
def _type(t: Tracer, item: Any, /) -> type:
    if type(item) in (Generator, Cursor) or (type(item) is Bound and t.type_of(item.function) is not FunctionType):
        raise Stop("the type of an iterator or a built-in method")
    return t.type_of(item)


@handles(isinstance)
def _isinstance(t: Tracer, item: Any, kinds: Any, /) -> Any:
    kind = type(_ for _ in ()) if type(item) is Generator else t.type_of(item)
    kind = _type(t, item) if type(item) is Bound else kind
    if kind is not Tensor and t.value(t.heap.lookup(kind, "__class__")) is not vars(object)["__class__"]:
        raise Stop
    return _issubclass(t, kind, kinds, "__instancecheck__")


handles(issubclass)(lambda t, kind, kinds, /: _issubclass(t, kind, kinds, "__subclasscheck__"))


def _issubclass(t: Tracer, kind: Any, kinds: Any, check: str) -> Any:
    kind, kinds = t.value(kind), t.value(kinds)
    if real_type(kinds) is tuple or real_type(kinds) is type(int | str):
        parts = kinds if real_type(kinds) is tuple else t.field(kinds, "__args__")
        return any(t.value(_issubclass(t, kind, part, check)) for part in items(t, parts))
    method = lookup(type(kinds), check)
    if not isinstance(kind, type) or method not in (lookup(type, check), lookup(ABCMeta, check)):
        raise Stop
    if type(kinds) is type or kinds in kind.__mro__:
        return issubclass(kind, kinds)
    return t.derived(issubclass, [t.script.constant(kind), t.script.constant(kinds)])  # it may be registered later


@handles(ops.has_flag)
def _has_flag(t: Tracer, kind: Any, flag: int) -> Any:
    return t.derived(ops.has_flag, [t.script.constant(t.value(kind)), t.script.constant(flag)])  # an ABC may set it


@handles(callable)
def _callable(t: Tracer, item: Any) -> bool:
    return t.heap.lookup(t.type_of(item), "__call__") is not ABSENT


@handles(id)
def _id(t: Tracer, item: Any) -> Any:
    item = t.value(item) if type(item) is not Place else item
    item = t.trace.places.get(id(item), (None, item))[1]
    if type(item) is Place:
        return t.derived(id, [item])
    return id(item) if is_stateless(item) else t.unbuildable(id(item))


@handles(hash)
def _hash(t: Tracer, item: Any) -> Any:
    return compute(t, hash, [item])


@handles(slice)
def _slice(t: Tracer, *parts: Any) -> slice:
    return slice(*map(t.value, parts))


@handles(range)
def _range(t: Tracer, *given: Any) -> Any:
    bounds = [t.value(bound) for bound in given]
    for index, bound in enumerate(bounds):
        if type(bound) not in (int, Symbolic):
            bounds[index] = t.value(t.finished_call(operator.index, [bound]) if not t.may_stop else _index(t, bound))
    bounds[2:] = [constant(t, step) for step in bounds[2:]]
    if is_plain(bounds) or bounds[2:] == [0] or len(bounds) > 3 or any(t.type_of(x) is not int for x in bounds):
        return compute(t, range, [constant(t, bound) for bound in bounds])
    return Range((*[0] * (len(bounds) == 1), *bounds, 1)[:3])


def _index(t: Tracer, bound: Any) -> Any:
    return compute(t, operator.index, [bound])


@handles(iter)
def _iter(t: Tracer, source: Any, /) -> Any:
    source = t.value(source)
    kind = real_type(source)
    if type(source) is not Place and is_iterator(source):
        return source
    if kind is weakref.WeakSet and type(source) is Place:  # its own generator has a `with`
        t.heap.stores(t.value(t.finished_call(getattr, [source, "data"])))
        return cursor(t, t.value(t.derived(tuple, [source])))
    if method := python_method(t, kind, "__iter__"):
        return t.call(method, [source])
    if lookup(kind, "__iter__") is ABSENT and python_method(t, kind, "__getitem__"):
        return t.call(polyfills.by_index, [source])
    return cursor(t, source)


@handles(reversed)
def _reversed(t: Tracer, source: Any, /) -> Any:
    source = t.value(source)
    kind = real_type(source)
    if method := python_method(t, kind, "__reversed__"):
        return t.call(method, [source])
    if kind not in (*CONTAINERS[:-2], range, Range, View, Tensor, str):
        raise Stop
    return cursor(t, source, -1)


@handles(next)
def _next(t: Tracer, source: Any, default: Any = ABSENT, /) -> Any:
    source = t.value(source)
    if type(source) is not Place and is_iterator(source):
        t.is_undone = False
        if (found := next(source, default)) is ABSENT:
            raise t.raising(StopIteration())
        return found
    if not (method := python_method(t, real_type(source), "__next__")):
        raise Stop("taking an item from an iterator")
    if default is ABSENT:
        return t.call(method, [source])
    return t.call(polyfills.unless_raises, [StopIteration, default, method, source])


def _over_iterables(kind: Function, count: int | None, t: Tracer, *arguments: Any, **options: Any) -> Any:
    """An iterator whose first `count` arguments are iterables, which it only advances."""
    if kind is itertools.product and not options and all(t.type_of(x) is range for x in arguments):
        return over_grid(t, [constant(t, x) for x in arguments])
    iterables, rest = arguments[:count], arguments[len(arguments) if count is None else count :]
    options = {name: option if name == "fillvalue" else constant(t, option) for name, option in options.items()}
    made = kind(*[iterator(t, iterable) for iterable in iterables], *[constant(t, part) for part in rest], **options)
    return made if kind is zip else over_compiled(t, made)


@handles(enumerate)
def _enumerate(t: Tracer, iterable: Any, start: Any = 0) -> Cursor:
    def numbered(position: symbolic.Size) -> tuple[Any, Any]:
        t.changing(made)
        return wrapped(position), next(source)

    source, first = iterator(t, iterable), t.value(start)
    first = first.expr if type(first) is Symbolic and first.expr.kind is int else operator.index(constant(t, first))
    made: Cursor = t.made(Cursor(source, numbered, first))
    made.apparent_type, made.is_positional = enumerate, True
    return made


_kind: Any
for _kind in (zip, itertools.product, itertools.chain, itertools.zip_longest):
    handles(_kind)(partial(_over_iterables, _kind, None))
for _kind in (itertools.islice, itertools.pairwise, itertools.combinations, itertools.permutations):
    handles(_kind)(partial(_over_iterables, _kind, 1))
handles(itertools.count)(lambda t, *numbers: over_compiled(t, itertools.count(*[as_key(t, x) for x in numbers])))


@handles(np.ndindex)
def _ndindex(t: Tracer, *sizes: Any) -> Cursor:
    shape = [as_key(t, size) for size in sizes]
    np.ndindex(*shape)  # for its errors
    return over_grid(t, list(map(range, shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape)))


@handles(itertools.repeat)
def _repeat(t: Tracer, item: Any, *times: Any) -> Any:
    return over_compiled(t, itertools.repeat(item, *[constant(t, count) for count in times]))


@handles(map)
def _map(t: Tracer, function: Any, /, *iterables: Any) -> Any:
    return t.unbuildable(map(lambda *found: t.finished_call(function, found), *[iterator(t, x) for x in iterables]))


handles(vars(itertools.chain)["from_iterable"])(
    lambda t, _, groups, /: t.unbuildable(itertools.chain.from_iterable(map(partial(iterator, t), iterator(t, groups))))
)


@handles(filter)
def _filter(t: Tracer, function: Any, iterable: Any, /) -> Any:
    def is_kept(item: Any) -> Any:
        verdict = item if t.is_same(function, None) else t.finished_call(function, [item])
        return t.value(t.finished_call(operator.truth, [verdict]))

    return t.unbuildable(filter(is_kept, iterator(t, iterable)))


@handles(ops.make_set)
def _make_set(t: Tracer, *members: Any) -> Any:
    return t.made({as_key(t, member) for member in members})


handles(list)(lambda t, iterable=(), /: t.made(items(t, iterable)))
handles(tuple)(lambda t, iterable=(), /: iterable if t.type_of(iterable) is tuple else tuple(items(t, iterable)))
handles(set)(lambda t, iterable=(), /: _make_set(t, *items(t, iterable)))
handles(frozenset)(lambda t, iterable=(), /: frozenset(_make_set(t, *items(t, iterable))))
handles(sorted)(in_order)


@handles(ops.make_dict)
def _make_dict(t: Tracer, *parts: Any) -> Any:
    return t.made({as_key(t, key): item for key, item in zip(parts[::2], parts[1::2], strict=True)})


@handles(ops.make_dict_with_keys)
def _make_dict_with_keys(t: Tracer, *parts: Any) -> Any:
    return t.made(ops.make_dict_with_keys(*parts))


@handles(vars(dict)["fromkeys"])
def _from_keys(t: Tracer, kind: Any, keys: Any, item: Any = None, /) -> Any:
    if kind not in (dict, OrderedDict):
        raise Stop
    return t.made(kind.fromkeys([as_key(t, key) for key in items(t, keys)], item))


@handles(sum)
def _sum(t: Tracer, iterable: Any, /, start: Any = 0) -> Any:
    iterable = t.value(iterable)
    if issubclass(t.type_of(start), str | bytes | bytearray):
        raise Stop  # it refuses those
    if type(iterable) is Place and real_type(iterable) in SEQUENCES and t.may_stop and has_changing_length(t, iterable):
        raise Stop  # such as a history of losses
    return t.call(polyfills.POLYFILLS[sum], [iterable, start])


@handles(polyfills.add_numbers)
def _add_numbers(t: Tracer, numbers: Any, start: Any) -> Any:
    given = [t.value(number) for number in (start, *items(t, numbers))]
    has_one_rounding = len(given) <= 2 + (type(given[0]) is int and not given[0])  # so there is nothing to compensate
    if not is_plain(given) and (has_one_rounding or all(t.type_of(number) is not float for number in given)):
        return t.call(polyfills.POLYFILLS[functools.reduce], [operator.add, given])
    return compute(t, sum, [given[1:], given[0]])


def _extreme(function: Function, t: Tracer, *arguments: Any, key: Any = None, **default: Any) -> Any:
    if default and (len(arguments) > 1 or [*default] != ["default"]):
        raise Stop
    source, has_key = arguments[0] if len(arguments) == 1 else arguments, not t.is_same(key, None)
    found, keys = [], []
    for item in iterator(t, source) if is_lazy(t, source) else items(t, source):
        found.append(t.value(item))
        keys.append(t.finished_call(key, [item]) if has_key else item)
    if not found:
        return function((), **default)
    if has_key or is_plain(found):
        return found[function(range(len(found)), key=ranks_of(t, keys, None).__getitem__)]
    kinds = set(map(type, found))
    if (
        Symbolic in kinds
        and len(set(map(t.type_of, found))) == 1
        and len(found) > 1
        and kinds <= {Symbolic, int, float}
    ) and not (t.may_stop and any(type(item) is Symbolic and item.expr.late for item in found)):
        return wrapped(symbolic.call(function, *map(unwrapped, found), kind=t.type_of(found[0])))
    if t.is_rolling and kinds & {Tensor, Symbolic}:
        return t.call(polyfills.extreme, [operator.lt if function is min else operator.gt, found])
    if not t.may_stop and Tensor in kinds:
        return t.natively(function, [[for_rule(t, item) for item in found]])
    if kinds & {Tensor, Symbolic} and all(type(item) is not Tensor or item._is_scalar for item in found):
        return compute(t, function, [found])
    return t.call(polyfills.extreme, [operator.lt if function is min else operator.gt, found])


handles(min)(partial(_extreme, min))
handles(max)(partial(_extreme, max))


def _new(base: Any, t: Tracer, kind: Any, /, *arguments: Any, **keywords: Any) -> Any:
    kind = t.value(kind)
    if t.heap.lookup(kind, "__del__") is not ABSENT:
        raise Stop(f"a {kind.__name__}, which has a finaliser")
    if base is tuple:
        return tuple.__new__(kind, *[items(t, argument) for argument in arguments])
    made = base.__new__(kind, *arguments, **keywords)
    return t.unbuildable(made) if issubclass(kind, BaseException) else t.made(made)


_EXCEPTIONS = [kind for kind in vars(builtins).values() if isinstance(kind, type) and issubclass(kind, BaseException)]
for _kind in (object, tuple, list, dict, set, deque, SimpleNamespace, OrderedDict, defaultdict, *_EXCEPTIONS):
    if not issubclass(_kind, OSError | UnicodeError | SyntaxError | BaseExceptionGroup):  # they convert their arguments
        handles(_kind.__new__)(partial(_new, _kind.__new__.__self__))


@handles(object.__init__)
def _init(t: Tracer, instance: Any, /, *arguments: Any, **keywords: Any) -> None:
    if type(instance := t.value(instance)) is Place:
        if arguments or keywords:
            raise Stop
    else:
        object.__init__(instance, *arguments, **keywords)


@handles(SimpleNamespace.__init__)
def _init_namespace(t: Tracer, instance: Any, /, **attributes: Any) -> None:
    for name, item in attributes.items():
        t.call(setattr, [instance, name, item])


@handles(partial)
def _partial(t: Tracer, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return partial(t.callback(function), *arguments, **keywords)


@handles(MethodType)
def _method(t: Tracer, function: Any, owner: Any) -> Bound:
    return Bound(t.value(function), owner)


@handles(weakref.ref)
def _weak_reference(t: Tracer, referent: Any) -> Any:
    referent = t.value(referent)
    outside = t.trace.places.get(id(referent), (None, referent))[1]
    return t.derived(weakref.ref, [outside]) if type(outside) is Place else weakref.ref(referent)


@handles(copy.copy)
def _copy(t: Tracer, item: Any) -> Any:
    item = t.value(item)
    kind = real_type(item)
    if kind in (list, dict, set):
        return t.call(kind.copy, [item])
    if kind is Tensor:
        return t.natively(Tensor.__copy__, [item])
    if not (_is_immutable(item) or kind is tuple):
        raise Stop(f"a copy of a {kind.__name__}")
    return item


def _is_immutable(item: Any) -> bool:
    kind = real_type(item)
    is_value = is_plain(item) and not issubclass(kind, (*CONTAINERS, slice))
    return is_value or kind in (Symbolic, Closure, FunctionType, str) or is_stateless(item)


@handles(copy.deepcopy)
def _deep_copy(t: Tracer, item: Any) -> Any:
    """Of arrays, in plain containers. The host copies anything else."""
    copies: dict[int, Any] = {}

    def copied(part: Any) -> Any:
        part = t.value(part)
        kind = real_type(part)
        if _is_immutable(part):
            return part
        if id(part) not in copies:
            outside = t.trace.places.get(id(part), (None, part))[1]
            if type(outside) is Place and not issubclass(type(outside.value), tuple | np.generic):
                t.heap.tell_apart(outside)
            if kind is Tensor:
                twin = t.natively(Tensor.__copy__, [part])
            elif kind is dict and is_plain(list(found := entries(t, part))):
                twin = t.made({key: copied(inner) for key, inner in found.items()})
            elif kind in (list, tuple):
                twin = t.made(kind(map(copied, items(t, part))))
            else:
                raise Stop(f"a deep copy of a {kind.__name__}")
            copies[id(part)] = part, twin
        return copies[id(part)][1]

    return copied(item)
