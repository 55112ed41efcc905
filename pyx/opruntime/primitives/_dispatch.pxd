from opruntime.ir._values cimport Value


cdef class ThreadState:
    cdef object context, line, autocast
    cdef tuple tapes
    cdef bint follows_cupy
    cdef list outer_autocasts


cdef ThreadState current()
cpdef Value literal(number, dtype)
cdef int note_on(tuple tapes, primitive, tuple operands, tuple attributes, tuple outputs) except -1
cdef tuple applied(ThreadState thread, primitive, tuple operands, tuple attributes)
