"""Functions that act on each element but are not ufuncs: choosing, clipping, rounding and comparing."""

import math
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.elementwise.ufuncs import call
from opruntime.ops.operands import (
    BOOL,
    FLOAT64,
    WEAK,
    DType,
    Operand,
    as_operand,
    as_target,
    deliver,
    delivered,
    elementwise_result,
    inexact,
    kind_of,
    promoted,
    result_order,
    value_as,
    widened,
)
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.shape_arguments import fixed_int, memory_order
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import same_shape
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap, write


def _wrapping(operand: Operand, dtype: DType) -> Value:
    """As `value_as`, but a Python int that does not fit wraps around, as it does in `np.where`."""
    if kind_of(operand) is int and dtype.kind in "iu" and dtype.itemsize < 8:
        operand = as_tensor(operand)
    return value_as(operand, dtype)


@implements(np.where)
def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    mask, x, y = as_tensor(condition), *map(as_operand, choices)
    dtype = promoted(x, y)
    value = ew.where(value_as(mask, BOOL), _wrapping(x, dtype), _wrapping(y, dtype))
    return wrap(value, order=result_order(value.shape, (mask, x, y)))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    conditions, choices = [as_tensor(item) for item in condlist], [as_operand(item) for item in (*choicelist, default)]
    if len(conditions) != len(choices) - 1 or not conditions:
        raise ValueError("select needs as many choices as conditions, and at least one")
    if any(condition._dtype != BOOL for condition in conditions):
        raise TypeError("select: every condition should be a boolean array")
    dtype = promoted(*choices)
    value = _wrapping(choices.pop(), dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        value = ew.where(read(condition), _wrapping(choice, dtype), value)
    return wrap(value)


@implements(np.clip)
def _clip_function(a: Any, *arguments: Any, **keywords: Any) -> Tensor:
    """Only the method takes one of the first two bounds without the other."""
    if bool(arguments or "a_min" in keywords) != (len(arguments) > 1 or "a_max" in keywords):
        missing = "a_max" if arguments or "a_min" in keywords else "a_min"
        raise TypeError(f"clip() missing 1 required positional argument: {missing!r}")
    return clip(a, *arguments, **keywords)


@implements(method="clip")
def _clip_method(a: Tensor, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
    return np.clip(a, min, max, out, **options)


def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    casting: Any = "same_kind",
    **options: Any,
) -> Tensor:
    if options:
        raise NoNativeRule
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("clip: pass the bounds as `a_min` and `a_max` or as `min` and `max`, not in both ways")
    x = as_tensor(a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x._dtype.kind in "iu":  # a Python int beyond the dtype's range bounds nothing
        low = None if type(low) is int and low <= np.iinfo(x._dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x._dtype).max else high
    steps = [(step, as_operand(to)) for step, to in ((ew.clip_below, low), (ew.clip_above, high)) if to is not None]
    operands = [x, *[bound for _, bound in steps]]
    dtype = promoted(*operands)
    computed_in = widened(dtype) if dtype.kind == "V" else dtype
    value = value_as(x, computed_in)
    for step, bound in steps:
        value = step(value, value_as(bound, computed_in))
    if out is None:
        return elementwise_result(ew.cast(value, dtype), *operands)
    target = as_target(out)
    np.maximum.resolve_dtypes((dtype, dtype, target._dtype), casting=casting)  # raises NumPy's own error
    write(target, value)
    return target


@implements(np.round, np.around, method="round")
def round_to(a: Any, decimals: Any = 0, out: Any = None) -> Tensor:
    x, places = as_tensor(a), fixed_int(decimals)
    if x._dtype.kind in "bc":
        raise NoNativeRule
    if x._dtype.kind in "iu" and places >= 0:
        if out is None and np.round(probe := np.zeros(1, int)) is probe:  # older releases of NumPy do not copy
            return x
        return deliver(read(x), out, memory_order("K", x.ndim, x._layout))
    value = value_as(x, widened(x._dtype) if x._dtype.kind == "V" else inexact(x._dtype))
    scale = 10.0 ** abs(places) if abs(places) < 309 else math.inf
    grow, shrink = (ew.multiply, ew.divide) if places > 0 else (ew.divide, ew.multiply)
    value = ew.cast(shrink(ew.rint(grow(value, scale)), scale) if places else ew.rint(value), x._dtype)
    order = memory_order("A", x.ndim, x._layout) if places else result_order(value.shape, [x])
    return delivered(wrap(value, scalar=True, order=order), out)


@implements(method="__round__")
def _python_round(x: Tensor, digits: Any = None) -> Any:
    if not x._is_scalar:
        raise TypeError("type numpy.ndarray doesn't define __round__ method")
    return round(x.item()) if digits is None else round_to(x, digits)


@implements(np.fix)
def fix(x: Any, out: Any = None) -> Any:
    return np.trunc(as_tensor(x), out=out)


def _is_infinity(x: Tensor, infinity: float, out: Any) -> Any:
    if x._dtype.kind == "c":
        raise TypeError(f"This operation is not supported for {x._dtype} values because it would be ambiguous.")
    return np.equal(x, infinity, out=out)


@implements(np.isposinf)
def isposinf(x: Any, out: Any = None) -> Any:
    return _is_infinity(as_tensor(x), math.inf, out)


@implements(np.isneginf)
def isneginf(x: Any, out: Any = None) -> Any:
    return _is_infinity(as_tensor(x), -math.inf, out)


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    x = as_tensor(x)
    if x._dtype.kind == "c":
        raise NoNativeRule
    value = given = read(x)
    if x._dtype.kind == "f":
        largest = float(np.finfo(x._dtype).max)
        for found, replacement in (
            (ew.isnan(given), nan),
            (ew.equal(given, math.inf), largest if posinf is None else posinf),
            (ew.equal(given, -math.inf), -largest if neginf is None else neginf),
        ):
            value = ew.where(found, value_as(as_operand(replacement), x._dtype), value)
    if copy or x._is_scalar:
        return wrap(value, scalar=True, order=memory_order("K", x.ndim, x._layout))
    write(x, value)
    return x if x.ndim else x[()]


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    x, y = as_operand(a), as_operand(b)
    if type(y) in WEAK:
        y = y * 1.0
    elif y._dtype.kind in "biu":
        y = y.astype(FLOAT64)
    near = call(np.less_equal, abs(call(np.subtract, x, y)), atol + rtol * abs(y))
    close = (near & call(np.isfinite, y)) | call(np.equal, x, y)
    return close | (call(np.isnan, x) & call(np.isnan, y)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Tensor:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    x, y = as_tensor(a1), as_tensor(a2)
    if not same_shape(x._layout.shape, y._layout.shape):
        return False
    return ((x == y) | (call(np.isnan, x) & call(np.isnan, y)) if equal_nan else x == y).all()


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> Any:
    x, y = as_tensor(a1), as_tensor(a2)
    try:
        ew.common_shape("array_equiv", (x._layout.shape, y._layout.shape))
    except ValueError:
        return False
    return (x == y).all()


@implements(np.sinc)
def sinc(x: Any) -> Tensor:
    scaled = math.pi * as_tensor(x)
    angle = value_as(scaled, widened(scaled._dtype))
    at_zero = ew.equal(angle, 0)
    safe = ew.where(at_zero, 1, angle)
    series = ew.subtract(1, ew.divide(ew.square(angle), 6))  # has the right curvature at 0
    return elementwise_result(ew.cast(ew.where(at_zero, series, ew.divide(ew.sin(safe), safe)), scaled._dtype), scaled)
