"""Python's operators on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ops.algebra.products import matmul
from opruntime.ops.elementwise.ufuncs import call, call_in_place
from opruntime.ops.operands import BOOL, WEAK, elementwise_result
from opruntime.primitives.views import full
from opruntime.tracing.tensor import Tensor, is_array

Method = Callable[..., Any]

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_ORDERINGS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_COMMON_TYPES = WEAK | {Tensor}


def _is_operand(other: Any) -> bool:
    """Whether the operator is ours to compute. If not, Python asks `other`, as it would after an ndarray."""
    if type(other) in _COMMON_TYPES or is_array(other):
        return True
    if getattr(type(other), "__array_ufunc__", True) is None:
        return False
    return isinstance(other, int | float | complex | list | tuple | range) or hasattr(other, "__array__")


def _forward(ufunc: np.ufunc) -> Method:
    return lambda self, other: call(ufunc, self, other) if _is_operand(other) else NotImplemented


def _reflected(ufunc: np.ufunc) -> Method:
    return lambda self, other: call(ufunc, other, self) if _is_operand(other) else NotImplemented


def _in_place(ufunc: np.ufunc) -> Method:
    def method(self: Tensor, other: Any) -> Any:
        # Declining makes Python use the plain operator and rebind, as it does for a NumPy scalar.
        return call_in_place(ufunc, self, other) if not self._is_scalar and _is_operand(other) else NotImplemented

    return method


def _unary(ufunc: np.ufunc) -> Method:
    return lambda self: call(ufunc, self)


def _equality(ufunc: np.ufunc) -> Method:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or type(other) in (str, bytes):
            return elementwise_result(full(self._layout.shape, ufunc is np.not_equal, BOOL), self)
        return call(ufunc, self, other) if _is_operand(other) else NotImplemented

    return method


def _power(self: Tensor, other: Any) -> Any:
    if type(other) is int and other == 2 and not self._is_scalar:
        return call(np.square, self)  # as in NumPy, where it makes the square of bools int8
    return call(np.power, self, other) if _is_operand(other) else NotImplemented


def _contains(self: Tensor, item: Any) -> bool:
    return bool((self == item).any())


_METHODS: dict[str, Method] = {
    **{name: _forward(ufunc) for name, ufunc in (_ARITHMETIC | _ORDERINGS).items()},
    **{f"r{name}": _reflected(ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{f"i{name}": _in_place(ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{name: _unary(ufunc) for name, ufunc in _UNARY.items()},
    "pow": _power,
    "eq": _equality(np.equal),
    "ne": _equality(np.not_equal),
    "divmod": _forward(np.divmod),
    "rdivmod": _reflected(np.divmod),
    "matmul": lambda self, other: matmul(self, other) if _is_operand(other) else NotImplemented,
    "rmatmul": lambda self, other: matmul(other, self) if _is_operand(other) else NotImplemented,
    "imatmul": lambda self, other: matmul(self, other, out=self) if _is_operand(other) else NotImplemented,
    "contains": _contains,
}
for _name, _method in _METHODS.items():
    setattr(Tensor, f"__{_name}__", _method)
