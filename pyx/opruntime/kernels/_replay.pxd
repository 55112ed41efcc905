cimport cython
from libc.stdint cimport int64_t

from opruntime.backends._slots cimport SizeTable
from opruntime.backends.cpu._binding cimport CpuBinding


cdef class ShapeCache:
    cdef readonly tuple atoms
    cdef dict known, entries
    cdef tuple values  # of the atoms, at the last `get`
    cdef object key, latest
    cdef bint has_floats

    cpdef object get(self)
    cpdef object put(self, entry)
    cpdef void clear(self) noexcept


@cython.final
cdef class Placement:
    cdef readonly tuple results
    cdef readonly int64_t bytes
    cdef list slots, positions
    cdef SizeTable sizes
    cdef int64_t* numbers

    cdef int restore(self, bint with_bound_slots) except -1


cdef class Placements(ShapeCache):
    cdef readonly Placement current

    cpdef Placement select(self, plan)
    cdef Placement selected(self, plan)


@cython.final
cdef class Segment(ShapeCache):
    cdef readonly list nodes
    cdef readonly object host
    cdef public Py_ssize_t target
    cdef bint exchanges


@cython.final
cdef class Replayer:
    cdef readonly object plan
    cdef object binding, generation
    cdef CpuBinding cpu
    cdef Placements first_stage
    cdef ShapeCache steady_runs
    cdef list segments, parameters
    cdef dict known
    cdef bint waits, has_exchanged
    cdef object __weakref__

    cpdef list run(self, executor, list arrays, tuple parameters)
    cdef list run_on_cpu(self, executor, list arrays, Placement placement)
    cdef list run_on_gpu(self, executor, list arrays, Placement placement)
    cdef int run_segments(self, executor) except -1
