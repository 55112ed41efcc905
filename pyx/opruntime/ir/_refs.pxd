cdef object ARENA, INPUT, LITERAL, SIZE, IOTA


cdef class Buffer:
    cdef public object home, dtype, count, contents, format, slot
    cdef Py_ssize_t number  # in the table of the pass that is at work


cdef class Ref:
    cdef readonly Buffer buffer
    cdef readonly tuple shape, strides
    cdef readonly object offset


cdef Buffer new_buffer(home, dtype, count)
cdef Ref new_ref(Buffer buffer, tuple shape, tuple strides, offset)
cdef bint is_computed(Buffer buffer) noexcept
cdef bint moves(tuple strides, Py_ssize_t first_axis) except -1
