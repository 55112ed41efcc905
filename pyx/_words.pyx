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


cdef inline bint push_integer(Words* words, number) except -1:
    """False if it does not fit a word."""
    cdef int overflow = 0
    cdef intptr_t word = PyLong_AsLongLongAndOverflow(number, &overflow)
    if not overflow:
        push(words, INTEGER)
        push(words, word)
    return not overflow


cdef int push_static(Words* words, item, list named) except -1:
    """Add numbers, text and nested tuples by value, and other objects, which `named` collects, by address."""
    cdef double real
    cdef Py_UCS4 letter
    cdef intptr_t word = 0
    if type(item) is int:
        if push_integer(words, item):
            return 0
    elif type(item) is float:
        real = item
        memcpy(&word, &real, sizeof(word))
        push(words, FLOAT)
        push(words, word)
        return 0
    elif type(item) is str:
        push(words, TEXT + 8 * len(<str>item))
        for letter in <str>item:
            word = word << 21 | <intptr_t>letter
            if word >> 42:
                push(words, word)
                word = 0
        push(words, word)
        return 0
    elif isinstance(item, tuple):
        push(words, TUPLE + 8 * len(<tuple>item))
        for part in <tuple>item:
            if type(part) is not int or not push_integer(words, part):
                push_static(words, part, named)
        return 0
    push(words, <intptr_t><void*>item)
    if named is not None:
        named.append(item)
    return 0


cdef bytes packed(Words* words):
    return PyBytes_FromStringAndSize(<char*>words.items, words.count * sizeof(intptr_t))


cdef bint matches(bytes known, Words* words) noexcept:
    cdef Py_ssize_t size = words.count * sizeof(intptr_t)
    return PyBytes_GET_SIZE(known) == size and memcmp(PyBytes_AS_STRING(known), words.items, size) == 0


cdef inline long digest(Words* words) noexcept:
    cdef uint64_t mixed = 0
    cdef intptr_t word
    for word in words.items[: words.count]:
        mixed = (mixed << 7 | mixed >> 57) * 5 + <uint64_t>word
    return (mixed * 0x9E3779B97F4A7C15ULL) >> 34


@cython.final
cdef class Table:
    """A mapping from words that starts afresh when it is full. Of two keys with one digest it keeps the later."""

    def __init__(self, Py_ssize_t capacity):
        self.entries = {}
        self.capacity = capacity

    cdef get(self, Words* words):
        entry = self.entries.get(digest(words))
        return (<tuple>entry)[1] if entry is not None and matches((<tuple>entry)[0], words) else None

    cdef int put(self, Words* words, list named, item) except -1:
        """`named` are the objects whose addresses are among the words, which must not be reused."""
        if len(self.entries) >= self.capacity:
            self.entries.clear()
        self.entries[digest(words)] = packed(words), item, named
