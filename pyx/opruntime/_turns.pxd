cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


cdef extern from "Python.h":
    Py_ssize_t PyDict_GET_SIZE(dict items)  # `len` would be a call


@cython.final
cdef class Turns:
    cdef unsigned long holder  # a thread's id, or 0
    cdef dict waiters  # by thread, the earliest first: since when it has waited, and the queue that wakes it
    cdef object __weakref__

    cdef bint wait(self) except -1
    cdef int wake_first(self) except -1


cdef inline bint take(Turns turns) except -1:
    """False, with nothing taken, if this thread has its turn already."""
    if (turns.holder or PyDict_GET_SIZE(turns.waiters)) and not turns.wait():
        return False
    turns.holder = PyThread_get_thread_ident()
    return True


cdef inline int give_back(Turns turns) except -1:
    turns.holder = 0
    return turns.wake_first() if PyDict_GET_SIZE(turns.waiters) else 0
