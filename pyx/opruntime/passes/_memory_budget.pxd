from opruntime.passes._usage cimport Usages


cdef struct Range:
    double total, highest


cdef class MemoryBudget:
    cdef list statements
    cdef Usages usages
    cdef Py_ssize_t visits
    cdef double limit
    cdef bint can_be_passed
    cdef Py_ssize_t width
    cdef Range* tree

    cdef bint allows(self, Py_ssize_t position, Py_ssize_t group) except -1
    cdef int place(self, Py_ssize_t position, Py_ssize_t group) except -1
    cdef int count(self, Py_ssize_t position, Py_ssize_t group, double sign, bint is_final) except -1
    cdef void add_from(self, Py_ssize_t group, double size) noexcept
    cdef double peak_from(self, Py_ssize_t group) noexcept
