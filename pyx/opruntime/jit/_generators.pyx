# cython: auto_pickle=False
"""Reaches a random generator's state in nanoseconds. Its own `get_state` takes longer than a small step."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject, PyTypeObject
from libc.string cimport memcpy

import _random

cnp.import_array()


def words_of(item, Py_ssize_t first, cnp.npy_intp count):
    """A uint64 array over the object's own memory."""
    if not 0 <= first <= first + count <= (<PyObject*>item).ob_type.tp_basicsize // 8:
        raise ValueError(f"a {type(item).__name__} does not have these words")
    cdef char* start = <char*><PyObject*>item + 8 * first
    cdef cnp.ndarray words = cnp.PyArray_SimpleNewFromData(1, &count, cnp.NPY_UINT64, start)
    cnp.set_array_base(words, item)
    return words


@cython.final
cdef class SavedState:
    """The bytes of the compiled objects that hold the state. A draw changes none of the references among those."""

    cdef object generator, bits, spare_normal
    cdef bytes own, of_bits

    def __cinit__(self, generator):
        self.generator = generator
        if isinstance(generator, _random.Random):
            self.own, self.spare_normal = body_of(generator, _random.Random), generator.gauss_next
            return
        self.bits = generator._bit_generator
        if not type(self.bits).__module__.startswith("numpy.random"):  # another may keep its state elsewhere
            raise TypeError("the state of this bit generator cannot be saved")
        self.own, self.of_bits = body_of(generator, type(generator)), body_of(self.bits, type(self.bits))

    def restore(self):
        put_body(self.generator, self.own)
        if self.bits is None:
            self.generator.gauss_next = self.spare_normal
        else:
            put_body(self.bits, self.of_bits)


cdef inline bytes body_of(item, kind):
    cdef Py_ssize_t size = (<PyTypeObject*>kind).tp_basicsize - sizeof(PyObject)
    return PyBytes_FromStringAndSize(<char*><PyObject*>item + sizeof(PyObject), size)


cdef inline void put_body(item, bytes body) noexcept:
    memcpy(<char*><PyObject*>item + sizeof(PyObject), PyBytes_AS_STRING(body), len(body))
