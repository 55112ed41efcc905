"""Matrix, vector and tensor products."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ops.algebra.contraction import (
    check_inner_sizes,
    contract,
    multiply_broadcast_stacks,
    regrouped,
    sum_of_products,
)
from opruntime.ops.elementwise.ufuncs import call
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import Order, as_target, axes_of, deliver, delivered, order_like, promoted, value_as
from opruntime.ops.registry import NoNativeRule, implements, in_numpy
from opruntime.ops.selection.masks import flat
from opruntime.ops.shape_arguments import fixed_int, is_sequence, one_axis
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import shape_error, shown
from opruntime.primitives.views import broadcast_to, moved
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


def promoted_pair(a: Any, b: Any) -> tuple[Value, Value]:
    a, b = as_tensor(a), as_tensor(b)
    dtype = a._dtype if a._dtype is b._dtype else promoted(a, b)
    return value_as(a, dtype), value_as(b, dtype)


def conjugated(x: Value) -> Value:
    return ew.conjugate(x) if x.dtype.kind == "c" else x


def _generalised(name: str, ranks: tuple[int, int], compute: Callable[..., Value]) -> Callable[..., Tensor]:
    """The rule for a ufunc with core axes, whose operands need at least these ranks."""

    def rule(
        x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind", **options: Any
    ) -> Tensor:
        if options and (name != "vecdot" or options.keys() - {"axis", "keepdims"}):
            raise NoNativeRule
        x1, x2 = as_tensor(x1), as_tensor(x2)
        if out is None and dtype is None:
            a, b = promoted_pair(x1, x2)
        else:
            kinds = (x1._dtype, x2._dtype, None if out is None else as_target(out)._dtype)
            loop = np.matmul.resolve_dtypes(kinds, signature=(None, None, dtype and np.dtype(dtype)), casting=casting)
            a, b = value_as(x1, loop[0]), value_as(x2, loop[1])
        if a.ndim < ranks[0] or b.ndim < ranks[1]:
            shapes = f"{shown(a.shape)} and {shown(b.shape)}"
            raise shape_error(f"{name}: needs at least {ranks[0]} and {ranks[1]} dimensions, not shapes {shapes}")
        result = compute(a, b, **options)
        if out is not None and as_target(out).ndim > result.ndim:  # its extra axes are a stack, as in any ufunc
            result = broadcast_to(result, (*as_target(out)._layout.shape[: -result.ndim or None], *result.shape))
        if name == "matmul":
            return deliver(result, out, _stack_order(result, x1, x2))
        return deliver(result, out, numpys_order(result.ndim, partial(getattr(np, name), **options), x1, x2))

    return rule


def _stack_order(result: Value, *operands: Tensor) -> Order:
    """NumPy stacks the matrices of a product in the order in which those of its operands lie."""
    stacks = [Layout(x._layout.shape[:-2], x._layout.strides[:-2]) for x in operands]
    rank = max(len(stack.shape) for stack in stacks)
    order = order_like(result.shape[:rank], *stacks) if rank > 1 else None
    return order and (*order, *range(rank, result.ndim))


def _matmul(a: Value, b: Value, name: str = "matmul") -> Value:
    check_inner_sizes(name, a, b, [-1], [-2 if b.ndim > 1 else 0])
    if a.ndim > 1 and b.ndim > 1:
        return multiply_broadcast_stacks(name, a, b)
    if b.ndim > 1:
        return _vector_times_matrix(name, a, b)
    return _matrix_times_vector(name, a, b) if a.ndim > 1 else regrouped(sum_of_products(a, b, [0]), ())


def _matrix_times_vector(name: str, a: Value, b: Value) -> Value:
    check_inner_sizes(name, a, b, [-1], [-1])
    columns = multiply_broadcast_stacks(name, a, regrouped(b, (*b.shape, 1)))
    return regrouped(columns, columns.shape[:-1])


def _vector_times_matrix(name: str, a: Value, b: Value) -> Value:
    check_inner_sizes(name, a, b, [-1], [-2])
    rows = multiply_broadcast_stacks(name, regrouped(a, (*a.shape[:-1], 1, a.shape[-1])), b)
    return regrouped(rows, (*rows.shape[:-2], rows.shape[-1]))


def _vecdot(a: Value, b: Value, axis: Any = -1, keepdims: bool = False) -> Value:
    a, b = (moved(x, one_axis(axis, x.ndim), x.ndim - 1) for x in (a, b))
    check_inner_sizes("vecdot", a, b, [-1], [-1])
    last = max(a.ndim, b.ndim) - 1
    sums = sum_of_products(conjugated(a), b, [last])
    return moved(sums, last, one_axis(axis, sums.ndim)) if keepdims else regrouped(sums, sums.shape[:-1])


matmul = implements(np.matmul, np.linalg.matmul)(_generalised("matmul", (1, 1), _matmul))
implements(np.vecdot, np.linalg.vecdot)(_generalised("vecdot", (1, 1), _vecdot))
implements(*in_numpy("matvec"))(_generalised("matvec", (2, 1), partial(_matrix_times_vector, "matvec")))
implements(*in_numpy("vecmat"))(
    _generalised("vecmat", (1, 2), lambda a, b: _vector_times_matrix("vecmat", conjugated(a), b))
)


def _over_one_axis(name: str, a: Any, b: Any, b_axis: int) -> Value:
    """The last axis of `a` against an axis of `b`. A scalar multiplies."""
    x, y = promoted_pair(a, b)
    if not (x.ndim and y.ndim):
        return sum_of_products(x, y, [])
    b_axis = max(y.ndim + b_axis, 0)
    if y.ndim <= 2 and b_axis == 0:
        return _matmul(x, y, name)
    check_inner_sizes(name, x, y, [-1], [b_axis])
    return contract(x, y, [x.ndim - 1], [b_axis])


def _scaled_order(function: Callable[..., Any], a: Any, b: Any) -> Order:
    """Only a product with a scalar may follow its operand's order."""
    x, y = as_tensor(a), as_tensor(b)
    return None if x.ndim and y.ndim else numpys_order(x.ndim + y.ndim, function, x, y)


@implements(np.dot, method="dot")
def dot(a: Any, b: Any, out: Any = None) -> Tensor:
    result = _over_one_axis("dot", a, b, -2)
    if out is not None and as_target(out)._dtype != result.dtype:
        raise shape_error(f"dot: out has dtype {as_target(out)._dtype}, but the result has {result.dtype}")
    return deliver(result, out, _scaled_order(np.dot, a, b))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Tensor:
    return deliver(_over_one_axis("inner", a, b, -1), order=_scaled_order(np.inner, a, b))


@implements(np.vdot)
def vdot(a: Any, b: Any, /) -> Tensor:
    x, y = promoted_pair(a, b)
    return deliver(_matmul(conjugated(flat(x)), flat(y), "vdot"))


@implements(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Tensor:
    x, y = map(flat, promoted_pair(a, b))
    return delivered(wrap(sum_of_products(regrouped(x, (*x.shape, 1)), y, [])), out)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    x, y = promoted_pair(a, b)
    if not is_sequence(axes):
        count = fixed_int(axes)
        axes = range(-count, 0), range(count)
    first, second = axes
    a_axes, b_axes = axes_of(first, x.ndim), axes_of(second, y.ndim)
    if len(a_axes) != len(b_axes):
        raise shape_error(f"tensordot: cannot pair axes {a_axes} with axes {b_axes}")
    check_inner_sizes("tensordot", x, y, a_axes, b_axes)
    return wrap(contract(x, y, a_axes, b_axes))


@implements(np.kron)
def kron(a: Any, b: Any) -> Tensor:
    x, y = promoted_pair(a, b)
    rank = max(x.ndim, y.ndim)
    outer_sizes, inner_sizes = ((1,) * (rank - value.ndim) + value.shape for value in (x, y))
    left = regrouped(x, tuple([size for each in outer_sizes for size in (each, 1)]))
    right = regrouped(y, tuple([size for each in inner_sizes for size in (1, each)]))
    shape = tuple([m * n for m, n in zip(outer_sizes, inner_sizes, strict=True)])
    order = numpys_order(rank, np.kron, as_tensor(a), as_tensor(b))
    return deliver(regrouped(sum_of_products(left, right, []), shape), order=order)


@implements(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = promoted_pair(a, b)
    if not (x.ndim and y.ndim):
        raise ValueError("At least one array has zero dimension")
    u, v = (list(wrap(moved(value, one_axis(along, value.ndim), 0))) for value, along in ((x, axisa), (y, axisb)))
    if not {len(u), len(v)} <= {2, 3}:
        raise shape_error(f"cross: vectors must have 2 or 3 components, not {len(u)} and {len(v)}")
    if len(u) == len(v) == 2:
        return wrap(read(call(np.subtract, u[0] * v[1], u[1] * v[0])))

    def component(i: int, j: int) -> Any:
        """A missing third component is left out, since 0 times an infinity would be NaN."""
        if i >= len(u) or j >= len(v):
            return -(u[j] * v[i])
        return u[i] * v[j] - u[j] * v[i] if j < len(u) and i < len(v) else u[i] * v[j]

    parts = [component(1, 2), component(2, 0), component(0, 1)]
    return np.moveaxis(np.stack(parts, -1).copy(), -1, axisc)
