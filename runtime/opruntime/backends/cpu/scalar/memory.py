"""Where a scalar program finds sizes and elements: in its words, in memory, or in variables."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial, reduce

from opruntime.backends.cpu.scalar.arithmetic import Arithmetic
from opruntime.backends.cpu.scalar.builder import ABSENT, BOOL, INT, Op
from opruntime.ir.kernel import Buffer, Ref
from opruntime.ir.symbolic import Call, Expr, Polynomial, Size, Symbol, in_order

Index = tuple[int, ...]
Element = tuple[Buffer, int]
Picks = Sequence[tuple[int, Size]]  # variables that hold indices, each with its stride

_UFUNCS = {
    min: "minimum", max: "maximum", operator.floordiv: "floor_divide", operator.mod: "remainder",
    operator.eq: "equal", operator.ne: "not_equal", operator.lt: "less", operator.le: "less_equal",
    operator.gt: "greater", operator.ge: "greater_equal",
}  # fmt: skip
_NEAR = 2**27  # so many elements fit in the 32 bits of an instruction
_OPERATIONS = {operator.add: Op.ADD, operator.mul: Op.MULTIPLY}


def offset_of(ref: Ref, index: Index) -> Size:
    return ref.offset + sum([at * stride for at, stride in zip(index, ref.strides, strict=True)])


class Memory(Arithmetic):
    """The elements of the `promoted` buffers are variables. Those of the `mirrored` ones are kept in memory as well.

    The late symbols in `cells` have their values there. `overflow` is the fault code for a size that is too large.
    """

    def __init__(
        self, promoted: set[Buffer], mirrored: set[Buffer], cells: Mapping[Symbol, Ref], overflow: int
    ) -> None:
        super().__init__()
        self.promoted, self.mirrored, self._cells, self._overflow = promoted, mirrored, cells, overflow
        self.words: list[Size | Ref] = []
        self.elements: dict[Element, int] = {}  # what those that have been written hold
        self._word_places: dict[Size | Ref, int] = {}
        self._numbers: dict[Buffer, int] = {}

    def is_late(self, size: Size) -> bool:
        return isinstance(size, Expr) and not size.symbols.isdisjoint(self._cells)

    def _word(self, word: Size | Ref) -> int:
        if word not in self._word_places:
            self._word_places[word] = len(self.words)
            self.words.append(word)
        return self.pure(Op.WORD, INT, number=self._word_places[word])

    def size(self, size: Size) -> int:
        found: dict[Size, int] = {}

        def value_of(part: Size) -> int:
            return found[part] if part in found else self.constant(part) if isinstance(part, int) else self._word(part)

        add, multiply = (partial(self.integer, op, overflow=self._overflow) for op in (Op.ADD, Op.MULTIPLY))
        for part in in_order([size], lambda part: not self.is_late(part)) if isinstance(size, Expr) else ():
            if isinstance(part, Polynomial):
                terms = [[*map(value_of, atoms), value_of(factor)] for atoms, factor in part.terms.items()]
                found[part] = reduce(add, [reduce(multiply, factors) for factors in terms])
            elif isinstance(part, Call):
                found[part] = self._call(part, *map(value_of, part.arguments))
            elif isinstance(part, Symbol):
                found[part] = self.read(self._cells[part], ())
        return value_of(size)

    def _call(self, call: Call, a: int, b: int) -> int:
        if call.function in _OPERATIONS:
            return self.integer(_OPERATIONS[call.function], a, b, self._overflow)
        if call.function not in _UFUNCS:
            return self.from_end(a, b, self._overflow)
        if call.function in (operator.floordiv, operator.mod):  # 0 is a valid index for any size but 0
            self.checked(self.constant(0), b, self._overflow)
        return self.cast(self.apply(_UFUNCS[call.function], BOOL if call.kind is bool else INT, a, b), INT)

    def address(self, buffer: Buffer, offset: Size) -> int:
        distance = self.integer(Op.MULTIPLY, self.size(offset), self.constant(buffer.dtype.itemsize))
        return self.integer(Op.ADD, self._word(Ref(buffer, (), ())), distance)

    def _located(self, buffer: Buffer, offset: Size, picks: Picks) -> tuple[int, int, int]:
        """An address, an index and a number of bytes. What changes less often than the index goes into the address."""
        itemsize = buffer.dtype.itemsize
        parts = [self.size(offset), *[self.integer(Op.MULTIPLY, index, self.size(stride)) for index, stride in picks]]
        terms, constant = self.combined([(part, 1) for part in parts])
        base, last = self.address(buffer, 0 if abs(constant) < _NEAR else constant), ABSENT
        deepest = max(map(self.depths.__getitem__, terms), default=0)
        for atom in sorted(terms, key=lambda atom: (self.depths[atom], atom)):
            if self.depths[atom] < deepest:
                base = self.integer(
                    Op.ADD, base, self.integer(Op.MULTIPLY, atom, self.constant(terms[atom] * itemsize))
                )
            else:
                term = self.integer(Op.MULTIPLY, atom, self.constant(terms[atom]))
                last = term if last == ABSENT else self.integer(Op.ADD, last, term)
        return base, last, constant * itemsize if abs(constant) < _NEAR else 0

    def number_of(self, buffer: Buffer) -> int:
        return self._numbers.setdefault(buffer, len(self._numbers) + 1)

    def element(self, key: Element) -> int:
        if key in self.elements:
            return self.elements[key]
        base, _, number = self._located(*key, ())
        return self._as_numpy_reads(key[0], self.pure(Op.LOAD, key[0].dtype, base, number=number))

    def _as_numpy_reads(self, buffer: Buffer, value: int) -> int:
        """Any byte but 0 is true."""
        return self.boolean(self.test_of(value)) if buffer.dtype == BOOL else value

    def read(self, ref: Ref, index: Index, picks: Picks = ()) -> int:
        offset = offset_of(ref, index)
        if ref.buffer in self.promoted and isinstance(offset, int) and not picks:
            return self.element((ref.buffer, offset))
        base, last, number = self._located(ref.buffer, offset, picks)
        value = self.computed(Op.LOAD, ref.dtype, base, last, number=number, detail=self.number_of(ref.buffer))
        return self._as_numpy_reads(ref.buffer, value)

    def write(self, ref: Ref, index: Index, value: int, picks: Picks = ()) -> None:
        offset = offset_of(ref, index)
        if ref.buffer in self.promoted and isinstance(offset, int):
            self.elements[ref.buffer, offset] = value
        if ref.buffer not in self.promoted or ref.buffer in self.mirrored:
            self.store(ref.buffer, offset, value, picks)

    def store(self, buffer: Buffer, offset: Size, value: int, picks: Picks = ()) -> None:
        base, last, number = self._located(buffer, offset, picks)
        self.add(
            Op.STORE, ABSENT, base, last, self.cast(value, buffer.dtype), number=number, detail=self.number_of(buffer)
        )
