from libc.stdint cimport intptr_t

cdef enum:
    MAX_RANK = 64  # as in NumPy

cdef object array_over(owner, void* start, dtype, int rank, intptr_t* sizes, intptr_t* strides, int flags)


cdef class HostSlots:
    cdef tuple inputs, results

    cpdef int enter(self, arrays) except -1
    cdef int place(self, Py_ssize_t index, int rank, intptr_t* shape) except -1
    cpdef list leave(self)
    cpdef void release(self) noexcept


cdef class WholeRun:
    cdef HostSlots slots
    cdef tuple steps
    cdef intptr_t* shapes  # each result's rank, then its sizes

    cpdef list run(self, list arrays)
