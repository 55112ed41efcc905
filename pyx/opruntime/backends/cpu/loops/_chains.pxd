cdef tuple links_of(list chain)
