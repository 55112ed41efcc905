# cython: auto_pickle=False
"""Tells the NumPy arrays that one thread allocated during a trace from those that were there before."""

cimport numpy as cnp
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_GetHandler()
    object PyDataMem_SetHandler(object handler)
    PyObject* PyArray_HANDLER(cnp.ndarray array)

cdef dict allocators = {}  # by address; an array may be freed through its allocator at any later time


cdef class Using:
    cdef object other

    def __init__(self, allocator):
        self.other = allocator

    def __enter__(self):
        self.other = PyDataMem_SetHandler(self.other)

    def __exit__(self, *error):
        self.other = PyDataMem_SetHandler(self.other)


cdef class Allocations:
    """Inside `with`, NumPy allocates as before, but through a handle of its own that each array remembers."""

    cdef object handle, outer

    def __enter__(self):
        allocator = PyDataMem_GetHandler()
        cdef void* functions = PyCapsule_GetPointer(allocator, "mem_handler")
        allocators.setdefault(<size_t>functions, allocator)
        self.handle = PyCapsule_New(functions, "mem_handler", NULL)
        self.outer = PyDataMem_SetHandler(self.handle)
        return self

    def __exit__(self, *error):
        PyDataMem_SetHandler(self.outer)

    def paused(self):
        """Inside `with`, arrays are allocated as they were before."""
        return Using(self.outer)

    def __contains__(self, array):
        while array is not None:
            if cnp.PyArray_Check(array) and PyArray_HANDLER(array) != NULL:
                return PyArray_HANDLER(array) == <PyObject*>self.handle
            array = getattr(array, "base", None)
        return False
