cdef bint beats_links(list chain) except -1
cdef tuple emit(list chain, Py_ssize_t itemsize, dict views, list folds)
