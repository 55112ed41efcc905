"""The lock around memory that runs share."""

cimport cython

import os
from queue import SimpleQueue
from time import monotonic
from weakref import WeakSet

# A thread that calls in a loop lets go of the GIL only during its turns, so others would never find one free.
# Changing threads on every call would be slow too, so only one that has waited this many seconds goes first.
cdef double PATIENCE = 0.005

cdef object everyone = WeakSet()


@cython.final
cdef class Turns:
    """The GIL makes taking a turn atomic. A wait can be interrupted, and a `fork` leaves no turn taken for ever.

    A signal handler, a finaliser or a callback may ask for a turn in the middle of its own thread's. It is told so.
    """

    def __cinit__(self):
        self.waiters = {}
        everyone.add(self)

    def __enter__(self):
        if not take(self):
            raise RuntimeError("a graph was run or changed from inside one of its own runs")

    def __exit__(self, *error):
        give_back(self)

    cdef bint wait(self) except -1:
        """False if this thread would wait for itself."""
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.holder == thread:
            return False
        if not is_barred(self, thread):
            return True
        own = (monotonic(), SimpleQueue())
        place = self.waiters.setdefault(thread, own)  # a signal handler shares that of the wait that it interrupts
        try:
            while is_barred(self, thread):
                place[1].get()
        except BaseException:
            if place is own:
                del self.waiters[thread]
            self.wake_first()  # the last call may have been for this thread
            raise
        if place is own:
            del self.waiters[thread]
        return True

    cdef int wake_first(self) except -1:
        for _, alarm in self.waiters.values():
            if alarm.empty():
                alarm.put(None)
            break


cdef bint is_barred(Turns turns, unsigned long thread) except -1:
    if turns.holder:
        return True
    for first, (since, _) in turns.waiters.items():
        return first != thread and monotonic() - since > PATIENCE
    return False


def _forget_other_threads():
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef Turns turns
    for turns in everyone:
        turns.waiters = {other: place for other, place in turns.waiters.items() if other == thread}
        if turns.holder != thread:
            turns.holder = 0


os.register_at_fork(after_in_child=_forget_other_threads)
