"""Operations on a value that is a Python number on some runs and a NumPy scalar on others, as after `s = 0.0`."""

import operator
from functools import partial
from typing import Any

import numpy as np

from opruntime.jit.interpreter import Frame
from opruntime.jit.operations import modulo, modulo_in_place
from opruntime.jit.rolling.forks import merge
from opruntime.jit.stand_ins import Either
from opruntime.jit.tracer import Tracer
from opruntime.tracing.held_numbers import value_of
from opruntime.tracing.tensor import Tensor

_CONVERT_THE_NUMBER = [
    *[getattr(operator, prefix + name) for name in ("add", "sub", "mul", "truediv") for prefix in ("", "i")],
    *[getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")],
]


def _replaced(operands: list[Any], either: Either, item: Any) -> list[Any]:
    return [item if operand is either else operand for operand in operands]


def as_scalars(t: Tracer, function: Any, operands: list[Any]) -> list[Any]:
    """Beside an array of the scalar's dtype, NumPy converts the number to that, and so does the same for both."""
    is_store = function is operator.setitem and type(operands[2]) is Either
    if not (is_store or (len(operands) == 2 and any(function is other for other in _CONVERT_THE_NUMBER))):
        return operands
    either, other = (operands[-1], operands[0]) if type(operands[-1]) is Either else operands
    is_alike = (
        type(other) is not Either and type(array := t.value(other)) is Tensor and array.dtype == either.tensor.dtype
    )
    return _replaced(operands, either, either.tensor) if is_alike else operands


def looks_at_numbers(function: Any, operands: list[Any]) -> bool:
    """The other operations only pass them on."""
    if function is operator.setitem:
        return type(operands[2]) is not Either or type(operands[0]) is Tensor
    if function is operator.call or function is operator.is_:
        return False
    is_numeric = type(function) is np.ufunc or getattr(function, "__module__", None) in ("_operator", "math", "numpy")
    return is_numeric or any(function is other for other in (abs, float, int, bool, min, max, modulo, modulo_in_place))


def call_with_both(t: Tracer, function: Any, operands: list[Any], keywords: dict[str, Any]) -> Any:
    either, frame = next(operand for operand in operands if type(operand) is Either), t.frames[-1]

    def arm(item: Any) -> None:
        result = t.call_watching(function, _replaced(operands, either, item), keywords)
        frame.stack.append(t.run(result) if type(result) is Frame else result)

    merge(t, frame, value_of(either.is_number.expr), [partial(arm, either.number), partial(arm, either.tensor)])
    return frame.stack.pop()
