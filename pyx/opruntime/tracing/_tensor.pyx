# cython: auto_pickle=False
"""The hot part of `tracing.tensor`: the fields of tensors and storages, and making and reading them."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject

from opruntime.backends.cpu._binding cimport MAX_RANK
from opruntime.primitives._dispatch cimport applied, current
from opruntime.ir._values cimport Value

from opruntime.ir.layout import inverse_permutation, row_major
from opruntime.primitives.views import shortened

cnp.import_array()

cdef enum:
    MAX_LAYOUTS = 4096
    LONGEST_PATH = 24  # or `x = x[1:]` in a loop would get slower with each iteration

cdef type tensor_type = Handle
cdef dict _layouts = {}


@cython.freelist(32)
cdef class Storage:
    """One block of memory as NumPy would have it. `origin` is the graph input that it began as, if any.

    `unless_written` lists sizes that would have made a reshape a view, had they been 1, which matters only
    after a write. `on_write` is called after each write. In eager mode, `is_exposed` says that somebody else
    has the memory's address, and `is_plain` that the user knows it as a NumPy or CuPy array, not as a tensor.
    """

    sources = ()  # the tensors in whose memory it may lie

    def __init__(self, Value value, layout, origin=None):
        self.value = value
        self.layout = layout
        self.origin = origin
        self.owner = current().context
        self.unless_written = ()


cdef class Handle:
    """The view at `_path` of a storage.

    `_layout` has the strides that NumPy would have: they decide whether a reshape is a view.
    `_is_scalar` says that it stands for a NumPy scalar, which `+=` rebinds, and not for a 0-d array.
    """


def set_tensor_type(type kind):
    global tensor_type
    tensor_type = kind


cdef Storage new_storage(Value value, layout, owner):
    cdef Storage storage = Storage.__new__(Storage)
    storage.value = value
    storage.layout = layout
    storage.owner = owner
    storage.unless_written = ()
    return storage


cdef Handle new_handle(Storage storage, tuple path, layout, dtype, bint writeable):
    cdef Handle tensor = Handle.__new__(tensor_type)
    tensor._storage = storage
    tensor._path = path
    tensor._layout = layout
    tensor._dtype = dtype
    tensor._writeable = writeable
    return tensor


cdef Handle new_view(Storage storage, tuple path, layout, dtype, bint writeable):
    if len(layout[0]) > MAX_RANK:
        raise ValueError(f"an array cannot have {len(layout[0])} axes")
    if len(path) > LONGEST_PATH and type(storage) is Storage:
        path = shortened(path, storage.layout, layout)
    return new_handle(storage, path, layout, dtype, writeable)


cdef inline Value _current(Storage storage):
    return storage.value if type(storage) is Storage else (<object>storage).value  # a subclass may compute it


def handle(Storage storage not None, tuple path=(), layout=None, *, bint writeable=True):
    """A tensor for the view of `storage` at `path`, whose layout is `layout`."""
    return new_view(storage, path, storage.layout if layout is None else layout, _current(storage).dtype, writeable)


cpdef dense_layout(tuple shape, order=None):
    """The layout without gaps whose axes lie in `order`, outermost first, or else row-major."""
    key = shape if order is None else (shape, tuple(order))
    layout = _layouts.get(key)
    if layout is None:
        if order is None:
            layout = row_major(shape)
        else:
            layout = row_major(tuple([shape[axis] for axis in order])).transposed(inverse_permutation(order))
        if len(_layouts) >= MAX_LAYOUTS:
            _layouts.clear()
        _layouts[key] = layout
    return layout


cdef Value owned(Value value, context):
    """The value as a new tensor may hold it: in memory that cannot change, and not in a corner of a larger array."""
    if value.borrowed:
        return context.detached(value)
    cdef PyObject* base = cnp.PyArray_BASE(value.array) if cnp.PyArray_Check(value.array) else NULL
    if base != NULL and cnp.PyArray_Check(<object>base):
        if cnp.PyArray_NBYTES(<cnp.ndarray>base) > 2 * cnp.PyArray_NBYTES(value.array):
            return value.holding(value.array.copy())
    return value


def wrap(Value value not None, *, bint scalar=False, order=None):
    """A tensor in new memory. A 0-d one is a NumPy scalar if `scalar`; `order` lists the axes outermost first."""
    context = current().context
    layout = dense_layout(value.shape, order)
    cdef Storage storage = new_storage(owned(value, context), layout, context)
    scalar = scalar and not value.shape
    cdef Handle tensor = new_handle(storage, (), layout, value.dtype, not scalar)
    tensor._is_scalar = scalar
    return tensor


cdef Storage storage_in(Handle tensor, context):
    return tensor._storage if tensor._storage.owner is context else context.adopt(tensor._storage)


def storage_of(Handle tensor not None):
    """The tensor's storage as the current context sees it."""
    return storage_in(tensor, current().context)


cdef Value value_in(Handle tensor, ThreadState thread):
    cdef Value value = _current(storage_in(tensor, thread.context))
    for view, attributes in tensor._path:
        value = applied(thread, view, (value,), attributes)[0]
    return value


def read(Handle tensor not None):
    return value_in(tensor, current())
