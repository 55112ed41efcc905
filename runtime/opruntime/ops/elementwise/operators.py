"""Python's operators on tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ops.algebra.products import matmul
from opruntime.ops.elementwise.composites import base_of_half_power
from opruntime.ops.elementwise.ufuncs import call, call_in_place, call_with_keywords
from opruntime.ops.operands import BOOL, WEAK, elementwise_result
from opruntime.primitives.views import full
from opruntime.tracing.tensor import Tensor, is_array, read, wrap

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


def _equals_no_number(other: Any) -> bool:
    if other is None or type(other) in (str, bytes):
        return True
    kind: Any = type(other)
    return kind.__eq__ is object.__eq__ and not (hasattr(other, "__array_ufunc__") or hasattr(other, "__len__"))


def _equality(ufunc: np.ufunc) -> Method:
    def method(self: Tensor, other: Any) -> Any:
        if _is_operand(other):
            return call(ufunc, self, other)
        if _equals_no_number(other):
            return elementwise_result(full(self._layout.shape, ufunc is np.not_equal, BOOL), self)
        return NotImplemented

    return method


def _is_root(base: Tensor, exponent: Any) -> bool:
    return type(exponent) is float and exponent == 0.5 and base._dtype.kind == "f"


def _power(self: Tensor, other: Any) -> Any:
    if type(other) is int and other == 2 and not self._is_scalar:
        return call(np.square, self)  # as in NumPy, where it makes the square of bools int8
    if _is_root(self, other):  # NumPy takes `sqrt` of an array, but `pow` of a scalar
        return call(np.sqrt, wrap(base_of_half_power(read(self)), scalar=True) if self._is_scalar else self)
    return call(np.power, self, other) if _is_operand(other) else NotImplemented


def _power_in_place(self: Tensor, other: Any) -> Any:
    if _is_root(self, other) and not self._is_scalar:
        return call_with_keywords(np.sqrt, self, out=(self,))
    return _in_place(np.power)(self, other)


def _contains(self: Tensor, item: Any) -> bool:
    return bool((self == item).any())


_METHODS: dict[str, Method] = {
    **{name: _forward(ufunc) for name, ufunc in (_ARITHMETIC | _ORDERINGS).items()},
    **{f"r{name}": _reflected(ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{f"i{name}": _in_place(ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{name: _unary(ufunc) for name, ufunc in _UNARY.items()},
    "pow": _power,
    "ipow": _power_in_place,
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
