"""What can be proved about the ints that the graph holds, from the range of each.

Note [Shortening]. A loop's body is traced for the iteration numbered by a `Counter`. Where Python compares that with
something, the answer for the first iteration is taken, and the loop is shortened to the iterations that agree. So its
end, a last batch that is short, and `if step < warmup` all come to the same thing. The rest is another loop.
"""

import operator
from typing import Any

from opruntime.ir import symbolic
from opruntime.ir.symbolic import Call, Expr, Polynomial, Size, Symbol, hint
from opruntime.primitives.dispatch import holds, state

MOST_ITERATIONS = 2**30  # so that a sum of a few products of two counters fits an int64, with no guard
FEWEST_AFTER_SHORTENING = 4

Range = tuple[Size | None, Size | None]


class Held(Symbol):
    """A Python number in a 0-d value. An int lies between `lowest` and `highest`, which are included."""

    __slots__ = ("highest", "lowest")

    def __init__(self, name: str, kind: type, lowest: int, highest: int) -> None:
        super().__init__(name, kind(), dimension=False, late=True)
        self.example, self.lowest, self.highest = None, lowest, highest
        self.nonnegative = kind is int and lowest >= 0


class Counter(Held):
    """It counts up from 0 to below `count`, which is None until something has limited it, and may be negative."""

    __slots__ = ("count", "may_shorten")

    def __init__(self, *, may_shorten: bool = True) -> None:
        super().__init__("iteration", int, 0, MOST_ITERATIONS - 1)
        self.count: Size | None = None
        self.may_shorten = may_shorten


def is_late(size: Any) -> bool:
    return isinstance(size, Expr) and size.late


def split(size: Size, atom: Expr) -> tuple[Size, Size] | None:
    """The `slope` and the `rest` with which `size` is `slope * atom + rest`, if neither depends on `atom`."""
    slope: Size = 0
    for atoms, factor in size.terms.items() if isinstance(size, Polynomial) else [((size,), 1)]:
        if atom in atoms:
            place = atoms.index(atom)
            slope = slope + symbolic.product([factor, *atoms[:place], *atoms[place + 1 :]])
    rest = size - slope * atom
    inner = symbolic.in_order([part for part in (slope, rest) if isinstance(part, Expr)], lambda part: False)
    return None if atom in inner else (slope, rest)


def is_nonnegative(gap: Size, *, shortens: bool = False) -> bool:
    """Whether `gap >= 0` can be relied on. If it `shortens`, that may be so by Note [Shortening]."""
    if not (isinstance(gap, Expr) and gap.late):
        return holds(gap, operator.ge, 0)
    if gap.nonnegative:
        return True
    atoms = symbolic.parts(gap) if isinstance(gap, Polynomial) else [gap]
    atom = max([atom for atom in atoms if atom.late], key=lambda atom: atom.serial)  # ranges go by earlier ones
    if (line := split(gap, atom)) is None:
        return False
    (slope, rest), (lowest, highest) = line, _range_of(atom)
    if is_nonnegative(slope):
        return lowest is not None and is_nonnegative(slope * lowest + rest, shortens=shortens)
    if not is_nonnegative(-slope):
        return False
    if highest is not None and is_nonnegative(slope * highest + rest):
        return True
    if not (shortens and type(atom) is Counter and atom.may_shorten):
        return shortens and highest is not None and is_nonnegative(slope * highest + rest, shortens=True)
    if is_late(slope) or is_late(rest) or is_late(atom.count or 0):
        return atom.count is not None and is_nonnegative(slope * (atom.count - 1) + rest, shortens=True)
    if not holds(rest, operator.ge, 0) or not holds(slope, operator.lt, 0):
        return False
    count = rest // -slope + 1
    if atom.count is not None and hint(count) < FEWEST_AFTER_SHORTENING:
        return False
    atom.count, atom.upper_bound = count, count - 1
    return True


def is_provable(gap: Size) -> bool:
    """Whether `gap >= 0` on every run. It adds guards or shortens a loop only if the graph holds a part of `gap`."""
    if isinstance(gap, Expr) and any(isinstance(symbol, Held) for symbol in gap.symbols):
        return is_nonnegative(gap, shortens=state.context.is_rolling)
    return symbolic.is_nonnegative(gap)


def _range_of(atom: Expr) -> Range:
    if type(atom) is Counter and atom.count is not None:
        return 0, atom.count - 1
    if isinstance(atom, Held):
        return 0 if atom.nonnegative else atom.lowest, atom.highest if atom.upper_bound is None else atom.upper_bound
    lowest = 0 if atom.nonnegative else None
    if not isinstance(atom, Call) or len(atom.arguments) != 2 or not all(map(_is_int, atom.arguments)):
        return lowest, None
    a, b = atom.arguments
    if atom.function is operator.mod and is_nonnegative(b - 1):
        return 0, b - 1
    if atom.function is operator.floordiv and type(b) is int and b > 0:
        low, high = _extremes(a)
        return None if low is None else low // b, None if high is None else high // b
    if atom.function in (min, max):
        early = next((side for side in (a, b) if not is_late(side)), a)
        other = b if early is a else a
        low, high = _extremes(other)
        if atom.function is min:
            return None if low is None else symbolic.minimum(low, early), early
        return early, None if high is None else symbolic.maximum(high, early)
    return lowest, None


def _extremes(size: Size) -> Range:
    return _highest(-size, -1), _highest(size, 1)


def _highest(size: Size, sign: int) -> Size | None:
    """`sign` times an early size that `size` never passes."""
    while isinstance(size, Expr) and size.late:
        atoms = symbolic.parts(size) if isinstance(size, Polynomial) else [size]
        atom = max([atom for atom in atoms if atom.late], key=lambda atom: atom.serial)
        line = split(size, atom)
        if line is None or type(line[0]) is not int or (end := _range_of(atom)[line[0] > 0]) is None:
            return None
        size = line[0] * end + line[1]
    return size * sign


def is_within(number: Size, lowest: int, highest: int | None) -> bool:
    if type(number) is Counter and lowest <= 0 and (highest is None or highest >= MOST_ITERATIONS):
        return True  # its loop sees to that
    return is_nonnegative(number - lowest) and (highest is None or is_nonnegative(highest - number))


def _is_int(item: Any) -> bool:
    return (item.kind if isinstance(item, Expr) else type(item)) is int


def settled(comparison: Expr, *, shortens: bool) -> bool | None:
    """The result of a comparison of ints, if every run agrees."""
    if not (isinstance(comparison, Call) and comparison.kind is bool and all(map(_is_int, comparison.arguments))):
        return None
    relation, gap = comparison.function, comparison.arguments[0] - comparison.arguments[1]
    for may_shorten in (False, True)[: 1 + shortens]:
        for sign in (1, -1):
            slack = relation(sign, 0) != relation(0, 0)
            if is_nonnegative(gap * sign - slack, shortens=may_shorten):
                return bool(relation(sign, 0))
    return None
