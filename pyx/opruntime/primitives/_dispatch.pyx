"""The hot part of `primitives.dispatch`: the thread's state, and the path that every primitive takes."""

import gc
import threading

import numpy as np

cimport cython
from libc.math cimport isnan, signbit

from opruntime.ir._reuse cimport Reuses
from opruntime.ir._values cimport Node, Value, new_node, new_value, next_serial

from opruntime.errors import too_big, trace_error, user_line
from opruntime.ir.symbolic import expressions_in

cdef enum:
    MAX_LITERALS = 1024


cdef extern from "Python.h":
    void* PyThreadState_Get()
    unsigned long long PyThreadState_GetID(void* thread)

cdef object _default_context = None
cdef object _local = threading.local()
cdef ThreadState _latest = None  # that of the thread that asked last, as a `threading.local` is slow
cdef unsigned long long _latest_thread = 0


@cython.final
cdef class ThreadState:
    def __init__(self):
        self.context = _default_context
        self.tapes = ()
        self.outer_autocasts = []


cdef ThreadState current():
    global _latest, _latest_thread
    cdef unsigned long long thread = PyThreadState_GetID(PyThreadState_Get())
    if thread != _latest_thread or _latest is None:
        own = _local.__dict__.setdefault("state", ThreadState())
        _latest, _latest_thread = own, thread
        return own
    return _latest


def set_default_context(context):
    """The context that each thread starts in."""
    global _default_context
    _default_context = current().context = context


@cython.final
cdef class State:
    """Stands for the `ThreadState` of whichever thread uses it."""

    def __getattribute__(self, name):
        return getattr(current(), name)

    def __setattr__(self, name, value):
        setattr(current(), name, value)


state = State()


# These three are here because Ctrl-C can keep an `__exit__` that is written in Python from running at all.

cdef class using:
    """In the block, this thread's primitives go to `context`, and are noted on `tapes` alone."""

    cdef object context
    cdef tuple tapes

    def __init__(self, context, tuple tapes not None=()):
        self.context, self.tapes = context, tapes

    def __enter__(self):
        cdef ThreadState thread = current()
        thread.context, thread.tapes, self.context, self.tapes = self.context, self.tapes, thread.context, thread.tapes

    def __exit__(self, *error):
        using.__enter__(self)


cdef class without_collection:
    """Tracing and building make many objects that live to their end, which each collection would only scan again."""

    cdef bint was_collecting

    def __enter__(self):
        self.was_collecting = gc.isenabled()
        gc.disable()

    def __exit__(self, *error):
        if self.was_collecting:
            gc.enable()


cdef class AutocastBlock:
    """It keeps no state of its own, so it may be entered again, in itself and on any thread."""

    cdef readonly object dtype

    def __init__(self, dtype):
        self.dtype = dtype

    def __enter__(self):
        cdef ThreadState thread = current()
        thread.outer_autocasts.append(thread.autocast)
        thread.autocast = self.dtype

    def __exit__(self, *error):
        cdef ThreadState thread = current()
        thread.autocast = thread.outer_autocasts.pop()


cdef int note_on(tuple tapes, primitive, tuple operands, tuple attributes, tuple outputs) except -1:
    for tape in tapes:
        tape.record(primitive, operands, attributes, outputs)
    if _open_tapes:
        _note_abroad(primitive, operands, attributes, outputs)


cdef list _open_tapes = []
open_tapes = _open_tapes  # the eager tapes of all threads. See Note [Other threads] in autodiff/tape.py


cdef int _note_abroad(primitive, tuple operands, tuple attributes, tuple outputs) except -1:
    cdef ThreadState thread = current()
    if len(_open_tapes) == 1 and thread.tapes and _open_tapes[0] is thread.tapes[0]:
        return 0
    for tape in tapes_abroad():
        tape.record_stray(primitive, operands, attributes, outputs)


cpdef list tapes_abroad():
    """The eager tapes that other threads are recording."""
    return [tape for tape in _open_tapes[:] if tape.thread != threading.get_ident()]


cdef tuple applied(ThreadState thread, primitive, tuple operands, tuple attributes):
    cdef tuple outputs = thread.context.apply(primitive, operands, attributes)
    note_on(thread.tapes, primitive, operands, attributes, outputs)
    return outputs


def apply_many(primitive, tuple operands, *attributes):
    return applied(current(), primitive, operands, attributes)


def apply(primitive, tuple operands, *attributes):
    return applied(current(), primitive, operands, attributes)[0]


def note(primitive, tuple operands, tuple attributes, tuple outputs):
    """Tell the tapes that `outputs` are the primitive's results, without applying it."""
    note_on(current().tapes, primitive, operands, attributes, outputs)


cdef int _check_size(tuple shape, object dtype) except -1:
    """Refuse what NumPy refuses, also where fusion would never store it. The plan checks the symbolic sizes."""
    cdef double count = 1
    for size in shape:
        if type(size) is int:
            count *= <double>size
    if count >= 2.0 ** 58 and count * dtype.itemsize >= 2.0 ** 63:
        raise too_big(f"an array of shape {shape} and dtype {dtype}")


def record_node(recorder, primitive, tuple operands, tuple attributes):
    """`Recorder.apply`."""
    cdef dict recorded = recorder.recorded
    cdef Value operand, output
    key = (primitive, operands, attributes)
    found = recorded.get(key)
    if found is not None:
        earlier = (<Value>found[0]).node if found else None
        if earlier is None or (<Reuses?>recorder.reuses).admit(earlier, next_serial()):
            return found
    cdef Node node = new_node(primitive, operands, attributes, current().line or user_line())
    cdef bint constant = primitive.foldable
    for operand in operands:
        constant = constant and operand.constant
    if constant and recorder.has_symbols and expressions_in(attributes):
        constant = False
    cdef list outputs = []
    for shape, dtype in primitive.infer(operands, *attributes):
        _check_size(shape, dtype)
        output = new_value(shape, dtype, None, constant)
        output.node = node
        outputs.append(output)
    node.outputs = tuple(outputs)
    cdef list nodes = recorder.graph.nodes
    if len(nodes) >= <Py_ssize_t>recorder.most_nodes:
        raise trace_error(f"The step has more than {len(nodes):,} ops", "Use rt.while_loop, or loop outside the step.")
    nodes.append(node)
    if primitive.mergeable:
        recorded[key] = node.outputs
    return node.outputs


def elementwise_types(primitive, tuple operands, *attributes):
    """`Elementwise.infer`."""
    cdef Value operand
    cdef tuple shape = ()
    for operand in operands:
        if not shape:
            shape = operand.shape
        elif operand.shape and operand.shape is not shape and operand.shape != shape:
            shape = stretched_shape(shape, operand.shape)
    dtypes = tuple([operand.dtype for operand in operands])
    dtype = (<dict?>primitive.loops).get(dtypes)
    return [(shape, primitive.result_dtype(dtypes, *attributes) if dtype is None else dtype)]


cpdef tuple stretched_shape(tuple a, tuple b):
    """The broadcast of two shapes that `aligned` has passed."""
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple([b[i] if a[i] == 1 or (type(b[i]) is int and b[i] != 1) else a[i] for i in range(len(a))])


cdef dict _literals = {}
cdef tuple _REALS = (float, np.float32, np.float64)


cpdef Value literal(number, dtype):
    """A 0-d constant. Equal literals are one value, so that work on them merges."""
    cdef double real
    if type(number) in _REALS:
        real = number
        key = (None if isnan(real) else real, dtype, <bint>signbit(real), type(number))
    elif type(number) is int:
        key = (number, dtype)
    else:
        key = (number.tobytes() if isinstance(number, np.generic) else repr(number), type(number), dtype)
    found = _literals.get(key)
    if found is None:
        if len(_literals) >= MAX_LITERALS:
            _literals.clear()
        scalar = _converted(number, dtype)
        found = _literals[key] = new_value((), scalar.dtype, scalar, True)
    return found


cdef object _converted(number, dtype):
    if type(number) in _REALS and dtype.kind == "f" and 1e-4 < abs(<double>number) < 6e4:
        return dtype.type(number)  # it is within the range of every floating dtype
    with np.errstate(all="ignore"):
        return dtype.type(number)
