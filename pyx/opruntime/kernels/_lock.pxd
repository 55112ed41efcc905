cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(dict items)  # `len` would be a call


@cython.final
cdef class FairLock:
    cdef unsigned long holder  # a thread's id, or 0
    cdef dict waiters  # by thread, the earliest first: since when it has waited, and the queue that wakes it
    cdef object __weakref__

    cdef bint wait(self) except -1
    cdef int wake_first(self) except -1


cdef inline bint acquire(FairLock lock) except -1:
    """False, with nothing taken, if this thread holds it already."""
    if (lock.holder or PyDict_GET_SIZE(lock.waiters)) and not lock.wait():
        return False
    lock.holder = PyThread_get_thread_ident()
    return True


cdef inline int release(FairLock lock) except -1:
    lock.holder = 0
    return lock.wake_first() if PyDict_GET_SIZE(lock.waiters) else 0
