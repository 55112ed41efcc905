# cython: auto_pickle=False, boundscheck=False, wraparound=False, initializedcheck=False
"""A call of a jitted function, from block to block. See Note [Blocks] in `blocks.py`."""

cimport cython
from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM

from opruntime.jit._signals cimport HeldSignals
from opruntime.jit._steps cimport Script, Step, put
from opruntime.kernels._lock cimport FairLock, acquire, release
from opruntime.kernels._replay cimport Replayer
from opruntime.primitives._dispatch cimport ThreadState, current

import numpy as np
from numpy._core.umath import _extobj_contextvar

from opruntime.errors import AssumptionFailed
from opruntime.tracing import random_state
from opruntime.tracing.eager import eager as _eager

cdef enum:
    LARGEST_LOSS = 15_000  # nanoseconds in a call
    UNBEARABLE_LOSS = 50_000_000  # after which the rest of the call is plain Python
    MISFIT = 150  # nanoseconds to try a block that does not fit

cdef object eager = _eager
cdef object errstate = _extobj_contextvar  # `np.geterr` takes as long as a small step
cdef object quiet_errstate = None  # the latest one that asks for nothing that kernels do not do


cdef bint is_errstate_quiet() except -1:
    global quiet_errstate
    found = get_value(errstate)
    if found is not quiet_errstate:
        if not {"ignore", "warn"}.issuperset(np.geterr().values()):
            return False
        quiet_errstate = found
    return True


@cython.final
cdef class Point:
    """A place where a call can be between two blocks. `frames` says where, and `blocks` start there."""

    cdef readonly object frames
    cdef bint is_in_try
    cdef readonly list blocks  # the most recently used first
    cdef public Py_ssize_t hits
    cdef public Py_ssize_t traces  # the calls that have traced here
    cdef public object last_traced  # the number of the last of those among all that have traced
    cdef public Py_ssize_t misses  # since the last hit

    def __init__(self, frames, bint is_in_try=False):
        self.frames, self.blocks, self.is_in_try = frames, [], is_in_try


@cython.final
cdef class Block:
    """One trace, ready to run. The first registers get the values of its point, and `blank` has the constants.

    `check` reads and guards, and changes nothing but random generators. Then the graph runs, and `finish` does the
    stores and builds `result`. If `successor` is a point, that is a call for the host and the values to go on with.
    """

    cdef readonly list blank
    cdef public Script check, finish
    cdef readonly object executor
    cdef public tuple inputs, outputs  # the register of each of the graph's
    cdef public Py_ssize_t parameters, result
    cdef public Point successor
    cdef public object caller  # makes the host's call as if from the user's line
    cdef public Py_ssize_t gain  # nanoseconds over plain NumPy, by an estimate
    cdef public object autocast
    cdef public bint is_differentiated
    cdef public bint has_effects  # its graph does what may not be repeated
    cdef public bint draws_from_state  # that of `rt.random`, which all threads share
    cdef public tuple locks  # the register of the lock of each NumPy generator that the graph draws from
    cdef public object fallback  # why the host's call runs the user's own Python, if it does
    cdef public object rewind  # given the registers, undoes the draws of `check`
    cdef public object notes, summary  # for explanations
    cdef public list stores  # the steps of `finish` that change an object from outside
    cdef public tuple route  # for each frame of `successor`, how many operations the block has done there
    cdef Replayer replayer
    cdef Py_ssize_t[::1] input_registers, output_registers
    cdef list registers, arrays  # used by one call after another, since making them anew would take longer
    cdef HeldSignals signals
    cdef object interruption  # what a signal handler raised during `finish`

    def complete(self, executor, list blank):
        self.executor, self.replayer = executor, executor and executor.replayer
        self.input_registers, self.output_registers = np.array(self.inputs, np.intp), np.array(self.outputs, np.intp)
        self.blank, self.registers, self.arrays = blank, blank[:], [None] * len(self.inputs)
        self.signals = HeldSignals()
        if executor is not None and any(executor.graph.written):
            self.replayer.before_last_walk = self.signals.hold

    def run_graph(self, list values):
        return self.start(values)

    def run_finish(self):
        return self.end()

    cdef inline int forget_call(self) except -1:
        cdef Py_ssize_t index
        cdef list registers = self.registers, blank = self.blank
        for index in range(len(blank)):
            if PyList_GET_ITEM(registers, index) != PyList_GET_ITEM(blank, index):
                put(registers, index, <object>PyList_GET_ITEM(blank, index))
        return 0

    cdef inline bint start(self, list values) except -1:
        """Run `check` and the graph. Unless that succeeds, nothing has changed."""
        cdef Py_ssize_t index
        cdef list outputs, registers = self.registers, arrays = self.arrays
        cdef bint is_done = False
        for index in range(len(values)):
            put(registers, index, <object>PyList_GET_ITEM(values, index))
        try:
            if self.check.run(registers) >= 0:
                return False
            if self.replayer is not None:
                for index in range(len(arrays)):
                    put(arrays, index, <object>PyList_GET_ITEM(registers, self.input_registers[index]))
                parameters = <tuple>registers[self.parameters]
                try:
                    if self.locks or self.draws_from_state:
                        outputs = self.run_locked(parameters)
                    else:
                        outputs = self.replayer.run(self.executor, arrays, parameters)
                finally:
                    for index in range(len(arrays)):
                        put(arrays, index, None)
                for index in range(len(self.output_registers)):
                    put(registers, self.output_registers[index], <object>PyList_GET_ITEM(outputs, index))
            is_done = True
        finally:
            if not is_done and self.rewind is not None:
                self.rewind(registers)
            if not is_done and self.signals.handlers and (raised := self.signals.release()) is not None:
                raise raised
        return True

    cdef list run_locked(self, tuple parameters):
        """All threads take the locks in one order."""
        cdef Py_ssize_t held = 0
        cdef list locks = [self.registers[register] for register in self.locks]
        if len(locks) > 1:
            locks.sort(key=id)
        if self.draws_from_state and not self.has_effects:
            locks.append(random_state.lock)
        try:
            for lock in locks:
                lock.acquire()
                held += 1
            if self.draws_from_state and self.has_effects:  # those may wait for a thread that draws
                with random_state.Loan(self.arrays) as arrays:
                    return self.replayer.run(self.executor, arrays, parameters)
            return self.replayer.run(self.executor, self.arrays, parameters)
        finally:
            while held:
                held -= 1
                locks[held].release()

    cdef inline object end(self):
        """The arrays are written by now, so a signal must not keep the stores from following."""
        try:
            for step in self.finish.steps:
                try:
                    (<Step>step).run(self.registers)
                except BaseException as error:
                    (<Step>step).run(self.registers)
                    self.interruption = error
        finally:
            if self.signals.handlers:
                self.interruption = self.signals.release() or self.interruption
        return self.registers[self.result]


cdef struct Progress:
    bint has_traced
    Py_ssize_t gain


cdef class Dispatcher:
    """Runs the first block that fits, at each point. A subclass supplies what is not a replay.

    A watcher does a block's two halves in its own way, as `start(block, values)` and `end(block)`.
    """

    cdef public Point _start
    cdef public object _function
    cdef public Py_ssize_t _hits, _traces
    cdef public bint _is_diverted  # every call goes to `_call_diverted`
    cdef public bint _is_plain  # every call goes to `_function`
    cdef FairLock lock
    cdef list spare_values  # a new list takes a twentieth of a small call
    cdef object __weakref__

    def __cinit__(self):
        self.lock, self._start = FairLock(), Point(None)

    def _exclusively(self, function, *arguments):
        """Call `function` while no block runs. In Python, Ctrl-C could come between `acquire` and `try`."""
        if not acquire(self.lock):
            raise RuntimeError(f"{self.__name__} cannot be changed from inside one of its own runs")
        try:
            return function(*arguments)
        finally:
            release(self.lock)

    def __call__(self, /, *arguments, **keywords):
        cdef ThreadState thread = current()
        if self._is_diverted or thread.context is not eager or thread.tapes:
            return self._call_diverted(arguments, keywords)
        if self._is_plain:
            return self._function(*arguments, **keywords)
        return self.dispatch(thread, arguments, keywords, None)

    def _call_compiled(self, tuple arguments, dict keywords, watcher=None):
        return self.dispatch(current(), arguments, keywords, watcher)

    @cython.final
    cdef inline list first_values(self, tuple arguments, dict keywords):
        cdef list values = self.spare_values
        if values is None:
            return [self._function, arguments, keywords]
        self.spare_values = None
        put(values, 1, arguments)
        put(values, 2, keywords)
        return values

    @cython.final
    cdef object dispatch(self, ThreadState thread, tuple arguments, dict keywords, watcher):
        cdef Point point = self._start
        cdef Block block
        cdef list values = self.first_values(arguments, keywords)
        cdef bint is_hit = True, is_from_call = False, is_protected
        cdef Progress call = Progress(False, 0)
        cdef object error = None
        while is_errstate_quiet() and acquire(self.lock):
            block = None
            try:
                block = self.started(thread, point, values, &call, watcher)
                if block is None:
                    break
                if call.has_traced:
                    values.clear()  # a traceback from the trace may hold the list until a collection
                elif point is self._start and watcher is None:
                    put(values, 1, None)
                    put(values, 2, None)
                    self.spare_values = values
                values = None
                result = block.end() if watcher is None else watcher.end(block)
                error, block.interruption = block.interruption, None
            except BaseException as caught:
                if values is None:
                    raise
                error = caught
                break
            finally:
                if block is not None:
                    block.forget_call()
                release(self.lock)
            call.gain += block.gain
            if block.successor is None:
                if error is not None:
                    raise error
                self._hits += is_hit and not call.has_traced
                if call.gain < -LARGEST_LOSS and watcher is None:
                    self._note_loss(-call.gain)
                return result
            # A signal must not skip the call that ends a `with` or a `finally`, or the whole block would be its window.
            is_protected = point.is_in_try
            point, values, result = block.successor, (<tuple>result)[3], (<tuple>result)[:3]
            values.append(None)
            if is_protected and error is None:
                try:
                    PyErr_CheckSignals()
                except BaseException as caught:
                    error = caught
            if is_protected or error is None:
                try:
                    values[len(values) - 1] = block.caller(*<tuple>result)
                except BaseException as caught:
                    error, is_from_call = caught, True
            result = None
            if error is not None:
                break
            if block.fallback is not None:
                is_hit = False
                self._notice(*block.fallback)
            if call.gain < -UNBEARABLE_LOSS and watcher is None and not self._strict:
                break
        try:
            if point is self._start and error is None and not thread.tapes:
                return self._function(*arguments, **keywords)
            result, cost = self._finish_plainly(point, values, error, is_from_call)
            if call.gain - cost < -LARGEST_LOSS and watcher is None:
                self._note_loss(cost - call.gain)
            return result
        finally:
            error = None

    @cython.final
    cdef Block started(self, ThreadState thread, Point point, list values, Progress* call, watcher):
        """The block that has run its graph for these values, traced now if need be. None if there is none."""
        cdef Py_ssize_t index
        cdef Block block
        cdef object failure = None
        cdef bint fits, is_differentiated = len(thread.tapes) > 0
        for index in range(len(point.blocks) + 1):
            if index < len(point.blocks):
                block = <Block>point.blocks[index]
                if block.autocast is not thread.autocast or block.is_differentiated != is_differentiated:
                    continue
            else:
                number = self._traces + (not call.has_traced)
                try:
                    block = self._trace(point, values, failure, number)
                finally:
                    if point.last_traced == number and not call.has_traced:
                        call.has_traced = True
                        self._traces += 1
                if block is None:
                    return None
                index = -1
            fits = False
            try:
                fits = block.start(values) if watcher is None else watcher.start(block, values)
            except AssumptionFailed as error:
                failure = str(error)
            except Exception as error:
                if not self._may_repeat(block, error):
                    raise
                return None
            finally:
                if not fits:
                    block.forget_call()
            if fits:
                if index >= 0:
                    point.hits, point.misses = point.hits + 1, 0
                if index > 0:
                    call.gain -= index * MISFIT
                    point.blocks.insert(0, point.blocks.pop(index))
                return block
        return None
