"""What a block holds for an `np.matrix`, on which much older code is built.

All this is interpreted, as `polyfills.py` is. It must hold for a real matrix too, which `self` is after a host node.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.jit.polyfills import on_host

Function = Callable[..., Any]

GIVE_ARRAYS = (np.asarray, np.array, np.shape, np.size, np.ndim, np.ravel, np.where, np.diag, np.outer)
GIVE_MATRICES = (np.dot, np.transpose, np.zeros_like, np.ones_like)
CALL_METHODS = {np.sum: "sum", np.mean: "mean", np.max: "max", np.min: "min"}
_NUMBERS = (int, float, np.float64, np.float32, np.int64)


def array_in(item: Any) -> Any:
    return item.A if type(item) is np.matrix else item


def _are_flat(operands: tuple[Any, ...]) -> bool:
    return all([type(x) in _NUMBERS or (type(x) in (np.matrix, np.ndarray) and x.ndim <= 2) for x in operands])  # noqa: C419


def on_arrays(function: Function, /, *operands: Any) -> Any:
    return function(*[array_in(x) for x in operands])


def applied(function: Function, /, *operands: Any) -> Any:
    return np.asmatrix(on_arrays(function, *operands)) if _are_flat(operands) else on_host(function, *operands)


def _product(a: Any, b: Any) -> Any:
    if not _are_flat((a, b)):
        return on_host(operator.mul, a, b)
    return np.asmatrix(np.dot(array_in(a), b if type(b) in _NUMBERS else np.asmatrix(b).A))


def _operator(function: Function) -> tuple[Function, Function]:
    return lambda self, other: applied(function, self, other), lambda self, other: applied(function, other, self)


def _in_place(function: Function) -> Function:
    def method(self: Any, other: Any) -> Any:
        if not _are_flat((other,)):
            return on_host(function, self, other)
        function(self.A, array_in(other))
        return self

    return method


def _reduction(name: str) -> Function:
    def method(self: Any, axis: Any = None, *others: Any, **options: Any) -> Any:
        if others or options:
            return on_host(operator.methodcaller(name, axis, *others, **options), self)
        return getattr(self.A, name)() if axis is None else np.asmatrix(getattr(self.A, name)(axis, keepdims=True))

    return method


def _rearranging(name: str) -> Function:
    return lambda self, *arguments, **options: np.asmatrix(getattr(self.A, name)(*arguments, **options))


def _left_to_host(*functions: Function) -> list[Function]:
    def method(function: Function) -> Function:
        return lambda *operands: on_host(function, *operands)

    return list(map(method, functions))


class Matrix:
    __slots__ = ("A",)
    __array_priority__ = np.matrix.__array_priority__
    A: Any

    T = property(lambda self: np.asmatrix(self.A.T))
    A1 = property(lambda self: self.A.ravel())
    shape, size = property(lambda self: self.A.shape), property(lambda self: self.A.size)
    ndim, dtype = property(lambda self: 2), property(lambda self: self.A.dtype)
    sum, mean, max, min = map(_reduction, CALL_METHODS.values())

    transpose, copy, reshape, ravel, flatten = map(_rearranging, ("transpose", "copy", "reshape", "ravel", "flatten"))

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __truediv__, __rtruediv__ = _operator(operator.truediv)
    __lt__, __gt__ = _operator(operator.lt)
    __le__, __ge__ = _operator(operator.le)
    __eq__, __ne__ = _operator(operator.eq)[0], _operator(operator.ne)[0]
    __iadd__, __isub__, __itruediv__ = map(_in_place, (operator.iadd, operator.isub, operator.itruediv))
    __imul__, __bool__, __iter__, __contains__ = _left_to_host(operator.imul, bool, iter, operator.contains)
    __getattr__, __setattr__, __delattr__ = _left_to_host(getattr, setattr, delattr)
    __mul__ = _product

    def __rmul__(self, other: Any) -> Any:
        return _product(other, self)

    def __neg__(self) -> Any:
        return np.asmatrix(-self.A)

    def __len__(self) -> int:
        return len(self.A)

    def __getitem__(self, key: Any) -> Any:
        found = self.A[key]
        if found.ndim not in (1, 2):
            return found if type(found) is not np.ndarray else on_host(operator.getitem, self, key)
        is_column = found.ndim == 1 and type(key) is tuple and len(key) > 1 and np.isscalar(key[1])
        return np.asmatrix(found[:, None] if is_column else found)

    def __setitem__(self, key: Any, item: Any) -> None:
        parts = key if type(key) is tuple else (key,)
        is_basic = all([type(x) in (int, slice) or x is ... or isinstance(x, np.integer) for x in parts])  # noqa: C419
        if is_basic and type(self[key]) is np.matrix:
            self[key].A[...] = item  # a row or a column keeps both its axes
        else:
            self.A[key] = item


def standing_for(array: Any) -> Matrix:
    object.__setattr__(matrix := object.__new__(Matrix), "A", array)
    return matrix
