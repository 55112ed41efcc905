cimport cython
from libc.stdint cimport intptr_t

cdef enum:
    MAX_WORDS = 192

cdef struct CacheKey:
    Py_ssize_t count  # may pass MAX_WORDS, and then they are of no use
    intptr_t[MAX_WORDS] items


cdef inline void push(CacheKey* key, intptr_t word) noexcept:
    if key.count < MAX_WORDS:
        key.items[key.count] = word
    key.count += 1


cdef int push_static(CacheKey* key, item, list named) except -1


@cython.final
cdef class KeyTable:
    cdef list entries, used

    cdef get(self, CacheKey* key)
    cdef bint accepts(self, CacheKey* key) noexcept
    cdef int put(self, CacheKey* key, list named, item) except -1
