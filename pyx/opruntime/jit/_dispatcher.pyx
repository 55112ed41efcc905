# cython: auto_pickle=False, boundscheck=False, wraparound=False, initializedcheck=False
"""A call of a jitted function that has been traced before, from start to end."""

cimport cython
from cpython.list cimport PyList_GET_ITEM

from opruntime.jit._guard cimport Program, put
from opruntime.kernels._lock cimport FairLock, acquire, release
from opruntime.kernels._replay cimport Replayer

import numpy as np

from opruntime.errors import AssumptionFailed
from opruntime.primitives.dispatch import state as _state

cdef object state = _state


@cython.final
cdef class Entry:
    """One trace, ready to run.

    Registers 0 and 1 hold the call's arguments and keywords, and `blank` has the constants in the others.
    `guard` reads and checks; `prepare` computes and checks; `finish` writes back and builds the result.
    """

    cdef readonly list blank
    cdef public Program guard, prepare, finish
    cdef readonly object executor
    cdef public tuple inputs, outputs  # the register of each of the graph's
    cdef public Py_ssize_t parameters, result
    cdef public object rewind  # undoes the random draws of a run that could not finish
    cdef public object notes  # for explanations
    cdef public dict hidden_writes  # by name, where each written array that is no argument lay when it was traced
    cdef Py_ssize_t[::1] input_registers
    cdef Replayer replayer  # the executor's
    cdef list registers, arrays  # used by one call after another, since making them anew would take longer

    def complete(self, executor, list blank):
        self.executor, self.replayer = executor, executor.replayer
        self.input_registers = np.array(self.inputs, np.intp)
        self.blank, self.registers, self.arrays = blank, blank[:], [None] * len(self.inputs)

    cdef inline bint fits(self, tuple arguments, dict keywords) except -1:
        put(self.registers, 0, arguments)
        put(self.registers, 1, keywords)
        return self.guard.run(self.registers) < 0 and self.prepare.run(self.registers) < 0

    cdef inline int forget_call(self) except -1:
        cdef Py_ssize_t index
        cdef list registers = self.registers, blank = self.blank
        for index in range(len(blank)):
            if PyList_GET_ITEM(registers, index) != PyList_GET_ITEM(blank, index):
                put(registers, index, <object>PyList_GET_ITEM(blank, index))
        return 0

    cpdef object run(self, list registers):
        cdef Py_ssize_t index
        cdef list outputs, arrays = self.arrays
        parameters = registers[self.parameters]
        for index in range(len(arrays)):
            put(arrays, index, <object>PyList_GET_ITEM(registers, self.input_registers[index]))
        try:
            outputs = self.replayer.run(self.executor, arrays, parameters)
        except AssumptionFailed:
            if self.rewind is not None:
                self.rewind()
            raise
        finally:
            for index in range(len(arrays)):
                put(arrays, index, None)
        for index in range(min(len(outputs), len(self.outputs))):
            put(registers, self.outputs[index], outputs[index])
        self.finish.run(registers)
        return registers[self.result]


cdef class Dispatcher:
    """Runs the first entry that fits. A subclass supplies `_call_plainly` and `_call_unseen`."""

    cdef public list _entries  # the most recently used first
    cdef public Py_ssize_t _hits
    cdef public object _eager  # the context outside any trace
    cdef public bint _diverted  # every call goes to `_call_plainly`
    cdef FairLock lock
    cdef object __weakref__

    def __cinit__(self):
        self._entries, self.lock = [], FairLock()

    cdef int refuse_reentry(self) except -1:
        raise RuntimeError(f"{self.__name__} was called again from inside one of its own runs")

    def _exclusively(self, function, *arguments):
        """Call `function` while no call runs. In Python, Ctrl-C could come between `take` and `try`."""
        if not acquire(self.lock):
            self.refuse_reentry()
        try:
            return function(*arguments)
        finally:
            release(self.lock)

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
        if not acquire(self.lock):
            self.refuse_reentry()
        try:
            for index in range(len(self._entries)):
                entry = <Entry?>self._entries[index]
                try:
                    if not entry.fits(arguments, keywords):
                        continue
                    result = entry.run(entry.registers)
                except AssumptionFailed as error:
                    failure = str(error)
                    continue
                finally:
                    entry.forget_call()
                if index:
                    self._entries.insert(0, self._entries.pop(index))
                self._hits += 1
                return result
            return self._call_unseen(arguments, keywords, failure)
        finally:
            release(self.lock)
