"""Asks NumPy itself how a result lies in memory, by calling it on tiny arrays that lie as the operands do.

This serves the functions whose order follows from the way that NumPy happens to compute them.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import hint
from opruntime.ops.operands import FLOAT32, DType, Order
from opruntime.primitives.dispatch import holds, shown
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import Tensor

Array = np.ndarray[Any, Any]


def numpys_order(ndim: int, function: Callable[..., Any], *operands: Tensor) -> Order:
    """The memory order of `function(*operands)`, which has `ndim` axes. It is given ones, at most two to an axis."""
    if ndim < 2:
        return None
    return axis_order(function(*[_miniature(hinted(x._layout), x._dtype) for x in operands]))


def axis_order(array: Any) -> Order:
    return None if array.flags.c_contiguous else Layout(array.shape, array.strides).axis_order()


def hinted(layout: Layout) -> Layout:
    """With likely numbers for its symbolic sizes."""
    for size in () if layout.is_row_major() else layout.shape:
        if not is_late(size) and hint(size) == 1:
            holds(size, operator.eq, 1)  # NumPy ignores where such an axis lies, so other sizes need a new trace
    pairs = zip(layout.strides, layout.stride_lengths(), strict=True)
    return Layout(shown(layout.shape), tuple([-length if hint(stride) < 0 else length for stride, length in pairs]))


@lru_cache(maxsize=256)
def _miniature(layout: Layout, dtype: DType) -> Array:
    shape = tuple([1 if size == 1 else 2 for size in layout.shape])
    array = empty_lying_as(layout, shape, FLOAT32 if dtype.kind == "V" else dtype)
    array.fill(1)
    array.flags.writeable = False
    return array


def empty_lying_as(layout: Layout, shape: tuple[int, ...], dtype: DType) -> Array:
    """An array of `shape` whose axes lie in the order of the layout's, and repeat or leave gaps where those do."""
    strides, reach = [0] * len(shape), 1
    adjacent: Any = 1  # the stride at which an axis of the layout leaves no gap
    for axis in reversed(layout.axis_order()):
        size, stride = layout.shape[axis], layout.strides[axis]
        if stride != 0 and shape[axis] != 1:
            strides[axis] = reach + (stride != adjacent)
            reach, adjacent = strides[axis] * max(shape[axis], 1), stride * size
    return np.ndarray(shape, dtype, np.empty(reach, dtype), 0, [stride * dtype.itemsize for stride in strides])
