"""The hot part of `primitives.dispatch`: the thread's state, and the path that every primitive takes."""

import threading

import numpy as np

from libc.math cimport signbit

from opruntime._values cimport Node, Value, new_node, new_value

from opruntime.errors import user_line
from opruntime.ir.symbolic import expressions_in

cdef enum:
    MAX_LITERALS = 1024


class ThreadState(threading.local):
    context = None  # the class attribute is eager mode, which installs itself
    tapes = ()
    line = None  # in a backward pass, the line of the forward op
    autocast = None


cdef object _state = ThreadState()
state = _state


cdef object thread_state():
    return _state


cdef tuple applied(context, tuple tapes, primitive, tuple operands, tuple attributes):
    cdef tuple outputs = context.apply(primitive, operands, attributes)
    for tape in tapes:
        tape.record(primitive, operands, attributes, outputs)
    return outputs


def apply_many(primitive, tuple operands, *attributes):
    return applied(_state.context, _state.tapes, primitive, operands, attributes)


def apply(primitive, tuple operands, *attributes):
    return applied(_state.context, _state.tapes, primitive, operands, attributes)[0]


def note(primitive, tuple operands, tuple attributes, tuple outputs):
    """Tell the tapes that `outputs` are the primitive's results, without applying it."""
    for tape in _state.tapes:
        tape.record(primitive, operands, attributes, outputs)


def record_node(recorder, primitive, tuple operands, tuple attributes):
    """`Recorder.apply`."""
    cdef dict recorded = recorder.recorded
    cdef Value operand, output
    key = (primitive, operands, attributes)
    found = recorded.get(key)
    if found is not None:
        return found
    cdef Node node = new_node(primitive, operands, attributes, _state.line or user_line())
    cdef bint constant = primitive.foldable
    for operand in operands:
        constant = constant and operand.constant
    if constant and recorder.has_symbols and expressions_in(attributes):
        constant = False
    cdef list outputs = []
    for shape, dtype in primitive.infer(operands, *attributes):
        output = new_value(shape, dtype, None, constant)
        output.node = node
        outputs.append(output)
    node.outputs = tuple(outputs)
    recorder.graph.nodes.append(node)
    if primitive.mergeable:
        recorded[key] = node.outputs
    return node.outputs


cdef dict _literals = {}


cpdef Value literal(number, dtype):
    """A 0-d constant. Equal literals are one value, so that work on them merges."""
    if type(number) is float and number == number:
        key = (number, dtype, <bint>signbit(<double>number))
    elif type(number) is int:
        key = (number, dtype)
    else:
        key = (repr(number), type(number), dtype)  # repr tells 0.0 from -0.0, and a NaN equals itself
    found = _literals.get(key)
    if found is None:
        if len(_literals) >= MAX_LITERALS:
            _literals.clear()
        scalar = _converted(number, dtype)
        found = _literals[key] = new_value((), scalar.dtype, scalar, True)
    return found


cdef object _converted(number, dtype):
    if type(number) is float and 1e-4 < abs(<double>number) < 6e4:  # within the range of every floating dtype
        return dtype.type(number)
    with np.errstate(all="ignore"):
        return dtype.type(number)
