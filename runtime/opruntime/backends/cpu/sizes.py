"""Arguments for the kernel of pyx/kernels/sizes.cpp, which completes another kernel's words from late sizes."""

import operator
from collections.abc import Mapping
from functools import partial, reduce

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu.library import kernel
from opruntime.ir.kernel import Ref
from opruntime.ir.symbolic import Call, Expr, Polynomial, Shape, Size, Symbol, from_end, in_order

# As the enum `Operator`, after its first two.
_NUMBER, _LOAD = range(2)
_FUNCTIONS = (
    *(operator.add, operator.mul, operator.floordiv, operator.mod, min, max, from_end),
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge),
)
_OPERATORS = {function: number for number, function in enumerate(_FUNCTIONS, 2)}


def _is_word(item: object) -> bool:
    return item.kind is not float if isinstance(item, Expr) else isinstance(item, int) and abs(item) < 2**63


def can_evaluate(expression: Expr) -> bool:
    """Given the values of its parts."""
    if isinstance(expression, Call):
        is_known = expression.function in _OPERATORS and len(expression.arguments) == 2
        return is_known and all(map(_is_word, expression.arguments))
    if isinstance(expression, Polynomial):
        return all(map(_is_word, expression.terms.values()))
    return expression.kind is int


class _Terms:
    def __init__(self, cells: Mapping[Symbol, Ref]) -> None:
        self.cells = cells
        self.terms: dict[tuple[int, Size | Ref, int], int] = {}
        self._positions: dict[Expr, int] = {}

    def is_late(self, size: Size) -> bool:
        return isinstance(size, Expr) and not size.symbols.isdisjoint(self.cells)

    def _term(self, op: int, a: Size | Ref, b: int = 0) -> int:
        return self.terms.setdefault((op, a, b), len(self.terms))

    def position(self, size: Size) -> int:
        if not (isinstance(size, Expr) and self.is_late(size)):
            return self._term(_NUMBER, size)
        for part in in_order([size], lambda part: part in self._positions or not self.is_late(part)):
            self._positions[part] = self._computed(part)
        return self._positions[size]

    def _computed(self, expression: Expr) -> int:
        if isinstance(expression, Call):
            return self._term(_OPERATORS[expression.function], *map(self.position, expression.arguments))
        if isinstance(expression, Polynomial):
            add, multiply = (partial(self._term, _OPERATORS[function]) for function in (operator.add, operator.mul))
            terms: list[Shape] = [(*atoms, *[n] * (n != 1 or not atoms)) for atoms, n in expression.terms.items()]
            return reduce(add, [reduce(multiply, map(self.position, factors)) for factors in terms])
        assert isinstance(expression, Symbol)
        return self._term(_LOAD, self.cells[expression])


def read_sizes_at_launch(module: KernelMod, cells: Mapping[Symbol, Ref], fault_code: int) -> None:
    for index, (function, given) in enumerate(module.launches):
        terms, words, patches = _Terms(cells), list(given), []
        for place, word in enumerate(given):
            if isinstance(word, Ref):
                if is_late := terms.is_late(word.offset):
                    patches.append((place, terms.position(word.offset), word.dtype.itemsize))
                words[place] = Ref(word.buffer, (), (), 0 if is_late else word.offset)
            elif isinstance(word, Expr) and terms.is_late(word):
                patches.append((place, terms.position(word), 1))
                words[place] = 0
        module.launches[index] = Launch(function, words)
        if patches or terms.is_late(module.work):
            work = terms.position(module.work)
            scratch = module.workspace(np.dtype(np.int64), 2 * len(terms.terms) + len(words))
            header = [function, scratch, len(terms.terms), len(patches), len(words), work, fault_code]
            program = [word for entry in (*terms.terms, *patches) for word in entry]
            module.launches[index] = Launch(kernel("with_late_sizes"), header + program + words)
    module.work = 1
