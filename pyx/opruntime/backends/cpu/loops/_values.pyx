# cython: auto_pickle=False
"""The values of one tile, and the places in memory where they lie."""

cimport cython

from opruntime.ir._instructions cimport Instruction

from opruntime.backends.cpu.loops.routines import BOOL, CHAIN_FLOATS, FLOAT_LINKS, MASK_LINKS


@cython.final
cdef class Place:
    """What a view shows: an operand, a constant, or else a slot of scratch memory."""


@cython.final
cdef class Value:
    """One operation on a tile. With no arguments it is no work at all: its value is in its place already."""

    cdef bint varies_within(self, int chain) noexcept:
        """Whether it differs from lane to lane. A chain that spans only the outer axis runs along that."""
        return self.span & INNER or (self.span & OUTER and not chain & INNER)


cdef Place new_place(Py_ssize_t itemsize, int span, Operand operand=None, bytes constant=None):
    cdef Place place = Place.__new__(Place)
    place.itemsize, place.span, place.operand, place.constant = itemsize, span, operand, constant
    return place


cdef Value new_value(str op, dtype, list arguments, int span, int level, detail=None, floats=None, Place place=None):
    cdef Value argument, value = Value.__new__(Value)
    value.op, value.dtype, value.arguments, value.span, value.level = op, dtype, arguments, span, level
    value.detail, value.floats, value.place, value.users = detail, floats, place, []
    for argument in arguments:
        argument.users.append(value)
    return value


cdef int span_where(bint inner, bint outer) noexcept:
    return (INNER if inner else 0) | (OUTER if outer else 0)


cpdef list chain_dtypes(tuple instructions):
    """For each instruction, the floats of the chain that it can join, if any."""
    cdef list found = []
    cdef Instruction step
    for step in instructions:
        floats, first = None, (<Instruction>instructions[step.arguments[0]]).dtype if step.arguments else None
        if step.op in <dict>FLOAT_LINKS:
            floats = step.dtype if step.op == "where" else first
        elif step.op == "cast" and first == BOOL:
            floats = step.dtype
        elif step.op in MASK_LINKS and first == BOOL:
            for argument in step.arguments:
                floats = found[argument] if floats is None else floats
        found.append((<dict>CHAIN_FLOATS).get(floats))
    return found
