from opruntime.primitives._dispatch cimport ThreadState
from opruntime.tracing._cache_key cimport KeyTable

cdef enum:
    CALLS_BEFORE_REHEARSAL = 3  # which costs about as much as they do

cdef KeyTable recipes


cdef class Recipe:
    cdef list constants, steps

    cdef int run(self, list registers, ThreadState thread) except -1
