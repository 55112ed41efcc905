"""A call between two blocks: where each of its frames is, and the values that those hold."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from opruntime.jit import costs, polyfills, resuming
from opruntime.jit._dispatcher import Point
from opruntime.jit.bytecode import Code, decoded
from opruntime.jit.interpreter import NULL, Frame, Interpreter
from opruntime.jit.lifetimes import has_lifetime
from opruntime.jit.tracer import Tracer

_MOST_INTERPRETED = 100  # operations, which take about as long as handing a frame back to CPython


class Position(NamedTuple):
    code: Code
    scope: dict[str, Any]
    pc: int
    has_value: tuple[bool, ...]  # for each variable, and then for each place on the stack


class Whereabouts(NamedTuple):
    positions: tuple[Position, ...]
    takes_tensors: bool = False  # the call was given eager tensors, so it returns those

    def key(self) -> Any:
        return self.takes_tensors, *[(code, id(scope), pc, mask) for code, scope, pc, mask in self.positions]

    def names(self) -> Iterator[str]:
        for position in self.positions:
            code, where = position.code, f"line {position.code.lines[position.pc - 1][1]}"
            names = [*code.names, *[f"a temporary on {where}"] * (len(position.has_value) - len(code.names))]
            if position.pc and position is self.positions[-1]:
                names[-1] = f"the result of the host node on {where}"
            yield from compress(names, position.has_value)

    def frames(self, values: Sequence[Any]) -> list[Frame]:
        remaining, frames = iter(values), []
        for code, scope, pc, has_value in self.positions:
            held = [next(remaining) if is_there else NULL for is_there in has_value]
            frames.append(frame := Frame(code, scope, held[: len(code.names)]))
            frame.pc, frame.stack = pc, held[len(code.names) :]
        return frames


def first_point() -> Point:
    """Its values are the function, the arguments and the keyword arguments."""
    return Point(Whereabouts((Position(decoded(polyfills.start.__code__), vars(polyfills), 0, (True,) * 3),)))


def point_after(t: Tracer, points: dict[Any, Point]) -> tuple[Point, list[Any]]:
    """Where the call is once the host has done the current operation, and its values but for that one's result."""
    positions, values = [], []
    for frame in t.frames:
        live = frame.code.live[frame.pc] | frame.code.live[frame.pc - 1]
        slots = [x if live >> slot & 1 or has_lifetime(t, x) else NULL for slot, x in enumerate(frame.slots)]
        held = [*slots, *frame.stack, *[None] * (frame is t.frames[-1])]
        positions.append(Position(frame.code, frame.scope, frame.pc, tuple([item is not NULL for item in held])))
        values += [item for item in held if item is not NULL]
    where = Whereabouts(tuple(positions), t.trace.takes_tensors)
    if where.key() not in points:
        points[where.key()] = Point(where, any(frame.pc in frame.code.handlers for frame in t.frames))
    return points[where.key()], values[:-1]


class _AtLoop(BaseException):
    """The innermost frame has come to a loop, which CPython runs many times faster."""


class _Finishing(Interpreter):
    operations = 0

    def apply(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.operations += 1
        return super().apply(function, operands, keywords)

    def begin_iteration(self, frame: Frame, is_for: bool) -> None:
        if self.operations > _MOST_INTERPRETED and self.handled is None and resuming.IS_SUPPORTED:
            raise _AtLoop

    def caught(self, error: BaseException) -> BaseException:
        if type(error) is _AtLoop:
            raise error
        return super().caught(error)

    def finish(self, error: BaseException | None) -> Any:
        while True:
            try:
                return self.resume(0, error)
            except _AtLoop:
                rest = resuming.resumed(self.frames.pop())
            finally:
                error = None  # or its traceback would hold it
            if not self.frames:
                return rest()
            try:
                self.frames[-1].stack.append(self.frames[-1].caller()(rest, (), {}))
            except BaseException as raised:
                error = raised


def finish_plainly(point: Point, values: list[Any], error: BaseException | None, is_from_call: bool) -> tuple[Any, int]:
    """The call's result by plain Python, and what interpreting cost. `error` is from the host's call, or just after."""
    interpreter = _Finishing()
    interpreter.frames = point.frames.frames(values)
    values.clear()
    if error is not None and not is_from_call:
        interpreter.frames[-1].pc += 1
    try:
        return interpreter.finish(error), interpreter.operations * costs.INTERPRETED_OPERATION
    finally:
        del error  # or its traceback would hold it
