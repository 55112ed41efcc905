# cython: auto_pickle=False
"""The part of `passes.buffers` that every op goes through: where values lie, copies, and elementwise statements."""

from functools import lru_cache

from opruntime.ir._refs cimport ARENA, LITERAL, Buffer, Ref, new_buffer, new_ref
from opruntime.ir._values cimport Node, Value
from opruntime.passes._statements cimport are_disjoint, memory_order, new_statement, row_major_strides, same_elements

import numpy as np

from opruntime.ir.kernel import Home
from opruntime.ir.layout import Layout, channels_last, common_axis_order, inverse_permutation, row_major


cpdef Ref fresh(tuple shape, dtype, order=None):
    """A new array in the arena, whose axes lie in `order`, the outermost first."""
    cdef tuple strides = row_major_strides(shape) if order is None else _strides_in_order(shape, tuple(order))
    return new_ref(new_buffer(ARENA, dtype, _count(shape)), shape, strides, 0)


def fresh_image(tuple shape, dtype):
    cdef Ref ref = new_ref(new_buffer(ARENA, dtype, _count(shape)), shape, channels_last(shape).strides, 0)
    ref.buffer.format = "NHWC"
    return ref


cpdef bint is_image(Ref ref) except -1:
    """Whether it is a whole NHWC image, or some of one's channels or pixels."""
    if len(ref.shape) < 3 or ref.buffer.format != "NHWC" or ref.strides[1] != 1:
        return False
    order = [axis for axis in (0, *range(2, len(ref.shape)), 1) if ref.shape[axis] != 1]
    return 0 not in ref.strides[2:] and memory_order(ref) == order


cpdef Ref fresh_like(tuple shape, dtype, list operands):
    """Laid out as the operands are, so that one pass walks them all in memory order."""
    cdef Ref ref, result
    for ref in operands:
        if is_image(ref):  # the next kernel is likely to want NHWC again
            return fresh_image(shape, dtype)
    result = fresh(shape, dtype)
    for ref in operands:
        if len(shape) < 2 or ref.strides == result.strides:
            return result
    return fresh(shape, dtype, _common_order(shape, tuple([ref.strides for ref in operands])))


cpdef Ref stretched(Ref ref, tuple shape):
    if ref.shape is shape or ref.shape == shape:
        return ref
    if not ref.shape:
        return new_ref(ref.buffer, shape, (0,) * len(shape), ref.offset)
    cdef list strides = [0] * (len(shape) - len(ref.shape))
    for axis in range(len(ref.shape)):
        strides.append(0 if ref.shape[axis] == 1 else ref.strides[axis])
    return new_ref(ref.buffer, shape, tuple(strides), ref.offset)


cdef _count(tuple shape):
    count = 1
    for size in shape:
        count = count * size
    return count


@lru_cache(maxsize=1024)
def _strides_in_order(tuple shape, tuple order):
    return row_major(tuple([shape[axis] for axis in order])).transposed(inverse_permutation(order)).strides


@lru_cache(maxsize=1024)
def _common_order(tuple shape, tuple strides):
    return common_axis_order([Layout(shape, each) for each in strides])


cdef class Placer:
    cdef readonly list statements
    cdef readonly dict refs, last_use
    cdef readonly dict busy_until  # the last use of any value that lies in the buffer
    cdef readonly dict views  # the values that lie in it and may still be used
    cdef public Py_ssize_t now
    cdef public object line

    def __init__(self, graph):
        cdef Node node
        self.statements, self.refs, self.last_use, self.busy_until, self.views = [], {}, {}, {}, {}
        for index, node in enumerate(graph.nodes):
            for operand in node.operands:
                self.last_use[operand] = index
        self.last_use.update(dict.fromkeys([*graph.outputs, *graph.writes.values()], len(graph.nodes)))

    def _bind(self, Value value not None, Ref ref not None):
        self.refs[value] = ref
        until = self.last_use.get(value, -1)
        if <Py_ssize_t>until > <Py_ssize_t>self.busy_until.get(ref.buffer, -1):
            self.busy_until[ref.buffer] = until
        (<list>self.views.setdefault(ref.buffer, [])).append(value)

    def _ref(self, Value value not None):
        return _ref(self, value)

    def _copy(self, Ref source not None, Ref target not None, Ref whole=None):
        if source.buffer is target.buffer:
            if same_elements(source, target):
                return target
            if not are_disjoint(source, target):
                source = self._copy(source, fresh_like(source.shape, source.buffer.dtype, [source]))
        statement = new_statement("copy", "copy", [source], [whole or target], None, self.line)
        self.statements.append(statement.loop_over([stretched(source, target.shape)], target))
        return target

    def _elementwise(self, Node node not None, detail=None):
        cdef Value out = node.outputs[0]
        cdef list inputs = [_ref(self, x) for x in node.operands]
        cdef list reads = inputs
        for ref in inputs:
            if (<Ref>ref).shape != out.shape:
                reads = [stretched(each, out.shape) for each in inputs]
                break
        cdef Ref result = fresh_like(out.shape, out.dtype, reads)
        statement = new_statement(node.primitive.op, node.primitive.name, inputs, [result], detail, node.line)
        self.statements.append(statement.loop_over(reads, result))
        return result


cdef Ref _ref(Placer placer, Value value):
    cdef Ref ref = placer.refs.get(value)
    if ref is None:
        array = value.array
        if array is None:
            raise ValueError(f"the value {value} belongs to another graph")
        if isinstance(array, np.generic):
            buffer = Buffer(LITERAL, value.dtype, 1, array)
        else:
            buffer = Buffer(Home.CONSTANT, value.dtype, array.size, array if array.flags.c_contiguous else array.copy())
        ref = placer.refs[value] = new_ref(buffer, value.shape, row_major_strides(value.shape), 0)
    return ref
