"""The Python ints and floats of a step that change from call to call, sizes among them."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr, Shape, Size, atom_count
from opruntime.primitives.dispatch import decide, holds, literal, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.views import size_value
from opruntime.tracing.protocols import Overrides

_NUMBERS = (bool, int, float)
_POLYNOMIAL = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)
_LONGEST_POLYNOMIAL = 1024  # multiplied out again and again, one would grow without bound


def _kind(item: Any) -> type:
    return item.kind if isinstance(item, Expr) else type(item)


def _combined(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    kinds = (_kind(a), _kind(b))
    divides = function in (operator.truediv, operator.floordiv, operator.mod)
    if divides and not (isinstance(b, Expr) and b.late) and holds(b, operator.eq, 0):
        raise ZeroDivisionError("division by zero")
    if function in _POLYNOMIAL and kinds == (int, int) and atom_count(a) * atom_count(b) <= _LONGEST_POLYNOMIAL:
        result = function(a, b)
        if divides and isinstance(b, Expr) and b.late and isinstance(result, Expr):
            state.context.attempt(result)
        return result
    if kinds == (bool, bool) and function in (operator.and_, operator.or_, operator.xor):
        return attempted(function, a, b, kind=bool)
    kind = float if float in kinds or function is operator.truediv else int
    if function is operator.pow:
        if kind is int and holds(b, operator.lt, 0):
            kind = float
        elif kinds[1] is float and not _is_guarded(a) and holds(a, operator.lt, 0):
            return decide(a) ** decide(b)  # it may be complex
    return attempted(function, a, b, kind=kind)


def _is_guarded(item: Any) -> bool:
    """Whether the graph computes with it, and leaves to plain Python the runs on which a result is not finite."""
    return isinstance(item, Expr) and item.late and state.context.is_rolling


def attempted(function: Callable[..., Any], *arguments: Any, kind: type) -> Expr:
    """`symbolic.call` for a function that may raise. A call in which it would is traced anew."""
    result: Expr = symbolic.call(function, *arguments, kind=kind)
    state.context.attempt(result)
    return result


def _binary(function: Callable[[Any, Any], Any], *, reflected: bool = False, relation: bool = False) -> Any:
    def method(self: "Symbolic", other: Any) -> Any:
        if type(other) is not Symbolic and type(other) not in _NUMBERS:
            if isinstance(other, Overrides | np.ndarray | np.generic) or hasattr(other, "__cuda_array_interface__"):
                return NotImplemented
            return function(other, decide(self.expr)) if reflected else function(decide(self.expr), other)
        a, b = (unwrapped(other), self.expr) if reflected else (self.expr, unwrapped(other))
        return holds(a, function, b) if relation else wrapped(_combined(function, a, b))

    return method


def _sum_kind(expr: Expr) -> type:
    return float if expr.kind is float else int


def _unary(function: Callable[[Any], Any], kind: type | None = None) -> Any:
    return lambda self: wrapped(attempted(function, self.expr, kind=kind or _sum_kind(self.expr)))


def _on_real_value(function: Any) -> Any:
    return lambda self, *arguments: function(decide(self.expr), *arguments)


class Symbolic(Overrides):
    """Arithmetic on it stays in the graph. Where Python needs its value, the graph is kept for that value.

    It is no subclass of int or float, which C code would read unnoticed, yet `isinstance` takes it for one.
    """

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.expr.kind

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, reflected=True)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __xor__ = __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift), _binary(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _binary(operator.rshift), _binary(operator.rshift, reflected=True)
    __eq__, __ne__ = _binary(operator.eq, relation=True), _binary(operator.ne, relation=True)
    __lt__, __le__ = _binary(operator.lt, relation=True), _binary(operator.le, relation=True)
    __gt__, __ge__ = _binary(operator.gt, relation=True), _binary(operator.ge, relation=True)
    __abs__, __invert__ = _unary(abs), _unary(operator.invert)
    __floor__, __ceil__, __trunc__ = _unary(math.floor, int), _unary(math.ceil, int), _unary(math.trunc, int)
    __index__, __float__, __complex__ = map(_on_real_value, (operator.index, float, complex))
    __hash__, __repr__, __format__ = map(_on_real_value, (hash, repr, format))

    def __int__(self) -> int:
        """One graph serves all the floats that have this whole part."""
        return operator.index(self if self.expr.kind is int else math.trunc(self))

    def __neg__(self) -> Any:
        return wrapped(symbolic.call(operator.neg, self.expr, kind=float)) if self.expr.kind is float else self * -1

    def __pos__(self) -> Any:
        return self * 1 if self.expr.kind is bool else self

    def __bool__(self) -> bool:
        return holds(self.expr, operator.ne, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: Any = None) -> Any:
        kind = int if digits is None else _sum_kind(self.expr)
        return wrapped(attempted(round, self.expr, unwrapped(digits), kind=kind))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.array(decide(self.expr), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.expr.kind, name):
            raise AttributeError(f"{self.expr.kind.__name__!r} object has no attribute {name!r}")
        return getattr(decide(self.expr), name)

    def __deepcopy__(self, memo: Any = None) -> "Symbolic":
        return self

    __copy__ = __deepcopy__


def wrapped(item: Any) -> Any:
    """A size or scalar as the user's code sees it."""
    return Symbolic(item) if isinstance(item, Expr) else item


def unwrapped(item: Any) -> Any:
    return item.expr if type(item) is Symbolic else item


def as_size(item: Any) -> Size:
    """Anything that Python takes as an index, as a size for a primitive, with no guard."""
    if type(item) is int:
        return item
    if type(item) is Symbolic and item.expr.kind is int:
        return item.expr
    size: Size = item._as_size() if hasattr(type(item), "_as_size") else operator.index(item)
    return size


def as_shape(items: Iterable[Any]) -> Shape:
    return tuple([as_size(item) for item in items])


def _is_size(expr: Expr) -> bool:
    return expr.kind is int and all(symbol.is_dimension or symbol.is_late for symbol in expr.symbols)


def is_size_polynomial(expr: Expr) -> bool:
    """Whether kernels may as well take it as an argument, since it changes only along with the sizes."""
    return _is_size(expr) and isinstance(expr, symbolic.Symbol | symbolic.Polynomial)


def scalar_value(number: Any, dtype: np.dtype[Any]) -> Value:
    """A Python scalar, symbolic or not, as a 0-d value. An int that does not fit raises OverflowError."""
    if type(number) is not Symbolic:
        return literal(number, dtype)
    expr = number.expr
    if expr.late and (holder := state.context.holder_of(expr, dtype)):
        return holder
    if expr.kind is int and dtype.kind in "iu" and not (_is_size(expr) and dtype == np.int64):
        limits = np.iinfo(dtype)
        if holds(expr, operator.lt, int(limits.min)) or holds(expr, operator.gt, int(limits.max)):
            raise OverflowError(f"Python integer {number} out of bounds for {dtype}")
    if is_size_polynomial(expr):
        return cast(size_value(expr), dtype)
    value: Value = state.context.scalar(expr, dtype)
    return value
