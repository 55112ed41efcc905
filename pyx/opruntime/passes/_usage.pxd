from opruntime.ir._refs cimport Buffer


cdef struct Usage:  # a position or a number is -1 where there is none
    double size  # in the arena
    Py_ssize_t birth, death  # the first and the last statement that touch it
    Py_ssize_t maker  # the last loop statement that writes it, and then that one's family
    Py_ssize_t loads  # how many later reads need it to be in memory
    Py_ssize_t next_read, next_write  # the numbers of those groups
    Py_ssize_t last_group  # that needs it
    Py_ssize_t visit  # the last time that the budget counted it


cdef class Usages:
    cdef list buffers
    cdef Usage* table

    cdef int note(self, list refs, Py_ssize_t position) except -1


cdef inline Usage* usage_of(Usages usages, Buffer buffer) noexcept:
    return usages.table + buffer.number


cdef double arena_bytes(Buffer buffer) except -1
