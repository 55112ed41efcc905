from libc.stdint cimport intptr_t

cdef enum:
    MAX_WORDS = 192

cdef struct Words:
    Py_ssize_t count  # may pass MAX_WORDS, and then they are of no use
    intptr_t[MAX_WORDS] items


cdef inline void push(Words* words, intptr_t word) noexcept:
    if words.count < MAX_WORDS:
        words.items[words.count] = word
    words.count += 1


cdef int push_static(Words* words, item, list named) except -1
cdef bytes packed(Words* words)
cdef bint matches(bytes known, Words* words) noexcept


cdef class Table:
    cdef dict entries
    cdef Py_ssize_t capacity

    cdef get(self, Words* words)
    cdef int put(self, Words* words, list named, item) except -1
