"""Python's operators and conversions, on arrays, numbers, containers and the user's objects."""

import math
import operator
from collections import deque
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.jit import libraries, object_arrays, polyfills
from opruntime.jit import operations as ops
from opruntime.jit._steps import ABSENT, lookup
from opruntime.jit._tracer import BinaryOperator
from opruntime.jit.containers import (
    CONTAINERS,
    SEQUENCES,
    as_key,
    constant,
    element,
    entries,
    is_object_vector,
    items,
    length,
    real_type,
    shallow_copy,
    store,
    subscript,
)
from opruntime.jit.heap import IMMUTABLE_TYPE
from opruntime.jit.matrices import Matrix
from opruntime.jit.operands import compute, for_rule, is_constant, taking_self
from opruntime.jit.places import Place, Stop
from opruntime.jit.stand_ins import STAND_INS, Range, Text, View
from opruntime.jit.tracer import DESCRIPTORS, NUMBERS, Tracer, handles, is_plain, is_stateless
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.views import STOP_GRADIENT, reshape
from opruntime.tracing.held_numbers import held
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.ranges import settled
from opruntime.tracing.scalars import Symbolic, attempted, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, read

Function = Callable[..., Any]

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_MIRRORS = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_SCALARS = NUMBERS | {Symbolic}
_SIMPLE = _SCALARS | {str, type(None), *CONTAINERS}  # their operators decline any object of the user's
_NEVER_RAISING = ("add", "sub", "mul")


def python_method(t: Tracer, kind: type, name: str) -> Any:
    """The special method, if the class has one that is not written in C."""
    if kind.__flags__ & IMMUTABLE_TYPE or kind in STAND_INS or issubclass(kind, Overrides):
        return None
    found = t.heap.lookup(kind, name)
    return None if found is ABSENT or type(found := t.value(found)) in DESCRIPTORS else taking_self(t, found)


def _is_late(item: Any) -> bool:
    return type(item) is Symbolic and item.expr.late


def _binary(function: Function, name: str, is_in_place: bool, t: Tracer, a: Any, b: Any) -> Any:
    if type(a) is Tensor and type(b) in _SCALARS:
        return t.natively(function, [a, b])
    if type(a) in _SCALARS and type(b) in _SCALARS:
        return _on_numbers(t, function, name, a, b)
    if name in object_arrays.ARITHMETIC and (is_object_vector(a) or is_object_vector(b)):
        return object_arrays.arithmetic(t, getattr(operator, name), [a, b], is_in_place=is_in_place)
    first, second = real_type(a), real_type(b)
    if methods := _python_methods(t, name, is_in_place, a, b):
        otherwise = partial(_after_declining, function, name, tuple([method for method, _ in methods]))
        return t.call(polyfills.first_implemented, [otherwise, a, b, *methods])
    if name == "ne" and any(python_method(t, kind, "__eq__") for kind in (first, second)):
        if not all(lookup(kind, "__ne__") is object.__ne__ or kind in _SIMPLE for kind in (first, second)):
            raise Stop
        return t.call(polyfills.negated, [operator.eq, a, b])
    if name == "mod" and first is str:
        return compute(t, function, [a, b])
    if name in ("eq", "ne") and (_is_equal_to_itself_alone(t, a, b) or _is_equal_to_itself_alone(t, b, a)):
        return t.is_same(a, b) is (name == "eq")
    if name == "mul" and issubclass(second, SEQUENCES) and issubclass(t.type_of(a), np.generic):
        raise Stop  # an integer repeats it
    if any(issubclass(kind, Overrides | np.generic) for kind in (first, second)) and not (
        issubclass(first, SEQUENCES) and (is_in_place or (name == "mul" and not (type(b) is Tensor and b.ndim)))
    ):
        return t.natively(function, [for_rule(t, a, as_array=True), for_rule(t, b, as_array=True)])
    if issubclass(first, CONTAINERS) or issubclass(second, CONTAINERS):
        return _on_containers(t, function, name, is_in_place, a, b)
    if name in ("eq", "ne", "or") and is_stateless(a) and is_stateless(b):
        return t.unbuildable(function(a, b)) if name == "or" else function(a, b)
    return compute(t, function, [a, b])


def _binary_handler(function: Function, name: str, is_in_place: bool) -> Function:
    return BinaryOperator(function, partial(_binary, function, name, is_in_place))


def _after_declining(function: Function, name: str, tried: tuple[Any, ...], a: Any, b: Any) -> Any:
    """The rest of an operator, on the host, once the methods `tried` have all returned NotImplemented."""
    for owner, other, spelling in ((a, b, name), (b, a, _MIRRORS.get(name) or "r" + name)):
        method = lookup(type(owner), f"__{spelling}__")
        if method is not ABSENT and method not in tried and (result := method(owner, other)) is not NotImplemented:
            return result
        if type(a) is type(b) and name not in _MIRRORS:
            break
    first, second = (type(type(operand).__name__, (), {})() for operand in (a, b))  # for Python's answer or error
    return function(first, first if a is b else second)


def _on_numbers(t: Tracer, function: Function, name: str, a: Any, b: Any) -> Any:
    if Symbolic not in (type(a), type(b)):
        return compute(t, function, [a, b])
    if _is_late(a) or _is_late(b):
        if t.is_rolling and name in _MIRRORS and complex not in (type(a), type(b)):
            return _compared(t, symbolic.compare(function, unwrapped(a), unwrapped(b)))
        is_safe = name in _NEVER_RAISING or (name in ("truediv", "floordiv", "mod") and type(b) is not Symbolic)
        if t.may_stop and not is_safe:
            raise Stop
        if name not in _MIRRORS and {t.type_of(a), t.type_of(b)} == {int, float}:  # this can overflow, so it goes first
            a, b = (x if _is_late(x) or name == "pow" else _conversion(float, "__float__", t, x) for x in (a, b))
    elif name in _MIRRORS and t.splits:
        expressions = [x.expr for x in (a, b) if type(x) is Symbolic]
        if not all(symbol.is_dimension for symbol in symbolic.symbols_of(expressions)):
            raise Stop
    try:
        return t.natively(function, [a, b])
    except ArithmeticError as error:
        if name in ("truediv", "floordiv", "mod") and type(error) is ZeroDivisionError:  # a guard has found it so
            raise t.raising(error) from None
        raise


def _compared(t: Tracer, comparison: Any) -> Any:
    """In a loop that rolls, a bool may be a run-time value."""
    verdict = comparison if type(comparison) is bool else t.natively(partial(settled, shortens=True), [comparison])
    return wrapped(comparison) if verdict is None else verdict


def _python_methods(t: Tracer, name: str, is_in_place: bool, a: Any, b: Any) -> list[tuple[Any, bool]]:
    """Those that Python would try, in order. The list is empty if it would try compiled code first."""
    first, second = real_type(a), real_type(b)
    forward = python_method(t, first, f"__{name}__")
    mirrored = f"__{_MIRRORS.get(name) or 'r' + name}__"
    reflected = python_method(t, second, mirrored) if first is not second or name in _MIRRORS else None
    own = [python_method(t, first, f"__i{name}__")] * is_in_place
    methods = [(method, False) for method in (*own, forward) if method]
    if (forward or reflected) and own == [None] and issubclass(first, CONTAINERS) and hasattr(first, f"__i{name}__"):
        raise Stop
    if reflected and not forward and name == "ne" and python_method(t, first, "__eq__"):
        raise Stop  # `object.__ne__` asks that first
    is_derived = reflected and first is not second and issubclass(second, first)
    if is_derived and (name in _MIRRORS or lookup(first, mirrored) is not lookup(second, mirrored)):
        methods.insert(len(methods) - bool(forward), (reflected, True))
        return methods
    if reflected and not forward:
        if issubclass(first, Overrides | np.generic):
            protocol = t.heap.lookup(second, "__array_ufunc__")
            priority = t.heap.lookup(second, "__array_priority__") if protocol is ABSENT else ABSENT
            defers = t.value(protocol) is None or (priority is not ABSENT and constant(t, priority) > 0)
            declines = first is Symbolic or (defers and not (is_in_place and first is Tensor and not a._is_scalar))
        else:
            is_inherited = lookup(first, f"__{name}__") in (ABSENT, lookup(object, f"__{name}__"))
            declines = is_inherited or (first in _SCALARS and not issubclass(second, int | float | complex))
        if not declines:
            raise Stop
    return methods + [(reflected, True)] * bool(reflected)


def _is_equal_to_itself_alone(t: Tracer, a: Any, b: Any) -> bool:
    def is_default(item: Any) -> bool:
        kind = real_type(item)
        return kind not in STAND_INS[1:] and t.value(t.heap.lookup(kind, "__eq__")) is object.__eq__

    is_builtin = real_type(b) in (*_SCALARS, str, *CONTAINERS)
    return (a is None or (not is_plain(a) and is_default(a))) and (is_builtin or b is None or is_default(b))


def _on_containers(t: Tracer, function: Function, name: str, is_in_place: bool, a: Any, b: Any) -> Any:
    kind = real_type(a)
    if (
        is_in_place
        and (name, issubclass(kind, dict)) in (("add", False), ("or", True))
        and hasattr(kind, f"__i{name}__")
    ):
        return t.call(lookup(kind, f"__i{name}__"), [a, b])
    if is_in_place and hasattr(kind, f"__i{name}__"):
        if type(a) is Place:
            raise Stop
        t.changing(a)

    def taken(item: Any) -> Any:
        if not issubclass(real_type(item), CONTAINERS):
            return constant(t, item)
        if real_type(item) not in CONTAINERS and issubclass(real_type(item), dict | deque):
            raise Stop  # the compiled operator may call the subclass
        if name not in _MIRRORS or issubclass(real_type(item), set | frozenset):
            return shallow_copy(t, item) if type(item) is Place else item
        return _comparable(t, item)

    a, b = taken(a), taken(b)
    if not all(is_plain(x) or issubclass(type(x), CONTAINERS) for x in (a, b)):
        raise Stop
    return t.made(t.natively(function, [a, b]) if name in _MIRRORS else function(a, b))


def _comparable(t: Tracer, item: Any) -> Any:
    item = t.value(item)
    kind = real_type(item)
    if kind is dict:
        return {key: _comparable(t, part) for key, part in entries(t, item).items()}
    if kind is list or (issubclass(kind, tuple) and not python_method(t, kind, "__eq__")):
        return (list if kind is list else tuple)([_comparable(t, part) for part in items(t, item)])
    return item if kind is Symbolic else as_key(t, item)


for _name in (*_ARITHMETIC, *_MIRRORS):
    _function = ops.modulo if _name == "mod" else getattr(operator, f"__{_name}__")
    handles(_function)(_binary_handler(_function, _name, False))
    if _name in _ARITHMETIC:
        _function = ops.modulo_in_place if _name == "mod" else getattr(operator, f"i{_name}")
        handles(_function)(_binary_handler(_function, _name, True))
handles(operator.mod)(_binary_handler(ops.modulo, "mod", False))
handles(divmod)(_binary_handler(divmod, "divmod", False))


@handles(pow)
def _power(t: Tracer, *operands: Any) -> Any:
    return t.call(operator.pow, operands) if len(operands) == 2 else compute(t, pow, operands)


@handles(operator.is_)
def _is(t: Tracer, a: Any, b: Any) -> bool:
    return t.is_same(a, b)


@handles(operator.not_)
def _not(t: Tracer, item: Any) -> Any:
    item = t.value(item)
    if type(item) is Symbolic and t.is_rolling:
        return _on_numbers(t, operator.eq, "eq", item, False)
    return not item if type(item) is bool else t.call(polyfills.falsity, [item])


@handles(operator.truth, bool)
def _truth(t: Tracer, item: Any = False) -> Any:
    item = t.value(item)
    kind = real_type(item)
    if kind in NUMBERS or item is None:
        return bool(item)
    if kind is Symbolic:
        return item if t.is_rolling and item.expr.kind is bool else _on_numbers(t, operator.ne, "ne", item, 0)
    if kind is Tensor:
        place = t.trace.early(item)
        if t.is_rolling and not place and item._layout.shape in ((), (1,)) and not is_constant(item):
            return t.natively(lambda: wrapped(held(cast(reshape(read(item), ()), np.dtype(bool)))), [])
        return t.derived(bool, [place]) if place and type(place.value) is not Tensor else t.natively(bool, [item])
    if kind in (Range, View, Text):
        return _truth(t, _length(t, item))
    for name in ("__bool__", "__len__"):
        if kind not in STAND_INS and (found := t.heap.lookup(kind, name)) is not ABSENT:
            if method := python_method(t, kind, name):
                if name == "__len__":
                    return t.call(polyfills.converted, [operator.truth, len, item])
                return t.call(polyfills.returned, [bool, bool, name, method, item])
            if issubclass(kind, CONTAINERS):
                return _truth(t, t.call(found, [item]))
            return compute(t, bool, [item])
    return True


@handles(len)
def _length(t: Tracer, item: Any) -> Any:
    item = t.value(item)
    kind = real_type(item)
    if kind is Tensor and item.ndim:
        return item.shape[0]
    if kind is View:
        return length(t, item.mapping)
    if kind is Range and is_plain(item.bounds[2]) and item.bounds[2] == 1:
        return wrapped(symbolic.maximum(unwrapped(item.bounds[1] - item.bounds[0]), 0))
    if kind is np.ndarray and item.value.ndim:
        return t.derived(len, [item])
    if method := python_method(t, kind, "__len__"):
        return t.call(polyfills.returned, [int, len, "__len__", method, item])
    if issubclass(kind, CONTAINERS):
        return t.call(t.heap.lookup(kind, "__len__"), [item])
    return compute(t, len, [item])


def _as_base(t: Tracer, item: Any) -> Any:
    return item.A if type(item := t.value(item)) is Matrix else item


def _subscripting(function: Function, t: Tracer, owner: Any, key: Any, *rest: Any) -> Any:
    owner = t.value(owner)
    kind = real_type(owner)
    if kind in (list, tuple, dict) and function is operator.getitem:
        return subscript(t, owner, key)
    if kind is dict and function is operator.setitem:
        return store(t, owner, key, *rest)
    name = f"__{function.__name__}__"
    if issubclass(kind, Overrides) and function is not operator.contains:
        key = t.value(key)
        is_tuple = real_type(key) is tuple
        parts = [for_rule(t, _as_base(t, part), as_array=True) for part in (items(t, key) if is_tuple else [key])]
        rest = tuple([_as_base(t, part) for part in rest])
        return t.natively(function, [owner, tuple(parts) if is_tuple else parts[0], *[for_rule(t, x) for x in rest]])
    if id(owner) in libraries.INDEXERS and function is operator.getitem:
        return t.natively(libraries.indexed, [owner, for_rule(t, key)])
    if python_method(t, kind, name) or issubclass(kind, CONTAINERS):
        method = t.heap.lookup(kind, name)
        if method is not ABSENT:
            is_truth = function is operator.contains and python_method(t, kind, name)
            return t.call(
                *((polyfills.converted, [bool, method, owner, key]) if is_truth else (method, [owner, key, *rest]))
            )
    if function is operator.contains:
        if kind is View and owner.method.__name__ == "keys":
            return t.call(function, [owner.mapping, key])
        if kind is View or python_method(t, kind, "__iter__"):
            return t.call(polyfills.contains, [owner, key])
    elif function is not operator.getitem:
        raise Stop
    elif is_object_vector(owner) and t.type_of(key) is int:
        return element(t, owner, key)
    return compute(t, function, [owner, key])


for _function in (operator.getitem, operator.setitem, operator.delitem, operator.contains):
    handles(_function)(partial(_subscripting, _function))


def _unary(function: Function, name: str, t: Tracer, item: Any, *rest: Any, **keywords: Any) -> Any:
    item = t.value(item)
    if function is not round and (rest or keywords):
        raise Stop
    if method := python_method(t, real_type(item), name):
        return t.call(method, [item, *rest], keywords)
    if function is operator.neg and is_object_vector(item):
        return object_arrays.arithmetic(t, function, [item], is_in_place=False)
    if type(item) is Tensor and function is not round:
        return t.natively(function, [item])
    if type(item) is Tensor and item._is_scalar and item.dtype.kind in "iuf" and rest and t.type_of(rest[0]) is int:
        return t.natively(round, [item, constant(t, rest[0])])
    if type(item) is Symbolic and item.expr.kind is bool:
        raise Stop
    if type(item) is Symbolic and not (_is_late(item) and t.may_stop and function is not operator.neg):
        return t.natively(function, [item, *[for_rule(t, part) for part in rest]], keywords)
    return compute(t, function, [item, *rest], keywords)


for _function in (operator.neg, operator.pos, operator.invert, operator.abs, abs, round):
    handles(_function)(partial(_unary, _function, f"__{_function.__name__}__"))


def _conversion(function: Function, name: str, t: Tracer, *operands: Any, **keywords: Any) -> Any:
    item = t.value(operands[0]) if len(operands) == 1 and not keywords else None
    if item is not None and (method := python_method(t, real_type(item), name)):
        kind = int if function is operator.index else function
        return t.call(polyfills.returned, [kind, function, name, method, item])
    if type(item) is Tensor and not item.ndim and not is_constant(item) and not t.trace.early(item):
        if item._is_tracked() and function is float:
            return t.natively(float, [item])  # it refuses
        if function is float or (item.dtype.kind in "iu" and function is not complex):
            return number_in(t, item, function)
        if function is int and t.is_rolling and item.dtype.kind in "bf":
            item = number_in(t, item, float)
    if type(item) is Symbolic and function is not complex:
        if function is item.expr.kind or (function is operator.index and item.expr.kind is int):
            return item
        if function is not operator.index and not (item.expr.late and t.may_stop):
            return wrapped(attempted(function, item.expr, kind=function))  # type: ignore[arg-type]
    if type(item) is Tensor and not t.may_stop and not t.trace.early(item):
        return t.natively(function, [item])
    return compute(t, function, operands, keywords)


def number_in(t: Tracer, tensor: Tensor, kind: Any) -> Any:
    """The Python number in an array of one element. It stays in the graph for as long as only arithmetic needs it."""
    if tensor.dtype.kind == "c" or (kind not in (float, bool) and (t.may_stop or tensor.dtype == np.uint64)):
        raise Stop

    def number() -> Any:
        for tape in filter(tensor._is_tracked_by, state.tapes):
            tape.was_read = True
        value = reshape(apply(STOP_GRADIENT, (read(tensor),)), ())
        if kind in (float, bool):
            return wrapped(held(cast(value, np.dtype(kind))))
        return wrapped(t.trace.size_from(value, nonnegative=False))

    return t.natively(number, [])


for _function in (int, float, complex, operator.index):
    handles(_function)(partial(_conversion, _function, f"__{_function.__name__}__"))


def _text(function: Function, names: tuple[str, ...], t: Tracer, *operands: Any, **keywords: Any) -> Any:
    if operands and not keywords:
        item = t.value(operands[0])
        if real_type(item) is str and function is not repr and function is not ascii and operands[1:] in ((), ("",)):
            return item
        for name in names:
            if method := python_method(t, real_type(item), name):
                if name == "__format__":
                    return t.call(polyfills.returned, [str, format, name, method, item, *(operands[1:] or [""])])
                if operands[1:] in ((), ("",)):
                    return t.call(polyfills.returned, [str, function, name, method, item])
            if lookup(real_type(item), name) is not lookup(object, name):
                break
    return compute(t, function, operands, keywords)


handles(format)(partial(_text, format, ("__format__", "__str__", "__repr__")))
handles(str)(partial(_text, str, ("__str__", "__repr__")))
handles(repr)(partial(_text, repr, ("__repr__",)))
handles(ascii)(partial(_text, ascii, ()))

_MATH_RESULTS: dict[str, type | None] = {
    **dict.fromkeys(("comb", "factorial", "gcd", "isqrt", "lcm", "perm", "ceil", "floor", "trunc"), int),
    **dict.fromkeys(("isclose", "isfinite", "isinf", "isnan", "sumprod", "fsum", "dist", "frexp", "modf")),
}


def _math(function: Function, t: Tracer, *operands: Any, **keywords: Any) -> Any:
    """A function of run-time numbers is an expression, which an exported model can compute too."""
    given = [t.value(operand) for operand in operands]
    if function is math.prod and len(given) == 1 and not keywords:
        return t.call(polyfills.POLYFILLS[reduce], [operator.mul, given[0], 1])
    kind = _MATH_RESULTS.get(function.__name__, float)
    if not t.may_stop:
        given = [_conversion(float, "", t, x) if type(x) is Tensor and kind is float else x for x in given]
    kinds = set(map(type, given))
    if (
        kind
        and Symbolic in kinds
        and kinds <= _SCALARS
        and not keywords
        and not (t.may_stop and any(map(_is_late, given)))
    ):
        return wrapped(t.natively(partial(attempted, kind=kind), [function, *map(unwrapped, given)]))
    return compute(t, function, given, keywords)


for _function in filter(callable, (item for name, item in vars(math).items() if name[0] != "_")):
    handles(_function)(partial(_math, _function))
