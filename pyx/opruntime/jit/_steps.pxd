cimport cython
from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject


cdef class Step:
    cdef Py_ssize_t source, target

    cdef int run(self, list registers) except -1


@cython.final
cdef class Script:
    cdef readonly tuple steps

    cpdef Py_ssize_t run(self, list registers) except -2


cdef inline void put(list registers, Py_ssize_t index, object item) noexcept:
    """`registers[index] = item`, which Cython would not inline."""
    cdef PyObject* old = PyList_GET_ITEM(registers, index)
    Py_INCREF(item)
    PyList_SET_ITEM(registers, index, item)
    Py_XDECREF(old)
