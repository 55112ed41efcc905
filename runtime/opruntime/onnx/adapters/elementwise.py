"""Arithmetic, logic, casts and activations."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from opruntime import nn
from opruntime.ir.graph import Node, Value
from opruntime.onnx.adapters.common import Array, DType, log_of_sum, wide
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import known
from opruntime.ops.elementwise.special import SCIPY_SPECIAL
from opruntime.primitives import elementwise as ew
from opruntime.primitives.reductions import REDUCTIONS
from opruntime.tracing.tensor import read, wrap

_UNARY = {
    "Abs": np.abs, "Acos": np.arccos, "Acosh": np.arccosh, "Asin": np.arcsin, "Asinh": np.arcsinh,
    "Atan": np.arctan, "Atanh": np.arctanh, "BitwiseNot": np.invert, "Ceil": np.ceil, "Cos": np.cos,
    "Cosh": np.cosh, "Exp": np.exp, "Expm1": np.expm1, "Floor": np.floor, "IsNaN": np.isnan,
    "Log1p": np.log1p, "Neg": np.negative, "Not": np.logical_not, "Reciprocal": np.reciprocal, "Round": np.rint,
    "Sign": np.sign, "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt, "Tan": np.tan, "Tanh": np.tanh,
}  # fmt: skip
# Some take two operands and some any number, which the schema checks.
_FOLDED = {
    "Add": np.add, "And": np.logical_and, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor, "Equal": np.equal, "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
    "Less": np.less, "LessOrEqual": np.less_equal, "Max": np.maximum, "Min": np.minimum, "Mul": np.multiply,
    "Or": np.logical_or, "Sub": np.subtract, "Sum": np.add, "Xor": np.logical_xor,
}  # fmt: skip


def _unary(ufunc: Any) -> Callable[..., Array]:
    return lambda x: ufunc(x)


def _folded(ufunc: Any) -> Callable[..., Array]:
    return lambda *operands: reduce(ufunc, operands)


for _name, _unary_ufunc in _UNARY.items():
    register(_name)(_unary(_unary_ufunc))
for _name, _binary_ufunc in _FOLDED.items():
    register(_name)(_folded(_binary_ufunc))


@register("Div")
def divide(a: Array, b: Array) -> Array:
    """Integers round towards zero."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a // b if a.dtype.kind == "u" else a / b


@register("Mod")
def modulo(a: Array, b: Array, *, fmod: int) -> Array:
    return np.fmod(a, b) if fmod else np.remainder(a, b)


@register("Pow")
def power(x: Array, exponent: Array) -> Array:
    is_one_number = exponent.ndim <= x.ndim and all(type(size) is int and size == 1 for size in exponent.shape)
    if is_one_number and not exponent._is_tracked():
        (times,) = known(exponent)
        if type(times) in (int, float) and times in (2, 3):
            return x * x if times == 2 else (wide(x) * x * x).astype(x.dtype)
    base = wide(x)
    return np.power(base, exponent if x.dtype.kind in "iu" else exponent.astype(base.dtype)).astype(x.dtype)


@register("Log")
def log(x: Array) -> Array:
    """A log-softmax that is written out op by op, as ONNX's own definition is, stays as exact as the op itself."""
    total = _before_casts(read(x))
    if total is not None and total.primitive is REDUCTIONS["add"]:
        (terms,), (axes,) = total.operands, total.attributes
        if (source := _before_casts(terms)) is not None and source.primitive is ew.exp:
            return log_of_sum(wrap(terms), axes).astype(x.dtype)
    return np.log(x)


def _before_casts(value: Value) -> Node | None:
    """The node that made a value, looking through conversions from one float to another."""
    node = value.node
    while node is not None and node.primitive is ew.CAST and ew.is_differentiable(node.outputs[0].dtype):
        node = node.operands[0].node
    return node


@register("Mean")
def mean(*operands: Array) -> Array:
    return (reduce(np.add, map(wide, operands)) / len(operands)).astype(operands[0].dtype)


@register("BitShift")
def bit_shift(x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << y if direction == "LEFT" else x >> y


@register("IsInf")
def is_infinite(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return (x == np.inf) & bool(detect_positive) | (x == -np.inf) & bool(detect_negative)


@register("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@register("Clip")
def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    return x if min is None and max is None else np.clip(x, min, max)


@register("Cast")
def cast(x: Array, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    """The last two attributes concern only 8-bit floats."""
    return x.astype(to)


@register("CastLike")
def cast_like(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return x.astype(target.dtype)


@register("BitCast")
def bit_cast(x: Array, *, to: DType) -> Array:
    return x.view(to)


def _special(name: str, x: Array) -> Array:
    return wrap(SCIPY_SPECIAL[name](read(x.astype(np.float64) if x.dtype.kind in "iu" else wide(x)))).astype(x.dtype)


@register("Erf")
def erf(x: Array) -> Array:
    return _special("erf", x)


@register("Sigmoid")
def sigmoid(x: Array) -> Array:
    return _special("expit", x)


@register("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(wide(x), 0).astype(x.dtype)


@register("Relu")
def relu(x: Array) -> Array:
    return nn.relu(x)


@register("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"]) -> Array:
    return nn.gelu(x, approximate=approximate)


@register("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, x, x * alpha)


@register("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return np.where(x > 0, x, x * slope)


@register("Elu")
def elu(x: Array, *, alpha: float) -> Array:
    """The branch that is not taken must not overflow, or its gradient would be NaN."""
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, wide(x)))).astype(x.dtype)


@register("Selu")
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return (gamma * elu(wide(x), alpha=alpha)).astype(x.dtype)


@register("Celu")
def celu(x: Array, *, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, wide(x)) / alpha)).astype(x.dtype)


@register("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return np.clip(alpha * wide(x) + beta, 0, 1).astype(x.dtype)
