"""Layers that act on each element, or along one axis, and have no weights."""

import math
from typing import Any

import numpy as np

from opruntime import random
from opruntime.ir.graph import Value
from opruntime.nn.arguments import Array, DType, dtype_error, float_dtype, layer, stopped, working
from opruntime.ops.elementwise.special import expit
from opruntime.ops.operands import value_of
from opruntime.ops.shape_arguments import one_axis
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import shape_error
from opruntime.primitives.reductions import reduce
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, wrap, write


def _check_in_place(name: str, input: Array, dtype: DType, inplace: bool) -> None:
    if inplace and not np.can_cast(dtype, as_tensor(input).dtype, "same_kind"):
        raise dtype_error(name, f"cannot work in place on an array of {as_tensor(input).dtype}")


def _delivered(result: Value, input: Array, inplace: bool) -> Array:
    if not inplace:
        return result
    write(as_tensor(input), result)
    return input


@layer
def relu(input: Array, inplace: bool = False) -> Array:
    """`maximum(input, 0)`, with a gradient of 0 at 0."""
    x = value_of(input)
    if x.dtype.kind in "bc":
        raise dtype_error("relu", f"takes real numbers, not {x.dtype}")
    wide = x if x.dtype.kind in "iu" else working(input, x.dtype)
    return _delivered(ew.cast(ew.rectify(wide, 0), x.dtype), input, inplace)


@layer
def gelu(input: Array, approximate: str = "none") -> Array:
    """`input` times the normal distribution function of `input`. `approximate="tanh"` is the usual shortcut."""
    dtype = float_dtype("gelu", input)
    x = working(input, dtype)
    if approximate == "none":
        odd = ew.erf(ew.multiply(x, math.sqrt(0.5)))
    elif approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        odd = ew.tanh(ew.multiply(x, ew.add(ew.multiply(ew.square(x), 0.044715 * slope), slope)))
    else:
        raise shape_error(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return ew.cast(ew.multiply(x, ew.add(ew.multiply(odd, 0.5), 0.5)), dtype)


@layer
def silu(input: Array, inplace: bool = False) -> Array:
    """`input` times its logistic sigmoid."""
    dtype = float_dtype("silu", input)
    _check_in_place("silu", input, dtype, inplace)
    x = working(input, dtype)
    return _delivered(ew.cast(ew.multiply(x, expit(x)), dtype), input, inplace)


def _shifted(x: Value, axes: list[int]) -> Value:
    """With a largest element of 0. The shift cancels in a softmax, so it needs no gradient."""
    return ew.subtract(x, reduce("maximum", stopped(x), axes))


def shifted_and_log_sum(x: Value, axes: list[int]) -> tuple[Value, Value]:
    """The two values whose difference is the log of the softmax."""
    shifted = _shifted(x, axes)
    return shifted, ew.log(reduce("add", ew.exp(shifted), axes))


def _logits(name: str, input: Array, dim: Any, dtype: Any) -> tuple[Value, list[int], DType]:
    given = as_tensor(input) if dtype is None else as_tensor(input).astype(dtype)
    result_dtype, rank = float_dtype(name, given), given.ndim
    axis = one_axis(-1 if dim is None else dim, max(rank, 1))
    return working(given, result_dtype), [axis] if rank else [], result_dtype


@layer
def softmax(input: Array, dim: int | None = None, *, dtype: Any = None) -> Array:
    """Along `dim`, which is by default the last axis."""
    x, axes, result_dtype = _logits("softmax", input, dim, dtype)
    powers = ew.exp(_shifted(x, axes))
    return ew.cast(ew.divide(powers, reduce("add", powers, axes)), result_dtype)


@layer
def log_softmax(input: Array, dim: int | None = None, *, dtype: Any = None) -> Array:
    """The log of `softmax`, without its underflow."""
    x, axes, result_dtype = _logits("log_softmax", input, dim, dtype)
    return ew.cast(ew.subtract(*shifted_and_log_sum(x, axes)), result_dtype)


def check_probability(name: str, role: str, p: Any) -> None:
    """An array is taken on trust, since a trace does not know its value."""
    if not (is_tensor(p) or is_array(p) or 0 <= p <= 1):
        raise shape_error(f"{name}: {role} must be between 0 and 1, not {p}")


def is_zero(number: Any) -> bool:
    return not (is_tensor(number) or is_array(number)) and bool(number == 0)


def dropped_out(x: Value, p: Any) -> Value:
    tensor, share = wrap(x), ew.subtract(1, working(p, x.dtype))
    kept = value_of(random.bernoulli(tensor.shape, p=wrap(stopped(share)), device=tensor.device))
    return ew.multiply(x, ew.where(kept, ew.divide(1, share), 0))


@layer
def dropout(input: Array, p: float = 0.5, training: bool = True, inplace: bool = False) -> Array:
    """Zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`. It draws from `rt.random`."""
    check_probability("dropout", "p", p)
    if not training or is_zero(p):
        return input
    dtype = float_dtype("dropout", input)
    _check_in_place("dropout", input, dtype, inplace)
    return _delivered(ew.cast(dropped_out(working(input, dtype), p), dtype), input, inplace)
