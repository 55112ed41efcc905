from opruntime.ir._refs cimport Ref


cdef class Statement:
    cdef public str op
    cdef public object name, detail, line, row_rank
    cdef public list inputs, outputs, reads
    cdef public tuple shape
    cdef public Ref write

    cpdef Statement loop_over(self, list reads, Ref write, list axes=*)


cdef Statement new_statement(str op, name, list inputs, list outputs, detail, line)
cpdef tuple row_major_strides(tuple shape)
cpdef list memory_order(Ref ref)
cpdef bint same_elements(Ref a, Ref b) except -1
cpdef bint are_disjoint(Ref a, Ref b) except -1
