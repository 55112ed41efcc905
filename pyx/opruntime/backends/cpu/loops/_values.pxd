from opruntime.backends.cpu.loops._nest cimport Operand

cdef enum:  # the bits of a span: along which of the tile's axes something varies
    INNER = 1
    OUTER = 2


cdef class Place:
    cdef readonly Py_ssize_t itemsize
    cdef readonly int span
    cdef readonly Operand operand
    cdef readonly bytes constant


cdef class Value:
    cdef readonly str op
    cdef readonly object dtype, detail
    cdef readonly list arguments, users
    cdef readonly int span, level
    cdef readonly object floats  # those of the chain that it can join
    cdef readonly Place place  # it has none if it never leaves its chain

    cdef bint varies_within(self, int chain) noexcept


cdef Place new_place(Py_ssize_t itemsize, int span, Operand operand=*, bytes constant=*)
cdef Value new_value(str op, dtype, list arguments, int span, int level, detail=*, floats=*, Place place=*)
cdef int span_where(bint inner, bint outer) noexcept
cpdef list chain_dtypes(tuple instructions)
