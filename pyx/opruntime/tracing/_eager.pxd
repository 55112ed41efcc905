cimport cython

from opruntime.primitives._dispatch cimport ThreadState
from opruntime.tracing._cache_key cimport KeyTable
from opruntime.tracing._tensor cimport Handle
from opruntime.kernels._lock cimport FairLock
from opruntime.ir._values cimport Value


cdef class Launcher:
    cdef KeyTable launches
    cdef FairLock lock
    cdef Py_ssize_t depth  # of `with` blocks that found the lock held by their own thread
    cdef Launcher spare
    cdef public long long hits

    @cython.final
    cdef find(self, primitive, tuple attributes, device, bint in_place, list arrays)
    cpdef list run(self, primitive, tuple attributes, device, list arrays, bint in_place=*)


cdef class HostDispatch:
    cdef Launcher launcher

    cdef tuple execute(self, primitive, tuple operands, tuple attributes)
    cdef bint overwrite(self, ThreadState thread, Handle tensor, Value value) except -1
    cdef Handle tensor_for(self, array, bint exposed, bint plain)
