"""The lock around memory that runs share."""

cimport cython

import os
from queue import SimpleQueue
from time import monotonic
from weakref import WeakSet

# A thread that calls in a loop lets go of the GIL only while it holds the lock, so others would never find one free.
# Changing threads on every call would be slow too, so only one that has waited this many seconds goes first.
cdef double PATIENCE = 0.005

cdef object everyone = WeakSet()


@cython.final
cdef class FairLock:
    """The GIL makes acquiring it atomic. A wait can be interrupted, and a `fork` leaves no lock held for ever.

    A signal handler, a finaliser or a callback may ask for it while its own thread holds it. It is told so.
    """

    def __cinit__(self):
        self.waiters = {}
        everyone.add(self)

    def __enter__(self):
        if not acquire(self):
            raise RuntimeError("a graph was run or changed from inside one of its own runs")

    def __exit__(self, *error):
        release(self)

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


cdef bint is_barred(FairLock lock, unsigned long thread) except -1:
    if lock.holder:
        return True
    for first, (since, _) in lock.waiters.items():
        return first != thread and monotonic() - since > PATIENCE
    return False


def _forget_other_threads():
    cdef unsigned long thread = PyThread_get_thread_ident()
    cdef FairLock lock
    for lock in everyone:
        lock.waiters = {other: place for other, place in lock.waiters.items() if other == thread}
        if lock.holder != thread:
            lock.holder = 0


os.register_at_fork(after_in_child=_forget_other_threads)
