from libc.stdint cimport int64_t, intptr_t


cdef class DeviceAddress:
    cdef readonly intptr_t ptr
    cdef readonly int64_t size
    cdef readonly object dtype
    cdef readonly str format
    cdef readonly object owner  # Dropping this would leave ptr dangling.
    cdef readonly int64_t arena_offset  # -1 outside the arena
    cdef bint rebound_each_call  # an input or a result


cdef class SizeTable:
    cdef readonly list expressions
    cdef readonly dict known
    cdef dict positions
    cdef int64_t[::1] values

    cpdef Py_ssize_t position(self, object expression) except -1
    cpdef object value(self, object size)
    cpdef object at(self, Py_ssize_t position)


cpdef void point_at(DeviceAddress slot, intptr_t ptr, object owner) noexcept
cpdef DeviceAddress slot_of(buffer)
