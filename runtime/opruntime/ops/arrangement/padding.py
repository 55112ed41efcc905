"""`np.pad`, in the modes that only copy elements."""

import operator
from typing import Any

import numpy as np

from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, Size
from opruntime.ops.arrangement.repeating import order_kept_by
from opruntime.ops.conversion import assigned
from opruntime.ops.operands import DType
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.keys import progression
from opruntime.ops.selection.taking import in_range, taken
from opruntime.ops.shape_arguments import is_sequence, listed, replaced, sizes_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shape_error
from opruntime.primitives.views import SLICE, broadcast_to, concatenate, size_value, sliced, update
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


def _pairs(item: Any, ndim: int) -> list[list[Any]]:
    """A (before, after) pair for each axis, from whatever broadcasts to those."""
    rows = listed(item)
    rows = [listed(row) for row in rows] if any(map(is_sequence, rows)) else [rows]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) for row in rows):
        raise shape_error(f"pad: expected one pair of numbers, or one for each of the {ndim} axes")
    return [row * (2 // len(row)) for row in rows] * (ndim if len(rows) == 1 else 1)


def _with_sides(x: Value, axis: int, before: Value, after: Value) -> Value:
    return concatenate([part for part in (before, x, after) if part is x or part.shape[axis] != 0], axis)


def _filler(constant: Any, dtype: DType, shape: Shape) -> Value:
    """NumPy assigns it as a scalar of its own, which has to fit a signed integer but wraps around an unsigned one."""
    return broadcast_to(assigned(as_tensor(constant) if dtype.kind == "u" else constant, dtype), shape)


def _with_constants(x: Value, widths: list[tuple[Size, ...]], constants: Any) -> Value:
    if not is_sequence(constants):
        shape = tuple([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)])
        inside = (tuple([before for before, _ in widths]), (1,) * x.ndim, x.shape)
        return update(_filler(constants, x.dtype, shape), ((SLICE, inside),), x)
    for axis, (pair, fills) in enumerate(zip(widths, _pairs(constants, x.ndim), strict=True)):
        sides = zip(pair, fills, strict=True)
        x = _with_sides(x, axis, *[_filler(v, x.dtype, replaced(x.shape, axis, n)) for n, v in sides])
    return x


def _extended(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    size = x.shape[axis]
    if holds(size, operator.eq, 0):
        if holds(before + after, operator.gt, 0):
            raise shape_error(f"can't extend empty axis {axis} using modes other than 'constant' or 'empty'")
        return x
    if mode == "edge":
        ends = ((0, before), (size - 1, after))
        return _with_sides(x, axis, *[broadcast_to(sliced(x, axis, i, 1), replaced(x.shape, axis, n)) for i, n in ends])
    skipped = int(mode == "reflect")  # it does not repeat the edge
    if holds(symbolic.maximum(before, after), operator.le, size - skipped):
        if mode == "wrap":
            return _with_sides(x, axis, sliced(x, axis, size - before, before), sliced(x, axis, 0, after))
        mirrored = sliced(x, axis, before - 1 + skipped, before, -1), sliced(x, axis, size - 1 - skipped, after, -1)
        return _with_sides(x, axis, *mirrored)
    period = size if mode == "wrap" else symbolic.maximum(2 * (size - skipped), 1)
    source = in_range(progression(-before, 1, before + size + after), period, "wrap")
    if mode != "wrap":
        source = ew.minimum(source, ew.subtract(size_value(period - 1 + skipped), source))
    return taken(x, source, axis)


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tensor:
    constants = options.pop("constant_values", 0) if mode == "constant" else 0
    is_native = mode in ("constant", "empty", "edge", "wrap", "reflect", "symmetric")
    if not is_native or options or isinstance(pad_width, dict):
        raise NoNativeRule
    tensor = as_tensor(array)
    x, widths = read(tensor), [sizes_of(pair) for pair in _pairs(pad_width, tensor.ndim)]
    if mode in ("constant", "empty"):
        x = _with_constants(x, widths, constants) if x.ndim else x
    else:
        for axis, (before, after) in enumerate(widths):
            x = x if before == after == 0 else _extended(x, axis, before, after, mode)
    return wrap(x, order=order_kept_by(tensor, x.ndim))
