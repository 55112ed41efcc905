# cython: auto_pickle=False
"""The hot part of eager mode: finding a primitive's cached graph or view by its operands' layouts, and running it."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport intptr_t

from opruntime.backends.cpu._binding cimport MAX_RANK, array_over
from opruntime.tracing._tensor cimport Storage, dense_layout, new_handle, new_storage, value_in
from opruntime.kernels._lock cimport acquire, release
from opruntime.kernels._replay cimport Replayer
from opruntime.ir._values cimport new_value
from opruntime.tracing._cache_key cimport CacheKey, KeyTable, push, push_static

from opruntime.ir.layout import Layout
from opruntime.primitives.dispatch import open_tapes
from opruntime.primitives.views import IDENTITY

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_FromScalar(object scalar, cnp.PyArray_Descr* dtype)
    bint is_numpy_scalar "PyArray_CheckScalar" (object)


cdef inline int describe(
    CacheKey* key, primitive, tuple attributes, device, bint in_place, list arrays, list named
) except -1:
    cdef int axis
    key.count = 0
    push(key, <intptr_t><void*>primitive)
    push(key, <intptr_t><void*>device | in_place)
    push(key, len(attributes))
    for attribute in attributes:
        push_static(key, attribute, named)
    for array in arrays:
        if not cnp.PyArray_Check(array):
            push_static(key, (array.dtype, array.shape, array.strides), named)
            continue
        push(key, -1 - (cnp.PyArray_TYPE(<cnp.ndarray>array) << 8 | cnp.PyArray_NDIM(<cnp.ndarray>array)))
        for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>array)):
            push(key, cnp.PyArray_DIM(<cnp.ndarray>array, axis))
            push(key, cnp.PyArray_STRIDE(<cnp.ndarray>array, axis))


cpdef layout_of(array):
    """NumPy gives an empty array strides of 0, which would pass for one element that repeats, and have that read."""
    if (cnp.PyArray_Check(array) and _has_row_major_strides(array)) or 0 in array.shape:
        return dense_layout(array.shape)
    return Layout(array.shape, tuple([stride // array.itemsize for stride in array.strides]))


@cython.final
cdef class SizedGraph:
    """A graph's executor, and the parameters that fit it to one set of shapes."""

    cdef readonly object executor
    cdef Replayer replayer
    cdef tuple parameters
    cdef list shapes  # of the results, on the host

    def __init__(self, executor, tuple parameters):
        self.executor = executor
        self.replayer = executor.replayer
        self.parameters = parameters

    cpdef list run(self, list arrays):
        return self.replayer.run(self.executor, arrays, self.parameters)

    cdef tuple values(self, list arrays, bint constant):
        cdef list results = self.run(arrays)
        cdef Py_ssize_t index
        if self.shapes is None:
            self.shapes = [result.shape for result in results]
        for index in range(len(results)):
            result = results[index]
            results[index] = new_value(self.shapes[index], <object>cnp.PyArray_DESCR(result), result, constant)
        return tuple(results)


cdef class Launcher:
    """Runs ops by their launches, which a subclass makes in `prepare`.

    The graphs of a device share an arena, so one thread runs at a time. `with launcher:` takes that lock.
    An op that interrupts another, from a signal handler or a finaliser, runs in `spare`, which has its own graphs.
    """

    def __init__(self):
        self.launches = KeyTable()
        self.lock = FairLock()

    def __enter__(self):
        self.depth = 0 if acquire(self.lock) else self.depth + 1

    def __exit__(self, *error):
        if self.depth:
            self.depth -= 1
        else:
            release(self.lock)

    def forget_launches(self):
        self.launches.clear()
        self.spare = None

    def launch_for(self, primitive, tuple attributes, device, list arrays):
        return self.find(primitive, attributes, device, False, arrays)

    @cython.final
    cdef find(self, primitive, tuple attributes, device, bint in_place, list arrays):
        """The launch. With no `device`, the launch or the view that applies it on the host, if there is one."""
        cdef CacheKey key
        describe(&key, primitive, attributes, device, in_place, arrays, None)
        found = self.launches.get(&key)
        if found is not None:
            self.hits += type(found) is SizedGraph
        elif (found := self.prepare(primitive, attributes, device, in_place, arrays)) is not None:
            named = [primitive, device]
            describe(&key, primitive, attributes, device, in_place, arrays, named)
            self.launches.put(&key, named, found)
        return found

    cpdef list run(self, primitive, tuple attributes, device, list arrays, bint in_place=False):
        if not acquire(self.lock):
            if self.spare is None:
                self.spare = type(self)()
            return self.spare.run(primitive, attributes, device, arrays, in_place)
        try:
            return (<SizedGraph>self.find(primitive, attributes, device, in_place, arrays)).run(arrays)
        finally:
            release(self.lock)


@cython.final
cdef class HostView:
    """One view of NumPy arrays of one layout, in bytes."""

    cdef tuple shape
    cdef bytes geometry  # the sizes, then the strides
    cdef intptr_t offset

    def __init__(self, layout, Py_ssize_t itemsize):
        cdef intptr_t[2 * MAX_RANK] words
        cdef int axis, rank = len(layout.shape)
        if rank > MAX_RANK:
            raise ValueError(f"an array cannot have {rank} axes")
        self.shape = layout.shape
        for axis in range(rank):
            words[axis], words[rank + axis] = layout.shape[axis], layout.strides[axis] * itemsize
        self.geometry = PyBytes_FromStringAndSize(<char*>words, 2 * rank * sizeof(intptr_t))
        self.offset = 0 if 0 in layout.shape else layout.offset * itemsize

    cpdef cnp.ndarray of(self, cnp.ndarray array):
        cdef intptr_t* words = <intptr_t*><char*>self.geometry
        cdef int rank = len(self.shape), flags = cnp.PyArray_FLAGS(array) & cnp.NPY_ARRAY_WRITEABLE
        cdef char* start = cnp.PyArray_BYTES(array) + self.offset
        return array_over(array, start, array.descr, rank, words, words + rank, flags)


cdef class HostDispatch:
    """Applies plain kernels and views to values on the host. The rest goes to a subclass's `apply_general`."""

    def __init__(self, Launcher launcher):
        self.launcher = launcher

    def apply(self, primitive, tuple operands, tuple attributes):
        return self.execute(primitive, operands, attributes)

    cdef tuple execute(self, primitive, tuple operands, tuple attributes):
        cdef Value operand, result
        cdef Py_ssize_t index
        cdef list arrays = [None] * len(operands)
        cdef bint constant = True
        for index in range(len(operands)):
            operand = <Value?>operands[index]
            array = operand.array
            if not cnp.PyArray_Check(array):
                if not is_numpy_scalar(array):
                    return self.apply_general(primitive, operands, attributes)
                array = PyArray_FromScalar(array, NULL)
            arrays[index] = array
            constant = constant and operand.constant
        if not acquire(self.launcher.lock):
            return self.apply_general(primitive, operands, attributes)
        try:
            target = self.launcher.find(primitive, attributes, None, False, arrays)
            if type(target) is SizedGraph:
                return (<SizedGraph>target).values(arrays, constant)
        finally:
            release(self.launcher.lock)
        if target is None:
            return self.apply_general(primitive, operands, attributes)
        result = new_value((<HostView>target).shape, operand.dtype, (<HostView>target).of(array), constant)
        result.borrowed = operand.borrowed
        return (result,)

    def detached(self, Value value):
        if cnp.PyArray_Check(value.array):
            return value.holding(cnp.PyArray_NewCopy(value.array, cnp.NPY_CORDER))
        return value.holding(self.launcher.run(IDENTITY, (), self.device_for("copy", value), [value.array])[0])

    cdef bint overwrite(self, ThreadState thread, Handle tensor, Value value) except -1:
        """Do `write(tensor, value)`, for a value of the tensor's shape and dtype, if it is the commonest kind."""
        cdef Storage storage = tensor._storage
        cdef Value before = storage.value
        if thread.tapes or open_tapes or storage.owner is not self or storage.on_write is not None:
            return False
        if not (cnp.PyArray_Check(before.array) and cnp.PyArray_Check(value.array)):
            return False
        if before.borrowed:
            cnp.PyArray_CopyInto(value_in(tensor, thread).array, value.array)  # which heeds overlap
            value = new_value(before.shape, before.dtype, before.array, before.constant and value.constant)
            value.borrowed = True
        elif tensor._path or value.borrowed:
            return False
        storage.value = value
        return True

    def tensor_of(self, array, *, bint exposed=False, bint plain=False):
        """A tensor for a real array, which others can reach if it is `exposed`, and use as it is if `plain`."""
        return self.tensor_for(array, exposed, plain)

    cdef Handle tensor_for(self, array, bint exposed, bint plain):
        cdef bint on_host = cnp.PyArray_Check(array)
        if exposed:  # its owner could give the array itself another shape
            array = array.view()
        layout = layout_of(array)
        cdef Value value = new_value(layout[0], array.dtype, array, plain and on_host)
        cdef Storage storage = new_storage(value, layout, self)
        value.borrowed = storage.is_exposed = exposed
        storage.is_plain = plain
        return new_handle(storage, (), layout, value.dtype, not on_host or cnp.PyArray_ISWRITEABLE(array))


cdef bint _has_row_major_strides(cnp.ndarray array) noexcept:
    """NumPy's flag overlooks the strides of axes of size 1."""
    cdef Py_ssize_t expected = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in reversed(range(cnp.PyArray_NDIM(array))):
        if cnp.PyArray_STRIDE(array, axis) != expected:
            return False
        expected *= cnp.PyArray_DIM(array, axis)
    return True


def held(array, *, bint constant=False, bint borrowed=False):
    """An eager value for a real array."""
    cdef Value value = new_value(array.shape, array.dtype, array, constant)
    value.borrowed = borrowed
    return value
