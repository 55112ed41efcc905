"""Sums of products of values. Every matrix product of the package goes through `multiply_stacks`."""

import operator
from collections.abc import Sequence

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, product
from opruntime.ops.operands import BOOL, size_along, widened
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import NUMPY_MATMUL, product_by_sums
from opruntime.primitives.dispatch import apply, holds, shape_error, shown
from opruntime.primitives.matmul import matmul
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import INDEX, RESHAPE, broadcast_to, transpose
from opruntime.tracing.autocast import matmul_operands, precision_for, rounded


def regrouped(x: Value, shape: Shape) -> Value:
    """A reshape that is known to keep the number of elements."""
    return x if x.shape == shape else apply(RESHAPE, (x,), shape)


def total_along(x: Value, axes: Sequence[int]) -> Value:
    """A sum in which bools combine by `or`, as they do in NumPy's products."""
    return reduce("maximum" if x.dtype == BOOL else "add", x, axes)


def sum_of_products(a: Value, b: Value, axes: Sequence[int]) -> Value:
    """Of values of one dtype that broadcast. It fuses, and `axes` stay with size 1."""
    wide = widened(a.dtype)
    times = ew.logical_and if wide == BOOL else ew.multiply
    return ew.cast(total_along(times(ew.cast(a, wide), ew.cast(b, wide)), axes), a.dtype)


def multiply_stacks(a: Value, b: Value) -> Value:
    """The product of two stacks of matrices with the same leading axes and one dtype, in that dtype."""
    dtype, (rows, inner), columns = a.dtype, a.shape[-2:], b.shape[-1]
    if dtype == INDEX or inner == 1 or (rows == 1 and columns == 1):  # loops add int64 faster than NumPy's product
        a, b = (ew.cast(ew.cast(rounded(x), dtype), widened(dtype)) for x in (a, b))
        return ew.cast(product_by_sums(a, b), dtype)
    if dtype.kind in "biuc":
        return apply(NUMPY_MATMUL, (a, b))
    return ew.cast(matmul(*matmul_operands(a, b), *precision_for(a, b)), dtype)


def check_inner_sizes(name: str, a: Value, b: Value, a_axes: Sequence[int], b_axes: Sequence[int]) -> None:
    for left, right in zip(a_axes, b_axes, strict=True):
        if not holds(a.shape[left], operator.eq, b.shape[right]):
            needed = shown(a.shape)[left]
            problem = f"{name}: inner sizes differ for {shown(a.shape)} and {shown(b.shape)}"
            raise shape_error(f"{problem}; pass a right operand with size {needed} along axis {right % b.ndim}")


def multiply_broadcast_stacks(name: str, a: Value, b: Value) -> Value:
    """As `multiply_stacks`, but the leading axes broadcast."""
    if a.shape[:-2] == b.shape[:-2]:
        return multiply_stacks(a, b)
    if all(size == 1 for size in b.shape[:-2]):  # one tall product is faster than many short ones
        tall = multiply_stacks(regrouped(a, (product(a.shape[:-1]), a.shape[-1])), regrouped(b, b.shape[-2:]))
        return regrouped(tall, (1,) * (b.ndim - a.ndim) + (*a.shape[:-1], b.shape[-1]))
    stack = ew.common_shape(name, (a.shape[:-2], b.shape[:-2]), (a.shape, b.shape))
    return multiply_stacks(broadcast_to(a, stack + a.shape[-2:]), broadcast_to(b, stack + b.shape[-2:]))


def contract(a: Value, b: Value, a_axes: Sequence[int], b_axes: Sequence[int], stacked: int = 0) -> Value:
    """The sum of products over paired axes of equal sizes. Both operands begin with the same `stacked` axes.

    The result has those, then the other axes of `a`, then the other axes of `b`.
    """
    lead, stack = range(stacked), a.shape[:stacked]
    a_free = [axis for axis in range(stacked, a.ndim) if axis not in a_axes]
    b_free = [axis for axis in range(stacked, b.ndim) if axis not in b_axes]
    rows, inner, columns = size_along(a.shape, a_free), size_along(a.shape, a_axes), size_along(b.shape, b_free)
    left = regrouped(transpose(a, (*lead, *a_free, *a_axes)), (*stack, rows, inner))
    right = regrouped(transpose(b, (*lead, *b_axes, *b_free)), (*stack, inner, columns))
    shape = (*stack, *[a.shape[axis] for axis in a_free], *[b.shape[axis] for axis in b_free])
    return regrouped(multiply_stacks(left, right), shape)
