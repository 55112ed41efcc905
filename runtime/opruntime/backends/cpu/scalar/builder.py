"""Writes the instructions of pyx/kernels/scalar_program.h. Pure ones are shared, and leave the loops that they can."""

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.cpu.indexing import element_type

BOOL, INT = np.dtype(bool), np.dtype(np.int64)
ABSENT = -1


class Op(IntEnum):
    CONSTANT, MOVE, WORD, SET_WORD, LOAD, STORE, ADD, SUBTRACT, MULTIPLY, DIVIDE, AND, OR, XOR = range(13)
    SHIFT_LEFT, SHIFT_RIGHT, SQRT, ROUND, CONVERT, SELECT, FUNCTION, UFUNC, JUMP, SKIP, CALL, FAIL = range(13, 25)
    SPREAD, LEAVE_VECTORS = range(25, 27)
    LABEL = -1  # until the program is encoded, a jump's `detail` is that of a label


class Relation(IntEnum):
    EQUAL, NOT_EQUAL, LESS, LESS_OR_EQUAL, UNSIGNED_LESS = range(5)


class Step(NamedTuple):
    op: Op
    out: int = ABSENT
    a: int = ABSENT
    b: int = ABSENT
    c: int = ABSENT
    d: int = ABSENT
    number: int = 0
    detail: int = 0


class Test(NamedTuple):
    relation: int
    a: int
    b: int


Sum = tuple[dict[int, int], int]  # variables with their factors, and a constant

ALWAYS = Test(0, ABSENT, ABSENT)

_FOLDED: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add, Op.SUBTRACT: operator.sub, Op.MULTIPLY: operator.mul,
    Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor,
}  # fmt: skip
_MOST_TERMS = 4
_NEUTRAL = {Op.ADD: 0, Op.SUBTRACT: 0, Op.MULTIPLY: 1}
_RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, lambda a, b: a % 2**64 < b % 2**64)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


class Scope:
    """The whole program, a loop's body or one side of a branch."""

    def __init__(self, is_loop: bool) -> None:
        self.is_loop = is_loop
        self.steps: list[Step] = []
        self.keys: list[Any] = []  # of what is known in it alone
        self.accesses: set[int] = set()  # the ids of the loads and stores that lie in no scope within it


class Builder:
    def __init__(self) -> None:
        self.dtypes: list[np.dtype[Any]] = []  # of each variable
        self.depths: list[int] = []  # the scope from which on each can be read
        self.integers: dict[int, int] = {}  # the constant ones
        self.vectors: set[int] = set()
        self.scopes = [Scope(is_loop=False)]
        self._known: dict[Any, int] = {}
        self._tests: dict[int, Test] = {}  # that a bool stands for
        self._sums: dict[int, Sum] = {}
        self._labels = count()

    def variable(self, dtype: np.dtype[Any]) -> int:
        self.dtypes.append(dtype)
        self.depths.append(len(self.scopes) - 1)
        return len(self.dtypes) - 1

    def vector(self, dtype: np.dtype[Any], size: int) -> int:
        """A variable of `size` bytes, which takes the frame's words of several."""
        first, *_ = [self.variable(dtype) for _ in range(size // INT.itemsize)]
        self.vectors.add(first)
        return first

    def add(self, op: Op, *fields: int, **named: int) -> None:
        self.scopes[-1].steps.append(step := Step(op, *fields, **named))
        if op is Op.LOAD or op is Op.STORE:
            self.scopes[-1].accesses.add(id(step))

    def computed(self, op: Op, dtype: np.dtype[Any], *operands: int, **named: int) -> int:
        """The result of an instruction that has to stay where it is."""
        self.add(op, out := self.variable(dtype), *operands, **named)
        return out

    @contextmanager
    def scope(self, *, is_loop: bool) -> Iterator[Scope]:
        """The caller puts its steps into the enclosing scope, after whatever has moved there."""
        self.scopes.append(Scope(is_loop))
        yield self.scopes[-1]
        for key in self.scopes.pop().keys:
            del self._known[key]

    def depth_for(self, *operands: int) -> int:
        """Just outside the outermost loop in which none of the operands changes."""
        least = max([self.depths[operand] for operand in operands if operand != ABSENT], default=0)
        loops = (depth for depth in range(least + 1, len(self.scopes)) if self.scopes[depth].is_loop)
        return next(loops, len(self.scopes)) - 1

    def pure(self, op: Op, dtype: np.dtype[Any], *operands: int, number: int = 0, detail: int = 0) -> int:
        key = (op, dtype, operands, number, detail)
        out = self._known.get(key)
        if out is None:
            depth = self.depth_for(*operands) if operands else 0
            out = self._known[key] = self.variable(dtype)
            self.depths[out] = depth
            self.scopes[depth].keys.append(key)
            self.scopes[depth].steps.append(Step(op, out, *operands)._replace(number=number, detail=detail))
        return out

    def once(self, key: Any, make: Callable[[], int]) -> int:
        """What `make` gives, unless it has been called for this key on every way here."""
        if key not in self._known:
            self._known[key] = make()
            self.scopes[-1].keys.append(key)
        return self._known[key]

    def constant(self, number: Any, dtype: np.dtype[Any] = INT) -> int:
        if dtype.kind == "f":
            bits = int.from_bytes(dtype.type(number).tobytes(), "little", signed=True)
            return self.pure(Op.CONSTANT, dtype, number=bits)
        wrapped = _wrapped(int(number))
        out = self.pure(Op.CONSTANT, dtype, number=wrapped)
        self.integers[out] = wrapped
        return out

    def integer(self, op: Op, a: int, b: int, overflow: int = 0) -> int:
        """On 64 bits. With a fault code for `overflow` it does not wrap around."""
        x, y = self.integers.get(a), self.integers.get(b)
        if x is not None and y is not None and op in _FOLDED and not overflow:
            return self.constant(_FOLDED[op](x, y))
        if op in _NEUTRAL and (y == _NEUTRAL[op] or (x == _NEUTRAL[op] and op is not Op.SUBTRACT)):
            return a if y == _NEUTRAL[op] else b
        out = self.pure(op, INT, a, b, number=overflow)
        if op is Op.MULTIPLY and not overflow and (x, y) != (None, None):
            self._sums[out] = self.combined([(a, y)] if y is not None else [(b, x or 0)])
        elif op in (Op.ADD, Op.SUBTRACT) and not overflow:
            self._sums[out] = self.combined([(a, 1), (b, 1 if op is Op.ADD else -1)])
        return out

    def sum_of(self, x: int) -> Sum:
        return ({}, self.integers[x]) if x in self.integers else self._sums.get(x) or ({x: 1}, 0)

    def combined(self, multiples: Iterable[tuple[int, int]]) -> Sum:
        """Variables times factors, added up. Since all of it wraps around, it may be computed in any order."""
        terms: dict[int, int] = {}
        total = 0
        for x, scale in multiples:
            own, constant = self.sum_of(x)
            if len(own) > _MOST_TERMS:
                own, constant = {x: 1}, 0
            total += scale * constant
            terms.update({atom: (terms.get(atom, 0) + scale * factor) % 2**64 for atom, factor in own.items()})
        return {atom: factor for atom, factor in terms.items() if factor}, _wrapped(total)

    def select(self, test: Test, yes: int, no: int) -> int:
        if (verdict := self.verdict(test)) is not None:
            return yes if verdict else no
        return self.pure(Op.SELECT, self.dtypes[yes], test.a, test.b, yes, no, number=test.relation)

    def verdict(self, test: Test) -> bool | None:
        """Its result, if that is known by now."""
        a, b = self.integers.get(test.a), self.integers.get(test.b)
        return None if a is None or b is None else bool(_RELATIONS[test.relation](a, b))

    def boolean(self, test: Test) -> int:
        out = self.select(test, self.constant(1, BOOL), self.constant(0, BOOL))
        if out not in self.integers:
            self._tests[out] = test
        return out

    def test_of(self, x: int) -> Test:
        """That `x` is not zero."""
        return self._tests.get(x) or Test(Relation.NOT_EQUAL, x, self.constant(0, self.dtypes[x]))

    def label(self) -> int:
        return next(self._labels)

    def place(self, label: int) -> None:
        self.add(Op.LABEL, detail=label)

    def jump(self, test: Test, label: int, op: Op = Op.JUMP) -> None:
        if (verdict := self.verdict(test)) is None:
            self.add(op, ABSENT, test.a, test.b, number=test.relation, detail=label)
        elif verdict:
            self.add(Op.JUMP, detail=label)

    @contextmanager
    def unless(self, test: Test, *, is_rare: bool) -> Iterator[None]:
        """Steps that the test skips. No pure one may be among them, since later steps would take it for done."""
        steps, end = self.scopes[-1].steps, self.label()
        self.jump(test, end, Op.SKIP if is_rare else Op.JUMP)
        start = len(steps)
        yield
        if self.verdict(test):
            del steps[start - 1 :]
        self.place(end)

    def either(self, test: Test, yes: Scope, no: Scope) -> None:
        taken, end = self.label(), self.label()
        self.jump(test, taken)
        self.scopes[-1].steps += no.steps
        self.jump(ALWAYS, end)
        self.place(taken)
        self.scopes[-1].steps += yes.steps
        self.place(end)

    def encoded(self) -> tuple["array[int]", "array[int]", "array[int]"]:
        """The instructions that an effect needs, the type of each variable, and whether it is a vector."""
        steps = self.scopes[0].steps
        writers: dict[int, list[Step]] = {}
        for step in steps:
            writers.setdefault(step.out, []).append(step)
        live, pending = {ABSENT}, writers[ABSENT]
        while pending:
            for operand in pending.pop()[2:6]:
                if operand not in live:
                    live.add(operand)
                    pending += writers[operand]
        kept: list[Step] = []
        positions = {}
        for step in steps:
            if step.op is Op.LABEL:
                positions[step.detail] = len(kept)
            elif step.out in live:
                kept.append(step)
        words = array("q")
        for step in kept:
            words.extend(step._replace(detail=positions[step.detail]) if step.op in (Op.JUMP, Op.SKIP) else step)
        types = {dtype: element_type("a loop", dtype) for dtype in set(self.dtypes)}
        are_vectors = array("q", map(self.vectors.__contains__, range(len(self.dtypes))))
        return words, array("q", map(types.__getitem__, self.dtypes)), are_vectors
