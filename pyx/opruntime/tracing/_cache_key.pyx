# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""Cache keys as machine words on the stack, so that a lookup builds no tuples."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

import os

IS_CACHING = os.environ.get("OPRUNTIME_OP_CACHE") != "0"
cdef bint is_on = IS_CACHING

cdef enum:
    PLACE_BITS = 14
    PLACES = 1 << PLACE_BITS

cdef enum:  # No object has any of these addresses.
    INTEGER = 1
    FLOAT = 2
    TUPLE = 3
    TEXT = 4


cdef inline bint push_integer(CacheKey* key, number) except -1:
    """False if it does not fit a word."""
    cdef int overflow = 0
    cdef intptr_t word = PyLong_AsLongLongAndOverflow(number, &overflow)
    if not overflow:
        push(key, INTEGER)
        push(key, word)
    return not overflow


cdef int push_static(CacheKey* key, item, list named) except -1:
    """Add numbers, text and nested tuples by value, and other objects, which `named` collects, by address."""
    cdef double real
    cdef Py_UCS4 letter
    cdef intptr_t word = 0
    if type(item) is int:
        if push_integer(key, item):
            return 0
    elif type(item) is float:
        real = item
        memcpy(&word, &real, sizeof(word))
        push(key, FLOAT)
        push(key, word)
        return 0
    elif type(item) is str:
        push(key, TEXT + 8 * len(<str>item))
        for letter in <str>item:
            word = word << 21 | <intptr_t>letter
            if word >> 42:
                push(key, word)
                word = 0
        push(key, word)
        return 0
    elif isinstance(item, tuple):
        push(key, TUPLE + 8 * len(<tuple>item))
        for part in <tuple>item:
            if type(part) is not int or not push_integer(key, part):
                push_static(key, part, named)
        return 0
    push(key, <intptr_t><void*>item)
    if named is not None:
        named.append(item)
    return 0


cdef inline Py_ssize_t _place(list entries, CacheKey* key) noexcept:
    """Where its entry is, or belongs."""
    cdef uint64_t mixed = 0
    cdef intptr_t word
    cdef Py_ssize_t size = key.count * sizeof(intptr_t)
    for word in key.items[: key.count]:
        mixed = (mixed << 7 | mixed >> 57) * 5 + <uint64_t>word
    cdef Py_ssize_t place = (mixed * 0x9E3779B97F4A7C15ULL) >> (64 - PLACE_BITS)
    while (entry := entries[place]) is not None:
        words = (<tuple>entry)[0]
        if PyBytes_GET_SIZE(words) == size and memcmp(PyBytes_AS_STRING(words), key.items, size) == 0:
            break
        place = (place + 1) & (PLACES - 1)
    return place


@cython.final
cdef class KeyTable:
    """A mapping from cache keys that starts afresh when it is half full."""

    def __init__(self):
        self.entries, self.used = [None] * PLACES, []

    def clear(self):
        entries = [self.entries[place] for place in self.used]  # freeing one may run a finaliser, so that comes last
        while self.used:
            self.entries[self.used.pop()] = None
        entries.clear()

    cdef bint accepts(self, CacheKey* key) noexcept:
        return is_on and key.count <= MAX_WORDS

    cdef get(self, CacheKey* key):
        entry = self.entries[_place(self.entries, key)] if self.accepts(key) else None
        return None if entry is None else (<tuple>entry)[1]

    cdef int put(self, CacheKey* key, list named, item) except -1:
        """`named` are the objects whose addresses are in the key, which must not be reused."""
        if len(self.used) >= PLACES // 2:
            self.clear()
        if self.accepts(key):
            entry = PyBytes_FromStringAndSize(<char*>key.items, key.count * sizeof(intptr_t)), item, named
            place = _place(self.entries, key)
            self.used.append(place)
            self.entries[place] = entry
