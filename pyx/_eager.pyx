"""The hot part of eager mode: finding a primitive's cached graph or view by its operands' layouts, and running it."""

import threading

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport intptr_t

from opruntime._cpu cimport WholeRun
from opruntime._handles cimport Storage, dense_layout, new_handle, new_storage
from opruntime._values cimport Value, new_value

from opruntime.ir.layout import Layout
from opruntime.primitives.views import View

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        PyTypeObject*, cnp.PyArray_Descr* stolen, int rank, cnp.npy_intp*, cnp.npy_intp*, void*, int flags, void*
    )
    object PyArray_FromScalar(object scalar, cnp.PyArray_Descr* dtype)
    bint is_numpy_scalar "PyArray_CheckScalar" (object)

cdef enum:
    SIGNATURE_WORDS = 256
    MAX_VIEWS = 4096

cdef type view_type = View


cdef object signature(list arrays):
    """What tells the dtypes, shapes and strides of these arrays from any others'."""
    cdef intptr_t[SIGNATURE_WORDS] words
    cdef Py_ssize_t count = 0
    cdef int axis, rank
    cdef cnp.ndarray array
    for item in arrays:
        if not cnp.PyArray_Check(item) or count + 2 * cnp.PyArray_NDIM(item) + 2 > SIGNATURE_WORDS:
            return tuple([(other.dtype, other.shape, other.strides) for other in arrays])
        array = <cnp.ndarray>item
        rank = cnp.PyArray_NDIM(array)
        words[count] = cnp.PyArray_TYPE(array) << 8 | rank
        count += 1
        for axis in range(rank):
            words[count] = cnp.PyArray_DIM(array, axis)
            words[count + 1] = cnp.PyArray_STRIDE(array, axis)
            count += 2
    return PyBytes_FromStringAndSize(<char*>words, count * sizeof(intptr_t))


cpdef layout_of(array):
    cdef Py_ssize_t size
    layout = dense_layout(array.shape)
    size = array.itemsize
    strides = tuple([<Py_ssize_t>stride // size for stride in array.strides])
    return layout if strides == layout[1] else Layout(layout[0], strides)


@cython.final
cdef class Launch:
    """A graph's executor, and the parameters that fit it to one set of shapes."""

    cdef object executor
    cdef dict ready
    cdef tuple parameters

    def __init__(self, executor, tuple parameters):
        self.executor = executor
        self.ready = executor.ready
        self.parameters = parameters

    cdef list run(self, list arrays):
        whole_run = self.ready.get(self.parameters)
        if type(whole_run) is WholeRun:
            return (<WholeRun>whole_run).run(arrays)
        return self.executor.call(arrays, self.parameters) if whole_run is None else whole_run(arrays)


cdef class Launcher:
    """Runs ops by `launches`, which a subclass fills in `prepare`. The graphs of a device share an arena and `lock`."""

    cdef readonly dict launches
    cdef readonly object lock
    cdef object acquire, release
    cdef public long long hits

    def __init__(self):
        self.launches = {}
        self.lock = threading.RLock()
        self.acquire, self.release = self.lock.acquire, self.lock.release

    cpdef list run(self, primitive, tuple attributes, device, list arrays, bint in_place=False):
        key = (primitive, attributes, device, in_place, signature(arrays))
        self.acquire()
        try:
            launch = self.launches.get(key)
            if launch is None:
                launch = self.prepare(key, arrays)
            else:
                self.hits += 1
            return (<Launch?>launch).run(arrays)
        finally:
            self.release()


@cython.final
cdef class HostView:
    """One view of NumPy arrays of one layout, in bytes."""

    cdef tuple shape
    cdef bytes geometry  # the sizes, then the strides
    cdef intptr_t offset

    def __init__(self, layout, Py_ssize_t itemsize):
        cdef intptr_t[128] words  # twice NumPy's greatest rank
        cdef int axis, rank = len(layout.shape)
        if rank > 64:
            raise ValueError(f"an array cannot have {rank} axes")
        self.shape = layout.shape
        for axis in range(rank):
            words[axis], words[rank + axis] = layout.shape[axis], layout.strides[axis] * itemsize
        self.geometry = PyBytes_FromStringAndSize(<char*>words, 2 * rank * sizeof(intptr_t))
        self.offset = 0 if 0 in layout.shape else layout.offset * itemsize

    cpdef cnp.ndarray of(self, cnp.ndarray array):
        cdef cnp.npy_intp* words = <cnp.npy_intp*><char*>self.geometry
        cdef int rank = len(self.shape), flags = cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE
        cdef cnp.PyArray_Descr* dtype = cnp.PyArray_DESCR(array)
        Py_INCREF(<object>dtype)
        cdef cnp.ndarray view = PyArray_NewFromDescr(
            <PyTypeObject*>cnp.ndarray, dtype, rank, words, words + rank, cnp.PyArray_BYTES(array) + self.offset,
            flags, NULL
        )
        cnp.set_array_base(view, array)
        return view


@cython.final
cdef class HostDispatch:
    """Applies a primitive to values on the host. What is not a plain kernel or view goes to `general`."""

    cdef Launcher launcher
    cdef object cpu, general, has_kernel
    cdef dict views, kernel_types

    def __init__(self, Launcher launcher, cpu, general, has_kernel):
        self.launcher = launcher
        self.cpu = cpu
        self.general = general
        self.has_kernel = has_kernel
        self.views = {}
        self.kernel_types = {}

    def apply(self, primitive, tuple operands, tuple attributes):
        cdef Value operand
        cdef list arrays = []
        cdef bint constant = True
        for operand in operands:
            array = operand.array
            if not cnp.PyArray_Check(array):
                if not is_numpy_scalar(array):
                    return self.general(primitive, operands, attributes)
                array = PyArray_FromScalar(array, NULL)
            arrays.append(array)
            constant = constant and operand.constant
        if PyObject_TypeCheck(primitive, <PyTypeObject*>view_type):
            return self.view(primitive, operands, attributes, arrays)
        has_kernel = self.kernel_types.get(type(primitive))
        if has_kernel is None:
            has_kernel = self.kernel_types[type(primitive)] = self.has_kernel(primitive)
        if not has_kernel:
            return self.general(primitive, operands, attributes)
        results = self.launcher.run(primitive, attributes, self.cpu, arrays)
        return tuple([_holding(result, constant) for result in results])

    cdef tuple view(self, primitive, tuple operands, tuple attributes, list arrays):
        key = (primitive, attributes, signature(arrays))
        found = self.views.get(key)
        if found is None:
            layout = primitive.layout(layout_of(arrays[0]), *attributes)
            if layout is None:
                return self.general(primitive, operands, attributes)
            if len(self.views) >= MAX_VIEWS:
                self.views.clear()
            found = self.views[key] = HostView(layout, arrays[0].itemsize)
        cdef Value operand = operands[0]
        cdef Value result = new_value((<HostView>found).shape, operand.dtype, (<HostView>found).of(arrays[0]), False)
        result.constant, result.borrowed = operand.constant, operand.borrowed
        return (result,)


cdef inline Value _holding(cnp.ndarray array, bint constant):
    cdef int axis
    shape = tuple([cnp.PyArray_DIM(array, axis) for axis in range(cnp.PyArray_NDIM(array))])
    return new_value(shape, <object>cnp.PyArray_DESCR(array), array, constant)


def held(array, *, bint constant=False, bint borrowed=False):
    """An eager value for a real array."""
    cdef Value value = new_value(array.shape, array.dtype, array, constant)
    value.borrowed = borrowed
    return value


def tensor_of(array, owner, *, bint constant=False, bint exposed=False):
    """An eager tensor for a real array, which others can reach if it is `exposed`."""
    layout = layout_of(array)
    cdef Value value = new_value(layout[0], array.dtype, array, constant)
    cdef Storage storage = new_storage(value, layout, owner)
    value.borrowed = storage.is_exposed = exposed
    writeable = not cnp.PyArray_Check(array) or cnp.PyArray_ISWRITEABLE(array)
    return new_handle(storage, (), layout, value.dtype, writeable)
