# cython: auto_pickle=False, wraparound=False
"""Whether a step's resident arrays still lie where its CUDA graph finds them."""

cimport cython
from libc.stdint cimport int64_t

from opruntime.backends.cuda._cupy_fields cimport fields_agree, fields_of

from array import array

from numpy import ndarray


@cython.final
cdef class Addresses:
    """Those that the CuPy arrays at `positions` have now."""

    cdef int64_t[::1] positions, addresses
    cdef object readable  # the type whose fields can be read

    def __init__(self, arrays, list positions):
        self.positions = array("q", positions)
        self.addresses = array("q", [arrays[position].data.ptr for position in positions])
        if positions and fields_agree(arrays[positions[0]]):
            self.readable = type(arrays[positions[0]])

    def hold_for(self, arrays):
        cdef Py_ssize_t index
        for index in range(self.positions.shape[0]):
            item = arrays[<Py_ssize_t>self.positions[index]]
            if type(item) is self.readable:
                if fields_of(item).data.ptr != self.addresses[index]:
                    return False
            elif isinstance(item, ndarray) or item.data.ptr != self.addresses[index]:
                return False
        return True
