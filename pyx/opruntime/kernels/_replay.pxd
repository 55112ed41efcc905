cimport cython

from opruntime.backends.cpu._binding cimport CpuBinding


@cython.final
cdef class Replayer:
    cdef readonly object plan
    cdef object binding, first_stage
    cdef CpuBinding cpu
    cdef list segments, parameters
    cdef dict routes
    cdef bint waits, has_exchanged, keeps_routes
    cdef public object before_last_walk  # called when Python is about to launch the kernels that write the inputs
    cdef object __weakref__

    cpdef list run(self, executor, list arrays, tuple parameters)
