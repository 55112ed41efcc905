# cython: auto_pickle=False
"""A loop apart from the memory that it works on, so that loops of one structure are compiled once."""

from math import prod

cimport cython

from opruntime.ir._instructions cimport ELEMENT, ROW, Instruction, new_instruction
from opruntime.ir._refs cimport Ref

from opruntime.ir.symbolic import Symbol, hint

FOLDS, EFFECTS = frozenset(["reduce", "column_sum"]), frozenset(["store", "column_sum", "check_index"])
cdef frozenset ADDRESSED = frozenset(["store", "column_sum", "load", "gather", "iota"])

cdef enum:
    NO_BUFFER = -1
    LONGEST_SHORT = 256

# Plain loops over one axis, such as the updates of parameters, share a program whatever their length.
# One of these stands for it, a short or a long one, and the true length is the first of the addresses.
ANY_LENGTHS = (Symbol("short", 128), Symbol("long", 65536))


@cython.final
cdef class Operand:
    """The detail of a load, gather, store, column_sum or iota. An iota's first value serves as its address."""

    def __init__(self, address, buffer, tuple strides not None, bint partial=False):
        self.address, self.buffer, self.strides, self.partial = address, buffer, strides, partial

    def with_strides(self, tuple strides, bint partial=False):
        return Operand(self.address, self.buffer, strides, partial)


@cython.final
cdef class Nest:
    """A `Loop` whose row axes may lie anywhere, with `Operand`s for details, and bytes for literals."""

    def __init__(self, tuple shape not None, tuple rows not None, instructions):
        self.shape, self.rows, self.instructions = shape, rows, tuple(instructions)

    def axes(self, *, bint rows):
        return [axis for axis, numbers_rows in enumerate(self.rows) if numbers_rows == rows]

    def size(self, *, bint rows):
        """The number of rows, or the length of one."""
        return prod([self.shape[axis] for axis, numbers_rows in enumerate(self.rows) if numbers_rows == rows])

    def operands(self):
        cdef Instruction step
        return [step.detail for step in self.instructions if type(step.detail) is Operand]

    def effects(self):
        return self.positions(EFFECTS)

    cpdef list positions(self, ops):
        cdef Instruction step
        cdef frozenset wanted = frozenset(ops)
        return [position for position, step in enumerate(self.instructions) if step.op in wanted]

    def with_instructions(self, instructions):
        return Nest(self.shape, self.rows, instructions)

    def with_level(self, int old, int new):
        cdef Instruction s
        return self.with_instructions([
            new_instruction(s.op, s.dtype, s.arguments, s.detail, new) if s.frequency == old else s
            for s in self.instructions
        ])

    def with_axes(self, list axes not None):
        """Only these axes, in this order. None makes a row axis of size 1."""
        cdef Instruction step
        cdef Operand operand
        cdef list steps = []
        for step in self.instructions:
            if type(step.detail) is Operand:
                operand = step.detail
                operand = Operand(operand.address, operand.buffer, _picked(operand.strides, axes, 0), operand.partial)
                step = new_instruction(step.op, step.dtype, step.arguments, operand, step.frequency)
            steps.append(step)
        return Nest(_picked(self.shape, axes, 1), _picked(self.rows, axes, True), steps)

    cpdef list depths(self):
        """For each instruction, how many passes over a row must end before it can run."""
        cdef list depths = []
        cdef Instruction step
        cdef Py_ssize_t depth
        for step in self.instructions:
            depth = 0
            for argument in step.arguments:
                depth = max(depth, <Py_ssize_t>depths[argument])
            depths.append(depth + (step.op == "reduce"))
        return depths

    cpdef int pass_count(self) except -1:
        cdef Instruction step
        cdef int count = 0
        cdef list depths = self.depths()
        for position, step in enumerate(self.instructions):
            count = max(count, <int>depths[position] + (step.frequency == ELEMENT))
        return count

    cpdef list needed_for(self, roots, known=()):
        """The positions of `roots` and of all that they depend on, in order, short of what is known."""
        cdef bytearray needed = bytearray(len(self.instructions))
        cdef Py_ssize_t position, argument
        for position in roots:
            needed[position] = True
        for position in reversed(range(len(needed))):
            if needed[position] and position in known:
                needed[position] = False
            elif needed[position]:
                for argument in (<Instruction>self.instructions[position]).arguments:
                    needed[argument] = True
        return [position for position in range(len(needed)) if needed[position]]

    cpdef Nest only(self, roots):
        """Without the instructions that `roots` do not need."""
        cdef list kept = self.needed_for(roots), moved = [None] * len(self.instructions), steps = []
        cdef Instruction step
        if len(kept) == len(self.instructions):
            return self
        for old in kept:
            step, moved[old] = self.instructions[old], len(steps)
            arguments = tuple([moved[argument] for argument in step.arguments])
            steps.append(new_instruction(step.op, step.dtype, arguments, step.detail, step.frequency))
        return Nest(self.shape, self.rows, steps)

    def early_overwritten_loads(self):
        """Loads outside the passes over a row that a store within one may hit, when rows have one element."""
        cdef Instruction step
        stored = {step.detail.buffer for step in self.instructions if step.op == "store" and step.frequency == ELEMENT}
        return [
            at
            for at, step in enumerate(self.instructions)
            if step.frequency < ELEMENT and step.op == "load" and step.detail.buffer in stored
        ]


cdef tuple _picked(tuple items, list axes, new):
    return tuple([new if axis is None else items[axis] for axis in axes])


cpdef bint is_plain(tuple steps) except -1:
    """Whether every element is independent of the others: nothing is folded, and nothing written once a row."""
    cdef Instruction step
    cdef bint stores = False
    for step in steps:
        if step.op in FOLDS or (step.op == "store" and step.frequency != ELEMENT):
            return False
        stores = stores or step.op == "store"
    return stores


def outline_of(loop, list addresses not None):
    """The loop's structure in plain tuples, quick to make and to hash. The rest is appended to `addresses`."""
    cdef dict buffers = {}
    cdef list steps = []
    cdef Instruction step
    cdef Ref ref
    shape = loop.shape
    if len(shape) == 1 and shape[0] != 1 and loop.row_rank == 0 and is_plain(loop.instructions):
        addresses.append(shape[0])
        shape = (ANY_LENGTHS[hint(shape[0]) > LONGEST_SHORT],)
    for step in loop.instructions:
        op, dtype, detail = step.op, step.dtype, step.detail
        if type(detail) is Ref:
            ref = detail
            dtype = ref.buffer.dtype
            detail = (len(addresses), buffers.setdefault(ref.buffer, len(buffers)), ref.strides)
            addresses.append(ref)
        elif op == "literal":
            detail = detail.tobytes()  # as numbers, 0.0 and -0.0 are equal
        elif op == "iota" or op == "size":
            strides, first = (detail.strides, detail.offset) if op == "iota" else ((0,) * len(loop.shape), detail)
            op, detail = "iota", (len(addresses), NO_BUFFER, strides)
            addresses.append(first)
        steps.append((op, dtype, step.arguments, detail, step.frequency))
    return shape, loop.row_rank, tuple(steps)


def nest_of(tuple outline not None):
    cdef list instructions = []
    cdef tuple strides
    cdef int level
    cdef Py_ssize_t row_rank
    shape, row_rank, steps = outline
    for op, dtype, arguments, detail, level in steps:
        if op in FOLDS:
            level = ROW if op == "reduce" else ELEMENT
        elif op == "store":
            level = max(level, <int>ROW)
        if op in ADDRESSED:
            address, buffer, strides = detail
            if op == "column_sum":
                strides = (0,) * row_rank + strides[row_rank:]
            elif level != ELEMENT:
                strides = strides[:row_rank] + (0,) * (len(strides) - row_rank)
            detail = Operand(address, buffer, strides)
        instructions.append(new_instruction(op, dtype, arguments, detail, level))
    return Nest(shape, tuple([axis < row_rank for axis in range(len(shape))]), instructions)
