# cython: boundscheck=False, wraparound=False
"""Points a graph's slots at NumPy arrays."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport Py_INCREF

from opruntime.backends._slots cimport DeviceAddress

import numpy as np

from opruntime.backends.cpu._tape import DirectStream, LaunchTape

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object new_array "PyArray_Empty" (int rank, cnp.npy_intp* shape, cnp.PyArray_Descr* stolen_dtype, int fortran)
    object new_view "PyArray_NewFromDescr" (
        type kind, cnp.PyArray_Descr* stolen_dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )


cdef int unpack(tuple numbers, intptr_t* to) except -1:
    cdef Py_ssize_t axis
    if len(numbers) > MAX_RANK:
        raise ValueError(f"an array cannot have {len(numbers)} axes")
    for axis in range(len(numbers)):
        to[axis] = numbers[axis]
    return len(numbers)


cpdef intptr_t address(array) except? -1:
    if not cnp.PyArray_Check(array):
        raise TypeError(f"the CPU works on NumPy arrays, not {type(array).__name__}")
    return <intptr_t>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef object array_over(owner, void* start, dtype, int rank, intptr_t* sizes, intptr_t* strides, int flags):
    Py_INCREF(dtype)
    cdef cnp.ndarray array = new_view(
        cnp.ndarray, <cnp.PyArray_Descr*>dtype, rank, <cnp.npy_intp*>sizes, <cnp.npy_intp*>strides, start, flags, NULL
    )
    cnp.set_array_base(array, owner)
    return array


def view(owner, intptr_t address, cnp.dtype dtype not None, tuple shape not None, tuple strides not None):
    """A writable array over memory that `owner` keeps alive."""
    cdef intptr_t[MAX_RANK] sizes, steps
    cdef int rank = unpack(shape, sizes)
    if unpack(strides, steps) != rank:
        raise ValueError(f"the strides {strides} do not fit the shape {shape}")
    if 0 in shape:
        return np.empty(shape, dtype)  # an empty buffer may have no address
    base = (owner,)  # NumPy would look through an owner that is itself a view
    return array_over(base, <void*>address, dtype, rank, sizes, steps, cnp.NPY_ARRAY_WRITEABLE)


@cython.final
@cython.auto_pickle(False)
cdef class CpuBinding:
    """Kernels work on the caller's arrays where they lie, and have finished when a launch returns.

    The slots own their arrays only during a run.
    """

    def __cinit__(self, inputs, results, size_t set_sharing):
        self.inputs = tuple([<DeviceAddress?>slot for slot in inputs])
        self.results = tuple([<DeviceAddress?>slot for slot in results])
        self.set_sharing, self.stream = set_sharing, DirectStream()

    cpdef int enter(self, list arrays) except -1:
        cdef Py_ssize_t index
        cdef DeviceAddress slot
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the graph takes {len(self.inputs)} arrays, not {len(arrays)}")
        for index in range(len(self.inputs)):
            slot, array = <DeviceAddress>self.inputs[index], arrays[index]
            slot.ptr = address(array)
            slot.owner = array
        return 0

    cpdef int place_result(self, Py_ssize_t index, tuple shape) except -1:
        cdef intptr_t[MAX_RANK] sizes
        cdef int rank = unpack(shape, sizes)
        cdef DeviceAddress slot = <DeviceAddress>self.results[index]
        Py_INCREF(slot.dtype)
        slot.owner = new_array(rank, <cnp.npy_intp*>sizes, <cnp.PyArray_Descr*>slot.dtype, False)
        slot.ptr = address(slot.owner)
        return 0

    def capture(self, walk):
        tape = LaunchTape(self.set_sharing)
        walk(tape)
        return tape

    def wait(self):
        """A launch that faults has raised already."""

    cpdef list leave(self):
        arrays = [(<DeviceAddress>slot).owner for slot in self.results]
        self.abandon()
        return arrays

    cpdef void abandon(self) noexcept:
        for slot in self.inputs:
            (<DeviceAddress>slot).owner = None
        for slot in self.results:
            (<DeviceAddress>slot).owner = None
