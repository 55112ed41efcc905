"""The methods of NumPy's generators, on a tensor that holds the state. See Note [Draws] in `primitives/draws.py`.

They take only what NumPy takes. For the rest, and for what has no kernel, they raise before they change the state.
"""

import operator
from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, Size, product
from opruntime.ops.conversion import asarray, converted
from opruntime.ops.operands import WEAK
from opruntime.ops.selection.taking import taken
from opruntime.ops.shape_arguments import one_axis, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply_many, holds, literal
from opruntime.primitives.draws import DRAW, Sampler
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, broadcast_to, reshape, size_value, take_slice
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import Symbolic, as_size, wrapped
from opruntime.tracing.tensor import Tensor, is_tensor, read, wrap, write

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)
_FILL_SUFFIXES = {_FLOAT64: "", np.dtype(np.float32): "_f"}
_MOST_TRIALS_BY_INVERSION = 60  # whatever the chance
_LARGEST_POISSON_MEAN = 2.0**63 - 10 * 2.0**31.5

Drawn = tuple[Tensor, bool]  # with whether NumPy gives a Python number in its place


class NoKernel(Exception):  # noqa: N818 - a signal to let NumPy draw, which users never see
    pass


def _need(condition: Any) -> None:
    if not condition:
        raise NoKernel


def _parameter(item: Any, dtype: np.dtype[Any]) -> Any:
    """A Python number that is known before the graph runs, or else a tensor of `dtype`."""
    if type(item) in WEAK:
        _need(item.__class__ in (int, float) and np.can_cast(item.__class__, dtype))
        is_known = type(item) is not Symbolic or not item.expr.late
        return (item if dtype == INDEX else item * 1.0) if is_known else wrap(converted(item, dtype))
    tensor = asarray(item)
    _need(np.can_cast(tensor.dtype, dtype) and not tensor._is_tracked())
    return wrap(ew.cast(read(tensor), dtype))


def _shape(size: Any, *parameters: Any) -> Shape:
    shapes = [item._layout.shape for item in parameters if is_tensor(item)]
    shape = sizes_of(size) if size is not None else ew.common_shape("draw", shapes, shapes) if shapes else ()
    _need(not any(map(is_late, shape)) and holds(product(shape), operator.gt, 0))
    return shape


def _operand(item: Any, dtype: np.dtype[Any], shape: Shape) -> Value:
    value = converted(item, dtype)
    return broadcast_to(value, shape) if value.shape else value


def _checked(name: str, value: Value, *conditions: Any) -> Value:
    """`value`, once the conditions have held. A kernel might never end with parameters that NumPy refuses."""
    for condition in conditions:
        if not is_tensor(condition):
            _need(condition)
            continue
        breaches = ew.cast(ew.logical_not(read(condition)), INDEX)
        if breaches.shape:
            breaches = reshape(reduce("maximum", breaches, tuple(range(breaches.ndim))), ())
        zero = ew.check_index(breaches, 1, f"{name}: a parameter is out of range", ValueError)
        value = ew.where(ew.cast(zero, _BOOL), literal(0, value.dtype), value)
    return value


def _is_nonnegative(x: Any) -> Any:
    """NumPy refuses -0.0."""
    return ~np.signbit(x) if is_tensor(x) else x > 0 or (type(x) is float and not np.signbit(x))


class _Shared:
    """What both kinds of generator draw alike. `state` gives the tensor of a bit generator of the type `kind`."""

    _masks: bool  # whether it draws bounded integers by masking, and not by Lemire's method

    def __init__(self, kind: type, state: Callable[[], Tensor], spare_normal: Callable[[], Tensor]) -> None:
        self._kind, self._state, self._spare_normal = kind, state, spare_normal

    def _draw(
        self, kernel: str, function: str, shape: Shape, dtype: np.dtype[Any], *operands: Value, option: bool = False
    ) -> Value:
        sampler, state = Sampler(self._kind, kernel, function and f"random_{function}", option, dtype), self._state()
        following, numbers, *spare = apply_many(DRAW, (read(state), *operands), sampler, shape)
        write(state, following)
        if spare:
            write(self._spare_normal(), spare[0])
        return numbers

    @staticmethod
    def _result(numbers: Value, size: Any, is_pythons: bool = True) -> Drawn:
        is_single = size is None and not numbers.shape
        return wrap(numbers, scalar=is_single), is_single and is_pythons

    def _standard(self, name: str, size: Any = None, dtype: Any = np.float64) -> Drawn:
        dtype = np.dtype(dtype)
        _need(dtype in _FILL_SUFFIXES)
        numbers = self._draw("standard", f"standard_{name}_fill{_FILL_SUFFIXES[dtype]}", _shape(size), dtype)
        return self._result(numbers, size)

    def _scaled(self, name: str, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *conditions: Any) -> Drawn:
        loc, scale = _parameter(loc, _FLOAT64), _parameter(scale, _FLOAT64)
        shape = _shape(size, loc, scale)
        place, spread = _operand(loc, _FLOAT64, shape), _operand(scale, _FLOAT64, shape)
        spread = _checked(name, spread, _is_nonnegative(scale), *conditions)
        if name == "normal" and self._masks:
            numbers = self._draw("polar_normal", "", shape, _FLOAT64, place, spread, read(self._spare_normal()))
        else:
            numbers = self._draw("scaled", name, shape, _FLOAT64, place, spread)
        return self._result(numbers, size)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Drawn:
        return self._scaled("normal", loc, scale, size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Drawn:
        return self._scaled("gumbel", loc, scale, size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Drawn:
        return self._scaled("laplace", loc, scale, size)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Drawn:
        lam = _parameter(lam, _FLOAT64)
        shape = _shape(size, lam)
        mean = _checked("poisson", _operand(lam, _FLOAT64, shape), (lam >= 0) & (lam <= _LARGEST_POISSON_MEAN))
        return self._result(self._draw("poisson", "poisson", shape, INDEX, mean), size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Drawn:
        low = _parameter(low, _FLOAT64)
        width = _parameter(high, _FLOAT64) - low
        return self._scaled("uniform", low, width, size, width < np.inf)

    def _integers(self, low: Any, high: Any, size: Any, dtype: Any, is_closed: bool) -> Drawn:
        is_pythons, dtype = dtype is int, np.dtype(dtype)
        _need(dtype.kind in "iu" and dtype.isnative)
        low, high = (_parameter(bound, INDEX) for bound in ((0, low) if high is None else (low, high)))
        shape, limits = _shape(size, low, high), np.iinfo(dtype)
        _need(dtype.itemsize >= 4 or not _shape(None, low, high))  # narrower numbers share the bits of one word
        last = high if is_closed else high - 1
        conditions = [low <= high if is_closed else low < high]
        if dtype != INDEX:
            conditions += [low >= limits.min, last <= min(limits.max, np.iinfo(INDEX).max)]
        bounds = _operand(low, INDEX, shape), _checked("integers", _operand(last, INDEX, shape), *conditions)
        name = f"uint{limits.bits}"
        numbers = self._draw(name, f"bounded_{name}_fill", shape, dtype, *bounds, option=self._masks)
        return self._result(numbers, size, is_pythons)

    def _binomial(self, kernel: str, function: str, n: Any, p: Any, size: Any) -> Drawn:
        n, p = _parameter(n, INDEX), _parameter(p, _FLOAT64)
        shape = _shape(size, n, p)
        trials = _checked("binomial", _operand(n, INDEX, shape), n >= 0)
        chance = _checked("binomial", _operand(p, _FLOAT64, shape), (p >= 0) & (p <= 1))
        return self._result(self._draw(kernel, function, shape, INDEX, trials, chance), size)

    def _permutation(self, count: Size) -> Value:
        return self._draw("permutation", "interval", _shape((wrapped(count),)), INDEX)

    def permutation(self, x: Any) -> Drawn:
        _need(x.__class__ is int)
        return wrap(self._permutation(as_size(x))), False

    def _distinct(self, population: Size, count: Size, shuffle: bool) -> Value:
        raise NotImplementedError

    def _choice(self, a: Any, size: Any, replace: Any, p: Any, axis: Any, shuffle: Any) -> Drawn:
        items, shape = None if a.__class__ is int else asarray(a), _shape(size)
        _need(items is None or (items.ndim and not items._is_tracked()))
        _need(type(replace) is type(shuffle) is bool and (replace or p is None) and (shape or size is None))
        axis = 0 if items is None else one_axis(axis, items.ndim)
        (population,) = _shape((a if items is None else items.shape[axis],))
        if p is not None:
            picks = self._weighted(p, population, shape)
        elif replace:
            picks = read(self._integers(wrapped(population), None, size, INDEX, False)[0])
        else:
            _need(holds(product(shape), operator.le, population))
            picks = reshape(self._distinct(population, product(shape), shuffle), shape)
        if items is None:
            return self._result(picks, size)
        return self._result(taken(read(items), picks, axis), size, False)

    def _weighted(self, p: Any, population: Size, shape: Shape) -> Value:
        chances = _parameter(p, _FLOAT64)
        _need(is_tensor(chances) and chances.ndim == 1 and holds(chances._layout.shape[0], operator.eq, population))
        precision = np.finfo(p.dtype if is_tensor(p) and p.dtype.kind == "f" else _FLOAT64)
        operands = read(chances), size_value(population), literal(float(np.sqrt(precision.eps)), _FLOAT64)
        picks = self._draw("weighted", "", shape, INDEX, *operands)
        return ew.check_index(picks, population, "choice: p must not be negative, and must sum to 1", ValueError)


class Generator(_Shared):
    _masks = False

    random = partialmethod(_Shared._standard, "uniform")
    standard_normal = partialmethod(_Shared._standard, "normal")

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Drawn:
        return self._scaled("lognormal", mean, sigma, size)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None) -> Drawn:
        shape = _parameter(shape, _FLOAT64)
        return self._scaled("gamma", shape, scale, size, _is_nonnegative(shape))

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Drawn:
        return self.gamma(1.0, scale, size)

    def beta(self, a: Any, b: Any, size: Any = None) -> Drawn:
        a, b = _parameter(a, _FLOAT64), _parameter(b, _FLOAT64)
        return self._scaled("beta", a, b, size, a > 0, b > 0)

    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
    ) -> Drawn:
        _need(type(endpoint) is bool)
        return self._integers(low, high, size, dtype, endpoint)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Drawn:
        return self._binomial("binomial", "binomial", n, p, size)

    def choice(
        self, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: Any = 0, shuffle: Any = True
    ) -> Drawn:
        return self._choice(a, size, replace, p, axis, shuffle)

    def _distinct(self, population: Size, count: Size, shuffle: bool) -> Value:
        """The limits are NumPy's."""
        if holds(population, operator.gt, 10_000) and holds(count, operator.gt, population // (50 if shuffle else 20)):
            everyone = self._draw("shuffled_tail", "bounded_uint64", (population,), INDEX, size_value(count))
            return take_slice(everyone, (population - count,), (1,), (count,))
        return self._draw("subset", "bounded_uint64", (count,), INDEX, size_value(population), option=shuffle)


class RandomState(_Shared):
    _masks = True

    def random_sample(self, size: Any = None) -> Drawn:
        return self._standard("uniform", size)

    random = random_sample

    def standard_normal(self, size: Any = None) -> Drawn:
        return self.normal(-0.0, 1.0, size)  # which changes no bit

    def rand(self, *sizes: Any) -> Drawn:
        return self.random_sample(sizes or None)

    def randn(self, *sizes: Any) -> Drawn:
        return self.standard_normal(sizes or None)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Drawn:
        scale = _parameter(scale, _FLOAT64)
        shape = _shape(size, scale)
        mean = _checked("exponential", _operand(scale, _FLOAT64, shape), _is_nonnegative(scale))
        return self._result(self._draw("exponential_by_inversion", "", shape, _FLOAT64, mean), size)

    def randint(self, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Drawn:
        return self._integers(low, high, size, dtype, False)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Drawn:
        _need(type(n) is int and n <= _MOST_TRIALS_BY_INVERSION)
        return self._binomial("binomial_by_inversion", "", n, p, size)

    def choice(self, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Drawn:
        _need(a.__class__ is int or asarray(a).ndim == 1)
        return self._choice(a, size, replace, p, 0, True)

    def _distinct(self, population: Size, count: Size, shuffle: bool) -> Value:
        return take_slice(self._permutation(population), (0,), (1,), (count,))
