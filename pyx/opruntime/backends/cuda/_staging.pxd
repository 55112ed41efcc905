cimport cython
from libc.stdint cimport int64_t, intptr_t

cdef enum:  # the words of a launch, as in copy.cuh: the status, and then 32 copies
    FIRST_COPY = 3
    COPY_WORDS = 5
    ALL_WORDS = FIRST_COPY + 32 * COPY_WORDS


cdef class FixedBuffer:
    cdef object memory
    cdef intptr_t address  # of the first element. It changes only when the buffer has to grow.
    cdef int64_t before, after  # the bytes that there is room for, on each side of that
    cdef object array  # the caller's, during a run
    cdef int64_t lead, size  # its span: `size` bytes from its lowest address, with the first element `lead` bytes in

    cdef int measure(self) except -1
    cdef bint reserve(self, gpu) except -1


@cython.final
cdef class Copies:
    cdef object stream, function
    cdef bint guarded
    cdef int64_t[ALL_WORDS] words
    cdef int64_t end, blocks

    cdef int add(self, intptr_t target, intptr_t source, int64_t size, int byte_after_fault=*) except -1
    cdef int add_elements(self, intptr_t target, intptr_t source, FixedBuffer like) except -1
    cdef int add_from_host(self, list buffers) except -1
    cdef int launch(self) except -1
    cdef void discard(self) noexcept


cdef list fetch(stream, list buffers)
