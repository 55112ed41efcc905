from opruntime.primitives._dispatch cimport ThreadState
from opruntime.tracing._cache_key cimport KeyTable

cdef KeyTable recipes


cdef class Recipe:
    cdef list constants, steps

    cdef int run(self, list registers, ThreadState thread) except -1
