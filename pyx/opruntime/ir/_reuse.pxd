from opruntime.ir._values cimport Node


cdef class Reuses:
    cdef dict kept  # for each value: when it was last reused, and its bytes. The latest come last

    cdef bint admit(self, Node earlier, long long now, bint counts_own=*) except -1
