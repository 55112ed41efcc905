"""Puts recipes in front of the operators, indexing and NumPy's two protocols, which most of a step goes through."""

from typing import Any

import numpy as np

from opruntime.ops.arrangement import shaping  # noqa: F401 - these three define what is wrapped here
from opruntime.ops.elementwise import operators  # noqa: F401
from opruntime.ops.routing import route_function, route_ufunc
from opruntime.ops.selection import indexing  # noqa: F401
from opruntime.tracing.protocols import handlers
from opruntime.tracing.recipes import with_recipes
from opruntime.tracing.tensor import Tensor

_ARITHMETIC = [prefix + name for name in ("add", "sub", "mul", "truediv") for prefix in ("", "r", "i")]
_ARITHMETIC += ["neg", "lt", "le", "gt", "ge", "eq", "ne"]

for _name in (*_ARITHMETIC, "pow", "rpow", "matmul", "rmatmul", "abs", "and", "or", "invert", "getitem", "setitem"):
    _rule = getattr(Tensor, f"__{_name}__")
    setattr(Tensor, f"__{_name}__", with_recipes(_rule, arithmetic=_name in _ARITHMETIC))

_ARITHMETIC_UFUNCS = frozenset([np.add, np.subtract, np.multiply, np.divide, np.less, np.greater])
_arithmetic_ufunc, _other_ufunc = with_recipes(route_ufunc, arithmetic=True), with_recipes(route_ufunc)


def _route_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    is_arithmetic = method == "__call__" and not keywords and ufunc in _ARITHMETIC_UFUNCS
    return (_arithmetic_ufunc if is_arithmetic else _other_ufunc)(ufunc, method, inputs, keywords)


handlers.ufunc = _route_ufunc
handlers.function = with_recipes(route_function)
