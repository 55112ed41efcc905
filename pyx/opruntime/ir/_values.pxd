cdef class Value:
    cdef public tuple shape
    cdef public object dtype, node, array
    cdef public long long serial
    cdef public bint constant, borrowed
    cdef public Py_ssize_t unwritten


cdef class Node:
    cdef public object primitive, line
    cdef public tuple operands, attributes, outputs


cdef Value new_value(tuple shape, object dtype, object array, bint constant)
cdef Node new_node(object primitive, tuple operands, tuple attributes, object line)
cdef long long next_serial() noexcept
