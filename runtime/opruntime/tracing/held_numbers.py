"""Python numbers that the graph holds: `float(loss)`, a loop's counter, or what a loop carries.

Arithmetic on them is done by kernels wherever that gives what Python would. Python's ints never wrap and its `1 / 0`
raises, so a kernel may do such a step only if ranges prove it safe or a guard checks it.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Call, Expr, Polynomial, Symbol
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import guard
from opruntime.primitives.dispatch import apply, holds, state
from opruntime.primitives.host import ReadNumber
from opruntime.primitives.views import size_value
from opruntime.tracing.ranges import Held, is_late, is_within
from opruntime.tracing.scalars import scalar_value, wrapped

_BOOL, _INT, _FLOAT = map(np.dtype, (bool, int, float))
_EXACT: dict[Any, np.ufunc] = {
    operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply, operator.neg: np.negative,
    abs: np.absolute, math.fabs: np.absolute, operator.and_: np.bitwise_and, operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor, operator.truediv: np.divide, operator.floordiv: np.floor_divide,
    operator.mod: np.remainder, operator.eq: np.equal, operator.ne: np.not_equal, operator.lt: np.less,
    operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal,
}  # fmt: skip
_GROWING = (operator.add, operator.sub, operator.mul, operator.neg, operator.pow, abs)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_RAISING_UNLESS_FINITE: dict[Any, np.ufunc] = {
    **{getattr(math, name): getattr(np, name) for name in ("sqrt", "exp", "log", "log1p", "sin", "cos", "tanh")},
    **dict.fromkeys((operator.pow, math.pow), np.power),
}
_ROUNDING: dict[Any, np.ufunc] = {int: np.trunc, math.trunc: np.trunc, math.floor: np.floor, math.ceil: np.ceil}


class NotHeld(Exception):  # noqa: N818 - a signal, which users never see
    """The host has to compute this number."""


def _ufunc(ufunc: np.ufunc, *operands: Value) -> Value:
    return apply(ew.primitive_for(ufunc), operands)


def held(value: Value) -> Held:
    """The Python number in a 0-d value. It goes to the host only if more than arithmetic needs it."""
    kind = {"b": bool, "f": float}.get(value.dtype.kind, int)
    limits = np.iinfo(value.dtype.name if kind is int else np.int64)
    return holding(Held(f"{kind.__name__}{len(state.context.held)}", kind, int(limits.min), int(limits.max)), value)


def holding(symbol: Held, value: Value) -> Held:
    state.context.held[symbol] = value
    ReadNumber(symbol)([value])
    return symbol


def is_held(item: Any) -> bool:
    return isinstance(item, Expr) and any(isinstance(symbol, Held) for symbol in item.symbols)


def expect(condition: Value, assumption: str) -> None:
    """Plain Python takes over the runs on which `condition` is false."""
    if not state.context.guards_numbers:
        raise NotHeld
    if condition not in state.context.numbers:
        state.context.numbers[condition] = condition
        guard(condition, f"a loop took it that {assumption}")


def value_of(number: Any, dtype: np.dtype[Any] | None = None) -> Value:
    """A Python number or an expression as a 0-d value, by default a bool, an int64 or a float64."""
    kind = number.kind if isinstance(number, Expr) else type(number)
    dtype = np.dtype(kind) if dtype is None else dtype
    if not is_late(number):
        return scalar_value(wrapped(number), dtype)
    known = state.context.numbers
    for part in symbolic.in_order([number], lambda part: part in known or not part.late):
        known[part] = _computed(part)
    if dtype.kind in "iu" and kind is float:
        raise NotHeld
    if dtype.kind in "iu" and kind is int and dtype != _INT:
        limits = np.iinfo(dtype.name)
        bounded(number, int(limits.min), min(int(limits.max), 2**63 - 1))
    return ew.cast(known[number], dtype)


def bounded(number: Any, lowest: int, highest: int) -> Value:
    """An int as an int64 that lies in this range."""
    if not is_late(number):
        if holds(number, operator.lt, lowest) or holds(number, operator.gt, highest):
            raise NotHeld
        return value_of(number, _INT)
    value = value_of(number, _INT)
    if number.kind is int and not is_within(number, lowest, highest):
        is_inside = _ufunc(np.logical_and, ew.greater_equal(value, lowest), ew.less_equal(value, highest))
        expect(is_inside, f"an int is at most {highest:,} in size")
    return value


def _within_bits(number: Any, bits: int) -> Value:
    return bounded(number, 1 - 2**bits, 2**bits - 1)


def _computed(expression: Expr) -> Value:
    if isinstance(expression, Held):
        value = state.context.held[expression]
        if value.dtype == np.uint64:
            raise NotHeld
        return ew.cast(value, np.dtype(expression.kind))
    if isinstance(expression, Polynomial):
        return _sum_of_terms(expression)
    if isinstance(expression, Call):
        return _called(expression.function, expression.arguments, expression.kind)
    if not (isinstance(expression, Symbol) and expression.kind is int and state.context.is_rolling):
        raise NotHeld
    return size_value(expression)


def _sum_of_terms(polynomial: Polynomial) -> Value:
    """Each term gets an equal share of an int64's bits, and each of its factors an equal share of those."""
    terms, bits = [], 63 - (len(polynomial.terms) - 1).bit_length()
    for atoms, factor in polynomial.terms.items():
        early = symbolic.product(atom for atom in atoms if not atom.late)
        parts = [atom for atom in (early, *[atom for atom in atoms if atom.late]) if atom != 1]
        spare = bits - (abs(factor) - 1).bit_length()
        if spare <= len(parts):
            raise NotHeld
        factors = [_within_bits(part, spare // len(parts)) for part in parts]
        terms.append(reduce(ew.multiply, factors + [value_of(factor)] * (factor != 1 or not factors)))
    return reduce(ew.add, terms)


def _bits_for(function: Callable[..., Any], arguments: tuple[Any, ...], kind: type, *, is_real: bool) -> int | None:
    """How large an int argument may be for the kernel to give what Python does. None is for any int64."""
    if is_real:
        return None if kind is float and function is not operator.truediv else 53  # Python rounds it first, or never
    if function is operator.floordiv:
        return 63 if isinstance(arguments[1], Expr) or arguments[1] < 0 else None
    return 31 if function in _GROWING else None


def _called(function: Callable[..., Any], arguments: tuple[Any, ...], kind: type) -> Value:
    kinds = [argument.kind if isinstance(argument, Expr) else type(argument) for argument in arguments]
    if not {bool, int, float}.issuperset(kinds):
        raise NotHeld
    is_real = float in kinds or kind is float
    dtype = _FLOAT if is_real else _BOOL if set(kinds) == {kind} == {bool} else _INT
    bits = _bits_for(function, arguments, kind, is_real=is_real)
    operands = [
        ew.cast(_within_bits(x, bits), dtype) if own is int and bits else value_of(x, dtype)
        for x, own in zip(arguments, kinds, strict=True)
    ]
    if function in _DIVISIONS and is_late(arguments[1]) and not (kinds[1] is int and is_within(arguments[1], 1, None)):
        expect(ew.not_equal(operands[1], 0), "no Python number is divided by zero")
    if function in _EXACT:
        return _ufunc(_EXACT[function], *operands)
    if function is float or (function in _ROUNDING and not is_real):
        return operands[0]
    if function in (min, max):
        beats = np.less if function is min else np.greater
        return reduce(lambda best, x: ew.where(_ufunc(beats, x, best), x, best), operands)
    if function in _ROUNDING:
        expect(ew.less(_ufunc(np.absolute, *operands), 2.0**63), "a float's whole part fits an int64")
        return ew.cast(_ufunc(_ROUNDING[function], *operands), _INT)
    if function is operator.pow and not is_real and arguments[1] == 2:
        return ew.multiply(operands[0], operands[0])
    ufunc = _RAISING_UNLESS_FINITE.get(function)
    if ufunc is None or not is_real or ufunc.nin != len(operands):
        raise NotHeld
    result = _ufunc(ufunc, *operands)
    expect(_ufunc(np.isfinite, result), f"{function.__name__} of Python numbers is finite")
    return result
