from libc.stdint cimport int64_t


cdef extern from "kernels/abi.h":
    enum Outcome:
        kDone
        kFault

    ctypedef struct Status:
        int64_t code, index, size

    ctypedef int (*Kernel)(const int64_t* words, Status* status) noexcept nogil


cdef struct Call:
    Kernel kernel  # or NULL for a jump
    Py_ssize_t first_word


cdef struct Jump:  # its words. The tape replaces the label `target` by the number of that call.
    int64_t condition, label, target, when


cdef struct Relocation:
    Py_ssize_t word
    void* slot  # a DeviceAddress, which `kept` keeps alive
    int64_t offset  # in bytes


cdef struct Pace:
    bint keeps_gil
    int sharing, rival  # which jobs the pool takes part in, and what the next contest tries
    int64_t runs
    int64_t contest, interval  # the run at which the next contest starts, and the wait before it
    int64_t[2] nanoseconds  # what the contest's timed runs took, as it is and with the rival


cdef struct Watch:
    int64_t since  # when signals were last attended to
    int64_t interval, left  # iterations between two looks at the clock, and until the next


ctypedef void (*SetSharing)(int sharing) noexcept nogil


cdef class LaunchTape:
    cdef Call* calls
    cdef int64_t* words
    cdef Relocation* relocations
    cdef readonly Py_ssize_t call_count
    cdef Py_ssize_t word_count, relocation_count
    cdef Py_ssize_t call_capacity, word_capacity, relocation_capacity
    cdef dict kept
    cdef dict labels  # the call of each jump so far
    cdef dict awaited  # the word of each forward jump, by its target
    cdef bint has_jumps
    cdef Pace pace
    cdef SetSharing set_sharing

    cdef int link(self, Py_ssize_t first_word) except -1
    cdef int run_calls(self, Status* status) except -1 nogil
    cdef int run_paced(self, Status* status) except -1 nogil
    cdef int replay(self) except -1
