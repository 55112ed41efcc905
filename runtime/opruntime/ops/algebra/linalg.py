"""The part of linear algebra that needs no factorisation: norms, traces, and chains and powers of matrices."""

import math
import operator
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import hint
from opruntime.ops.algebra.products import cross, dot, outer
from opruntime.ops.arrangement.creation import diagonal_mask
from opruntime.ops.elementwise.composites import power
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import axes_of, inexact, real_dtype, require_elements, size_along, value_as, widened
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.shape_arguments import fixed_int, memory_order
from opruntime.ops.statistics.moments import squared_magnitude
from opruntime.ops.statistics.reductions import Axes, reduced
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import decide, holds, is_tracked, literal, shape_error, shown
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import broadcast_to, reshape, transpose
from opruntime.tracing.scalars import unwrapped
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


def _extreme(magnitudes: Value, axes: Axes, order: float) -> Value:
    if order > 0:
        return ew.clip_below(reduce("maximum", magnitudes, axes), 0)  # of no elements it is 0
    require_elements(size_along(magnitudes.shape, axes), "norm: a negative order needs at least one element")
    return reduce("minimum", magnitudes, axes)


def _vector_norm(x: Value, axes: Axes, order: Any) -> Value:
    if order in (None, 2):
        return ew.root_of_squares(reduce("add", squared_magnitude(x), axes))
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    magnitudes = ew.absolute(x)
    if abs(order) == math.inf:
        return _extreme(magnitudes, axes, order)
    if order == 0:
        return reduce("add", ew.cast(ew.not_equal(magnitudes, 0), magnitudes.dtype), axes)
    total = reduce("add", power(magnitudes, literal(order, magnitudes.dtype)), axes)
    if order <= 1:
        return power(total, literal(1 / order, total.dtype))
    vanishes = ew.equal(total, 0)  # the root's gradient is infinite there, and the norm's is taken to be 0
    return ew.where(vanishes, 0, power(ew.where(vanishes, 1, total), literal(1 / order, total.dtype)))


def _matrix_norm(x: Value, axes: Axes, order: Any) -> Value:
    if order in (None, "fro", "f"):
        return _vector_norm(x, axes, 2)
    if order in (2, -2, "nuc"):
        if not is_tracked(x):
            raise NoNativeRule
        stack: Any = wrap(transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes]))
        values = read(as_tensor(np.linalg.svdvals(stack)))
        found = reduce({2: "maximum", -2: "minimum", "nuc": "add"}[order], values, [x.ndim - 2])
        return reshape(found, tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)]))
    if order not in (1, -1, math.inf, -math.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, compared = axes if abs(order) == 1 else axes[::-1]
    return _extreme(reduce("add", ew.absolute(x), [summed]), (compared,), order)


def _norm(x: Tensor, axes: Axes, order: Any, keepdims: Any, *, of_matrices: bool) -> Tensor:
    dtype = inexact(x._dtype)
    value = (_matrix_norm if of_matrices else _vector_norm)(value_as(x, widened(dtype)), axes, decide(unwrapped(order)))
    return reduced(x, ew.cast(value, real_dtype(dtype)), axes, keepdims)


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Tensor:
    x = as_tensor(x)
    axes = axes_of(axis, x.ndim)
    if len(axes) not in (1, 2) and not (axis is None and ord is None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(x, axes, ord, keepdims, of_matrices=len(axes) == 2)


@implements(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Tensor:
    x = as_tensor(x)
    axes = axes_of(axis, x.ndim)
    result = _norm(x, axes, ord, keepdims, of_matrices=False)
    order = numpys_order(result.ndim, partial(np.linalg.vector_norm, axis=axes, keepdims=keepdims), x)
    return wrap(read(result), scalar=True, order=order)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.trace, method="trace")
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return as_tensor(a).diagonal(offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.linalg.trace)
def _trace_of_stack(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Any:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Tensor:
    a, b = as_tensor(x1), as_tensor(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise shape_error(f"linalg.outer: needs two vectors, not {shown(a._layout.shape)} and {shown(b._layout.shape)}")
    return outer(a, b)


@implements(np.linalg.cross)
def _cross_in_space(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    a, b = as_tensor(x1), as_tensor(x2)
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise shape_error(f"linalg.cross: needs vectors of 3 components, not {a.shape[axis]} and {b.shape[axis]}")
    return cross(a, b, axis=axis)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Tensor:
    factors = [as_tensor(array) for array in arrays]
    if len(factors) < 2:
        raise ValueError("Expecting at least two arrays.")
    if len(factors) == 2:
        return dot(factors[0], factors[1], out)
    if any(x.ndim != 2 for x in factors[1:-1]) or not {factors[0].ndim, factors[-1].ndim} <= {1, 2}:
        raise np.linalg.LinAlgError("multi_dot: every array but the first and the last must be two-dimensional")
    first, last = factors[0]._layout.shape, factors[-1]._layout.shape
    sizes = [hint(size) for size in ((1, *first)[-2], *[x._layout.shape[0] for x in factors[1:]], (*last, 1)[1])]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The cost of multiplying these factors, and where to split them."""
        costs = [
            (cheapest(start, cut)[0] + cheapest(cut, stop)[0] + sizes[start] * sizes[cut] * sizes[stop], cut)
            for cut in range(start + 1, stop)
        ]
        return min(costs, default=(0, start))

    def chain(start: int, stop: int, out: Any = None) -> Tensor:
        _, cut = cheapest(start, stop)
        return factors[start] if cut == start else dot(chain(start, cut), chain(cut, stop), out)

    return chain(0, len(factors), out)


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    x: Any = as_tensor(a)
    shape, exponent = x._layout.shape, fixed_int(n)
    if len(shape) < 2 or not holds(shape[-1], operator.eq, shape[-2]):
        raise np.linalg.LinAlgError(f"matrix_power: the last 2 dimensions of {shown(shape)} must be square")
    if exponent == 0:
        identity = ew.cast(diagonal_mask(ew.equal, shape[-2], shape[-1], 0), x._dtype)
        return wrap(broadcast_to(identity, shape), order=memory_order("K", x.ndim, x._layout))
    result = x = np.linalg.inv(x) if exponent < 0 else x
    for bit in f"{abs(exponent):b}"[1:]:
        result = result @ result @ x if bit == "1" else result @ result
    return result
