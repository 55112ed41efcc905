"""How dtypes and ufuncs are spelt in CUDA C++."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_FLOAT_TYPES = {"float16": "Half", "bfloat16": "BFloat", "float32": "float", "float64": "double"}
_NARROW_FLOATS = ("Half", "BFloat")

COMBINERS = {"add": "Add", "multiply": "Multiply", "maximum": "Maximum", "minimum": "Minimum"}

_IN_C = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt erf fabs floor ceil trunc rint"
_IN_UFUNCS_HEADER = (
    "add subtract multiply negative square sign absolute reciprocal fmod remainder floor_divide power gcd lcm invert "
    "left_shift right_shift bitwise_count less equal less_equal maximum minimum fmax fmin clip heaviside isinf "
    "isfinite signbit copysign radians degrees ldexp logaddexp logaddexp2 nextafter spacing random_bits hypot"
)
_FORMULAS = {
    **{name: f"::{name}({{all}})" for name in _IN_C.split()},
    **{f"arc{name}": f"::a{name}({{all}})" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: f"np::{name}({{all}})" for name in _IN_UFUNCS_HEADER.split()},
    "divide": "{0} / {1}",
    "float_power": "np::power({all})",
    "deg2rad": "np::radians({0})",
    "rad2deg": "np::degrees({0})",
    "positive": "{0}",
    "conjugate": "{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "logical_xor": "!{0} != !{1}",
    "logical_not": "!{0}",
    "not_equal": "!np::equal({all})",
    "greater": "np::less({1}, {0})",
    "greater_equal": "np::less_equal({1}, {0})",
    "isnan": "{0} != {0}",
}
_WORK_ON_HALF_BITS = frozenset({"signbit", "copysign", "nextafter", "spacing"})
_LEAVE_INTEGERS_ALONE = frozenset({"floor", "ceil", "trunc", "rint"})


def c_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "iu":
        return f"{dtype.kind}{8 * dtype.itemsize}"
    if dtype.kind == "b":
        return "bool"
    if dtype.name not in _FLOAT_TYPES:
        raise TypeError(
            f"the GPU computes in bool, integers and real floats, not {dtype}; "
            'split the values into real arrays, or use device="cpu"'
        )
    return _FLOAT_TYPES[dtype.name]


def arithmetic_type(dtype: np.dtype[Any]) -> str:
    name = c_type(dtype)
    return "float" if name in _NARROW_FLOATS else name


def converted(value: str, source: str, target: str) -> str:
    return value if source == target else f"convert<{target}>({value})"


def ufunc_call(name: str, arguments: Sequence[str], dtypes: Sequence[np.dtype[Any]], result: np.dtype[Any]) -> str:
    if name not in _FORMULAS:
        raise TypeError(f'{name} has no kernel for the GPU; use device="cpu"')
    if name in _LEAVE_INTEGERS_ALONE and result.kind in "biu":
        return arguments[0]
    if name in _WORK_ON_HALF_BITS:
        return _FORMULAS[name].format(all=", ".join(arguments))
    values = [
        converted(value, c_type(dtype), arithmetic_type(dtype)) for value, dtype in zip(arguments, dtypes, strict=True)
    ]
    return converted(_FORMULAS[name].format(*values, all=", ".join(values)), arithmetic_type(result), c_type(result))
