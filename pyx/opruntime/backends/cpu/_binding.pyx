"""Points a graph's slots at NumPy arrays, and runs a whole call without returning to Python."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.ref cimport Py_INCREF

from opruntime.backends._slots cimport DeviceAddress
from opruntime.backends.cpu._tape cimport LaunchTape

import numpy as np

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object new_array "PyArray_Empty" (int rank, cnp.npy_intp* shape, cnp.PyArray_Descr* stolen_dtype, int fortran)
    object new_view "PyArray_NewFromDescr" (
        type kind, cnp.PyArray_Descr* stolen_dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides,
        void* data, int flags, void* parent,
    )


cdef int unpack(numbers, intptr_t* to) except -1:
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


def view(owner, intptr_t start, cnp.dtype dtype not None, shape, strides):
    """A writable array over memory that `owner` keeps alive."""
    cdef intptr_t[MAX_RANK] sizes, steps
    cdef int rank = unpack(shape, sizes)
    if unpack(strides, steps) != rank:
        raise ValueError(f"the strides {strides} do not fit the shape {shape}")
    if 0 in shape:
        return np.empty(shape, dtype)  # an empty buffer may have no address
    base = (owner,)  # NumPy would look through an owner that is itself a view
    return array_over(base, <void*>start, dtype, rank, sizes, steps, cnp.NPY_ARRAY_WRITEABLE)


@cython.final
@cython.auto_pickle(False)
cdef class HostSlots:
    """The input and result slots of one graph. They own their arrays only during a run."""

    def __cinit__(self, inputs, results):
        self.inputs = tuple([<DeviceAddress?>slot for slot in inputs])
        self.results = tuple([<DeviceAddress?>slot for slot in results])

    cpdef int enter(self, arrays) except -1:
        cdef Py_ssize_t index
        cdef DeviceAddress slot
        if len(arrays) != len(self.inputs):
            raise TypeError(f"the graph takes {len(self.inputs)} arrays, not {len(arrays)}")
        for index in range(len(self.inputs)):
            slot, array = <DeviceAddress>self.inputs[index], arrays[index]
            slot.ptr = address(array)
            slot.owner = array
        return 0

    cdef int place(self, Py_ssize_t index, int rank, intptr_t* shape) except -1:
        cdef DeviceAddress slot = <DeviceAddress>self.results[index]
        Py_INCREF(slot.dtype)
        slot.owner = new_array(rank, <cnp.npy_intp*>shape, <cnp.PyArray_Descr*>slot.dtype, False)
        slot.ptr = address(slot.owner)
        return 0

    def place_result(self, Py_ssize_t index, shape):
        cdef intptr_t[MAX_RANK] sizes
        self.place(index, unpack(shape, sizes), sizes)

    cpdef list leave(self):
        arrays = [(<DeviceAddress>slot).owner for slot in self.results]
        self.release()
        return arrays

    cpdef void release(self) noexcept:
        for slot in self.inputs:
            (<DeviceAddress>slot).owner = None
        for slot in self.results:
            (<DeviceAddress>slot).owner = None


@cython.final
@cython.auto_pickle(False)
cdef class WholeRun:
    """Binds the inputs, allocates the results, runs the steps and returns the results."""

    def __cinit__(self, HostSlots slots not None, steps, result_shapes):
        cdef Py_ssize_t index
        if len(result_shapes) != len(slots.results):
            raise ValueError(f"the graph has {len(slots.results)} results, not {len(result_shapes)}")
        self.slots = slots
        self.steps = tuple(steps)
        numbers = [number for shape in result_shapes for number in (len(shape), *shape)]
        self.shapes = <intptr_t*>PyMem_Malloc(len(numbers) * sizeof(intptr_t))
        if self.shapes == NULL:
            raise MemoryError()
        for index in range(len(numbers)):
            self.shapes[index] = numbers[index]

    def __dealloc__(self):
        PyMem_Free(self.shapes)

    cpdef list run(self, list arrays):
        cdef Py_ssize_t index
        cdef intptr_t* shape = self.shapes
        try:
            self.slots.enter(arrays)
            for index in range(len(self.slots.results)):
                self.slots.place(index, shape[0], shape + 1)
                shape += shape[0] + 1
            for step in self.steps:
                if type(step) is LaunchTape:
                    (<LaunchTape>step).replay()
                else:
                    step()
            return self.slots.leave()
        except BaseException:
            self.slots.release()
            raise

    def __call__(self, arrays):
        return self.run(arrays if type(arrays) is list else list(arrays))
