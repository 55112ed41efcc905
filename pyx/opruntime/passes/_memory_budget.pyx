# cython: auto_pickle=False
"""Keeps fusion from raising the peak of memory much above that of the statements' own order.

A statement that sinks into a later loop keeps its operands alive until then. Unchecked, `total += chunk(i)` would
become one loop at the end that needs every chunk at once.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from opruntime.ir._refs cimport ARENA, Ref
from opruntime.passes._statements cimport Statement

from opruntime.ir.symbolic import hint

GROWTH, SLACK_BYTES = 1.25, 1 << 20


cdef double arena_bytes(Buffer buffer) except -1:
    if buffer.home is not ARENA:
        return 0
    return (buffer.count if type(buffer.count) is int else hint(buffer.count)) * buffer.dtype.itemsize


@cython.final
cdef class Lifetime:
    cdef double size
    cdef Py_ssize_t birth, death  # among the statements
    cdef Py_ssize_t last_group  # that needs the buffer, or -1


cdef list _lifetimes(list statements):
    """For each statement, those of the arena's buffers that it touches."""
    cdef Statement statement
    cdef Lifetime lifetime
    cdef Ref ref
    cdef Py_ssize_t position
    cdef dict found = {}
    cdef list touched, result = []
    for position, statement in enumerate(statements):
        touched = []
        result.append(touched)
        for ref in statement.inputs + statement.outputs:
            if ref.buffer.home is ARENA:
                lifetime = found.get(ref.buffer)
                if lifetime is None:
                    lifetime = found[ref.buffer] = Lifetime.__new__(Lifetime)
                    lifetime.size, lifetime.birth = arena_bytes(ref.buffer), position
                    lifetime.death = lifetime.last_group = -1
                if lifetime.death != position:
                    lifetime.death = position
                    touched.append(lifetime)
    return result


@cython.final
cdef class MemoryBudget:
    """Follows `fuse` from the last statement to the first. Groups are numbered as it makes them, the latest first.

    The leaves of a segment tree hold how many more bytes are live in each group than in the one numbered before it.
    A range has their total and their highest running total, so a change or a peak takes logarithmic time.
    """

    def __cinit__(self, list statements):
        cdef Lifetime lifetime
        cdef Py_ssize_t position
        cdef double live = 0, peak = 0, total = 0
        self.lifetimes = _lifetimes(statements)
        for position in range(len(statements)):
            for lifetime in <list>self.lifetimes[position]:
                if lifetime.birth == position:
                    live, total = live + lifetime.size, total + lifetime.size
            peak = max(peak, live)
            for lifetime in <list>self.lifetimes[position]:
                if lifetime.death == position:
                    live -= lifetime.size
        self.limit = GROWTH * peak + SLACK_BYTES
        self.can_be_passed = total > self.limit
        self.width = 1
        while self.can_be_passed and self.width <= len(statements):
            self.width *= 2
        self.tree = <Range*>PyMem_Calloc(2 * self.width, sizeof(Range))
        if self.tree == NULL:
            raise MemoryError()

    def __dealloc__(self):
        PyMem_Free(self.tree)

    cdef bint allows(self, Py_ssize_t position, Py_ssize_t group) except -1:
        if not self.can_be_passed:
            return True
        self.count(position, group, 1)
        cdef double peak = self.peak_from(group)
        self.count(position, group, -1)
        return peak <= self.limit

    cdef int place(self, Py_ssize_t position, Py_ssize_t group) except -1:
        cdef Lifetime lifetime
        if self.can_be_passed:
            self.count(position, group, 1)
            for lifetime in <list>self.lifetimes[position]:
                if not 0 <= lifetime.last_group <= group:
                    lifetime.last_group = group

    cdef int count(self, Py_ssize_t position, Py_ssize_t group, double sign) except -1:
        """What changes if the statement runs in that group. A buffer is live in all earlier ones until it is born."""
        cdef Lifetime lifetime
        cdef Py_ssize_t last
        for lifetime in <list>self.lifetimes[position]:
            last = lifetime.last_group
            if lifetime.birth == position:
                if 0 <= last <= group:  # what only this group needs is never stored
                    self.add_from(group + (last < group), -sign * lifetime.size)
            elif not 0 <= last <= group:
                self.add_from(group, sign * lifetime.size)
                if last >= 0:
                    self.add_from(last, -sign * lifetime.size)

    cdef void add_from(self, Py_ssize_t group, double size) noexcept:
        cdef Py_ssize_t at = self.width + group
        cdef Range left, right
        self.tree[at].total += size
        self.tree[at].highest = self.tree[at].total
        while at > 1:
            at >>= 1
            left, right = self.tree[2 * at], self.tree[2 * at + 1]
            self.tree[at] = Range(left.total + right.total, max(left.highest, left.total + right.highest))

    cdef double peak_from(self, Py_ssize_t group) noexcept:
        cdef Py_ssize_t at = self.width + group
        cdef Range rest = self.tree[at]
        while at > 1:
            if not at & 1:
                rest.highest = max(rest.highest, rest.total + self.tree[at + 1].highest)
                rest.total += self.tree[at + 1].total
            at >>= 1
        return self.tree[1].total - rest.total + rest.highest
