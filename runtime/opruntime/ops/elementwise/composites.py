"""Ufuncs that are computed from other primitives.

Each function here takes values that have the dtypes of one of the ufunc's loops.
"""

import math
import operator
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ops.elementwise.special import SCIPY_SPECIAL
from opruntime.ops.operands import BOOL, refuse
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import divmod_of, frexp, modf
from opruntime.primitives.views import full

Formula = Callable[..., Any]  # gives a value, or a tuple of them

_MAX_UNROLLED_POWER = 8  # beyond it, repeated products round worse than pow does
_RELATIONS: dict[np.ufunc, Callable[[int, int], bool]] = {
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
COMPARISONS = frozenset(_RELATIONS)


def power(x: Value, y: Value) -> Value:
    known = y.array.item() if isinstance(y.array, np.generic) else None
    if x.dtype.kind == "i" and (known is None or known < 0):
        message = "Integers to negative integer powers are not allowed."
        if known is not None:
            raise ValueError(message)
        refuse(ew.less(y, 0), message)
        return ew.power(x, ew.maximum(y, 0))
    if known == 2:
        return ew.square(x)
    if known is None or x.dtype.kind == "c":
        return ew.power(x, y)
    if known == 0.5:
        return ew.sqrt(x if _half_power_is_sqrt(x.dtype) else base_of_half_power(x))
    if known == -1:
        return ew.divide(1, x)
    if known in range(1, _MAX_UNROLLED_POWER + 1):
        return _repeated_product(x, int(known))
    return full(x.shape, 1, x.dtype) if known == 0 else ew.power(x, y)


@cache
def _half_power_is_sqrt(dtype: np.dtype[Any]) -> bool:
    """Whether `np.power` takes that short cut, which depends on the dtype and on NumPy's version."""
    return bool(np.signbit(np.power(np.full(2, -0.0, dtype), 0.5)).all())


def base_of_half_power(x: Value) -> Value:
    """What has C's `pow(x, 0.5)` as its square root. Unlike `sqrt`, that ignores the sign of a zero or an infinity."""
    return ew.where(ew.equal(x, -math.inf), math.inf, ew.add(x, 0.0))


def _repeated_product(x: Value, count: int) -> Value:
    if count == 1:
        return x
    even = ew.square(_repeated_product(x, count // 2))
    return ew.multiply(even, x) if count % 2 else even


def _compare(ufunc: np.ufunc, x: Value, y: Value) -> Value:
    primitive = ew.primitive_for(ufunc)
    if x.dtype == y.dtype:
        return primitive(x, y)
    # int64 against uint64, which no one dtype holds: a negative side decides alone.
    signed, unsigned, verdict = (x, y, (-1, 0)) if x.dtype.kind == "i" else (y, x, (0, -1))
    as_unsigned = primitive(ew.cast(x, unsigned.dtype), ew.cast(y, unsigned.dtype))
    return ew.where(ew.less(signed, 0), _RELATIONS[ufunc](*verdict), as_unsigned)


def _logical(ufunc: np.ufunc, *values: Value) -> Value:
    return ew.primitive_for(ufunc)(*[ew.cast(value, BOOL) for value in values])


_NUMPY: dict[Any, Formula] = {
    np.power: power,
    np.divmod: divmod_of,
    np.modf: modf,
    np.frexp: frexp,
    np.positive: lambda x: x,
    np.conjugate: lambda x: ew.conjugate(x) if x.dtype.kind == "c" else x,
    **{ufunc: partial(_compare, ufunc) for ufunc in COMPARISONS},
    **{ufunc: partial(_logical, ufunc) for ufunc in (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)},
}


def formula_for(ufunc: np.ufunc, loop: tuple[np.dtype[Any], ...]) -> Formula | None:
    """What computes an elementwise ufunc on operands of these dtypes. None if only its own library can."""
    name = ufunc.__name__
    if vars(np).get(name) is ufunc:
        return _NUMPY.get(ufunc) or ew.primitive_for(ufunc)
    if getattr(sys.modules.get("scipy.special"), name, None) is ufunc and loop[0].kind == "f":
        return SCIPY_SPECIAL.get(name)
    return None
