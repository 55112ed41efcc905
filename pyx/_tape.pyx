"""The CPU's two streams: one that launches at once, and a tape that records launches and replays them."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from opruntime._arguments cimport AddressWord, PackedArguments
from opruntime._runtime_info cimport DeviceAddress

from opruntime.backends.base import Fault

# Letting go of the GIL costs as much as a tiny kernel. A tape keeps it if one of its first runs was this brief.
cdef enum:
    TIMED_RUNS = 4
    BRIEF_NANOSECONDS = 2000


cdef int64_t nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1000000000 + now.tv_nsec


cdef int check(int outcome, Status* status) except -1:
    if outcome == kDone:
        return 0
    if outcome == kFault:
        raise Fault(status.code, status.index, status.size)
    raise MemoryError("a CPU kernel could not allocate its scratch memory")


cdef void* reserve(void* items, Py_ssize_t* capacity, Py_ssize_t count, size_t size) except NULL:
    if count >= capacity[0]:
        items = PyMem_Realloc(items, (2 * count + 1) * size)
        if items == NULL:
            raise MemoryError()
        capacity[0] = 2 * count + 1
    return items


@cython.final
cdef class DirectStream:
    def launch(self, size_t function, PackedArguments arguments not None):
        cdef int64_t* words = arguments.bind()
        cdef Status status
        cdef int outcome
        with nogil:
            outcome = (<Kernel>function)(words, &status)
        check(outcome, &status)


@cython.final
@cython.auto_pickle(False)
cdef class Tape:
    """Calling it replays what was launched on it, up to the first fault.

    A signal is handled once the replay is over, so Ctrl-C never leaves a step's updates half done.
    """

    def __cinit__(self):
        self.kept = {}

    def __dealloc__(self):
        PyMem_Free(self.calls)
        PyMem_Free(self.words)
        PyMem_Free(self.relocations)

    def launch(self, size_t function, PackedArguments arguments not None):
        cdef int64_t* words = arguments.bind()
        cdef Py_ssize_t first = self.word_count
        cdef AddressWord address
        cdef DeviceAddress slot
        self.calls = <Call*>reserve(self.calls, &self.call_capacity, self.call_count + 1, sizeof(Call))
        self.words = <int64_t*>reserve(self.words, &self.word_capacity, first + arguments.count, sizeof(int64_t))
        self.relocations = <Relocation*>reserve(
            self.relocations,
            &self.relocation_capacity,
            self.relocation_count + arguments.address_count,
            sizeof(Relocation),
        )
        memcpy(self.words + first, words, arguments.count * sizeof(int64_t))
        self.word_count += arguments.count
        for address in arguments.address_words[:arguments.address_count]:
            slot = <DeviceAddress>address.slot
            if slot.rebound_each_call:
                self.kept[<size_t>address.slot] = slot
                self.relocations[self.relocation_count] = Relocation(first + address.word, address.slot, address.offset)
                self.relocation_count += 1
            else:
                self.kept[<size_t><void*>slot.owner] = slot.owner  # the slot may move on to another arena
        self.calls[self.call_count] = Call(<Kernel>function, first)
        self.call_count += 1

    cdef int run_calls(self, Status* status) noexcept nogil:
        cdef Py_ssize_t index
        cdef int outcome
        for index in range(self.call_count):
            outcome = self.calls[index].kernel(self.words + self.calls[index].first_word, status)
            if outcome != kDone:
                return outcome
        return kDone

    cdef int replay(self) except -1:
        cdef Relocation relocation
        cdef Status status
        cdef int outcome
        cdef int64_t start
        for relocation in self.relocations[:self.relocation_count]:
            self.words[relocation.word] = (<DeviceAddress>relocation.slot).ptr + relocation.offset
        if self.keeps_gil:
            return check(self.run_calls(&status), &status)
        with nogil:
            if self.timed_runs == TIMED_RUNS:
                outcome = self.run_calls(&status)
            else:
                start = nanoseconds()
                outcome = self.run_calls(&status)
                self.keeps_gil = outcome == kDone and nanoseconds() - start < BRIEF_NANOSECONDS
                self.timed_runs += 1
        return check(outcome, &status)

    def __call__(self):
        self.replay()
