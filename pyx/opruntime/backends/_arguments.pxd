from libc.stdint cimport int64_t

from opruntime.backends._slots cimport SizeTable


cdef struct LateWord:  # a size of the plan, a slot's address, or the address at such an offset from a slot
    Py_ssize_t word
    Py_ssize_t position  # in the size table, or -1
    void* slot  # a DeviceAddress, which `slots` keeps alive, or NULL
    int64_t offset, scale  # the bytes from the slot's address, and those of one element


cdef class PackedArguments:
    cdef readonly Py_ssize_t count
    cdef int64_t* words
    cdef LateWord* late_words
    cdef Py_ssize_t late_count
    cdef list slots
    cdef SizeTable sizes

    cdef int64_t* bind(self) except NULL
