# cython: auto_pickle=False, boundscheck=False, wraparound=False, cdivision=True
"""The steps that read what a call reads, check it against a trace's assumptions, and build what the call leaves.

A script runs over a list of registers. A step reads register `source`, may fill register `target`,
and returns whether the call still fits. Whoever writes a script checks a register's type before a step that
relies on it.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_GetItemWithError, PyDict_Next, PyDict_SetItem, PyDict_Size
from cpython.list cimport PyList_GET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from libc.math cimport isnan, signbit
from libc.stdint cimport intptr_t
from libc.stdlib cimport llabs

from opruntime.backends.cpu._binding cimport MAX_RANK, array_over
from opruntime.backends.cuda._cupy_fields cimport ArrayFields, fields_agree, fields_of
from opruntime.tracing._tensor cimport Handle
from opruntime.ir._values cimport Value

from opruntime.primitives._dispatch import open_tapes, tapes_abroad

cnp.import_array()

cdef extern from "Python.h":
    PyObject* PyCell_GET(object cell)
    PyObject* PyFunction_GET_CODE(object function)
    PyObject* PyFunction_GET_GLOBALS(object function)
    PyObject* PyFunction_GET_CLOSURE(object function)
    PyObject* _PyType_Lookup(PyTypeObject* kind, object name)
    object PyObject_GenericGetDict(object item, void* context)
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    void* PyObject_GenericGetAttr
    void* PyObject_GenericSetAttr
    ctypedef struct PyWrapperDescrObject:
        void* d_wrapped
    PyObject* PyTuple_GET_ITEM(object items, Py_ssize_t index)
    tuple PyTuple_New(Py_ssize_t count)
    void PyTuple_SET_ITEM(object items, Py_ssize_t index, PyObject* stolen)
    PyObject* Py_NewRef(object item)
    bint PyFunction_Check(object item)
    bint PyDict_Check(object item)
    bint PyList_Check(object item)
    bint PyTuple_Check(object item)
    Py_ssize_t PySequence_Fast_GET_SIZE(object items)
    PyObject** PySequence_Fast_ITEMS(object items)

cdef extern from "numpy/arrayobject.h":
    object PyArray_ToScalar(void* data, cnp.ndarray array)

cdef enum:
    MOST_DIRECT_OPERANDS = 8
    LARGEST_SEARCHED_DICT = 1024

cdef object absent = object()
ABSENT = absent  # what a read finds where there is nothing


def lookup(kind, name):
    """What the first class in the method resolution order that has `name` holds there."""
    if not (isinstance(kind, type) and isinstance(name, str)):
        raise TypeError("lookup takes a class and a name")
    cdef PyObject* found = _PyType_Lookup(<PyTypeObject*>kind, name)
    return absent if found == NULL else <object>found


def dict_of(item):
    """An object's own attributes, whatever its class does to `__dict__`."""
    return PyObject_GenericGetDict(item, NULL)


def is_generic_access(method):
    """Whether a `__getattribute__`, `__setattr__` or `__delattr__` does just what `object`'s does."""
    if type(method) is not type(object.__setattr__):
        return False
    cdef void* function = (<PyWrapperDescrObject*>method).d_wrapped
    return function == <void*>PyObject_GenericGetAttr or function == <void*>PyObject_GenericSetAttr


def item_of(container, key):
    """The item that the built-in container itself holds, whatever a subclass of dict would add."""
    return _item_of(container, key)


cdef inline object _item_of(container, key):
    cdef PyObject* found
    cdef Py_ssize_t index
    if PyDict_Check(container):
        found = PyDict_GetItemWithError(container, key)
        return absent if found == NULL else <object>found
    if PyTuple_Check(container) or PyList_Check(container):
        if not -PySequence_Fast_GET_SIZE(container) <= key < PySequence_Fast_GET_SIZE(container):
            return absent
        index = key
        index += PySequence_Fast_GET_SIZE(container) if index < 0 else 0
        return <object>PySequence_Fast_ITEMS(container)[index]
    try:
        return container[key]
    except LookupError:
        return absent


cdef class Step:
    cdef int run(self, list registers) except -1:
        raise NotImplementedError


@cython.final
cdef class Script:
    def __cinit__(self, steps):
        self.steps = tuple([<Step?>step for step in steps])

    cpdef Py_ssize_t run(self, list registers) except -2:
        """The index of the first step that does not fit, or -1."""
        cdef Py_ssize_t index
        for index in range(len(self.steps)):
            if not (<Step>PyTuple_GET_ITEM(self.steps, index)).run(registers):
                return index
        return -1


cpdef bint is_equal(object a, object b) except -1:
    """Whether no program could tell two immutable values apart, as it can 1 from 1.0 and 0.0 from -0.0."""
    cdef double x, y
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is float:
        x, y = a, b
        return (x == y or (isnan(x) and isnan(y))) and bool(signbit(x)) == bool(signbit(y))
    if type(a) is complex:
        return is_equal(a.real, b.real) and is_equal(a.imag, b.imag)
    if type(a) is tuple or type(a) is frozenset:  # equal sets may differ in their order too
        return len(a) == len(b) and all(map(is_equal, a, b))
    if isinstance(a, cnp.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()  # a time's unit is in its dtype
    if type(a) is range or type(a) is slice:
        return is_equal((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if cnp.PyArray_DescrCheck(a):
        return a == b and a.isalignedstruct == b.isalignedstruct and a.metadata is None and b.metadata is None
    return a == b


cdef class Keyed(Step):
    cdef object key

    def __init__(self, Py_ssize_t source, key, Py_ssize_t target=0):
        self.source, self.key, self.target = source, key, target


cdef class Read(Keyed):
    """Fits if it finds something, or with `finds` false, if it finds nothing."""

    cdef bint finds

    def __init__(self, Py_ssize_t source, key, Py_ssize_t target, bint finds=True):
        self.source, self.key, self.target, self.finds = source, key, target, finds

    cdef inline int keep(self, list registers, PyObject* found) noexcept:
        if found == NULL or found == <PyObject*>absent:
            return not self.finds
        put(registers, self.target, <object>found)
        return self.finds


@cython.final
cdef class ReadItem(Read):
    """A name in a dict tends to stay at its position, where it is found in a third of the time that hashing takes."""

    cdef Py_ssize_t position
    cdef bint has_searched

    cdef int run(self, list registers) except -1:
        cdef PyObject* key
        cdef PyObject* value
        cdef Py_ssize_t position = self.position
        container = registers[self.source]
        if not PyDict_Check(container):
            found = _item_of(container, self.key)
            return self.keep(registers, <PyObject*>found)
        if not (self.finds and PyDict_Next(container, &position, &key, &value) and key == <PyObject*>self.key):
            if not self.has_searched:
                self.search(container)
            value = PyDict_GetItemWithError(container, self.key)
        return self.keep(registers, value)

    cdef int search(self, mapping) except -1:
        cdef PyObject* key
        cdef Py_ssize_t position = 0, following = 0
        self.has_searched = True
        if type(self.key) is str and PyDict_Size(mapping) <= LARGEST_SEARCHED_DICT:
            while PyDict_Next(mapping, &following, &key, NULL):
                if type(<object>key) is str and <str>key == <str>self.key:
                    self.position, self.key = position, <object>key
                    break
                position = following
        return 0


cdef class ReadItemAt(Read):
    """The key is in register `key`."""

    cdef int run(self, list registers) except -1:
        found = _item_of(registers[self.source], registers[<Py_ssize_t>self.key])
        return self.keep(registers, <PyObject*>found)


cdef class ReadAttribute(Read):
    cdef int run(self, list registers) except -1:
        found = getattr(registers[self.source], self.key, absent)
        return self.keep(registers, <PyObject*>found)


cdef class LookUp(Read):
    """As `lookup`."""

    cdef int run(self, list registers) except -1:
        return self.keep(registers, _PyType_Lookup(<PyTypeObject*>registers[self.source], self.key))


cdef class ReadCell(Read):
    cdef int run(self, list registers) except -1:
        return self.keep(registers, PyCell_GET(registers[self.source]))


cdef class ReadClosure(Read):
    """A function's cell number `key`."""

    cdef int run(self, list registers) except -1:
        return self.keep(registers, PyTuple_GET_ITEM(<object>PyFunction_GET_CLOSURE(registers[self.source]), self.key))


cdef class ReadDict(Read):
    cdef int run(self, list registers) except -1:
        put(registers, self.target, PyObject_GenericGetDict(registers[self.source], NULL))
        return True


cdef class ReadTensor(Step):
    """Whether it is an eager tensor of the same kind as `like`. Its real array, by `array_of`, goes in `target`."""

    cdef object kind, owner, array_of
    cdef bint is_scalar

    def __init__(self, Py_ssize_t source, Handle like not None, array_of, Py_ssize_t target):
        self.source, self.target, self.array_of = source, target, array_of
        self.kind, self.owner, self.is_scalar = type(like), like._storage.owner, like._is_scalar

    cdef int run(self, list registers) except -1:
        if type(registers[self.source]) is not self.kind:
            return False
        cdef Handle tensor = <Handle>registers[self.source]
        if tensor._storage.owner is not self.owner or tensor._is_scalar != self.is_scalar:
            return False
        if open_tapes and any(map(tensor._is_tracked_by, tapes_abroad())):
            return False  # another thread's gradient has to see the ops
        if tensor._storage.is_exposed and tensor._writeable and not tensor._path:
            put(registers, self.target, (<Value>tensor._storage.value).array)
        else:
            put(registers, self.target, self.array_of(tensor))
        return True


cdef class UnpackDict(Keyed):
    """Checks that the keys are the tuple `key`, in order, and spreads the values from `target` on."""

    cdef int run(self, list registers) except -1:
        cdef Py_ssize_t position = 0, index = 0, count = len(<tuple>self.key)
        cdef PyObject* key
        cdef PyObject* value
        mapping = registers[self.source]
        if PyDict_Size(mapping) != count:
            return False
        while index < count and PyDict_Next(mapping, &position, &key, &value):
            put(registers, self.target + index, <object>value)
            if key != PyTuple_GET_ITEM(self.key, index) and not is_equal(<object>key, (<tuple>self.key)[index]):
                return False
            index += 1
        return index == count


cdef class UnpackSequence(Keyed):
    """Checks that the length is `key`, and spreads the items from `target` on."""

    cdef int run(self, list registers) except -1:
        cdef Py_ssize_t index, count = self.key
        items = registers[self.source]
        if not (PyTuple_Check(items) or PyList_Check(items)):
            items = tuple(items)
        if PySequence_Fast_GET_SIZE(items) != count:
            return False
        for index in range(count):
            put(registers, self.target + index, <object>PySequence_Fast_ITEMS(items)[index])
        return True


cdef class HasType(Keyed):
    cdef int run(self, list registers) except -1:
        return type(registers[self.source]) is self.key


cdef class Is(Keyed):
    cdef int run(self, list registers) except -1:
        return registers[self.source] is self.key


cdef class IsNot(Keyed):
    cdef int run(self, list registers) except -1:
        return registers[self.source] is not self.key


cdef class Equals(Keyed):
    cdef int run(self, list registers) except -1:
        return is_equal(registers[self.source], self.key)


cdef class SameAs(Keyed):
    """Whether register `key` holds the same object."""

    cdef int run(self, list registers) except -1:
        return registers[self.source] is registers[<Py_ssize_t>self.key]


cdef class HasCode(Step):
    """Whether it is a function like `like` but for its closure and defaults, as a lambda made anew is."""

    cdef object code, scope

    def __init__(self, Py_ssize_t source, like):
        self.source, self.code, self.scope = source, like.__code__, like.__globals__

    cdef int run(self, list registers) except -1:
        function = registers[self.source]
        return (
            PyFunction_Check(function)
            and PyFunction_GET_CODE(function) == <PyObject*>self.code
            and PyFunction_GET_GLOBALS(function) == <PyObject*>self.scope
        )


cdef class Gather(Step):
    """A tuple of the registers `operands`."""

    cdef tuple operands

    def __init__(self, operands, Py_ssize_t target):
        self.operands, self.target = tuple(operands), target

    cdef int run(self, list registers) except -1:
        put(registers, self.target, gathered(registers, self.operands))
        return True


cdef inline tuple gathered(list registers, tuple operands):
    cdef Py_ssize_t index
    cdef tuple items = PyTuple_New(len(operands))
    for index in range(len(operands)):
        PyTuple_SET_ITEM(items, index, Py_NewRef(registers[<Py_ssize_t>operands[index]]))
    return items


cdef class Call(Gather):
    """`function` of the registers `operands`, the last of which are the keyword arguments `names`."""

    cdef object function
    cdef tuple names
    cdef bint sets_item  # the most common store, which is several times as fast without its slot wrapper

    def __init__(self, function, operands, Py_ssize_t target, tuple names=()):
        super().__init__(operands, target)
        self.function, self.names = function, names
        self.sets_item = function is dict.__setitem__ and len(self.operands) == 3 and not names

    cdef int run(self, list registers) except -1:
        cdef PyObject* few[MOST_DIRECT_OPERANDS]
        cdef PyObject** arguments = few
        cdef Py_ssize_t index, count = len(self.operands)
        if count > MOST_DIRECT_OPERANDS:
            many = gathered(registers, self.operands)
            arguments = PySequence_Fast_ITEMS(many)
        else:
            for index in range(count):
                few[index] = PyList_GET_ITEM(registers, <Py_ssize_t>self.operands[index])
        if self.sets_item and PyDict_Check(<object>few[0]):
            return PyDict_SetItem(<object>few[0], <object>few[1], <object>few[2]) == 0
        cdef PyObject* names = <PyObject*>self.names if self.names else NULL
        put(registers, self.target, PyObject_Vectorcall(self.function, arguments, count - len(self.names), names))
        return True


cdef class ToArray(Keyed):
    """A scalar as a 0-d array of the dtype `key`."""

    cdef int run(self, list registers) except -1:
        cdef int kind = (<cnp.dtype>self.key).type_num
        cdef cnp.ndarray array = cnp.PyArray_EMPTY(0, NULL, kind, False)
        number = registers[self.source]
        if type(number) is float and kind == cnp.NPY_FLOAT:
            (<float*>cnp.PyArray_DATA(array))[0] = <float><double>number
        elif type(number) is float and kind == cnp.NPY_DOUBLE:
            (<double*>cnp.PyArray_DATA(array))[0] = number
        else:
            array[()] = number
        put(registers, self.target, array)
        return True


cdef class ToScalar(Keyed):
    """A 0-d NumPy array as a NumPy scalar."""

    cdef int run(self, list registers) except -1:
        cdef cnp.ndarray array = <cnp.ndarray?>registers[self.source]
        put(registers, self.target, PyArray_ToScalar(cnp.PyArray_DATA(array), array))
        return True


def view_of(cnp.ndarray base not None, tuple shape, tuple strides, Py_ssize_t offset, bint writeable):
    """Of a NumPy array's memory. The strides and the offset are in elements."""
    cdef intptr_t[MAX_RANK] sizes, steps
    cdef Py_ssize_t axis, itemsize = cnp.PyArray_ITEMSIZE(base)
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array cannot have {len(shape)} axes")
    for axis in range(len(shape)):
        sizes[axis], steps[axis] = shape[axis], <Py_ssize_t>strides[axis] * itemsize
    cdef char* start = <char*>cnp.PyArray_DATA(base) + offset * itemsize
    return array_over(base, start, base.descr, len(shape), sizes, steps, cnp.NPY_ARRAY_WRITEABLE if writeable else 0)


cdef class Extent(Step):
    """Notes which addresses an object takes up, for `Apart`."""

    cdef intptr_t low, high

    def __init__(self, Py_ssize_t source):
        self.source = source

    cdef int run(self, list registers) except -1:
        self.low = <intptr_t><PyObject*>registers[self.source]
        self.high = self.low + 1
        return True


cpdef enum Rule:
    FIXED  # the number is the operand
    BINDS  # it is at least 2, and goes in the operand's register
    BOUND  # it equals the operand's register
    FOLLOWS  # a stride: it steps over the whole of the operand's axis
    ANY


cdef struct Axis:
    Rule size_rule, stride_rule
    intptr_t size, stride


cdef inline int obeys(intptr_t number, Rule rule, intptr_t operand, list registers) except -1:
    if rule == FIXED:
        return number == operand
    if rule == BOUND:
        return number == <intptr_t>registers[operand]
    if rule == BINDS:
        put(registers, operand, number)
        return number >= 2
    return True


cdef class IsHostArray(Extent):
    """Whether it is an array like `like`. `axes` has (size rule, operand, stride rule, operand) for each axis."""

    cdef object kind, dtype
    cdef intptr_t itemsize
    cdef int rank, flags
    cdef Axis* axes

    def __init__(self, Py_ssize_t source, like, axes):
        cdef int index
        self.source, self.kind, self.dtype, self.itemsize = source, type(like), like.dtype, like.itemsize
        self.flags = cnp.NPY_ARRAY_ALIGNED | (cnp.NPY_ARRAY_WRITEABLE * getattr(like.flags, "writeable", True))
        self.axes = <Axis*>PyMem_Malloc((len(axes) + 1) * sizeof(Axis))
        if self.axes == NULL:
            raise MemoryError()
        self.rank = len(axes)
        for index, (size_rule, size, stride_rule, stride) in enumerate(axes):
            self.axes[index] = Axis(size_rule, stride_rule, size, stride)

    def __dealloc__(self):
        PyMem_Free(self.axes)

    cdef int run(self, list registers) except -1:
        if type(registers[self.source]) is not self.kind:
            return False
        cdef cnp.ndarray array = <cnp.ndarray>registers[self.source]
        if (
            cnp.PyArray_NDIM(array) != self.rank
            or cnp.PyArray_FLAGS(array) & (cnp.NPY_ARRAY_ALIGNED | cnp.NPY_ARRAY_WRITEABLE) != self.flags
            or (<PyObject*>cnp.PyArray_DESCR(array) != <PyObject*>self.dtype and array.descr != self.dtype)
        ):
            return False
        return self.has_layout(
            <intptr_t>cnp.PyArray_DATA(array),
            <intptr_t*>cnp.PyArray_DIMS(array),
            <intptr_t*>cnp.PyArray_STRIDES(array),
            registers,
        )

    cdef inline int has_layout(self, intptr_t address, intptr_t* sizes, intptr_t* strides, list registers) except -1:
        """Strides are in bytes here, and in elements in a register."""
        cdef int index
        cdef Axis* axis
        cdef bint empty = False
        self.low, self.high = address, address + self.itemsize
        for index in range(self.rank):
            axis = self.axes + index
            if not obeys(sizes[index], axis.size_rule, axis.size, registers):
                return False
            if axis.stride_rule == FIXED:
                if strides[index] != axis.stride:
                    return False
            elif axis.stride_rule == FOLLOWS:
                if strides[index] != llabs(strides[axis.stride]) * sizes[axis.stride]:
                    return False
            elif axis.stride_rule != ANY:
                if strides[index] % self.itemsize:
                    return False
                if not obeys(strides[index] / self.itemsize, axis.stride_rule, axis.stride, registers):
                    return False
            if strides[index] < 0:
                self.low += strides[index] * (sizes[index] - 1)
            else:
                self.high += strides[index] * (sizes[index] - 1)
            empty = empty or sizes[index] == 0
        if empty:
            self.low = self.high = 0
        return True


cdef class IsDeviceArray(IsHostArray):
    cdef int device_id
    cdef bint reads_fields

    def __init__(self, Py_ssize_t source, like, axes):
        super().__init__(source, like, axes)
        self.device_id, self.reads_fields = like.data.device_id, fields_agree(like)

    cdef int run(self, list registers) except -1:
        cdef intptr_t[MAX_RANK] sizes, strides
        cdef int index
        cdef ArrayFields* fields
        array = registers[self.source]
        if type(array) is not self.kind:
            return False
        fields = fields_of(array)
        if self.reads_fields and fields.dtype == <PyObject*>self.dtype:
            if fields.shape.end - fields.shape.begin != self.rank or fields.data.device_id != self.device_id:
                return False
            if fields.data.ptr & (self.itemsize - 1):
                return False
            return self.has_layout(fields.data.ptr, fields.shape.begin, fields.strides.begin, registers)
        if array.dtype != self.dtype:
            return False
        shape, steps, memory = array.shape, array.strides, array.data
        cdef intptr_t address = memory.ptr
        if len(shape) != self.rank or memory.device_id != self.device_id or address % self.itemsize:
            return False
        for index in range(self.rank):
            sizes[index], strides[index] = shape[index], steps[index]
        return self.has_layout(address, sizes, strides, registers)


cdef struct Member:
    PyObject* extent
    bint written


cdef class Apart(Step):
    """Whether each extent in `written` is clear of all the others, and of those in `read`."""

    cdef list extents  # keeps the members alive
    cdef Member* members

    def __init__(self, written, read):
        self.extents = [<Extent?>extent for extent in (*written, *read)]
        self.members = <Member*>PyMem_Malloc((len(self.extents) + 1) * sizeof(Member))
        if self.members == NULL:
            raise MemoryError()
        for index, extent in enumerate(self.extents):
            self.members[index] = Member(<PyObject*>extent, index < len(written))

    def __dealloc__(self):
        PyMem_Free(self.members)

    cdef int run(self, list registers) except -1:
        cdef Py_ssize_t index, place, count = len(self.extents)
        cdef intptr_t end = 0, written_end = 0, low, high
        cdef Member member
        for index in range(1, count):  # an insertion sort, as most arrays lie where they lay in the last call
            member, place = self.members[index], index
            while place and (<Extent>self.members[place - 1].extent).low > (<Extent>member.extent).low:
                self.members[place] = self.members[place - 1]
                place -= 1
            self.members[place] = member
        for index in range(count):
            member = self.members[index]
            low, high = (<Extent>member.extent).low, (<Extent>member.extent).high
            if low < (end if member.written else written_end):
                return False
            end = max(end, high)
            if member.written:
                written_end = max(written_end, high)
        return True
