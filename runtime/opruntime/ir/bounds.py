"""The range of a size, whatever values some of its late symbols turn out to have."""

import operator
from collections.abc import Callable, Set
from typing import NamedTuple

from opruntime.ir.symbolic import Call, Expr, Polynomial, Size, Symbol, hint, in_order, is_nonnegative, maximum, minimum


class _Range(NamedTuple):
    """An end that is None is open."""

    low: Size | None = None
    high: Size | None = None


def upper_bound(size: Size, unknown: Set[Symbol]) -> Size | None:
    """A size that is never less than `size` or 0, and is free of the `unknown` symbols. None if none can be found."""
    if not isinstance(size, Expr) or size.symbols.isdisjoint(unknown):
        return size
    ranges: dict[Size, _Range] = {}

    def range_of(part: Size) -> _Range:
        return ranges.get(part, _Range(part, part))

    for part in in_order([size], lambda part: part.symbols.isdisjoint(unknown)):
        if isinstance(part, Symbol):
            low, high = None, None if part.upper_bound is None else upper_bound(part.upper_bound, unknown)
        else:
            low, high = _of_polynomial(part, range_of) if isinstance(part, Polynomial) else _of_call(part, range_of)
        ranges[part] = _Range(0 if low is None and part.nonnegative else low, high)
    high = ranges[size].high
    return None if high is None else maximum(high, 0)


def _combined(function: Callable[[Size, Size], Size], a: Size | None, b: Size | None) -> Size | None:
    return None if a is None or b is None else function(a, b)


def _of_polynomial(polynomial: Polynomial, range_of: Callable[[Size], _Range]) -> _Range:
    total = _Range(0, 0)
    for atoms, factor in polynomial.terms.items():
        if len(atoms) > 1 and not all(map(is_nonnegative, atoms)):
            return _Range()
        low: Size | None = factor
        high: Size | None = factor
        for atom in atoms:
            least, most = range_of(atom)
            low = _combined(operator.mul, low, least if len(atoms) == 1 else 0)
            high = _combined(operator.mul, high, most)
        low, high = (low, high) if factor > 0 else (high, low)
        total = _Range(_combined(operator.add, total.low, low), _combined(operator.add, total.high, high))
    return total


def _of_call(call: Expr, range_of: Callable[[Size], _Range]) -> _Range:
    if not isinstance(call, Call) or call.kind is not int or len(call.arguments) != 2:
        return _Range()
    if any((x.kind if isinstance(x, Expr) else type(x)) is not int for x in call.arguments):
        return _Range()
    (a, b), divisor = map(range_of, call.arguments), call.arguments[1]
    if call.function is min:
        highs = [high for high in (a.high, b.high) if high is not None]
        return _Range(_combined(minimum, a.low, b.low), min(highs, key=hint, default=None))
    if call.function is max:
        lows = [low for low in (a.low, b.low) if low is not None]
        return _Range(max(lows, key=hint, default=None), _combined(maximum, a.high, b.high))
    if type(divisor) is int and divisor > 0:
        if call.function is operator.floordiv:
            return _Range(*[_combined(operator.floordiv, end, divisor) for end in a])
        if call.function is operator.mod:
            return _Range(0, divisor - 1)
    return _Range()
