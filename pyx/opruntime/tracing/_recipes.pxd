from opruntime.primitives._dispatch cimport ThreadState


cdef class Recipe:
    cdef list constants, steps

    cdef int run(self, list registers, ThreadState thread) except -1
