"""What the layers share: reading their arguments, and returning the kind of array that they were given."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import numpy as np

from opruntime.errors import at_line, user_line
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape
from opruntime.ops.operands import as_operand, inexact, promoted, value_as, value_of, widened
from opruntime.primitives.dispatch import apply, same_shape, shape_error, shown, state
from opruntime.primitives.views import STOP_GRADIENT
from opruntime.tracing.eager import eager, plain
from opruntime.tracing.tensor import as_tensor, is_tensor, wrap

Array = Any  # a NumPy array, a CuPy array or a Tensor
DType = np.dtype[Any]
Arguments = ParamSpec("Arguments")


def layer(function: Callable[Arguments, Any]) -> Callable[Arguments, Array]:
    """The function's values are returned as tensors, or outside a trace as plain arrays if it was given no tensor."""

    @wraps(function)
    def called(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Array:
        result = function(*arguments, **keywords)
        keeps_tensors = state.context is not eager or any(map(is_tensor, (*arguments, *keywords.values())))

        def handed_over(item: Any) -> Array:
            if type(item) is not Value:
                return item
            return wrap(item, scalar=True) if keeps_tensors else plain(wrap(item, scalar=True))

        return tuple(map(handed_over, result)) if type(result) is tuple else handed_over(result)

    return called


def dtype_error(name: str, problem: str) -> TypeError:
    return TypeError(at_line(f"{name}: {problem}", state.line or user_line()))


def float_dtype(name: str, *arrays: Array) -> DType:
    """The dtype of a layer's result: NumPy's promotion of the arrays that are not None, made inexact."""
    dtype = inexact(promoted(*[as_tensor(array) for array in arrays if array is not None]))
    if dtype.kind == "c":
        raise dtype_error(name, f"takes real numbers, not {dtype}")
    return dtype


def working(item: Any, dtype: DType) -> Value:
    """An array or a number in the dtype in which a result of `dtype` is computed."""
    return value_as(as_operand(item), widened(dtype))


def indices_of(name: str, role: str, array: Array) -> Value:
    indices = value_of(array)
    if indices.dtype.kind not in "iu":
        raise dtype_error(name, f"{role} must hold integers, not {indices.dtype}")
    return indices


def shaped(name: str, role: str, value: Value, shape: Shape) -> Value:
    if not same_shape(value.shape, shape):
        raise shape_error(f"{name}: {role} must have shape {shown(shape)}, not {shown(value.shape)}")
    return value


def stopped(x: Value) -> Value:
    return apply(STOP_GRADIENT, (x,)) if state.tapes else x
