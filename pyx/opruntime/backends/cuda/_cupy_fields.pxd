"""Reads a CuPy array's fields where they lie. Its attributes would make two tuples and an int each time.

CuPy publishes no C interface, so fields are read only once `fields_agree` has compared them with the attributes.
"""

from cpython.object cimport PyObject
from libc.stdint cimport intptr_t


cdef struct Vector:
    intptr_t* begin
    intptr_t* end
    intptr_t* capacity


cdef struct PointerFields:
    PyObject head
    void* methods
    intptr_t ptr
    int device_id


cdef struct ArrayFields:
    PyObject head
    void* methods
    PyObject* weak_references
    Py_ssize_t size
    Vector shape, strides
    int flags[3]
    PyObject* dtype
    PointerFields* data


cdef inline ArrayFields* fields_of(array) noexcept:
    return <ArrayFields*><PyObject*>array


cdef inline bint fields_agree(array) except -1:
    """No pointer is followed until the fields around it have been found right."""
    cdef ArrayFields* fields = fields_of(array)
    cdef Py_ssize_t rank = array.ndim
    dtype, data = array.dtype, array.data
    if type(array).__basicsize__ < sizeof(ArrayFields) or type(data).__basicsize__ < sizeof(PointerFields):
        return False
    if fields.dtype != <PyObject*>dtype or <PyObject*>fields.data != <PyObject*>data or fields.size != array.size:
        return False
    if fields.shape.end - fields.shape.begin != rank or fields.strides.end - fields.strides.begin != rank:
        return False
    for axis in range(rank):
        if fields.shape.begin[axis] != array.shape[axis] or fields.strides.begin[axis] != array.strides[axis]:
            return False
    return fields.data.ptr == data.ptr and fields.data.device_id == data.device_id
