from opruntime.primitives._dispatch cimport ThreadState
from opruntime.ir._values cimport Value


cdef class Storage:
    cdef public object value, layout, origin, owner, on_write
    cdef public tuple unless_written
    cdef public bint is_exposed, is_plain
    cdef object __weakref__


cdef class Handle:
    cdef public Storage _storage
    cdef public tuple _path
    cdef public object _layout, _dtype
    cdef public bint _is_scalar, _writeable
    cdef object __weakref__


cdef Storage new_storage(Value value, layout, owner)
cdef Handle new_view(Storage storage, tuple path, layout, dtype, bint writeable)
cdef Handle new_handle(Storage storage, tuple path, layout, dtype, bint writeable)
cpdef dense_layout(tuple shape, order=*)
cdef Value owned(Value value, context)
cdef Storage storage_in(Handle tensor, context)
cdef Value value_in(Handle tensor, ThreadState thread)
