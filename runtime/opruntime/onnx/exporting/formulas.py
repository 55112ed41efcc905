"""Each elementwise op in ONNX's ops, with NumPy's results at zeros, infinities and NaN.

ONNX Runtime has float64 kernels for only a few transcendental functions, so the others are derived from those.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from opruntime.onnx.exporting.terms import BOOL, FLOAT32, FLOAT64, INT64, Term

Formula = Callable[..., Term]

_UINT64 = np.dtype(np.uint64)
_ERF_SATURATES = 6.0
_ONE_DWARFED = 1e9  # beyond it, x*x + 1 is x*x


def _op(kind: str, **attributes: Any) -> Formula:
    return lambda x, *others: x.apply(kind, *others, **attributes)


def _by_kind(**formulas: Formula) -> Formula:
    """Each keyword lists the `dtype.kind`s that its formula is for."""
    return lambda x, *others: next(f for kinds, f in formulas.items() if x.dtype.kind in kinds)(x, *others)


def _in_double(formula: Formula, native: str = "") -> Formula:
    """`formula` is computed in float64, unless the op `native` takes the dtype."""

    def either(x: Term, *others: Term) -> Term:
        if native and x.dtype != FLOAT64:
            return x.apply(native)
        return formula(*[term.cast(FLOAT64) for term in (x, *others)]).cast(x.dtype)

    return either


exp, log, sqrt, sin, cos, floor, ceil = map(_op, ("Exp", "Log", "Sqrt", "Sin", "Cos", "Floor", "Ceil"))


def _same(x: Term) -> Term:
    return x


def isnan(x: Term) -> Term:
    return x.apply("IsNaN") if x.dtype.kind == "f" else x < x


def _isinf(x: Term) -> Term:
    return abs(x).equals(math.inf) if x.dtype.kind == "f" else x < x


def _signbit(x: Term) -> Term:
    return (x < 0) | (1 / x < 0)


def _copysign(x: Term, y: Term) -> Term:
    return abs(x) * _signbit(y).choose(x.like(-1), 1)


def _trunc(x: Term) -> Term:
    return _copysign(floor(abs(x)), x)


def _expm1(x: Term) -> Term:
    half = (x * 0.5).apply("Tanh")
    return (abs(x) < 0.5).choose(2 * half / (1 - half), exp(x) - 1)


def _log1p(x: Term) -> Term:
    """The rounding of 1 + x cancels in the quotient."""
    whole = 1 + x
    return (whole.equals(1) | whole.equals(math.inf)).choose(x, log(whole) * (x / (whole - 1)))


def _cosh(x: Term) -> Term:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def _arctan(x: Term) -> Term:
    """A float32 estimate, and then the angle that is left, which is its own tangent."""
    x = x.apply("Min", 1e300).apply("Max", -1e300)
    rough = x.cast(FLOAT32).apply("Atan").cast(FLOAT64)
    return rough + (x * cos(rough) - sin(rough)) / (cos(rough) + x * sin(rough))


def _arctan2(y: Term, x: Term) -> Term:
    slope = (y.equals(0) & x.equals(0)).choose(0, y / x)
    acute = _arctan(abs((_isinf(x) & _isinf(y)).choose(1, slope)))
    return _copysign(_signbit(x).choose(math.pi - acute, acute), y)


def _arcsinh(x: Term) -> Term:
    size = abs(x)
    moderate = _log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return _copysign((size > _ONE_DWARFED).choose(log(size) + math.log(2), moderate), x)


def _arccosh(x: Term) -> Term:
    return (x > _ONE_DWARFED).choose(log(x) + math.log(2), _log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@cache
def _erf_series() -> list[Any]:
    """Chebyshev coefficients of erf(x) / x."""
    ratio = np.vectorize(lambda x: math.erf(x) / x)
    return np.polynomial.Chebyshev.interpolate(ratio, 40, [0, _ERF_SATURATES]).coef.tolist()


def _erf(x: Term) -> Term:
    first, *rest = _erf_series()
    place = abs(x) * (2 / _ERF_SATURATES) - 1
    twice, ahead, further = place * 2, x.like(0), x.like(0)
    for coefficient in reversed(rest):  # Clenshaw's recurrence
        ahead, further = twice * ahead - further + coefficient, ahead
    return (abs(x) >= _ERF_SATURATES).choose(x.apply("Sign"), x * (place * ahead - further + first))


def _hypot(x: Term, y: Term) -> Term:
    large, small = abs(x).apply("Max", abs(y)), abs(x).apply("Min", abs(y))
    ratio = large.equals(0).choose(0, small / large)
    return (_isinf(x) | _isinf(y)).choose(math.inf, large * sqrt(1 + ratio * ratio))


def _logaddexp(x: Term, y: Term, log_base: float = 1) -> Term:
    gap = x.equals(y).choose(0, abs(x - y))
    return x.apply("Max", y) + _log1p(exp(gap * -log_base)) / log_base


def _safe_divisor(y: Term) -> Term:
    """Dividing by 0, or the lowest integer by -1, would stop the process."""
    return (y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0)).choose(1, y)


def _truncated_remainder(x: Term, y: Term) -> Term:
    divisor = _safe_divisor(y)
    return x - x / divisor * divisor


def _overshoots(rest: Term, y: Term) -> Term:
    return ~rest.equals(0) & ((rest < 0) ^ (y < 0))


def _integer_quotient(x: Term, y: Term) -> Term:
    divisor = _safe_divisor(y)
    quotient = x / divisor
    if x.dtype.kind == "i":
        quotient = y.equals(-1).choose(-x, quotient - _overshoots(x - quotient * divisor, y).cast(x.dtype))
    return y.equals(0).choose(0, quotient)


def _float_remainder(x: Term, y: Term) -> Term:
    rest = x.apply("Mod", y, fmod=1)
    return _copysign(_overshoots(rest, y).choose(rest + y, rest), y)


def _float_quotient(x: Term, y: Term) -> Term:
    rest = x.apply("Mod", y, fmod=1)
    whole = ((x - rest) / y - _overshoots(rest, y).cast(x.dtype)).apply("Round")
    return _copysign(y.equals(0).choose(x / y, whole), x / y)


def _integer_power(x: Term, y: Term) -> Term:
    """By squaring, since Pow goes through floats and so neither wraps nor is exact."""
    is_known = y.array is not None and y.array.size
    result = x.like(1)
    for _ in range(max(int(y.array.max()).bit_length(), 1) if is_known else 8 * y.dtype.itemsize):
        result = result * y.apply("BitwiseAnd", 1).cast(BOOL).choose(x, 1)
        x, y = x * x, y / 2
    return result


def _shift(direction: str) -> Formula:
    def shifted(x: Term, y: Term) -> Term:
        fill = -(x < 0).cast(x.dtype) if direction == "RIGHT" else x.like(0)  # the bits that come in
        count = y.cast(INT64).cast(_UINT64)
        bits = x.apply("BitwiseXor", fill).cast(_UINT64).apply("BitShift", count.apply("Min", 63), direction=direction)
        return (count < 8 * x.dtype.itemsize).choose(bits.cast(x.dtype), 0).apply("BitwiseXor", fill)

    return shifted


def _ldexp(x: Term, y: Term) -> Term:
    """In three steps, each of whose factors is finite."""
    y = y.apply("Min", 2200).apply("Max", -2200)
    third = (y / 3).apply("Round")
    return x * x.like(2).apply("Pow", third) * x.like(2).apply("Pow", third) * x.like(2).apply("Pow", y - 2 * third)


def _ignoring_nan(kind: str) -> Formula:
    return lambda x, y: isnan(x).choose(y, isnan(y).choose(x, x.apply(kind, y)))


def _on_truths(function: Formula) -> Formula:
    return lambda *operands: function(*[x.cast(BOOL) for x in operands])


FORMULAS: dict[str, Formula] = {
    "add": _by_kind(b=operator.or_, iuf=operator.add),
    "multiply": _by_kind(b=operator.and_, iuf=operator.mul),
    "subtract": operator.sub,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": _same,
    "conjugate": _same,
    "absolute": abs,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": _by_kind(f=_op("Reciprocal"), iu=lambda x: abs(x).equals(1).choose(x, 0)),
    "sign": _by_kind(f=lambda x: isnan(x).choose(x, x.apply("Sign")), iu=_op("Sign")),
    "power": _by_kind(f=_op("Pow"), iu=_integer_power),
    "float_power": _op("Pow"),
    "floor_divide": _by_kind(f=_float_quotient, iu=_integer_quotient),
    "remainder": _by_kind(f=_float_remainder, iu=lambda x, y: x.apply("Mod", _safe_divisor(y))),
    "fmod": _by_kind(f=_op("Mod", fmod=1), iu=_truncated_remainder),
    "maximum": _op("Max"),
    "minimum": _op("Min"),
    "fmax": _ignoring_nan("Max"),
    "fmin": _ignoring_nan("Min"),
    "where": Term.choose,
    "equal": Term.equals,
    "not_equal": lambda x, y: ~x.equals(y),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": _on_truths(operator.and_),
    "logical_or": _on_truths(operator.or_),
    "logical_xor": _on_truths(operator.xor),
    "logical_not": _on_truths(operator.invert),
    "bitwise_and": _by_kind(b=operator.and_, iu=_op("BitwiseAnd")),
    "bitwise_or": _by_kind(b=operator.or_, iu=_op("BitwiseOr")),
    "bitwise_xor": _by_kind(b=operator.xor, iu=_op("BitwiseXor")),
    "invert": _by_kind(b=operator.invert, iu=_op("BitwiseNot")),
    "left_shift": _shift("LEFT"),
    "right_shift": _shift("RIGHT"),
    "isnan": isnan,
    "isinf": _isinf,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x),
    "signbit": _signbit,
    "copysign": _copysign,
    "heaviside": lambda x, y: isnan(x).choose(x, x.equals(0).choose(y, (x > 0).cast(x.dtype))),
    "floor": _by_kind(f=floor, biu=_same),
    "ceil": _by_kind(f=ceil, biu=_same),
    "trunc": _by_kind(f=_trunc, biu=_same),
    "rint": _op("Round"),
    "sqrt": sqrt,
    "cbrt": _in_double(lambda x: _copysign(abs(x).apply("Pow", 1 / 3), x)),
    "hypot": _in_double(_hypot),
    "ldexp": _in_double(_ldexp),
    "exp": exp,
    "exp2": lambda x: x.like(2).apply("Pow", x),
    "expm1": _in_double(_expm1),
    "log": log,
    "log2": _in_double(lambda x: log(x) / math.log(2)),
    "log10": _in_double(lambda x: log(x) / math.log(10)),
    "log1p": _in_double(_log1p),
    "logaddexp": _in_double(_logaddexp),
    "logaddexp2": _in_double(lambda x, y: _logaddexp(x, y, math.log(2))),
    "erf": _in_double(_erf, "Erf"),
    "sin": sin,
    "cos": cos,
    "tan": _in_double(lambda x: sin(x) / cos(x), "Tan"),
    "tanh": _op("Tanh"),
    "sinh": _in_double(lambda x: x.apply("Tanh") * _cosh(x), "Sinh"),
    "cosh": _in_double(_cosh, "Cosh"),
    "arcsin": _in_double(lambda x: _arctan(x / sqrt((1 - x) * (1 + x))), "Asin"),
    "arccos": _in_double(lambda x: 2 * _arctan(sqrt((1 - x) / (1 + x))), "Acos"),
    "arctan": _in_double(_arctan, "Atan"),
    "arctan2": _in_double(_arctan2),
    "arcsinh": _in_double(_arcsinh, "Asinh"),
    "arccosh": _in_double(_arccosh, "Acosh"),
    "arctanh": _in_double(lambda x: (_log1p(x) - _log1p(-x)) * 0.5, "Atanh"),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / math.pi)),
}
