"""An interpreter for Python functions, whose frames are data and whose every operation goes through `apply`.

By itself it gives the plain function's behaviour, from any point of a call on. Subclasses watch or replace operations.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opruntime.jit import operations
from opruntime.jit._instructions import NO_KEYWORDS as NO_KEYWORDS
from opruntime.jit._instructions import NULL as NULL
from opruntime.jit._instructions import Frame as Frame
from opruntime.jit._instructions import Raised as Raised
from opruntime.jit._instructions import run_frames, yield_

Function = Callable[..., Any]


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
            try:
                if error is not None and not self._unwind(depth, error):
                    raise error
            finally:
                error = None  # or its traceback would hold it
            try:
                return run_frames(self, frames, depth)
            except BaseException as raised:
                error = self.caught(raised)

    def _unwind(self, depth: int, error: BaseException) -> bool:
        """Jump to the nearest handler, if there is one."""
        while len(self.frames) > depth:
            frame = self.frames[-1]
            if handler := frame.code.handlers.get(frame.pc - 1):
                frame.pc, height, wants_position = handler
                frame.stack[height:] = [0, error] if wants_position else [error]
                del error  # its traceback may hold this call
                return True
            self.frames.pop().stack.clear()  # a traceback may hold the frame, yet a loop's generator has to be closed
            if len(self.frames) > depth:
                try:
                    self.frames[-1].caller()(operations.throw, (error,), NO_KEYWORDS)
                except BaseException:  # its traceback now has the line of the call
                    continue
        del error
        return False
