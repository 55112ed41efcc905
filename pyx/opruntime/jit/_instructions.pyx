# cython: auto_pickle=False
"""The frames and instructions of `jit.interpreter`, and the loop that runs them.

An instruction that returns its own frame leaves that, and one that returns another enters it.
"""

from types import CellType

cimport cython

from opruntime.jit import operations

cdef object NULL_ = object()  # an unbound variable, or the unused slot below a call's arguments
globals()["NULL"] = NULL_  # the name is C's, in this file
NO_KEYWORDS = {}


class Raised(BaseException):
    """Carries an exception that the interpreted code raises."""


@cython.final
cdef class Frame:
    def __init__(self, code, scope, list slots not None):
        self.code, self.scope, self.slots, self.stack = code, scope, slots, []

    def caller(self):
        """`lambda function, arguments, keywords`, which tracebacks, warnings and loggers take for this line."""
        return self.code.caller(self.pc - 1, self.scope)


def run_frames(interpreter, list frames not None, Py_ssize_t depth):
    """Until only `depth` frames are left. The result is what the last one returned or yielded."""
    cdef Frame frame
    cdef list instructions
    cdef tuple step
    while True:
        frame, outcome = frames[-1], None
        instructions = frame.code.instructions
        while outcome is None:
            step = instructions[frame.pc]
            frame.pc += 1
            outcome = step[0](interpreter, frame, step[1])
        if outcome is not frame:
            frames.append(outcome)
        elif len(frames) == depth + 1:
            return (<Frame?>frames.pop()).stack.pop()
        else:
            (<Frame?>frames[-2]).stack.append((<Frame?>frames.pop()).stack.pop())


def apply(interpreter, Frame frame not None, tuple argument not None):
    cdef list stack = frame.stack
    cdef Py_ssize_t start = len(stack) - <Py_ssize_t>argument[1]
    operands = stack[start:]
    del stack[start:]
    return _entered(stack, interpreter.apply(argument[0], operands, NO_KEYWORDS))


def call(interpreter, Frame frame not None, tuple argument not None):
    cdef list stack = frame.stack
    cdef Py_ssize_t start = len(stack) - <Py_ssize_t>argument[0] - 2
    cdef list operands = stack[start + 1 :]
    function, names, keywords = stack[start], argument[1], NO_KEYWORDS
    del stack[start:]
    if function is NULL_:
        function = operands.pop(0)
    elif operands[0] is NULL_:
        del operands[0]
    if names:
        keywords = dict(zip(names, operands[-len(names) :]))
        del operands[-len(names) :]
    return _entered(stack, interpreter.apply(function, operands, keywords))


cdef inline _entered(list stack, result):
    if type(result) is Frame:
        return result
    stack.append(result)


def push(interpreter, Frame frame not None, constant):
    frame.stack.append(constant)


def push_scope(interpreter, Frame frame not None, _):
    frame.stack.append(interpreter.globals_of(frame))


def pop(interpreter, Frame frame not None, _):
    del frame.stack[-1]


def copy(interpreter, Frame frame not None, depth):
    frame.stack.append(frame.stack[-depth])


def lift(interpreter, Frame frame not None, depth):
    frame.stack.append(frame.stack.pop(-depth))


def swap(interpreter, Frame frame not None, depth):
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def drop_nulls(interpreter, Frame frame not None, depth):
    items = [item for item in frame.stack[-depth:] if item is not NULL_]
    frame.stack[-depth:] = items + [None] * (3 - len(items))


def load(interpreter, Frame frame not None, slot):
    if frame.slots[slot] is NULL_:
        raise Raised(operations.unbound(frame.code.names[slot]))
    frame.stack.append(frame.slots[slot])


def take(interpreter, Frame frame not None, slot):
    frame.stack.append(frame.slots[slot])
    frame.slots[slot] = NULL_


def store(interpreter, Frame frame not None, slot):
    frame.slots[slot] = frame.stack.pop()


def make_cell(interpreter, Frame frame not None, slot):
    item = frame.slots[slot]
    frame.slots[slot] = interpreter.made(CellType() if item is NULL_ else CellType(item))


def build(interpreter, Frame frame not None, argument):
    kind, count = argument
    start = len(frame.stack) - count
    frame.stack[start:] = [interpreter.made(kind(frame.stack[start:]))]


def spread(interpreter, Frame frame not None, _):
    frame.stack += reversed(interpreter.items(frame.stack.pop()))


def jump(interpreter, Frame frame not None, argument):
    frame.pc = argument[0]


def jump_if(interpreter, Frame frame not None, argument):
    truth = interpreter.value(frame.stack.pop())
    if type(truth) is not bool:
        return interpreter.fork(frame, truth, *argument)
    if truth is argument[1]:
        frame.pc = argument[0]
    return None


def enter_loop(interpreter, Frame frame not None, _):
    interpreter.enter_loop(frame)


def begin_iteration(interpreter, Frame frame not None, is_for):
    interpreter.begin_iteration(frame, is_for)


def jump_if_exhausted(interpreter, Frame frame not None, argument):
    """The second number is how much of the stack goes with the jump."""
    if interpreter.is_same(frame.stack[-1], operations.EXHAUSTED):
        frame.pc, dropped = argument
        del frame.stack[len(frame.stack) - dropped :]


def begin_handler(interpreter, Frame frame not None, _):
    frame.stack.insert(-1, interpreter.handled)
    interpreter.handled = frame.stack[-1]


def end_handler(interpreter, Frame frame not None, _):
    interpreter.handled = interpreter.value(frame.stack.pop())


def reraise(interpreter, Frame frame not None, _):
    raise Raised(frame.stack.pop())


def return_(interpreter, Frame frame not None, _):
    return frame


def yield_(interpreter, Frame frame not None, _):
    return frame
