"""`x[key]`, `x[key] = value`, and the scatter behind `ufunc.at`."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout, inverse_permutation
from opruntime.ir.symbolic import Shape, hint, product
from opruntime.ops.conversion import assigned, converted
from opruntime.ops.operands import result_order
from opruntime.ops.registry import implements
from opruntime.ops.selection.keys import Selection, index_error, open_grid, select
from opruntime.ops.selection.masks import compressed, overwritten, true_indices, unravelled
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shown, state
from opruntime.primitives.indexing import gather
from opruntime.primitives.views import (
    broadcast_to,
    follow,
    iota,
    may_overlap,
    of_each,
    repeats_elements,
    reshape,
    transpose,
)
from opruntime.tracing.tensor import (
    Storage,
    Tensor,
    handle,
    is_tensor,
    read,
    storage_to_write,
    view,
    wrap,
    write,
    write_at,
)

_SMALL_PART = 4


class Row(Storage):
    """The memory of `table[i]` for a traced integer `i`. As in NumPy it is a view: it reads and writes the table."""

    __slots__ = ("indices", "sources", "table")

    def __init__(self, table: Tensor, indices: list[Value]) -> None:
        self.table, self.sources = table, (table,)
        self.indices = indices
        self.layout = Layout(table._layout.shape[len(indices) :], table._layout.strides[len(indices) :])
        self.origin = self.on_write = None
        self.is_exposed = False
        self.owner = state.context
        self.unless_written = ()

    @property
    def value(self) -> Value:
        return gather(read(self.table), self.indices)

    @value.setter
    def value(self, row: Value) -> None:
        write_at(self.table, self.indices, row)


def _in_table(selection: Selection) -> Selection:
    """A small part of a `Row`, as a selection from its table. Or else `a[i][j]` would copy the whole row."""
    target, picks = selection.target, selection.picks
    row = target._storage
    if type(row) is not Row or may_overlap(target._path) or any(pick.dtype == bool for pick in picks):
        return selection
    if not picks and _SMALL_PART * hint(product(target._layout.shape)) > hint(product(row.layout.shape)):
        return selection
    table, path, shape = row.table, target._path, row.table._layout.shape
    for axis in reversed(range(len(row.indices))):
        path = of_each(shape[axis], shape[axis + 1 :], path)
    for primitive, attributes in path:
        table = view(table, primitive, *attributes)
    if table._storage is not row.table._storage or table._writeable != target._writeable:
        return selection
    return selection._replace(target=table, picks=[*row.indices, *picks])


def broadcast_together(indices: Sequence[Value]) -> list[Value]:
    if all(index.shape == indices[0].shape for index in indices):
        return list(indices)
    try:
        aligned = ew.aligned("index", indices)
    except ValueError:
        shapes = " ".join(str(shown(index.shape)) for index in indices)
        problem = f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        raise index_error(problem) from None
    ((shape, _),) = ew.where.infer(aligned)
    return [broadcast_to(index, shape) for index in aligned]


def _integer_indices(picks: list[Value]) -> list[Value]:
    return broadcast_together([i for pick in picks for i in (true_indices(pick) if pick.dtype == bool else [pick])])


def _is_one_mask(picks: list[Value]) -> bool:
    return len(picks) == 1 and picks[0].dtype.kind == "b"


def _placement(ndim: int, picked: int, place: int) -> list[int]:
    """The transpose that moves the first `picked` axes to `place`."""
    return [*range(picked, picked + place), *range(picked), *range(picked + place, ndim)]


@implements(method="__getitem__")
def getitem(tensor: Tensor, key: Any) -> Tensor:
    target, picks, place, is_element, is_view, index_arrays = _in_table(select(tensor, key))
    if not picks:
        return wrap(read(target), scalar=True) if is_element else target
    if is_view and not is_element:
        return handle(Row(target, picks), writeable=target._writeable)
    if _is_one_mask(picks):
        result, used = compressed(read(target), picks[0]), picks[0].ndim
    else:
        indices = _integer_indices(picks)
        result, used = gather(read(target), indices), len(indices)
    rest = Layout(target._layout.shape[used:], target._layout.strides[used:])
    # In memory, NumPy puts the picked axes outermost and keeps the order of the others. If each pick is one
    # element, the picked axes lie as those of the index arrays do.
    picked = result.ndim - len(rest.shape)
    picked_order = result_order(result.shape[:picked], index_arrays) if product(rest.shape) == 1 else None
    if not (place or picked_order) and (len(rest.shape) < 2 or rest.is_row_major()):
        return wrap(result, scalar=is_element)
    axes = _placement(result.ndim, picked, place)
    in_memory = [*(picked_order or range(picked)), *[picked + axis for axis in rest.axis_order()]]
    return wrap(transpose(result, axes), order=[axes.index(axis) for axis in in_memory])


def with_rank(values: Value, ndim: int) -> Value:
    """`values` without the leading axes of size 1 that it has beyond `ndim`. An assignment allows them."""
    extra = max(values.ndim - ndim, 0)
    is_droppable = all(holds(size, operator.eq, 1) for size in values.shape[:extra])
    return reshape(values, values.shape[extra:]) if is_droppable else values


def _as_gathered(values: Value, picked: int, rest: Shape, place: int) -> Value:
    """Values that broadcast to `x[key]`, with their axes in the order of a gather's result."""
    ndim = picked + len(rest)
    values = with_rank(values, ndim)
    if not place or not values.ndim or values.ndim > ndim:
        return values
    values = reshape(values, (1,) * (ndim - values.ndim) + values.shape)
    return transpose(values, inverse_permutation(_placement(ndim, picked, place)))


def _scatter_into(selection: Selection, values: Value, combine: str | None) -> None:
    target, indices = selection.target, _integer_indices(selection.picks)
    shape, rest = indices[0].shape, target._layout.shape[len(indices) :]
    values = broadcast_to(_as_gathered(values, len(shape), rest, selection.place), shape + rest)
    if may_overlap(target._path) and target._writeable and repeats_elements(target._layout):
        # Two different indices may name one element, so write to the memory beneath.
        memory = handle(target._storage)
        whole = memory._layout.shape
        places = gather(follow(reshape(iota(product(whole)), whole), target._path), indices)
        target, indices = memory, unravelled(places, whole)
    write_at(target, indices, values, combine)


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage and a._path == b._path


def _is_selected_by(value: Tensor, selection: Selection) -> bool:
    """Whether `value` is the very memory it is assigned to, as at the end of `x[key] += 1`."""
    if not selection.picks:
        return _is_same_view(value, selection.target)
    row = value._storage
    if not isinstance(row, Row) or value._path:
        return False
    return row.indices == selection.picks and _is_same_view(row.table, selection.target)


@implements(method="__setitem__")
def setitem(tensor: Tensor, key: Any, value: Any) -> None:
    if tensor._is_scalar:
        raise TypeError(f"'numpy.{tensor._dtype}' object does not support item assignment")
    selection = _in_table(select(tensor, key))
    target, picks = selection.target, selection.picks
    if is_tensor(value) and _is_selected_by(value, selection):
        storage_to_write(target)  # nothing changes, but the write has to be allowed
        return
    is_basic = not any(pick.ndim or pick.dtype == bool for pick in picks)
    values = (assigned if is_basic else converted)(value, target._dtype)
    if selection.is_element and values.ndim:
        np.empty(1)[0] = np.zeros(1)  # some versions of NumPy refuse this, and the others warn
    if not picks:
        write(target, with_rank(values, target.ndim))
    elif _is_one_mask(picks):
        rest = target._layout.shape[picks[0].ndim :]
        values = _as_gathered(values, 1, rest, selection.place)
        if values.ndim > 1 + len(rest):
            error = ValueError if rest else TypeError
            raise error(f"values of shape {shown(values.shape)} have too many axes for a boolean index")
        write(target, overwritten(read(target), picks[0], values))
    else:
        _scatter_into(selection, values, None)


@implements(method="__delitem__")
def _delete(tensor: Tensor, key: Any) -> None:
    raise ValueError("cannot delete array elements")


def combine_at(tensor: Tensor, key: Any, values: Any, combine: str) -> None:
    """`ufunc.at(tensor, key, values)` for add, multiply, maximum or minimum, in the tensor's dtype."""
    selection = select(tensor, key)
    operand = values if type(values) is Value else converted(values, tensor._dtype)
    operand = ew.cast(operand, tensor._dtype)
    if not selection.picks and repeats_elements(selection.target._layout):
        selection = selection._replace(picks=open_grid(selection.target._layout.shape))
    if selection.picks:
        _scatter_into(selection, operand, combine)
    else:
        write(selection.target, getattr(ew, combine)(read(selection.target), operand))
