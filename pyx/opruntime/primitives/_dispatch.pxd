from opruntime.ir._values cimport Value


cdef class ThreadState:
    cdef public object context, autocast
    cdef public object line  # in a backward pass, the forward op's
    cdef public tuple tapes
    cdef public bint follows_cupy  # the user's current operation is on CuPy's arrays, and so indexes as CuPy does
    cdef list outer_autocasts


cdef ThreadState current()
cpdef Value literal(number, dtype)
cdef int note_on(tuple tapes, primitive, tuple operands, tuple attributes, tuple outputs) except -1
cdef tuple applied(ThreadState thread, primitive, tuple operands, tuple attributes)
