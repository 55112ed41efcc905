# cython: auto_pickle=False
"""Statements: work on buffers, in order, before it is fused into kernels."""

from collections import defaultdict

cimport cython

from opruntime.ir._refs cimport new_ref

from opruntime.ir.symbolic import hint, maximum, minimum


@cython.final
@cython.no_gc
cdef class Statement:
    """A whole kernel, or, if it has a `shape`, one instruction of a loop over that shape.

    In a loop `reads` and `write` have the loop's shape, while `inputs` and `outputs` keep the shapes
    that the graph gave them. A reduce or column_sum has `row_rank` leading axes of rows. A gather first reads
    its table, at index 0 of the indexed axes, whose strides are its `detail`; it may touch any element of that buffer.
    """

    def __init__(self, str op, name, list inputs not None, list outputs not None, detail, line):
        fill(self, op, name, inputs, outputs, detail, line)

    cpdef Statement loop_over(self, list reads, Ref write, list axes=None):
        """Make it a loop over `axes` of these refs: by default the longer ones, in the order of `write`'s memory."""
        cdef tuple shape = write.shape
        if axes is None and (1 in shape or write.strides != row_major_strides(shape)):
            axes = memory_order(write)
        if axes is not None:
            shape = tuple([shape[axis] for axis in axes])
            write, reads = _along(write, shape, axes), [_along(ref, shape, axes) for ref in reads]
        self.shape, self.reads, self.write = shape, reads, write
        return self


cdef inline void fill(Statement statement, str op, name, list inputs, list outputs, detail, line) noexcept:
    statement.op, statement.name, statement.detail, statement.line = op, name, detail, line
    statement.inputs, statement.reads, statement.outputs = inputs, inputs, outputs


cdef Statement new_statement(str op, name, list inputs, list outputs, detail, line):
    cdef Statement statement = Statement.__new__(Statement)
    fill(statement, op, name, inputs, outputs, detail, line)
    return statement


@cython.final
cdef class Uses:
    """The positions of the statements that read and that write each buffer, in order."""

    cdef readonly object reads, writes

    def __init__(self, list statements not None):
        cdef Statement statement
        cdef Ref ref
        cdef dict reads = {}, writes = {}
        for position, statement in enumerate(statements):
            for ref in statement.inputs:
                (<list>reads.setdefault(ref.buffer, [])).append(position)
            for ref in statement.outputs:
                (<list>writes.setdefault(ref.buffer, [])).append(position)
        self.reads, self.writes = defaultdict(list, reads), defaultdict(list, writes)


cdef Ref _along(Ref ref, tuple shape, list axes):
    return new_ref(ref.buffer, shape, tuple([ref.strides[axis] for axis in axes]), ref.offset)


cdef tuple _latest = ((), ())  # a shape and its strides. Neighbouring ops mostly share the one, and so the other


cpdef tuple row_major_strides(tuple shape):
    global _latest
    if _latest[0] is shape:
        return _latest[1]
    cdef list strides = [1] * len(shape)
    cdef Py_ssize_t axis
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    result = tuple(strides)
    _latest = shape, result
    return result


cpdef list memory_order(Ref ref):
    """The axes that are not of size 1, from the longest stride to the shortest. Broadcast axes come first."""
    cdef list lengths = [abs(each if type(each) is int else hint(each)) or float("inf") for each in ref.strides]
    return sorted([axis for axis, size in enumerate(ref.shape) if size != 1], key=lengths.__getitem__, reverse=True)


cpdef bint same_elements(Ref a, Ref b) except -1:
    """Whether two refs of one shape name the same element at every index."""
    if a.buffer is not b.buffer or a.offset != b.offset:
        return False
    for axis in range(len(a.strides)):
        if a.strides[axis] != b.strides[axis] and a.shape[axis] != 1:
            return False
    return True


cpdef bint are_disjoint(Ref a, Ref b) except -1:
    """Whether two refs into one buffer surely share no element."""
    if _lie_apart(_reach(a, None), _reach(b, None)):
        return True
    # Such as two column ranges of a matrix: they lie apart within every period of a shared long stride.
    for period in a.strides:
        if type(period) is int and period > 1 and period in b.strides:
            first, second = _reach(a, period), _reach(b, period)
            if _lies_within(first, period) and _lies_within(second, period) and _lie_apart(first, second):
                return True
    return False


cdef inline bint _is_nonnegative(size) except -1:
    return size >= 0 if type(size) is int else size.nonnegative


cdef bint _lie_apart(tuple a, tuple b) except -1:
    return _is_nonnegative(b[0] - a[1]) or _is_nonnegative(a[0] - b[1])


cdef bint _lies_within(tuple reach, period) except -1:
    return _is_nonnegative(reach[0]) and _is_nonnegative(period - reach[1])


cdef tuple _reach(Ref ref, period):
    """The first position that it touches and one past the last, modulo `period` unless that is None."""
    low = ref.offset if period is None else ref.offset % period
    high = low + 1
    for axis in range(len(ref.strides)):
        stride = ref.strides[axis]
        if period is None or stride % period != 0:
            span = (ref.shape[axis] - 1) * stride
            if _is_nonnegative(stride):
                high = high + span
            elif _is_nonnegative(-stride):
                low = low + span
            else:
                low, high = low + minimum(span, 0), high + maximum(span, 0)
    return low, high
