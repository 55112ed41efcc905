"""Primitives that act on each element: NumPy's ufuncs, casts and a few of our own. Operands broadcast."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from opruntime.ir.graph import Node, Primitive, Value, concrete
from opruntime.ir.symbolic import Shape, Size
from opruntime.primitives._dispatch import elementwise_types, stretched_shape
from opruntime.primitives.dispatch import apply, holds, literal, shape_error, shown
from opruntime.primitives.views import INDEX, RESHAPE, Fold, broadcast_to, reshape, size_value

Rule = Callable[..., Value] | None  # None is a gradient of zero

_ROLES = {"x": 0, "y": 1, "z": 2, "out": -1}
_RIGHT_FOR_COMPLEX = {
    *("add", "subtract", "multiply", "divide", "negative", "positive", "reciprocal", "square", "sqrt", "power"),
    *("float_power", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh"),
    *("tanh", "arcsin", "arccos", "arctan", "arcsinh", "arctanh", "where", "cast", "conjugate", "absolute"),
}


class Elementwise(Primitive):
    """The loop instruction `op`, with a gradient rule for each operand.

    A rule takes the cotangent, then whichever of the operands x, y, z and the result `out` it
    names. Only those are kept for the backward pass.
    """

    def __init__(self, op: str, *rules: Rule, name: str | None = None) -> None:
        self.op = op
        self.name = name or op
        self.rules = rules
        self.loops: dict[tuple[np.dtype[Any], ...], np.dtype[Any]] = {}  # what `result_dtype` need not be asked again
        self.differentiates_complex = op in _RIGHT_FOR_COMPLEX
        self.reads = [
            () if rule is None else [_ROLES[n] for n in rule.__code__.co_varnames[1 : rule.__code__.co_argcount]]
            for rule in rules
        ]

    def __call__(self, *operands: Any) -> Value:
        """Apply it to values of the right dtypes. A Python number takes the last value's dtype."""
        shape = None
        for operand in operands:
            if type(operand) is not Value:
                dtype = next(other.dtype for other in reversed(operands) if type(other) is Value)
                return self(*[other if type(other) is Value else literal(other, dtype) for other in operands])
            if operand.shape:
                shape = operand.shape if shape is None or shape == operand.shape else ()
        return apply(self, aligned(self.name, operands) if shape == () else operands)

    def result_dtype(self, dtypes: tuple[np.dtype[Any], ...], *attributes: Any) -> np.dtype[Any]:
        return dtypes[-1]

    infer = elementwise_types

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return self.reads[position] if self.rules else ()

    def gradient(self, cotangent: Value, position: int, node: Node) -> Any:
        if not self.rules:
            return super().gradient(cotangent, position, node)
        rule = self.rules[position]
        if rule is None:
            return None
        values = node.operands + node.outputs
        result = rule(cotangent, *[values[role] for role in self.reads[position]])
        return result if result.shape == values[position].shape else Fold(result)

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        """The Jacobians are diagonal, so each is its own transpose."""
        if not self.rules:
            return None
        values = node.operands + node.outputs
        terms = [
            rule(tangent, *[values[role] for role in reads])
            for tangent, rule, reads in zip(tangents, self.rules, self.reads, strict=True)
            if tangent and rule
        ]
        return [broadcast_to(reduce(add, terms), values[-1].shape) if terms else None]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        rank = node.outputs[0].ndim
        padded = [
            reshape(x, (size, *[1] * (rank - own.ndim), *own.shape)) if x.ndim > own.ndim else x
            for x, own in zip(operands, node.operands, strict=True)
        ]
        return [apply(self, tuple(padded), *node.attributes)]


def _settled(name: str, given: Sequence[Shape], named: Sequence[Shape]) -> list[Shape]:
    """The shapes, checked to broadcast, with a literal 1 for each size that stretches."""
    shapes = [list(shape) for shape in given]
    for axis in range(-1, -1 - max(map(len, shapes)), -1):
        size: Size = 1
        settled: list[list[Size]] = []
        for shape in shapes:
            if len(shape) < -axis or shape[axis] == 1:
                continue
            if size != 1 and shape[axis] != size and not holds(shape[axis], operator.eq, size):
                if holds(shape[axis], operator.eq, 1):
                    shape[axis] = 1
                    continue
                if not holds(size, operator.eq, 1):
                    listed = " and ".join(str(shown(shape)) for shape in named)
                    raise shape_error(f"{name}: operands could not be broadcast together with shapes {listed}")
                while settled:
                    settled.pop()[axis] = 1
            size = shape[axis]
            settled.append(shape)
    return [tuple(shape) for shape in shapes]


@lru_cache(maxsize=1024)
def _broadcast_as_written(*shapes: Shape) -> bool:
    """Whether the shapes broadcast whatever values their symbols have."""
    columns = zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1)
    return all(len({*sizes, 1}) <= 2 for sizes in columns)


def aligned(name: str, operands: Sequence[Value]) -> tuple[Value, ...]:
    """The operands, checked to broadcast, with a literal 1 for each size that stretches."""
    shapes = [operand.shape for operand in operands]
    if _broadcast_as_written(*shapes):
        return tuple(operands)
    pairs = zip(operands, _settled(name, shapes, shapes), strict=True)
    return tuple([x if x.shape == shape else apply(RESHAPE, (x,), shape) for x, shape in pairs])


def common_shape(name: str, shapes: Sequence[Shape], named: Sequence[Shape] = ()) -> Shape:
    """The broadcast of `shapes`. An error lists `named`, if they are only parts of those."""
    return reduce(stretched_shape, _settled(name, shapes, named or shapes))


class Ufunc(Elementwise):
    """One of NumPy's ufuncs with a single output. Its operands have the dtypes of one of its loops."""

    def __init__(self, ufunc: np.ufunc, *rules: Rule, name: str | None = None) -> None:
        super().__init__(ufunc.__name__, *rules, name=name)
        self.ufunc = ufunc

    def result_dtype(self, dtypes: tuple[np.dtype[Any], ...], *attributes: Any) -> np.dtype[Any]:
        *loop, result = self.ufunc.resolve_dtypes((*dtypes, None))
        if tuple(loop) != dtypes:
            given, needed = (" and ".join(map(str, group)) for group in (dtypes, loop))
            raise TypeError(f"{self.name}: no kernel takes {given}; cast the operands to {needed}")
        self.loops[dtypes] = result
        return result


class _Absolute(Ufunc):
    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        """From complex numbers to real ones, the Jacobian is not its own transpose."""
        return None if node.operands[0].dtype.kind == "c" else super().tangent(tangents, node)


class _Cast(Elementwise):
    def result_dtype(self, dtypes: tuple[np.dtype[Any], ...], *attributes: Any) -> np.dtype[Any]:
        return attributes[0]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return cast(cotangent, node.operands[0].dtype)

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None]:
        return [tangents[0] and cast(tangents[0], node.outputs[0].dtype)]


class _CheckIndex(Elementwise):
    """Attributes: the exception type, and its message as a format of `index` and `size`."""

    foldable = False
    checks = True


CAST, CHECK_INDEX = _Cast("cast"), _CheckIndex("check_index")
where: Elementwise = Elementwise("where", None, lambda g, x: where(x, g, 0), lambda g, x: where(x, 0, g))
erf = Elementwise("erf", lambda g, x: multiply(g, multiply(2 / math.sqrt(math.pi), exp(negative(square(x))))))
random_bits = Elementwise("random_bits")  # Philox2x32-10 of (key, counter), both uint64


def cast(x: Value, dtype: np.dtype[Any]) -> Value:
    if x.dtype == dtype:
        return x
    if isinstance(x.array, np.generic) and x.dtype.kind != "c":
        with np.errstate(all="ignore"):
            return concrete(x.array.astype(dtype))
    return apply(CAST, (x,), dtype)


def check_index(index: Value, size: Size, message: str, error: type[Exception] = IndexError) -> Value:
    """An int64 `index` brought from [-size, size) into [0, size). Any other stops the run with `error`."""
    return apply(CHECK_INDEX, (cast(index, INDEX), size_value(size)), error, message)


def is_differentiable(dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "biu"


_UFUNCS: dict[np.ufunc, Ufunc] = {}


def primitive_for(ufunc: np.ufunc) -> Ufunc:
    return _UFUNCS.get(ufunc) or _define(ufunc)


def _define(ufunc: np.ufunc, *rules: Rule) -> Ufunc:
    _UFUNCS[ufunc] = Ufunc(ufunc, *rules)
    return _UFUNCS[ufunc]


def _share(g: Value, loses: Value, ties: Value) -> Value:
    return where(loses, 0, where(ties, multiply(g, 0.5), g))


def _power_base(g: Value, x: Value, y: Value) -> Value:
    if isinstance(y.array, np.generic):
        return multiply(g, multiply(y, power(x, (y.array.item() or 1) - 1)))
    return multiply(g, multiply(y, power(x, where(equal(y, 0), y, subtract(y, 1)))))


def _power_exponent(g: Value, x: Value, y: Value, out: Value) -> Value:
    return multiply(g, multiply(out, log(where(logical_and(equal(x, 0), greater_equal(y, 0)), 1, x))))


def _conjugated(x: Value) -> Value:
    return conjugate(x) if x.dtype.kind == "c" else x


def _direction(x: Value) -> Value:
    """The conjugate of `x / |x|`, or 0."""
    if x.dtype.kind != "c":
        return sign(x)
    length = absolute(x)
    return divide(conjugate(x), cast(where(equal(length, 0), 1, length), x.dtype))


def _unit_circle(x: Value) -> Value:
    return multiply(subtract(1, x), add(1, x))


def _radius_squared(x: Value, y: Value) -> Value:
    """Infinite at the origin, where PyTorch takes the gradient of an angle to be 0."""
    squared = add(square(x), square(y))
    return where(equal(squared, 0), math.inf, squared)


equal, not_equal, less, less_equal = map(_define, (np.equal, np.not_equal, np.less, np.less_equal))
greater, greater_equal, isnan, isfinite = map(_define, (np.greater, np.greater_equal, np.isnan, np.isfinite))
logical_and, logical_or, logical_not = map(_define, (np.logical_and, np.logical_or, np.logical_not))
add = _define(np.add, lambda g: g, lambda g: g)
subtract = _define(np.subtract, lambda g: g, lambda g: negative(g))
multiply: Ufunc = _define(np.multiply, lambda g, y: multiply(g, y), lambda g, x: multiply(g, x))
divide: Ufunc = _define(np.divide, lambda g, y: divide(g, y), lambda g, y, out: negative(multiply(divide(g, y), out)))
negative: Ufunc = _define(np.negative, lambda g: negative(g))
square: Ufunc = _define(np.square, lambda g, x: multiply(g, add(x, x)))
sqrt = _define(np.sqrt, lambda g, out: divide(g, add(out, out)))
power = _define(np.power, _power_base, _power_exponent)
exp: Ufunc = _define(np.exp, lambda g, out: multiply(g, out))
exp2 = _define(np.exp2, lambda g, out: multiply(g, multiply(out, math.log(2))))
log = _define(np.log, lambda g, x: divide(g, x))
sin = _define(np.sin, lambda g, x: multiply(g, cos(x)))
cos: Ufunc = _define(np.cos, lambda g, x: negative(multiply(g, sin(x))))
sinh = _define(np.sinh, lambda g, x: multiply(g, cosh(x)))
cosh: Ufunc = _define(np.cosh, lambda g, x: multiply(g, sinh(x)))
tanh = _define(np.tanh, lambda g, out: multiply(g, subtract(1, square(out))))
sign = _define(np.sign, None)
absolute: Ufunc = _Absolute(np.absolute, lambda g, x: multiply(cast(g, x.dtype), _direction(x)))
_UFUNCS[np.absolute] = absolute
floor_divide = _define(np.floor_divide, None, None)
trunc, floor, rint = (_define(ufunc, None) for ufunc in (np.trunc, np.floor, np.rint))
maximum = _define(
    np.maximum, lambda g, x, y: _share(g, less(x, y), equal(x, y)), lambda g, x, y: _share(g, less(y, x), equal(x, y))
)
minimum = _define(
    np.minimum, lambda g, x, y: _share(g, less(y, x), equal(x, y)), lambda g, x, y: _share(g, less(x, y), equal(x, y))
)
# At the bound, PyTorch's clamp passes the whole gradient and its relu none.
clip_below = Ufunc(
    np.maximum, lambda g, x, y: where(greater_equal(x, y), g, 0), lambda g, x, y: where(less(x, y), g, 0), name="clip"
)
clip_above = Ufunc(
    np.minimum, lambda g, x, y: where(less_equal(x, y), g, 0), lambda g, x, y: where(less(y, x), g, 0), name="clip"
)
rectify = Ufunc(np.maximum, lambda g, out: where(less_equal(out, 0), 0, g), None, name="relu")
# The last step of a norm or a standard deviation, whose gradient PyTorch takes to be 0 at 0.
root_of_squares = Ufunc(np.sqrt, lambda g, out: divide(g, where(equal(out, 0), math.inf, add(out, out))))
# The parts of `rt.nn`'s attention that passes/attention.py knows by name. The last two spare a query that sees nothing.
causal = Ufunc(np.less_equal, name="causal")  # of the numbers of the keys and of the queries
finite_peak = Ufunc(np.maximum, None, None, name="maximum")  # of the highest score and the lowest float
nonzero_total = Ufunc(np.maximum, lambda g: g, None, name="maximum")  # and 1, which any other total has reached

_define(np.positive, lambda g: g)
conjugate: Ufunc = _define(np.conjugate, lambda g: _conjugated(g))
_define(np.fabs, *absolute.rules)
_define(np.float_power, *power.rules)
_define(np.reciprocal, lambda g, out: negative(multiply(g, square(out))))
_define(np.cbrt, lambda g, out: divide(g, multiply(3, square(out))))
_define(np.expm1, lambda g, out: multiply(g, add(out, 1)))
log2 = _define(np.log2, lambda g, x: divide(g, multiply(x, math.log(2))))
_define(np.log10, lambda g, x: divide(g, multiply(x, math.log(10))))
log1p = _define(np.log1p, lambda g, x: divide(g, add(x, 1)))
_define(np.tan, lambda g, out: multiply(g, add(1, square(out))))
_define(np.arcsin, lambda g, x: divide(g, sqrt(_unit_circle(x))))
_define(np.arccos, lambda g, x: negative(divide(g, sqrt(_unit_circle(x)))))
_define(np.arctan, lambda g, x: divide(g, add(1, square(x))))
_define(np.arcsinh, lambda g, x: divide(g, sqrt(add(square(x), 1))))
_define(np.arccosh, lambda g, x: divide(g, sqrt(negative(_unit_circle(x)))))
_define(np.arctanh, lambda g, x: divide(g, _unit_circle(x)))
_define(
    np.arctan2,
    lambda g, x, y: multiply(g, divide(y, _radius_squared(x, y))),
    lambda g, x, y: negative(multiply(g, divide(x, _radius_squared(x, y)))),
)
_define(np.hypot, lambda g, x, out: multiply(g, divide(x, out)), lambda g, y, out: multiply(g, divide(y, out)))
_define(
    np.logaddexp,
    lambda g, x, y: divide(g, add(1, exp(subtract(y, x)))),
    lambda g, x, y: divide(g, add(1, exp(subtract(x, y)))),
)
_define(
    np.logaddexp2,
    lambda g, x, y: divide(g, add(1, exp2(subtract(y, x)))),
    lambda g, x, y: divide(g, add(1, exp2(subtract(x, y)))),
)
for _extreme in (np.fmax, np.fmin):
    _define(_extreme, lambda g, x, out: where(equal(x, out), g, 0), lambda g, x, out: where(equal(x, out), 0, g))
remainder = _define(np.remainder, lambda g: g, lambda g, x, y: negative(multiply(g, floor_divide(x, y))))
_define(np.fmod, lambda g: g, lambda g, x, y: negative(multiply(g, trunc(divide(x, y)))))
copysign = _define(np.copysign, lambda g, x, out: multiply(g, multiply(sign(x), sign(out))), None)
_define(np.heaviside, None, lambda g, x: where(equal(x, 0), g, 0))
_define(np.nextafter, lambda g: g, None)
ldexp: Ufunc = _define(np.ldexp, lambda g, y: ldexp(g, y), None)
for _stepped in (np.ceil, np.spacing):
    _define(_stepped, None)
for _to_radians in (np.deg2rad, np.radians):
    _define(_to_radians, lambda g: multiply(g, math.pi / 180))
for _to_degrees in (np.rad2deg, np.degrees):
    _define(_to_degrees, lambda g: multiply(g, 180 / math.pi))
