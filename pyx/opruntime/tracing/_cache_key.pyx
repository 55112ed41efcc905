# cython: auto_pickle=False, boundscheck=False
"""Cache keys as machine words on the stack, so that a lookup builds no tuples."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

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


cdef bytes packed(CacheKey* key):
    return PyBytes_FromStringAndSize(<char*>key.items, key.count * sizeof(intptr_t))


cdef bint matches(bytes known, CacheKey* key) noexcept:
    cdef Py_ssize_t size = key.count * sizeof(intptr_t)
    return PyBytes_GET_SIZE(known) == size and memcmp(PyBytes_AS_STRING(known), key.items, size) == 0


cdef inline long digest(CacheKey* key) noexcept:
    cdef uint64_t mixed = 0
    cdef intptr_t word
    for word in key.items[: key.count]:
        mixed = (mixed << 7 | mixed >> 57) * 5 + <uint64_t>word
    return (mixed * 0x9E3779B97F4A7C15ULL) >> 34


@cython.final
cdef class KeyTable:
    """A mapping from cache keys that starts afresh when it is full. Of two keys with one digest it keeps the later."""

    def __init__(self, Py_ssize_t capacity):
        self.entries = {}
        self.capacity = capacity

    cdef get(self, CacheKey* key):
        entry = self.entries.get(digest(key))
        return (<tuple>entry)[1] if entry is not None and matches((<tuple>entry)[0], key) else None

    cdef int put(self, CacheKey* key, list named, item) except -1:
        """`named` are the objects whose addresses are in the key, which must not be reused."""
        if len(self.entries) >= self.capacity:
            self.entries.clear()
        self.entries[digest(key)] = packed(key), item, named
