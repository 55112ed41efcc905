"""An interpreter for Python functions, whose frames are data and whose every operation goes through `apply`.

By itself it gives the plain function's behaviour, from any point of a call on. Subclasses watch or replace operations.
"""

from collections.abc import Callable, Iterator, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any

from opruntime.jit import operations

if TYPE_CHECKING:
    from opruntime.jit.bytecode import Code

NULL: Any = object()  # an unbound variable, or the unused slot below a call's arguments
NO_KEYWORDS: dict[str, Any] = {}
Function = Callable[..., Any]


class Raised(BaseException):
    """Carries an exception that the interpreted code raises."""


class Frame:
    __slots__ = ("code", "entered", "operations", "pc", "scope", "slots", "stack")

    def __init__(self, code: "Code", scope: dict[str, Any], slots: list[Any]) -> None:
        self.code, self.scope, self.slots = code, scope, slots
        self.stack: list[Any] = []
        self.pc = 0  # of the next instruction
        self.entered: Any = None  # for whoever pushes it
        self.operations = 0  # for whoever counts them

    def caller(self) -> Function:
        """`lambda function, arguments, keywords`, which tracebacks, warnings and loggers take for this line."""
        return self.code.caller(self.pc - 1, self.scope)


class Generator:
    """The generator of an interpreted function. Nothing finalises it, so one with a `try` has to run to its end."""

    def __init__(self, interpreter: "Interpreter", frame: Frame) -> None:
        self._interpreter = interpreter
        self.frame: Frame | None = frame

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if (frame := self.frame) is None:
            raise StopIteration
        self._interpreter.changing(self)
        self.frame = None
        frame.stack.append(None)
        try:
            item = self._interpreter.run(frame)
        except StopIteration as error:
            raise RuntimeError("generator raised StopIteration") from error
        if frame.code.instructions[frame.pc - 1][0] is not yield_:
            raise StopIteration(item)
        self.frame = frame
        return item

    def close(self) -> None:
        self.frame = None


class Interpreter:
    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.handled: Any = None  # the exception whose `except` block is running

    def apply(self, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """The result of an operation or a call, or else a `Frame` that will return it."""
        if self.handled is None:
            return self.frames[-1].caller()(function, operands, keywords)
        traceback = self.handled.__traceback__
        try:
            raise self.handled
        except BaseException as handled:  # the callee may ask for it, or chain to it
            handled.__traceback__ = traceback
            return self.frames[-1].caller()(function, operands, keywords)

    def globals_of(self, frame: Frame) -> Any:
        return frame.scope

    def made(self, item: Any) -> Any:
        """Told of each new list and cell."""
        return item

    def changing(self, item: Any) -> None:
        """Told before a generator goes on."""

    def enter_loop(self, frame: Frame) -> None:
        """Told before a loop's first `begin_iteration`."""

    def begin_iteration(self, frame: Frame, is_for: bool) -> None:
        """Told at the head of a loop. A `for` has yet to ask its iterator, which is on top of the stack."""

    def fork(self, frame: Frame, truth: Any, target: int, is_jump: bool) -> Frame | None:
        """A conditional jump on something that `value` has not made a bool."""
        raise NotImplementedError

    def value(self, item: Any) -> Any:
        """An operation's result as something to branch on."""
        return item

    def items(self, result: Any) -> Sequence[Any]:
        """The items of an operation's result, which is a tuple."""
        return result

    def is_same(self, a: Any, b: Any) -> bool:
        return a is b

    def caught(self, error: BaseException) -> BaseException:
        """What the interpreted code sees of an exception from one of its instructions."""
        return error.args[0] if type(error) is Raised else error

    def run(self, frame: Frame) -> Any:
        """What the frame returns or yields."""
        self.frames.append(frame)
        return self.resume(len(self.frames) - 1)

    def resume(self, depth: int = 0, error: BaseException | None = None) -> Any:
        """Go on, perhaps by raising `error`, until only `depth` frames are left."""
        frames = self.frames
        while True:
            if error is not None and not self._unwind(depth, error):
                try:
                    raise error
                finally:
                    del error  # or its traceback would hold it
            error = None
            try:
                while True:
                    frame = frames[-1]
                    instructions = frame.code.instructions
                    outcome = None
                    while outcome is None:
                        instruction, argument = instructions[frame.pc]
                        frame.pc += 1
                        outcome = instruction(self, frame, argument)
                    if outcome is not frame:
                        frames.append(outcome)
                    elif len(frames) == depth + 1:
                        return frames.pop().stack.pop()
                    else:
                        frames[-2].stack.append(frames.pop().stack.pop())
                    del outcome
            except BaseException as raised:
                error = self.caught(raised)

    def _unwind(self, depth: int, error: BaseException) -> bool:
        """Jump to the nearest handler, if there is one."""
        while len(self.frames) > depth:
            frame = self.frames[-1]
            if handler := frame.code.handlers.get(frame.pc - 1):
                frame.pc, height, wants_position = handler
                frame.stack[height:] = [0, error] if wants_position else [error]
                return True
            self.frames.pop().stack.clear()  # a traceback may hold the frame, yet a loop's generator has to be closed
            if len(self.frames) > depth:
                try:
                    self.frames[-1].caller()(operations.throw, (error,), NO_KEYWORDS)
                except BaseException:  # its traceback now has the line of the call
                    continue
        return False


# The instructions. One that returns its own frame leaves that, and one that returns another enters it.


def apply(interpreter: Interpreter, frame: Frame, argument: tuple[Function, int]) -> Frame | None:
    function, count = argument
    stack = frame.stack
    start = len(stack) - count
    operands = stack[start:]
    del stack[start:]
    result = interpreter.apply(function, operands, NO_KEYWORDS)
    if type(result) is Frame:
        return result
    stack.append(result)
    return None


def call(interpreter: Interpreter, frame: Frame, argument: tuple[int, tuple[str, ...]]) -> Frame | None:
    count, names = argument
    stack = frame.stack
    function, *operands = stack[-count - 2 :]
    del stack[-count - 2 :]
    if function is NULL:
        function = operands.pop(0)
    elif operands[0] is NULL:
        del operands[0]
    keywords = NO_KEYWORDS
    if names:
        keywords = dict(zip(names, operands[-len(names) :], strict=True))
        del operands[-len(names) :]
    result = interpreter.apply(function, operands, keywords)
    if type(result) is Frame:
        return result
    stack.append(result)
    return None


def push(interpreter: Interpreter, frame: Frame, constant: Any) -> None:
    frame.stack.append(constant)


def push_scope(interpreter: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.append(interpreter.globals_of(frame))


def pop(interpreter: Interpreter, frame: Frame, _: None) -> None:
    del frame.stack[-1]


def copy(interpreter: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack[-depth])


def lift(interpreter: Interpreter, frame: Frame, depth: int) -> None:
    frame.stack.append(frame.stack.pop(-depth))


def swap(interpreter: Interpreter, frame: Frame, depth: int) -> None:
    stack = frame.stack
    stack[-1], stack[-depth] = stack[-depth], stack[-1]


def drop_nulls(interpreter: Interpreter, frame: Frame, depth: int) -> None:
    items = [item for item in frame.stack[-depth:] if item is not NULL]
    frame.stack[-depth:] = items + [None] * (3 - len(items))


def load(interpreter: Interpreter, frame: Frame, slot: int) -> None:
    if frame.slots[slot] is NULL:
        raise Raised(operations.unbound(frame.code.names[slot]))
    frame.stack.append(frame.slots[slot])


def take(interpreter: Interpreter, frame: Frame, slot: int) -> None:
    frame.stack.append(frame.slots[slot])
    frame.slots[slot] = NULL


def store(interpreter: Interpreter, frame: Frame, slot: int) -> None:
    frame.slots[slot] = frame.stack.pop()


def make_cell(interpreter: Interpreter, frame: Frame, slot: int) -> None:
    item = frame.slots[slot]
    frame.slots[slot] = interpreter.made(CellType() if item is NULL else CellType(item))


def build(interpreter: Interpreter, frame: Frame, argument: tuple[Function, int]) -> None:
    kind, count = argument
    start = len(frame.stack) - count
    frame.stack[start:] = [interpreter.made(kind(frame.stack[start:]))]


def spread(interpreter: Interpreter, frame: Frame, _: None) -> None:
    frame.stack += reversed(interpreter.items(frame.stack.pop()))


def jump(interpreter: Interpreter, frame: Frame, argument: tuple[int]) -> None:
    frame.pc = argument[0]


def jump_if(interpreter: Interpreter, frame: Frame, argument: tuple[int, bool]) -> Frame | None:
    truth = interpreter.value(frame.stack.pop())
    if type(truth) is not bool:
        return interpreter.fork(frame, truth, *argument)
    if truth is argument[1]:
        frame.pc = argument[0]
    return None


def enter_loop(interpreter: Interpreter, frame: Frame, _: None) -> None:
    interpreter.enter_loop(frame)


def begin_iteration(interpreter: Interpreter, frame: Frame, is_for: bool) -> None:
    interpreter.begin_iteration(frame, is_for)


def jump_if_exhausted(interpreter: Interpreter, frame: Frame, argument: tuple[int, int]) -> None:
    """The second number is how much of the stack goes with the jump."""
    if interpreter.is_same(frame.stack[-1], operations.EXHAUSTED):
        frame.pc, dropped = argument
        del frame.stack[len(frame.stack) - dropped :]


def begin_handler(interpreter: Interpreter, frame: Frame, _: None) -> None:
    frame.stack.insert(-1, interpreter.handled)
    interpreter.handled = frame.stack[-1]


def end_handler(interpreter: Interpreter, frame: Frame, _: None) -> None:
    interpreter.handled = interpreter.value(frame.stack.pop())


def reraise(interpreter: Interpreter, frame: Frame, _: None) -> None:
    raise Raised(frame.stack.pop())


def return_(interpreter: Interpreter, frame: Frame, _: None) -> Frame:
    return frame


def yield_(interpreter: Interpreter, frame: Frame, _: None) -> Frame:
    return frame
