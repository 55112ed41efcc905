from opruntime._values cimport Value

cdef object thread_state()
cpdef Value literal(number, dtype)
cdef tuple applied(context, tuple tapes, primitive, tuple operands, tuple attributes)
