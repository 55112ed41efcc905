"""A loop apart from the memory that it works on, so that loops of one structure are compiled once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opruntime.ir.kernel import Buffer, Instruction, Level, Loop, Ref
from opruntime.ir.symbolic import Shape, Size, Symbol, hint, product

Outline: TypeAlias = tuple[Shape, int, tuple[tuple[Any, ...], ...]]

FOLDS = frozenset(["reduce", "column_sum"])
WRITES = frozenset(["store", "column_sum"])
EFFECTS = WRITES | {"check_index"}
_FOLDS_AND_STORES = FOLDS | WRITES
_ADDRESSED = WRITES | {"load", "gather", "iota"}
_NO_BUFFER = -1

# Plain loops over one axis, such as the updates of parameters, share a program whatever their length.
# One of these stands for it, a short or a long one, and the true length is the first of the addresses.
ANY_LENGTHS = (Symbol("short", 128), Symbol("long", 65536))
_LONGEST_SHORT = 256


class Operand(NamedTuple):
    """The detail of a load, gather, store, column_sum or iota. An iota's first value serves as its address."""

    address: int  # a position among the kernel's addresses
    buffer: int  # only operands with the same number can overlap
    strides: Shape
    partial: bool = False  # each thread's part of the loop has a copy of its own


class Nest(NamedTuple):
    """A `Loop` whose row axes may lie anywhere, with `Operand`s for details, and bytes for literals."""

    shape: Shape
    rows: tuple[bool, ...]  # which axes number the rows
    instructions: tuple[Instruction, ...]

    def axes(self, *, rows: bool) -> list[int]:
        return [axis for axis, numbers_rows in enumerate(self.rows) if numbers_rows == rows]

    def size(self, *, rows: bool) -> Size:
        """The number of rows, or the length of one."""
        return product([self.shape[axis] for axis in self.axes(rows=rows)])

    def operands(self) -> list[Operand]:
        return [instruction.detail for instruction in self.instructions if instruction.op in _ADDRESSED]

    def positions(self, ops: Iterable[str]) -> list[int]:
        return [position for position, instruction in enumerate(self.instructions) if instruction.op in ops]

    def with_axes(self, axes: Sequence[int | None]) -> "Nest":
        """Only these axes, in this order. None makes a row axis of size 1."""

        def pick(items: Sequence[Any], new: Any) -> tuple[Any, ...]:
            return tuple([new if axis is None else items[axis] for axis in axes])

        instructions = _with_strides(self.instructions, lambda instruction: pick(instruction.detail.strides, 0))
        return Nest(pick(self.shape, 1), pick(self.rows, True), instructions)

    def depths(self) -> list[int]:
        """For each instruction, how many passes over a row must end before it can run."""
        depths: list[int] = []
        for op, _, arguments, _, _ in self.instructions:
            depths.append(max(map(depths.__getitem__, arguments)) + (op == "reduce") if arguments else 0)
        return depths

    def pass_count(self) -> int:
        if not self.positions(["reduce"]):
            return int(Level.ELEMENT in [step.level for step in self.instructions])
        pairs = zip(self.instructions, self.depths(), strict=True)
        return max([depth + (step.level == Level.ELEMENT) for step, depth in pairs], default=0)

    def needed_for(self, roots: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The positions of `roots` and of all that they depend on, in order, short of what is known."""
        needed, seen = [], set(known)
        pending = list(roots)
        while pending:
            if (position := pending.pop()) not in seen:
                seen.add(position)
                needed.append(position)
                pending += self.instructions[position].arguments
        return sorted(needed)

    def only(self, roots: Iterable[int]) -> "Nest":
        """Without the instructions that `roots` do not need."""
        moved = {old: new for new, old in enumerate(self.needed_for(roots))}
        if len(moved) == len(self.instructions):
            return self
        kept = [self.instructions[old] for old in moved]
        instructions = [
            Instruction(op, dtype, tuple([moved[argument] for argument in arguments]), detail, level)
            for op, dtype, arguments, detail, level in kept
        ]
        return Nest(self.shape, self.rows, tuple(instructions))

    def early_overwritten_loads(self) -> list[int]:
        """Loads outside the passes over a row that a store within one may hit, when rows have one element."""
        steps = self.instructions
        stored = {step.detail.buffer for step in steps if step.op == "store" and step.level == Level.ELEMENT}
        loads = self.positions(["load"])
        return [at for at in loads if steps[at].level < Level.ELEMENT and steps[at].detail.buffer in stored]


def _with_strides(steps: Iterable[Instruction], strides_of: Callable[[Instruction], Shape]) -> tuple[Instruction, ...]:
    def changed(step: Instruction) -> Instruction:
        address, buffer, _, partial = step.detail
        operand = Operand(address, buffer, strides_of(step), partial)
        return Instruction(step.op, step.dtype, step.arguments, operand, step.level)

    return tuple([changed(step) if step.op in _ADDRESSED else step for step in steps])


def is_plain(steps: Sequence[Instruction]) -> bool:
    """Whether every element is independent of the others: nothing is folded, and nothing written once a row."""
    levels = [level if op == "store" else None for op, _, _, _, level in steps if op in _FOLDS_AND_STORES]
    return set(levels) == {Level.ELEMENT}


def outline_of(loop: Loop, addresses: list[Size | Ref]) -> Outline:
    """The loop's structure in plain tuples, quick to make and to hash. The rest is appended to `addresses`."""
    buffers: dict[Buffer, int] = {}
    steps: list[tuple[Any, ...]] = []
    shape = loop.shape
    if len(shape) == 1 and shape[0] != 1 and loop.row_rank == 0 and is_plain(loop.instructions):
        addresses.append(shape[0])
        shape = (ANY_LENGTHS[hint(shape[0]) > _LONGEST_SHORT],)
    for step in loop.instructions:
        op, dtype, arguments, detail, level = step
        if type(detail) is Ref:
            buffer = detail.buffer
            operand = (len(addresses), buffers.setdefault(buffer, len(buffers)), detail.strides)
            steps.append((op, buffer.dtype, arguments, operand, level))
            addresses.append(detail)
        elif op == "literal":
            steps.append((op, dtype, arguments, detail.tobytes(), level))  # as numbers, 0.0 and -0.0 are equal
        elif op == "iota" or op == "size":
            strides, first = (detail.strides, detail.offset) if op == "iota" else ((0,) * len(loop.shape), detail)
            steps.append(("iota", dtype, arguments, (len(addresses), _NO_BUFFER, strides), level))
            addresses.append(first)
        else:
            steps.append(step)
    return shape, loop.row_rank, tuple(steps)


def nest_of(outline: Outline) -> Nest:
    shape, row_rank, steps = outline
    instructions: list[Instruction] = []
    for op, dtype, arguments, detail, level in steps:
        if op in _ADDRESSED:
            detail = Operand(*detail)
        if op in FOLDS:
            level = Level.ROW if op == "reduce" else Level.ELEMENT
        elif op == "store":
            level = max(level, Level.ROW)
        instructions.append(Instruction(op, dtype, arguments, detail, level))

    def strides_in_use(step: Instruction) -> Shape:
        along_rows, along_row = step.detail.strides[:row_rank], step.detail.strides[row_rank:]
        if step.op == "column_sum":
            along_rows = (0,) * row_rank
        return (*along_rows, *(along_row if step.level == Level.ELEMENT else [0] * len(along_row)))

    rows = tuple([axis < row_rank for axis in range(len(shape))])
    return Nest(shape, rows, _with_strides(instructions, strides_in_use))
