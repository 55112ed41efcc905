"""The CPU's two streams: one that launches at once, and a tape that records launches and replays them."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from opruntime.backends._arguments cimport LateWord, PackedArguments
from opruntime.backends._slots cimport DeviceAddress

from opruntime.backends.base import Fault

# A tape times a few of its runs to settle two things, neither of which changes a result.
#
# Letting go of the GIL costs as much as a tiny kernel, so a tape keeps it if one of its first runs was brief.
#
# Whether threads speed up short kernels depends on how far apart the cores are and on what else they are
# running, and both change under a running program. So a tape of short kernels holds a contest now and
# then: it times a round as it is, changes over to another way of sharing, lets the caches settle, and times
# another round.
cdef enum:
    ALL_JOBS, LONG_JOBS, NO_JOBS  # `Sharing` in threads.h

cdef enum:
    ROUND = 4  # runs
    CONTEST = 4 * ROUND
    BRIEF_TAPE_NANOSECONDS = 2000
    SHORT_KERNEL_NANOSECONDS = 20000
    LEAST_INTERVAL = 16
    GREATEST_INTERVAL = 1024
    SIGNAL_NANOSECONDS = 20000000
    MOST_UNWATCHED = 63  # iterations

JUMP = 0  # the `function` of a jump's launch


cdef int64_t nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1000000000 + now.tv_nsec


cdef void end_contest(Pace* pace, bint rival_wins) noexcept nogil:
    cdef int idle = ALL_JOBS + LONG_JOBS + NO_JOBS - pace.sharing - pace.rival
    pace.interval = LEAST_INTERVAL if rival_wins else min(3 * pace.interval, GREATEST_INTERVAL)
    pace.sharing, pace.rival = pace.rival if rival_wins else pace.sharing, idle
    pace.contest = pace.runs + pace.interval
    pace.nanoseconds[0] = pace.nanoseconds[1] = 0


cdef int attend_to_signals(Watch* watch) except -1 nogil:
    """Reading the clock costs as much as a tiny iteration, so a loop does it ever less often while they are brief."""
    cdef int64_t now = nanoseconds()
    if watch.interval and now - watch.since >= SIGNAL_NANOSECONDS:
        with gil:
            PyErr_CheckSignals()
            with nogil:  # a tape whose first runs were brief has kept the GIL, and other threads may be waiting
                pass
        watch.interval = 0
    if not watch.interval:
        watch.since = now
    watch.left = watch.interval = min(2 * watch.interval + 1, MOST_UNWATCHED)


cdef int attend_in_program(Watch* watch, Status* status) except -1 nogil:
    return attend_to_signals(watch)


ATTEND_TO_SIGNALS = <size_t>attend_in_program  # a kernel for a scalar program's loops, whose words it changes


cdef int check(int outcome, Status* status) except -1:
    if outcome == kDone or outcome == -1:  # which stands for a signal handler's exception
        return outcome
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
cdef class LaunchTape:
    """Calling it replays what was launched on it, up to the first fault.

    A signal is handled once the replay is over, so Ctrl-C never leaves a step's updates half done. Only a loop,
    which might never end, attends to signals between iterations.
    """

    def __cinit__(self, size_t set_sharing):
        self.kept, self.labels, self.awaited = {}, {}, {}
        self.set_sharing = <SetSharing>set_sharing
        self.pace.rival = LONG_JOBS
        self.pace.contest = self.pace.interval = LEAST_INTERVAL

    def __dealloc__(self):
        PyMem_Free(self.calls)
        PyMem_Free(self.words)
        PyMem_Free(self.relocations)

    def launch(self, size_t function, PackedArguments arguments not None):
        cdef int64_t* words = arguments.bind()
        cdef Py_ssize_t first = self.word_count
        cdef LateWord address
        cdef DeviceAddress slot
        self.calls = <Call*>reserve(self.calls, &self.call_capacity, self.call_count + 1, sizeof(Call))
        self.words = <int64_t*>reserve(self.words, &self.word_capacity, first + arguments.count, sizeof(int64_t))
        self.relocations = <Relocation*>reserve(
            self.relocations,
            &self.relocation_capacity,
            self.relocation_count + arguments.late_count,
            sizeof(Relocation),
        )
        memcpy(self.words + first, words, arguments.count * sizeof(int64_t))
        self.word_count += arguments.count
        for address in arguments.late_words[:arguments.late_count]:
            if address.slot == NULL:
                continue
            slot = <DeviceAddress>address.slot
            if slot.rebound_each_call:
                self.kept[<size_t>address.slot] = slot
                self.relocations[self.relocation_count] = Relocation(first + address.word, address.slot, address.offset)
                self.relocation_count += 1
            else:
                self.kept[<size_t><void*>slot.owner] = slot.owner  # the slot may move on to another arena
        self.calls[self.call_count] = Call(<Kernel>function, first)
        if not function:
            self.link(first)
        self.call_count += 1

    cdef int link(self, Py_ssize_t first_word) except -1:
        cdef Jump* jump = <Jump*>(self.words + first_word)
        self.labels[jump.label], self.has_jumps = self.call_count, True
        if jump.label in self.awaited:
            (<Jump*>(self.words + <Py_ssize_t>self.awaited.pop(jump.label))).target = self.call_count
        if jump.target in self.labels:
            jump.target = self.labels[jump.target]
        else:
            self.awaited[jump.target] = first_word

    cdef int run_calls(self, Status* status) except -1 nogil:
        cdef Py_ssize_t index = 0
        cdef int outcome
        cdef Jump* jump
        cdef Watch watch
        watch.left = watch.interval = 0
        while index < self.call_count:
            if self.calls[index].kernel != NULL:
                outcome = self.calls[index].kernel(self.words + self.calls[index].first_word, status)
                if outcome != kDone:
                    return outcome
            else:
                jump = <Jump*>(self.words + self.calls[index].first_word)
                if (not jump.condition or (<char*>jump.condition)[0] != 0) == jump.when:
                    watch.left -= jump.target < index
                    if watch.left < 0:
                        attend_to_signals(&watch)
                    index = jump.target
            index += 1
        return kDone

    cdef int run_paced(self, Status* status) except -1 nogil:
        cdef Pace* pace = &self.pace
        cdef int64_t in_contest = pace.runs - pace.contest
        cdef int sharing = pace.rival if in_contest >= ROUND else pace.sharing
        cdef bint is_timed = pace.runs < ROUND or in_contest >= 0
        cdef int64_t start = nanoseconds() if is_timed else 0
        cdef int outcome
        if sharing != ALL_JOBS:
            self.set_sharing(sharing)
        try:
            outcome = self.run_calls(status)
        finally:
            if sharing != ALL_JOBS:
                self.set_sharing(ALL_JOBS)
        if outcome != kDone:
            return outcome
        cdef int64_t elapsed = nanoseconds() - start if is_timed else 0
        pace.runs += 1
        if pace.runs <= ROUND:
            pace.keeps_gil = elapsed < BRIEF_TAPE_NANOSECONDS and not self.has_jumps
        elif in_contest == 0 and sharing == ALL_JOBS and elapsed > SHORT_KERNEL_NANOSECONDS * self.call_count:
            end_contest(pace, False)
        elif 0 <= in_contest < ROUND or in_contest >= CONTEST - ROUND:
            pace.nanoseconds[in_contest >= ROUND] += elapsed
            if in_contest == CONTEST - 1:
                end_contest(pace, pace.nanoseconds[True] < pace.nanoseconds[False])
        return kDone

    cdef int replay(self) except -1:
        cdef Relocation relocation
        cdef int64_t address
        cdef Status status
        cdef int outcome
        for relocation in self.relocations[:self.relocation_count]:
            address = (<DeviceAddress>relocation.slot).ptr + relocation.offset
            if self.words[relocation.word] != address:  # a write would take the words out of the workers' caches
                self.words[relocation.word] = address
        if self.pace.keeps_gil:
            return check(self.run_calls(&status), &status)
        with nogil:
            outcome = self.run_paced(&status)
        return check(outcome, &status)

    def __call__(self):
        self.replay()
