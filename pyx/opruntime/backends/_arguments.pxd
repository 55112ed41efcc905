from libc.stdint cimport int64_t

from opruntime.backends._slots cimport SizeTable


cdef struct SizeWord:
    Py_ssize_t word
    Py_ssize_t position  # in the size table


cdef struct AddressWord:
    Py_ssize_t word
    void* slot  # a DeviceAddress, which `slots` keeps alive
    int64_t offset  # in bytes


cdef class PackedArguments:
    cdef readonly Py_ssize_t count
    cdef int64_t* template  # an address word holds the offset, in elements, from its slot
    cdef int64_t* words
    cdef SizeWord* size_words
    cdef AddressWord* address_words
    cdef Py_ssize_t size_count, address_count
    cdef list slots
    cdef int64_t* itemsizes
    cdef SizeTable sizes

    cdef int64_t* bind(self) except NULL
