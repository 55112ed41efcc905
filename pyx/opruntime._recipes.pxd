cdef class Recipe:
    cdef list constants
    cdef list steps

    cdef list run(self, list registers, context, tuple tapes)
