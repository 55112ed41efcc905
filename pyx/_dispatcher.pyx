# cython: auto_pickle=False, boundscheck=False, wraparound=False
"""A call of a jitted function that has been traced before, from start to end."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    NOWAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_get_thread_ident,
    PyThread_release_lock,
    PyThread_type_lock,
)

from opruntime._cpu cimport WholeRun
from opruntime._guard cimport Program

import os

from opruntime.errors import AssumptionFailed
from opruntime.primitives.dispatch import state as _state

cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long microseconds, int interruptible) nogil

cdef enum:
    PATIENCE = 50000  # microseconds between looks at Ctrl-C

cdef object state = _state
cdef long forks = 0


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


@cython.final
cdef class Entry:
    """One trace, ready to run.

    Registers 0 and 1 hold the call's arguments and keywords, and `blank` has the constants in the others.
    `guard` reads and checks; `prepare` computes and checks; `finish` writes back and builds the result.
    """

    cdef public list blank
    cdef public Program guard, prepare, finish
    cdef public object executor
    cdef public tuple inputs, outputs  # the register of each of the graph's
    cdef public Py_ssize_t parameters, result
    cdef public object rewind  # undoes the random draws of a run that could not finish
    cdef public object notes  # for explanations

    cpdef list match(self, tuple arguments, dict keywords):
        """The registers of a call that this entry can run, else None."""
        cdef list registers = self.blank[:]
        registers[0], registers[1] = arguments, keywords
        return registers if self.guard.run(registers) < 0 and self.prepare.run(registers) < 0 else None

    cpdef list arrays(self, list registers):
        return [registers[<Py_ssize_t>register] for register in self.inputs]

    cpdef object run(self, list registers):
        cdef Py_ssize_t index
        cdef list outputs, arrays = self.arrays(registers)
        parameters = registers[self.parameters]
        whole_run = (<dict?>self.executor.ready).get(parameters)
        if type(whole_run) is WholeRun:
            outputs = (<WholeRun>whole_run).run(arrays)
        else:
            outputs = self.executor.call(arrays, parameters) if whole_run is None else whole_run(arrays)
        for index in range(min(len(outputs), len(self.outputs))):
            registers[<Py_ssize_t>self.outputs[index]] = outputs[index]
        self.finish.run(registers)
        return registers[self.result]


cdef class Dispatcher:
    """Runs the first entry that fits. A subclass supplies `_call_plainly` and `_call_unseen`."""

    cdef public list _entries  # the most recently used first
    cdef public Py_ssize_t _hits
    cdef public object _eager  # the context outside any trace
    cdef public bint _diverted  # every call goes to `_call_plainly`
    cdef PyThread_type_lock lock
    cdef long holder, forks
    cdef object __weakref__

    def __cinit__(self):
        self._entries = []
        self.new_lock()

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef int new_lock(self) except -1:
        self.lock, self.holder, self.forks = PyThread_allocate_lock(), 0, forks
        if self.lock == NULL:
            raise MemoryError()

    cpdef int _acquire(self) except -1:
        cdef int acquired
        if self.forks != forks:  # the thread that held the lock does not exist in this process
            self.new_lock()
        acquired = PyThread_acquire_lock(self.lock, NOWAIT_LOCK)
        if not acquired and self.holder == PyThread_get_thread_ident():
            raise RuntimeError(f"{self.__name__} was called again from inside one of its own runs")
        while not acquired:
            PyErr_CheckSignals()
            with nogil:
                acquired = PyThread_acquire_lock_timed(self.lock, PATIENCE, False)
        self.holder = PyThread_get_thread_ident()

    cpdef void _release(self) noexcept:
        self.holder = 0
        PyThread_release_lock(self.lock)

    def __call__(self, *arguments, **keywords):
        if self._diverted or state.context is not self._eager or state.tapes:
            return self._call_plainly(arguments, keywords)
        return self.dispatch(arguments, keywords)

    def _call_compiled(self, tuple arguments, dict keywords):
        return self.dispatch(arguments, keywords)

    @cython.final
    cdef object dispatch(self, tuple arguments, dict keywords):
        cdef Py_ssize_t index
        cdef Entry entry
        cdef object failure = None
        self._acquire()
        try:
            for index in range(len(self._entries)):
                entry = <Entry?>self._entries[index]
                registers = entry.match(arguments, keywords)
                if registers is None:
                    continue
                try:
                    result = entry.run(registers)
                except AssumptionFailed as error:
                    failure = str(error)
                    if entry.rewind is not None:
                        entry.rewind()
                    continue
                if index:
                    self._entries.insert(0, self._entries.pop(index))
                self._hits += 1
                return result
            return self._call_unseen(arguments, keywords, failure)
        finally:
            self._release()
