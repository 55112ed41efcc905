"""Differences, integrals, interpolation and polynomials of sampled functions."""

import operator
from typing import Any

import numpy as np

from opruntime.ops.arrangement.joining import along
from opruntime.ops.elementwise.ufuncs import call
from opruntime.ops.operands import BOOL, FLOAT64, WEAK, as_operand, axes_of, inexact, value_as
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.shape_arguments import check_cast, fixed_int, memory_order, one_axis, replaced, sizes_of
from opruntime.primitives.dispatch import holds, same_shape, shape_error, shown
from opruntime.primitives.indexing import searchsorted
from opruntime.primitives.views import broadcast_to, concatenate, iota
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


def _steps(x: Tensor, axis: int) -> Tensor:
    return call(np.not_equal if x._dtype == BOOL else np.subtract, along(x, axis, 1, None), along(x, axis, None, -1))


def _lying_along(x: Tensor, axis: int, ndim: int) -> Tensor:
    """A 1-d tensor, shaped to broadcast along one axis of an array with `ndim` of them."""
    return x[(slice(None),) + (None,) * (ndim - 1 - axis)]


@implements(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x, order = as_tensor(a), fixed_int(n)
    if order == 0:
        return x
    if order < 0:
        raise ValueError(f"order must be non-negative but got {order}")
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = one_axis(axis, x.ndim)
    parts = [as_tensor(part) for part in (prepend, x, append) if part is not None]
    if len(parts) > 1:
        edge = replaced(x._layout.shape, axis, 1)
        x = as_tensor(np.concatenate([p if p.ndim else wrap(broadcast_to(read(p), edge)) for p in parts], axis))
    for _ in range(order):
        x = _steps(x, axis)
    return x


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    x = as_tensor(ary).ravel()
    parts = [as_tensor(part).ravel() for part in (to_begin, x[1:] - x[:-1], to_end) if part is not None]
    for part in parts:
        check_cast(part._dtype, x._dtype, "same_kind")
    return np.concatenate([part.astype(x._dtype) for part in parts])


def _parabola_slope(f: list[Tensor], gaps: list[Any], where: int) -> Any:
    """The slope at point `where` of the parabola through three points with these gaps between them."""
    before, after = gaps
    first, second = (f[1] - f[0]) / before, (f[2] - f[1]) / after
    curvature = (second - first) / (before + after)
    return second + curvature * after if where == 2 else first + curvature * (before if where else -before)


def _derivative(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Any:
    if holds(f._layout.shape[axis], operator.le, edge_order):
        raise shape_error(f"gradient: axis {axis} of shape {shown(f._layout.shape)} needs {edge_order + 1} elements")
    is_even = type(spacing) in WEAK or not spacing.ndim
    if not is_even:
        if not same_shape(spacing._layout.shape, (f._layout.shape[axis],)):
            raise shape_error("gradient: distances must be scalars, or 1-d with the length of their dimension")
        spacing = _steps(spacing.astype(inexact(spacing._dtype)), 0)

    def points(*bounds: tuple[Any, Any]) -> list[Tensor]:
        return [along(f, axis, *bound) for bound in bounds]

    def gaps(*bounds: tuple[Any, Any]) -> list[Any]:
        return [spacing if is_even else _lying_along(spacing[slice(*bound)], axis, f.ndim) for bound in bounds]

    inside = points((None, -2), (1, -1), (2, None))
    if is_even:
        middle = (inside[2] - inside[0]) / (2.0 * spacing)
    else:
        middle = _parabola_slope(inside, gaps((None, -1), (1, None)), 1)
    head, tail = ((0, 1), (1, 2), (2, 3)), ((-3, -2), (-2, -1), (-1, None))
    if edge_order == 1:
        ends = [call(np.subtract, *points(*pair)) for pair in (head[1::-1], tail[:0:-1])]
        first, last = (rise / gap for rise, gap in zip(ends, gaps(head[0], tail[2]), strict=True))
    else:
        first = _parabola_slope(points(*head), gaps(*head[:2]), 0)
        last = _parabola_slope(points(*tail), gaps(*tail[1:]), 2)
    slopes = concatenate([value_as(part, f._dtype) for part in (first, middle, last)], axis)
    return wrap(slopes, order=memory_order("K", f.ndim, f._layout))


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    samples, spacings = as_tensor(f), [as_operand(spacing) for spacing in varargs or [1.0]]
    axes = axes_of(axis, samples.ndim)
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("invalid number of arguments")
    if edge_order > 2:
        raise ValueError("'edge_order' greater than 2 not supported")
    if samples._dtype.kind in "iu":
        samples = samples.astype(FLOAT64)
    slopes = [_derivative(samples, *pair, fixed_int(edge_order)) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = as_tensor(y)
    which = one_axis(axis, heights.ndim)
    if x is not None:
        x = as_tensor(x)
        dx = _lying_along(_steps(x, 0), which, heights.ndim) if x.ndim == 1 else diff(x, axis=axis)
    areas = call(np.multiply, dx, along(heights, which, 1, None) + along(heights, which, None, -1)) / 2.0
    return areas.sum(axis)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    if period is not None or as_tensor(fp)._dtype.kind == "c":
        raise NoNativeRule
    at, knots, heights = (as_tensor(item).astype(FLOAT64, casting="safe") for item in (x, xp, fp))
    if knots.ndim != 1 or not same_shape(knots._layout.shape, heights._layout.shape):
        raise shape_error(f"interp: xp and fp need one length, not shapes {knots.shape} and {heights.shape}")
    if holds(knots._layout.shape[0], operator.eq, 0):
        raise NoNativeRule  # whether that is an error depends on NumPy's version
    passed = wrap(searchsorted(read(knots), read(at), True))
    low, high = np.maximum(passed - 1, 0), np.minimum(passed, knots.shape[0] - 1)
    outside = low == high
    slope = np.where(outside, 0, heights[high] - heights[low]) / np.where(outside, 1, knots[high] - knots[low])
    offset = np.where(outside, 0, at - knots[low])
    # An infinite height makes the slope useless, yet a knot, or a level stretch, keeps its height.
    is_flat = np.isinf(heights[low]) & (heights[low] != -heights[high]) | (offset == 0) & ~np.isfinite(slope)
    result = np.where(is_flat, heights[low], heights[low] + slope * offset)
    for_nan = at if holds(knots._layout.shape[0], operator.gt, 1) else None  # a lone knot gives NaN its height too
    for beyond, height in ((at < knots[0], left), (at > knots[-1], right), (np.isnan(at), for_nan)):
        result = result if height is None else np.where(beyond, height, result)
    return wrap(read(as_tensor(result)), scalar=True)


@implements(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    at = as_tensor(x)
    total: Any = np.zeros_like(at)
    for coefficient in as_tensor(p):
        total = total * at + coefficient
    return total


@implements(np.vander)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Any:
    points = as_tensor(x)
    if points.ndim != 1:
        raise ValueError("x must be a one-dimensional array or sequence.")
    exponents = wrap(iota(points._layout.shape[0] if N is None else sizes_of(N)[0]))
    factors = np.where(exponents == 0, 1, points[:, None].astype(np.promote_types(points._dtype, int)))
    powers = as_tensor(factors.cumprod(axis=1))
    return powers if increasing else wrap(read(powers[:, ::-1]))
