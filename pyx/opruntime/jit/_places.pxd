cdef class Place:
    cdef public object register, value, key
    cdef public str name  # as the user would spell it
    cdef public Place parent
    cdef public bint is_argument
    cdef public bint is_typed  # whether its type is guarded
    cdef public bint is_unsteady  # whether it is expected to differ on each call
    cdef public object shown  # what the block computes with, once it has needed that


cdef class Registers:
    cdef readonly list checks, shown
    cdef readonly list blank  # the registers, with only the constants in them
    cdef dict constants
    cdef list expected  # each guard, with its place, what it expects and its line

    cpdef register(self, constant=*)
    cpdef Place constant(self, value, str name=*)
    cpdef Place child(self, Place parent, route, str name, value, bint is_item=*)
    cpdef read(self, kind, Place parent, key, str name, value, bint is_item=*)
    cpdef guard(self, step, Place place, str expected=*, line=*)
