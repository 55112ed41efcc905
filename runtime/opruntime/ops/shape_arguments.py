"""How NumPy reads the axes, shapes, memory orders and casting rules that its functions are given."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Shape, Size
from opruntime.primitives.dispatch import decide, holds, is_tracing, shape_error, state
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import is_array, is_tensor


def is_sequence(item: Any) -> bool:
    """Whether an argument that takes one number or several holds several."""
    return item.ndim > 0 if is_tensor(item) or is_array(item) else isinstance(item, list | tuple | range)


def listed(item: Any) -> list[Any]:
    return list(item) if is_sequence(item) else [item]


def fixed_int(item: Any) -> int:
    """An integer that decides the graph's structure, so that the graph is kept for its value."""
    return item if type(item) is int else int(decide(as_size(item)))


def one_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(fixed_int(axis), ndim)


def distinct_axes(axes: Any, ndim: int) -> list[int]:
    found = [one_axis(axis, ndim) for axis in listed(axes)]
    if len(set(found)) < len(found):
        raise shape_error(f"repeated axis in {axes}")
    return found


def sizes_of(shape: Any) -> Shape:
    sizes = tuple([as_size(size) for size in listed(shape)])
    if any(holds(size, operator.lt, 0) for size in sizes):
        raise shape_error("negative dimensions are not allowed")
    return sizes


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in place of the size of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_column_major(layout: Layout) -> bool:
    return Layout(layout.shape[::-1], layout.strides[::-1]).is_row_major()


def order_letter(order: Any, layout: Layout | None = None) -> str:
    """C, F, or K where `layout` is neither of those."""
    letter = "C" if order is None else str(order).upper()
    if letter not in (("C", "F") if layout is None else ("C", "F", "A", "K")):
        raise ValueError(f"order must be 'C' or 'F', or for an existing array 'A' or 'K', not {order!r}")
    if layout is None or letter in "CF":
        return letter
    if layout.is_row_major():
        return "C"
    return "F" if is_column_major(layout) else "C" if letter == "A" else "K"


def memory_order(order: Any, ndim: int, like: Layout | None = None) -> Sequence[int] | None:
    """The axes, outermost first, of a new array in that `order`. None is row-major."""
    if like is not None and len(like.shape) != ndim and order in ("K", "k"):
        return None
    letter = order_letter(order, like)
    if letter == "F":
        return range(ndim)[::-1]
    return like.axis_order() if like is not None and letter == "K" else None


def known_contents(value: Value) -> np.ndarray[Any, Any] | None:
    """The elements of a trace's constant. Eager mode gets None, so that it need not wait for the device."""
    return state.context.contents(value) if value.constant and is_tracing() else None


def check_cast(source: np.dtype[Any], target: np.dtype[Any], casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"Cannot cast array data from {source!r} to {target!r} according to the rule {casting!r}")
