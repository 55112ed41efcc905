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
cdef bytes packed(CacheKey* key)
cdef bint matches(bytes known, CacheKey* key) noexcept


cdef class KeyTable:
    cdef dict entries
    cdef Py_ssize_t capacity

    cdef get(self, CacheKey* key)
    cdef int put(self, CacheKey* key, list named, item) except -1
