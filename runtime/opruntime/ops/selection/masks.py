"""Selecting by a boolean mask, whose count is known only after launch, and avoiding that count where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import Value, concrete
from opruntime.ir.symbolic import Expr, Shape, Size, Symbol, hint, product, symbols_of
from opruntime.ops.registry import implements
from opruntime.ops.shape_arguments import known_contents
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import TRUE_POSITIONS
from opruntime.primitives.dispatch import apply, apply_many, state
from opruntime.primitives.indexing import GATHER, gather, scatter
from opruntime.primitives.views import (
    BROADCAST,
    INDEX,
    RESHAPE,
    SLICE,
    STOP_GRADIENT,
    broadcast_to,
    concatenate,
    full,
    reshape,
    size_value,
    take_slice,
)
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap

_CHEAP = {"add", "subtract", "multiply", "divide", "negative", "absolute", "square", "sqrt", "maximum", "minimum"}
_CHEAP |= {"where", "cast", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "sign"}
_WIDE_ROW = 8  # from here on, it pays to pass over the rows that a mask leaves out


def flat(x: Value) -> Value:
    return reshape(x, (product(x.shape),))


def truth(item: Any) -> Value:
    return ew.cast(read(as_tensor(item)), np.dtype(bool))


def true_positions(mask: Value) -> Value:
    """The row-major positions of a mask's true elements. Only the last step, a view, depends on their count."""
    if (contents := known_contents(mask)) is not None:
        return concrete(np.flatnonzero(contents))
    slots, total = apply_many(TRUE_POSITIONS, (mask,))
    count = state.context.size_from(total)
    if isinstance(count, Symbol):
        count.upper_bound = slots.shape[0]
    return take_slice(slots, (0,), (1,), (count,))


def unravelled(positions: Value, shape: Shape) -> list[Value]:
    """The index along each axis of row-major `positions`."""
    indices = []
    for size in shape[:0:-1]:
        outer = ew.floor_divide(positions, size_value(size))
        indices.append(ew.subtract(positions, ew.multiply(outer, size_value(size))))
        positions = outer
    return [positions, *indices[::-1]]


def true_indices(mask: Value) -> list[Value]:
    return unravelled(true_positions(mask), mask.shape)


def compressed(x: Value, mask: Value) -> Value:
    """`x[mask]`."""
    return gather(reshape(x, (product(mask.shape), *x.shape[mask.ndim :])), [true_positions(mask)])


def overwritten(x: Value, mask: Value, values: Value) -> Value:
    """`x` after `x[mask] = values`, where `values` has no more axes than `x[mask]`."""
    rest = x.shape[mask.ndim :]
    chosen = reshape(mask, mask.shape + (1,) * len(rest))
    visits_all = hint(product(rest)) < _WIDE_ROW or not _is_count_cheap(x, mask)
    if visits_all and (values.ndim <= len(rest) or values.shape[0] == 1):
        return ew.where(chosen, broadcast_to(_without_rows(values, 1 + len(rest)), rest), x)
    positions = true_positions(mask)
    values = broadcast_to(values, positions.shape + rest)
    if visits_all and isinstance(values.shape[0], Expr) and (whole := _Widening(positions).widened(values)):
        return ew.where(chosen, whole, x)
    return reshape(scatter(reshape(x, (product(mask.shape), *rest)), [positions], values), x.shape)


def _is_count_cheap(*values: Value) -> bool:
    return state.context.device_for("mask", *values).reads_sizes


def before_selection(rows: Value, axes: Sequence[int]) -> tuple[Value, Value | None]:
    """What to reduce along `axes` in place of `rows`, and where, on a device whose host would wait for a mask's count.

    That is elementwise work on `a[mask]`, `b[mask]`, ..., redone on the whole of a, b, ...
    """
    if 0 not in axes or not isinstance(count := rows.shape[0], Symbol) or not count.late or _is_count_cheap(rows):
        return rows, None
    positions = _positions_behind(rows)
    if positions is None or (whole := (widening := _Widening(positions)).widened(rows)) is None:
        return rows, None
    shape = (product(widening.mask.shape), *rows.shape[1:])
    return reshape(whole, shape), broadcast_to(reshape(widening.mask, shape[:1] + (1,) * (rows.ndim - 1)), shape)


def _positions_behind(rows: Value) -> Value | None:
    count = rows.shape[0]
    behind: Value | None = rows
    while behind is not None and (node := behind.node) is not None:
        if node.primitive is SLICE and (source := node.operands[0].node) and source.primitive is TRUE_POSITIONS:
            return behind
        behind = next((operand for operand in node.operands if count in operand.shape), None)
    return None


def _without_rows(x: Value, ndim: int) -> Value:
    return reshape(x, x.shape[1:]) if x.ndim == ndim else x


class _Widening:
    """Redoes elementwise work on `a[mask]`, `b[mask]`, ... on the whole of a, b, ...

    So `x[mask] *= 2` becomes one `where`, and nothing needs the mask's count on the host.
    """

    def __init__(self, positions: Value) -> None:
        source: Any = positions.node
        self.mask: Value = source.operands[0].node.operands[0]
        self.positions = positions
        self.at_any_cost = not _is_count_cheap(positions)  # or else `exp` of a few would become `exp` of all
        self.count: Size = positions.shape[0]
        self.done: dict[Value, Value | None] = {}

    def widened(self, rows: Value) -> Value | None:
        """A value that gives `rows` when it is indexed by the mask, or None if there is none to be had."""
        if rows not in self.done:
            is_by_rows = rows.shape[:1] == (self.count,) and not self._mentions_count(rows.shape[1:])
            self.done[rows] = self._redone(rows, self.mask.shape + rows.shape[1:]) if is_by_rows else None
        return self.done[rows]

    def _mentions_count(self, shape: Shape) -> bool:
        return self.count in symbols_of(shape)

    def _redone(self, rows: Value, shape: Shape) -> Value | None:
        if (node := rows.node) is None:
            return None
        primitive = node.primitive
        if primitive is GATHER and node.operands[1:] == (self.positions,):
            source = node.operands[0]
            if source.node is not None and source.node.primitive is RESHAPE:
                source = source.node.operands[0]
            return self._shielded(reshape(source, shape), rows.ndim)
        if primitive is RESHAPE:
            whole = self.widened(node.operands[0])
            return whole and reshape(whole, shape)
        is_elementwise = isinstance(primitive, ew.Elementwise) and (self.at_any_cost or primitive.op in _CHEAP)
        if not (is_elementwise or primitive is BROADCAST) or primitive.must_run:
            return None
        operands = []
        for operand in node.operands:
            if self._mentions_count(operand.shape):
                whole = self.widened(operand) if operand.ndim == rows.ndim else None
            elif operand.ndim < rows.ndim or operand.shape[0] == 1:
                whole = self._shielded(_without_rows(operand, rows.ndim), rows.ndim)
            else:
                whole = None
            if whole is None:
                return None
            operands.append(whole)
        result = apply(primitive, tuple(operands), *node.attributes) if is_elementwise else operands[0]
        return broadcast_to(result, shape)

    def _shielded(self, x: Value, ndim: int) -> Value:
        """`x`, kept from the gradient of work that the mask discards, which may be NaN."""
        if not any(x.serial in tape.tracked for tape in state.tapes):
            return x
        return ew.where(reshape(self.mask, self.mask.shape + (1,) * (ndim - 1)), x, apply(STOP_GRADIENT, (x,)))


@implements(np.nonzero, method="nonzero")
def nonzero(a: Any) -> tuple[Tensor, ...]:
    mask = truth(a)
    if not mask.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use np.atleast_1d(scalar).nonzero() instead.")
    return tuple(map(wrap, true_indices(mask)))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Tensor:
    return wrap(true_positions(truth(a)))


@implements(np.argwhere)
def argwhere(a: Any) -> Tensor:
    mask = truth(a)
    columns = [reshape(index, (*index.shape, 1)) for index in true_indices(mask)]
    return wrap(concatenate(columns, 1) if mask.ndim else full((columns[0].shape[0], 0), 0, INDEX), order=(1, 0))
