cdef enum:
    SCALAR, ROW, ELEMENT


cdef class Instruction:
    cdef readonly str op
    cdef readonly object dtype, detail
    cdef readonly tuple arguments
    cdef int frequency  # its level, as a number


cdef Instruction new_instruction(str op, dtype, tuple arguments, detail, int level)
