cdef frozenset FOLDS, EFFECTS


cdef class Operand:
    cdef readonly object address  # a position among the kernel's addresses
    cdef readonly object buffer  # only operands with the same number can overlap
    cdef readonly tuple strides
    cdef readonly bint partial  # each thread's part of the loop has a copy of its own


cdef class Nest:
    cdef readonly tuple shape
    cdef readonly tuple rows  # which axes number the rows
    cdef readonly tuple instructions

    cpdef list positions(self, ops)
    cpdef list depths(self)
    cpdef int pass_count(self) except -1
    cpdef list needed_for(self, roots, known=*)
    cpdef Nest only(self, roots)
