"""Runs as plain Python just the part of a call that one block stands for."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from opruntime.jit import operations as ops
from opruntime.jit._dispatcher import Block, Point
from opruntime.jit.interpreter import Frame, Interpreter
from opruntime.jit.libraries import INDEXERS
from opruntime.jit.under_gradient import SPECIAL_METHODS, Function, Intercepting

_FILLED: dict[int, Function] = {id(np.empty): np.zeros, id(np.empty_like): np.zeros_like}  # as a graph fills them


class _Arrival(BaseException):
    """At the operation in `args`, which has not been done."""


class Lost(BaseException):
    """The plain call is not where the block ends, as when a built-in makes a call that the tracer had entered."""

    def __init__(self, resume: Callable[[], Any]) -> None:
        self.resume = resume  # gives the call's result


def _rest_of_call(follower: Interpreter, operation: tuple[Any, ...]) -> Any:
    plain = Interpreter()
    plain.frames, plain.handled = follower.frames, follower.handled
    try:
        plain.frames[-1].stack.append(plain.apply(*operation))
    except BaseException as error:
        return plain.resume(0, error)
    return plain.resume()


def run_plainly(point: Point, values: list[Any], block: Block, package: str) -> Any:
    """What the block's `result` should be."""
    follower = _Follower(package, block)
    follower.frames = point.frames.frames(values)
    try:
        result = follower.resume()
    except _Arrival as arrival:
        operation = arrival.args
    except Exception as error:
        if min(block.route or [0]) >= 0:
            raise
        raise Lost(partial(ops.throw, error)) from None  # past a rolled loop, it cannot tell where the block ends
    else:
        if block.successor is not None:
            raise Lost(lambda: result)
        return result
    frames, positions = follower.frames, follower.positions
    if [(frame.code, frame.pc) for frame in frames] != [(position.code, position.pc) for position in positions]:
        raise Lost(partial(_rest_of_call, follower, operation))
    held = [
        zip([*frame.slots, *frame.stack], p.has_value, strict=False) for frame, p in zip(frames, positions, strict=True)
    ]
    return *operation, [item for pairs in held for item, is_kept in pairs if is_kept]


class _Follower(Intercepting):
    """It enters the user's functions and those in which the block ends, and counts operations as the tracer did."""

    def __init__(self, package: str, block: Block) -> None:
        super().__init__(package)
        self.positions = block.successor.frames.positions if block.successor else ()
        self._route = block.route or ()

    def apply(self, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.frames[-1].operations += 1
        depth = len(self.frames)
        is_on_route = depth <= len(self._route) and tuple([f.operations for f in self.frames]) == self._route[:depth]
        if is_on_route and depth == len(self._route):
            raise _Arrival(function, operands, keywords)
        frame = self._entered(function, operands, keywords)
        if is_on_route and (frame is None or frame.code is not self.positions[depth].code):
            raise _Arrival(function, operands, keywords)
        return frame or Interpreter.apply(self, _FILLED.get(id(function), function), operands, keywords)

    def caught(self, error: BaseException) -> BaseException:
        if type(error) is _Arrival:
            raise error
        return super().caught(error)

    def _entered(self, function: Function, operands: Sequence[Any], keywords: dict[str, Any]) -> Frame | None:
        if function is ops.call_spread and type(operands[1]) in (tuple, list):
            function, operands, keywords = operands[0], operands[1], dict(operands[2] or {})
        elif function is operator.call:
            function, *operands = operands
        if function is getattr and len(operands) == 2:
            found = self._for_property(*operands)
        elif id(function) in SPECIAL_METHODS:
            found = None if id(operands[0]) in INDEXERS else self._for_operator(function, operands)
        else:
            found = self.frame_for(function, operands, keywords)
        return found if type(found) is Frame else None

    def frame_for(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if hasattr(type(function), "_call_compiled"):
            function = function._function
        elif isinstance(function, partial) and type(function).__call__ is partial.__call__:
            return self.frame_for(function.func, [*function.args, *arguments], function.keywords | keywords)
        return None if function is map else super().frame_for(function, arguments, keywords)

    def _is_followed(self, function: Any) -> bool:
        code = getattr(function, "__code__", None) if type(function) is FunctionType else None
        return super()._is_followed(function) or any(code is position.code.code for position in self.positions)
