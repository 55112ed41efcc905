cimport cython


cdef class Step:
    cdef Py_ssize_t source, target

    cdef int run(self, list registers) except -1


@cython.final
cdef class Program:
    cdef readonly tuple steps

    cpdef Py_ssize_t run(self, list registers) except -2
