# cython: auto_pickle=False
"""Buffers, and the arrays that lie in them. The passes make several for each op."""

from enum import Enum, auto

cimport cython

from opruntime.ir.layout import Layout


class Home(Enum):
    ARENA = auto()
    INPUT = auto()  # the caller's memory
    RESULT = auto()
    CONSTANT = auto()
    # The rest have no memory. Loops compute their elements, so back ends never see such a buffer.
    LITERAL = auto()
    SIZE = auto()
    IOTA = auto()


ARENA, INPUT, LITERAL, SIZE, IOTA = Home.ARENA, Home.INPUT, Home.LITERAL, Home.SIZE, Home.IOTA


@cython.final
@cython.no_gc
cdef class Buffer:
    """`count` elements of `dtype`. `slot` is its `DeviceAddress`, once the runtime info is cached."""

    def __init__(self, home, dtype, count, contents=None):
        self.home, self.dtype, self.count, self.contents, self.format = home, dtype, count, contents, "ND"


@cython.final
@cython.no_gc
cdef class Ref:
    """An array that lies in a buffer. Strides and offset count elements, and may be zero or negative."""

    def __init__(self, Buffer buffer not None, tuple shape not None, tuple strides not None, offset=0):
        self.buffer, self.shape, self.strides, self.offset = buffer, shape, strides, offset

    @property
    def dtype(self):
        return self.buffer.dtype

    @property
    def layout(self):
        return tuple.__new__(Layout, (self.shape, self.strides, self.offset))

    def _replace(self, **changes):
        fields = {"buffer": self.buffer, "shape": self.shape, "strides": self.strides, "offset": self.offset}
        return Ref(**(fields | changes))

    def __iter__(self):
        return iter((self.buffer, self.shape, self.strides, self.offset))

    def __eq__(self, other):
        return type(other) is Ref and self.buffer is (<Ref>other).buffer and self.layout == other.layout

    def __hash__(self):
        return hash((self.buffer, self.shape, self.strides, self.offset))

    def __repr__(self):
        return f"Ref({self.buffer.home.name}, {self.buffer.dtype}, {self.shape}, {self.strides}, {self.offset})"


cdef Buffer new_buffer(home, dtype, count):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.home, buffer.dtype, buffer.count, buffer.format = home, dtype, count, "ND"
    return buffer


cdef Ref new_ref(Buffer buffer, tuple shape, tuple strides, offset):
    cdef Ref ref = Ref.__new__(Ref)
    ref.buffer, ref.shape, ref.strides, ref.offset = buffer, shape, strides, offset
    return ref


cdef bint is_computed(Buffer buffer) noexcept:
    return buffer.home is LITERAL or buffer.home is SIZE or buffer.home is IOTA


cdef bint moves(tuple strides, Py_ssize_t first_axis) except -1:
    """Whether some stride is not 0, from that axis on."""
    for axis in range(first_axis, len(strides)):
        if strides[axis]:
            return True
    return False
