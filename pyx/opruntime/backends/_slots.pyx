"""What a launch's arguments are completed from: each buffer's address, and the sizes of the current plan."""

cimport cython

import numpy as np

from opruntime.ir.kernel import Home
from opruntime.ir.symbolic import evaluate


@cython.final
@cython.auto_pickle(False)
@cython.no_gc
cdef class DeviceAddress:
    """A slot for one buffer. Binding or resizing changes `ptr` in place, and every holder sees it."""

    def __init__(self):
        raise TypeError("a DeviceAddress comes from an OpRuntimeInfo, and cannot be made directly")

    def __repr__(self):
        return f"DeviceAddress(ptr={self.ptr:#x}, size={self.size}, dtype={self.dtype}, format={self.format!r})"


cpdef void point_at(DeviceAddress slot, intptr_t ptr, object owner) noexcept:
    slot.ptr = ptr
    slot.owner = owner


def set_size(DeviceAddress slot not None, int64_t size):
    slot.size = size


cpdef DeviceAddress slot_of(buffer):
    """The buffer's slot, made at first use."""
    cdef DeviceAddress slot = buffer.slot
    if slot is None:
        slot = buffer.slot = DeviceAddress.__new__(DeviceAddress)
        slot.dtype = buffer.dtype
        slot.format = buffer.format
        slot.arena_offset = -1
        slot.rebound_each_call = buffer.home is Home.INPUT or buffer.home is Home.RESULT
        if type(buffer.count) is int:
            slot.size = buffer.count * buffer.dtype.itemsize
    return slot


@cython.final
cdef class SizeTable:
    """The distinct size expressions of one graph, and their values in the current plan."""

    def __cinit__(self):
        self.expressions = []
        self.known = {}
        self.positions = {}
        self.values = np.zeros(16, np.int64)

    cpdef Py_ssize_t position(self, object expression) except -1:
        position = self.positions.get(expression)
        if position is None:
            position = self.positions[expression] = len(self.expressions)
            self.expressions.append(expression)
            if len(self.expressions) > self.values.shape[0]:
                self.values = np.resize(self.values, 2 * len(self.expressions))
        return position

    def assign(self, list positions, tuple values):
        cdef Py_ssize_t index
        for index in range(len(positions)):
            self.values[<Py_ssize_t>positions[index]] = values[index]

    cpdef object at(self, Py_ssize_t position):
        return self.values[position]

    cpdef object value(self, object size):
        """The current value of a size, or of each in a tuple."""
        return size if type(size) is int else evaluate(size, self.known.get)
