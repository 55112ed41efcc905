cimport cython


@cython.final
cdef class HeldSignals:
    cdef dict handlers  # by number, those that are waiting
    cdef list received

    cdef object release(self)
