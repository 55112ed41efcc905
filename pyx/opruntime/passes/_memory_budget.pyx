# cython: auto_pickle=False
"""Keeps fusion from raising the peak of memory much above that of the statements' own order.

A statement that sinks into a later loop keeps its operands alive until then. Unchecked, `total += chunk(i)` would
become one loop at the end that needs every chunk at once.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free

from opruntime.ir._refs cimport Ref
from opruntime.passes._statements cimport Statement
from opruntime.passes._usage cimport Usage, usage_of

GROWTH, SLACK_BYTES = 1.25, 1 << 20


@cython.final
cdef class MemoryBudget:
    """Follows `fuse` from the last statement to the first. Groups are numbered as it makes them, the latest first.

    The leaves of a segment tree hold how many more bytes are live in each group than in the one numbered before it.
    A range has their total and their highest running total, so a change or a peak takes logarithmic time.
    """

    def __cinit__(self, list statements not None, Usages usages not None):
        cdef Py_ssize_t index, position
        cdef double live = 0, peak = 0, total = 0
        self.statements, self.usages, self.width = statements, usages, 1
        while self.width <= len(statements):
            self.width *= 2
        self.tree = <Range*>PyMem_Calloc(2 * self.width, sizeof(Range))
        if self.tree == NULL:
            raise MemoryError()
        for index in range(len(usages.buffers)):  # the tree's memory first serves to find the plain order's peak
            total += usages.table[index].size
            self.tree[usages.table[index].birth].total += usages.table[index].size
            self.tree[usages.table[index].death + 1].total -= usages.table[index].size
        for position in range(len(statements) + 1):
            live += self.tree[position].total
            peak, self.tree[position].total = max(peak, live), 0
        self.limit = GROWTH * peak + SLACK_BYTES
        self.can_be_passed = total > self.limit

    def __dealloc__(self):
        PyMem_Free(self.tree)

    cdef bint allows(self, Py_ssize_t position, Py_ssize_t group) except -1:
        if not self.can_be_passed:
            return True
        self.count(position, group, 1, False)
        cdef double peak = self.peak_from(group)
        self.count(position, group, -1, False)
        return peak <= self.limit

    cdef int place(self, Py_ssize_t position, Py_ssize_t group) except -1:
        if self.can_be_passed:
            self.count(position, group, 1, True)

    cdef int count(self, Py_ssize_t position, Py_ssize_t group, double sign, bint is_final) except -1:
        """What changes if the statement runs in that group. A buffer is live in all earlier ones until it is born."""
        cdef Statement statement = self.statements[position]
        cdef Usage* usage
        cdef Py_ssize_t index, last, inputs = len(statement.inputs)
        self.visits += 1
        for index in range(inputs + len(statement.outputs)):
            ref = statement.inputs[index] if index < inputs else statement.outputs[index - inputs]
            usage = usage_of(self.usages, (<Ref>ref).buffer)
            if not usage.size or usage.visit == self.visits:
                continue
            usage.visit, last = self.visits, usage.last_group
            if usage.birth == position:
                if 0 <= last <= group:  # what only this group needs is never stored
                    self.add_from(group + (last < group), -sign * usage.size)
            elif not 0 <= last <= group:
                self.add_from(group, sign * usage.size)
                if last >= 0:
                    self.add_from(last, -sign * usage.size)
            if is_final and not 0 <= last <= group:
                usage.last_group = group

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
