# cython: auto_pickle=False
"""Keeps the merging of equal work from raising the peak of memory.

A result that is used in place of its repeat stays alive until then. Unchecked, two passes over the same chunks would
keep every chunk from the first pass to the second.
"""

cimport cython

from opruntime.ir._values cimport Value

from opruntime.ir.symbolic import hint

cdef enum:
    SMALL_BYTES = 1 << 14
    MOST_BYTES = 1 << 22  # of the other results that are kept for a repeat at the same time


@cython.final
cdef class Reuses:
    """Time is counted in the serials of values."""

    def __cinit__(self):
        self.kept = {}

    cdef bint admit(self, Node earlier, long long now, bint counts_own=False) except -1:
        """Whether the outputs of `earlier` may stand in for a repeat of it. If so, they count as kept until now.

        One result of any size may be kept, unless it `counts_own` bytes too.
        """
        cdef Value out = earlier.outputs[0]
        cdef double size, others = 0
        if not earlier.primitive.takes_memory:
            if earlier.operands[0] in self.kept:
                size = self.kept.pop(earlier.operands[0])[1]
                self.kept.pop(out, None)
                self.kept[out] = now, size
            return True
        size = 0 if out.constant else sum([_bytes(x) for x in earlier.outputs])
        if size < SMALL_BYTES:
            return True
        if counts_own and size > MOST_BYTES:
            return False
        replaced = (out, *earlier.operands)  # of a repeated formula, only the end is kept
        since = self.kept.get(out, (out.serial,))[0]
        for value, (until, other_size) in reversed(self.kept.items()):
            if until < since:
                break
            others += 0 if value in replaced else other_size
            if others > MOST_BYTES:
                return False
        for value in replaced:
            self.kept.pop(value, None)
        self.kept[out] = now, size
        return True


cdef double _bytes(Value value) except -1:
    cdef double size = value.dtype.itemsize
    for length in value.shape:
        size *= length if type(length) is int else hint(length)
    return size
