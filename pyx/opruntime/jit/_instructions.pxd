cdef class Frame:
    cdef public object code
    cdef public object scope
    cdef public list slots, stack
    cdef public Py_ssize_t pc  # of the next instruction
    cdef public object entered  # for whoever pushes it
    cdef public long long operations  # for whoever counts them
    cdef object is_users  # for whoever asks that, or None
