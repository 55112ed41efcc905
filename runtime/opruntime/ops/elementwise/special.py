"""The everyday ufuncs of `scipy.special`, by name, on values of one floating dtype. SciPy is never imported."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from opruntime.ir.graph import Value
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import STOP_GRADIENT

_ERFC_DEGREES = {4: 10, 8: 24}  # by itemsize: enough for the dtype's precision


def _exp_of_minus_magnitude(x: Value) -> Value:
    """exp(-|x|), which cannot overflow and so leaves no NaN in a gradient."""
    return ew.exp(ew.where(ew.less(x, 0), x, ew.negative(x)))


def expit(x: Value) -> Value:
    small = _exp_of_minus_magnitude(x)
    return ew.divide(ew.where(ew.less(x, 0), small, 1), ew.add(small, 1))


def log_expit(x: Value) -> Value:
    return ew.subtract(ew.where(ew.less(x, 0), x, 0), ew.log1p(_exp_of_minus_magnitude(x)))


def _times_log(logarithm: Callable[[Value], Value], x: Value, y: Value) -> Value:
    vanishes = ew.logical_and(ew.equal(x, 0), ew.logical_not(ew.isfinite(logarithm(y))))
    return ew.multiply(x, logarithm(ew.where(ew.logical_and(vanishes, ew.equal(y, y)), 1, y)))


def _scaled_erfc(z: float) -> float:
    """exp(z * z) * erfc(z), for large z by Laplace's continued fraction."""
    if z < 2:
        return math.exp(z * z) * math.erfc(z)
    tail = z
    for term in range(100, 0, -1):
        tail = z + term / 2 / tail
    return 1 / (tail * math.sqrt(math.pi))


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Of the polynomial in u = (2 - z) / (2 + z) that is (2 + z) * exp(z * z) * erfc(z), highest first."""

    def target(u: float) -> float:
        return 4 / (1 + u) * _scaled_erfc(2 * (1 - u) / (1 + u))

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(target), degree)).tolist()[::-1]


def _erfc(x: Value) -> Value:
    """Not 1 - erf(x), which has no correct digit in the tail."""
    fixed = apply(STOP_GRADIENT, (x,)) if state.tapes else x
    z = ew.absolute(fixed)
    shrink = ew.divide(1, ew.add(z, 2))
    u = ew.subtract(ew.multiply(shrink, 4), 1)
    leading, second, *rest = _erfc_coefficients(_ERFC_DEGREES[x.dtype.itemsize])
    series = ew.add(ew.multiply(u, leading), second)
    for coefficient in rest:
        series = ew.add(ew.multiply(series, u), coefficient)
    tail = ew.multiply(ew.multiply(series, shrink), ew.exp(ew.negative(ew.square(z))))
    value = ew.where(ew.less(fixed, 0), ew.subtract(2, tail), tail)
    # The added term is 0, and carries the exact gradient.
    return ew.add(value, ew.subtract(ew.erf(fixed), ew.erf(x))) if state.tapes else value


SCIPY_SPECIAL: dict[str, Callable[..., Value]] = {
    "erf": ew.erf,
    "erfc": _erfc,
    "expit": expit,
    "log_expit": log_expit,
    "logit": lambda x: ew.log(ew.divide(x, ew.subtract(1, x))),
    "ndtr": lambda x: ew.multiply(_erfc(ew.multiply(x, -math.sqrt(0.5))), 0.5),
    "xlog1py": partial(_times_log, ew.log1p),
    "xlogy": partial(_times_log, ew.log),
}
