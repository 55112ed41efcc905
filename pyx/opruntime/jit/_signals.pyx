# cython: auto_pickle=False
"""Keeps signal handlers waiting while Python launches the kernels that write a block's arrays.

A tape cannot be interrupted between two writes, nor between those and the block's stores. A walk in Python could.
"""

cimport cython

import _signal
import sys
import threading


@cython.final
cdef class HeldSignals:
    """While it holds, it is itself each signal's handler."""

    def __cinit__(self):
        self.handlers, self.received = {}, []

    def __call__(self, number, frame):
        self.received.append(number)

    def hold(self):
        if threading.current_thread() is threading.main_thread():  # no other runs handlers
            for number in range(1, _signal.NSIG):
                if callable(_signal.getsignal(number)) and number not in self.handlers:
                    self.handlers[number] = _signal.signal(number, self)

    cdef object release(self):
        """Put the handlers back, and run those whose signals came. The result is what one of them has raised."""
        handlers, self.handlers, raised = self.handlers, {}, None
        for number, handler in handlers.items():
            while _signal.getsignal(number) is self:
                try:
                    _signal.signal(number, handler)
                except BaseException as error:  # from a handler that is back already
                    raised = error
        while self.received:
            number = self.received.pop(0)
            try:
                handlers[number](number, sys._getframe())
            except BaseException as error:
                raised = error
        return raised
