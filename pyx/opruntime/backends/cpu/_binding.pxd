cimport cython
from libc.stdint cimport intptr_t

cdef enum:
    MAX_RANK = 64  # as in NumPy

cdef object array_over(owner, void* start, dtype, int rank, intptr_t* sizes, intptr_t* strides, int flags)


@cython.final
cdef class CpuBinding:
    cdef readonly object stream
    cdef tuple inputs, results
    cdef size_t set_sharing

    cpdef int enter(self, list arrays) except -1
    cpdef int place_result(self, Py_ssize_t index, tuple shape) except -1
    cpdef list leave(self)
    cpdef void abandon(self) noexcept
