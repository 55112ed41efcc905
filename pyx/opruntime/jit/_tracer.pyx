# cython: auto_pickle=False
"""The part of `jit.tracer` that every operation goes through."""

import builtins
import operator
from functools import partial
from operator import getitem, setitem
from types import BuiltinFunctionType

import numpy as np

cimport cython

from opruntime.jit._instructions cimport Frame
from opruntime.jit._places cimport Place, Registers
from opruntime.primitives._dispatch cimport ThreadState, current
from opruntime.tracing._tensor cimport Handle

from opruntime.jit import polyfills
from opruntime.jit._instructions import NO_KEYWORDS
from opruntime.jit._steps import ABSENT
from opruntime.jit.packages import is_users
from opruntime.jit.places import RunPlainly, Stop
from opruntime.jit.stand_ins import WRAPPERS
from opruntime.passes.early_checks import movable_with
from opruntime.primitives.elementwise import CHECK_INDEX
from opruntime.primitives.host import Opaque
from opruntime.tracing.following import Follower
from opruntime.tracing.scalars import Symbolic

cdef extern from "Python.h":
    int Py_GetRecursionLimit()
    int Py_EnterRecursiveCall(const char* where) except *
    void Py_LeaveRecursiveCall()

cdef enum:
    MOST_IDLE_OPERATIONS = 150_000  # beyond those that come with array work; so many take a fifth of a second to trace
    OPERATIONS_FOR_EACH_NODE = 100
    SCALAR_CALL = 60  # nanoseconds in NumPy, for few elements
    INDEXING = 120
    OPERATOR = 450
    FUNCTION = 700

HANDLERS = {}  # by the id of a function; each takes the tracer, then the function's arguments
PLAIN = frozenset({bool, int, float, complex, str, bytes, range, np.finfo, np.iinfo})
PLAIN |= {type(None), type(...), type(NotImplemented)}
cdef tuple NUMPY_PLAIN = (np.number, np.bool_, np.dtype)
cdef frozenset wrappers = frozenset(WRAPPERS)


cdef inline _id(item):
    return <size_t><void*>item


cpdef bint is_plain(item) except -1:
    """Whether it is immutable, or a container that the block made, and holds no stand-in."""
    kind = type(item)
    if kind in <frozenset>PLAIN or kind is type:
        return True
    if kind is slice:
        return _are_plain((item.start, item.stop, item.step))
    if kind is dict or kind is tuple or kind is list or kind is set or kind is frozenset:
        return _are_plain(item.items() if kind is dict else item)
    return issubclass(kind, NUMPY_PLAIN)


cdef bint _are_plain(items) except -1:
    Py_EnterRecursiveCall(" in a container that holds itself")
    try:
        for item in items:
            if not is_plain(item):
                return False
        return True
    finally:
        Py_LeaveRecursiveCall()


def real_type(item):
    """For what `Tracer.value` has given."""
    return type((<Place>item).value if type(item) is Place else item)


def _delays_writes(node):
    if node.primitive is CHECK_INDEX:
        return not movable_with(node, operator.attrgetter("node"))
    return isinstance(node.primitive, Opaque)


cdef class Operations:
    cdef readonly object trace, package
    cdef readonly Registers script
    cdef public list frames
    cdef readonly bint is_single  # the block has to be the whole call
    cdef public object stop_at
    cdef public Py_ssize_t number, operations, state_reads
    cdef public long long numpy_time  # roughly the nanoseconds of plain NumPy's calls, but for their elements
    cdef public Py_ssize_t depth  # of the operations that are running inside the current one
    cdef public Py_ssize_t nodes_before  # the current operation
    cdef public tuple operation
    cdef public bint is_undone  # the current operation has changed nothing yet, so the host can still do it
    cdef public bint runs_users_code  # the current operation does
    cdef public frozenset finalisable  # by id, what runs Python code as soon as the frames drop it
    cdef readonly dict watched  # by id, what only `call_watching` can use as it is

    def __init__(self, trace, package, bint is_single, stop_at):
        self.trace, self.script, self.package = trace, trace.script, package
        self.is_single, self.stop_at, self.is_undone, self.finalisable = is_single, stop_at, True, frozenset()
        self.frames, self.watched, self.operation = [], {}, (None, (), NO_KEYWORDS)

    def close(self):
        self.frames, self.watched, self.operation = [], {}, (None, (), NO_KEYWORDS)

    @property
    def may_stop(self):
        """Whether leaving the current operation to the host costs only a block, and none of the step's replay."""
        return not (self.depth or self.is_single)

    @property
    def idle_operations(self):
        return self.operations - OPERATIONS_FOR_EACH_NODE * len(self.trace.graph.nodes)

    def apply(self, function, operands, dict keywords not None):
        cdef Py_ssize_t nodes = len(self.trace.graph.nodes)
        cdef bint follows_finaliser = self.finalisable and not self.depth and _has_dropped(self, function, operands)
        self.operations += 1
        if self.operations > MOST_IDLE_OPERATIONS + OPERATIONS_FOR_EACH_NODE * nodes:
            raise RunPlainly("a long loop with little array work")
        if not self.depth:
            self.number += 1
            (<Frame?>self.frames[-1]).operations += 1
            self.operation, self.nodes_before = (function, operands, keywords), nodes
            self.is_undone, self.runs_users_code = True, False
            if self.stop_at is not None and self.number == self.stop_at:
                raise Stop
        if self.watched and _may_concern_watched(self, function, operands):
            result = self.call_watching(function, operands, keywords)
        else:
            result = _call(self, function, operands, keywords)
        self.is_undone = False
        if type(result) is Frame:
            (<Frame>result).entered = self.number, len(self.trace.graph.nodes)
            if len(self.frames) > Py_GetRecursionLimit():
                raise RunPlainly("a recursion past Python's limit")
        elif follows_finaliser:
            raise Stop("a finaliser that has to run first")
        return result

    def call(self, function, arguments, dict keywords not None=NO_KEYWORDS):
        return _call(self, function, arguments, keywords)

    def value(self, item):
        return _value(self, item)

    def globals_of(self, Frame frame not None):
        return self.script.constant(frame.scope, "globals()")

    def is_users(self, Frame frame not None):
        return _is_users(self, frame)

    def line(self):
        return _line(self)

    def natively(self, function, arguments, dict keywords not None=NO_KEYWORDS, *, bint is_composite=False):
        """Call something that records array work. Unless that `is_composite`, a part of it may stop the block."""
        return _natively(self, function, arguments, keywords, is_composite)


cdef bint _has_dropped(Operations t, function, operands) except -1:
    cdef list held = [function, *operands]
    for frame in t.frames:
        held += (<Frame?>frame).slots + (<Frame>frame).stack
    return not t.finalisable.issubset([_id((<Place>item).value) for item in held if type(item) is Place])


cdef bint _may_concern_watched(Operations t, function, operands) except -1:
    """A function with a handler of its own does so only through its operands. The exception is `id`."""
    if _id(function) not in <dict>HANDLERS or function is builtins.id:
        return True
    for item in operands:
        if _id(item) in t.watched or (type(item) is Place and _id((<Place>item).shown) in t.watched):
            return True
    return False


cdef _call(Operations t, function, arguments, dict keywords):
    function = _value(t, function)
    handler = (<dict>HANDLERS).get(_id(function))
    if handler is None:
        return t.call_unhandled(function, arguments, keywords)
    return handler(t, *arguments, **keywords) if keywords else handler(t, *arguments)


cdef _value(Operations t, item):
    if type(item) is not Place:
        if t.watched and _id(item) in t.watched:
            t.before_use(item)
        return _value(t, item.target) if type(item) in wrappers else item
    cdef Place place = item
    if place.shown is ABSENT:
        place.shown = t.show(place)
        t.script.shown.append(place)
    if t.watched and _id(place.shown) in t.watched:
        t.before_use(place.shown)
    kind = type(place.shown)
    t.state_reads += kind is int or kind is float or kind is Symbolic or isinstance(place.shown, Handle)
    return place.shown


cdef bint _is_users(Operations t, Frame frame) except -1:
    if frame.is_users is None:
        frame.is_users = is_users(frame.code.code.co_filename, frame.scope, t.package)
    return frame.is_users


cdef _line(Operations t):
    cdef Frame frame
    for frame in reversed(t.frames):
        if _is_users(t, frame):
            return frame.code.lines[frame.pc - 1]
    for frame in reversed(t.frames):
        if frame.scope is not polyfills.__dict__:
            return frame.code.lines[frame.pc - 1]
    return "", 0


cdef _natively(Operations t, function, arguments, dict keywords, bint is_composite):
    cdef ThreadState thread = current()
    cdef bint may_stop = not (t.depth or t.is_single)
    trace = t.trace
    nodes = len(trace.graph.nodes) if trace.has_large_partial_write else None
    writes, outer_line, outer_may_stop = trace.writes, thread.line, trace.may_stop
    thread.line, trace.may_stop = _line(t), may_stop and not is_composite
    try:
        trace.has_operated = True
        if trace.device.name != "cpu":
            result = trace.operation_on_gpu(function, arguments, keywords, is_composite=is_composite)
        else:
            result = function(*arguments, **keywords) if keywords else function(*arguments)
        # Writes wait for the graph's last check, which here would take a copy of the array.
        if nodes is not None and trace.may_stop and any(map(_delays_writes, trace.graph.nodes[nodes:])):
            raise Stop
    finally:
        thread.line, trace.may_stop = outer_line, outer_may_stop
        t.is_undone &= writes == trace.writes
    _check_result(t, result, arguments, may_stop)
    t.numpy_time += _numpy_time(function, arguments, result)
    return result


cdef inline bint _is_array(item) noexcept:
    return isinstance(item, Handle) and not (<Handle>item)._is_scalar


cdef int _numpy_time(function, arguments, result) except -1:
    if function is getitem or function is setitem or function is getattr:
        return INDEXING
    if not (_is_array(result) or any([_is_array(item) for item in arguments])):
        return SCALAR_CALL if arguments or not isinstance(result, Handle) else FUNCTION
    is_ufunc = type(function) is partial and function.args and type(function.args[0]) is np.ufunc
    return OPERATOR if is_ufunc or type(function) is BuiltinFunctionType else FUNCTION


cdef int _check_result(Operations t, result, arguments, bint may_stop) except -1:
    if isinstance(result, Handle):
        storage = (<Handle>result)._storage
        if storage.owner is not current().context and not any([result is item for item in arguments]):
            t.made(result)  # a new view of older memory
        if type(storage) is Follower:
            t.followers.setdefault(storage, t.number)
        if may_stop and any([size.late for size in storage.unless_written]):
            raise Stop  # NumPy decides whether this reshape is a view
    elif type(result) is tuple or type(result) is list:
        for part in t.made(result):
            _check_result(t, part, arguments, may_stop)
    elif not is_plain(result):
        t.note_unusual(result)


cdef inline bint _is_real_number(item) noexcept:
    return type(item) is float or type(item) is int


@cython.final
cdef class BinaryOperator:
    """The handler of an operator. All but the commonest operands go to `otherwise`."""

    cdef object function, otherwise

    def __init__(self, function, otherwise):
        self.function, self.otherwise = function, otherwise

    def __call__(self, Operations t not None, a, b):
        a, b = _value(t, a), _value(t, b)
        if isinstance(a, Handle) and (isinstance(b, Handle) or _is_real_number(b)):
            return _natively(t, self.function, (a, b), NO_KEYWORDS, False)
        if _is_real_number(a) and isinstance(b, Handle):
            return _natively(t, self.function, (a, b), NO_KEYWORDS, False)
        if _is_real_number(a) and _is_real_number(b):
            try:
                return self.function(a, b)
            except (ArithmeticError, ValueError, TypeError) as error:
                raise t.raising(error) from None
        return self.otherwise(t, a, b)
