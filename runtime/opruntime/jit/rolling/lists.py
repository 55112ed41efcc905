"""Lists that a rolled loop appends to. One `Rows` stands in the list for all that the loop gives it.

The tracer watches such a list. It does the operations here as they come, and before any other it puts the items in.
"""

import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint
from opruntime.jit import polyfills
from opruntime.jit.containers import constant, counting_cursor
from opruntime.jit.operands import for_rule
from opruntime.jit.packages import ARRAY_LIBRARIES, package_of
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling.samples import ArrayForm, Form, Outline, assembled
from opruntime.jit.stand_ins import Bound
from opruntime.jit.tracer import Tracer
from opruntime.ops.shape_arguments import one_axis
from opruntime.primitives import views
from opruntime.primitives.dispatch import holds
from opruntime.tracing.held_numbers import held, value_of
from opruntime.tracing.ranges import is_late, is_nonnegative
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, read, wrap

_FEW = 8  # items, which a loop may as well take one by one
_MOST_PUT_IN = 1000  # the host takes a longer list
_TAKE_AN_ARRAY = ("array", "asarray", "sum", "mean", "std", "var", "max", "min", "argmax", "argmin")
_JOINS = ("stack", "concatenate", "vstack", "hstack")


@dataclass(eq=False)
class Rows:
    """`count` items of one outline. A leaf with a form has a column, which is an array of all; the others are fixed."""

    outline: Outline
    forms: list[Form | None]
    columns: list[Any]
    count: Size
    item_form: Form | None = None  # if each item is a list, of what lies along the next axis of the one column
    mask: Tensor | None = None  # if only some of the items are there
    part_of: "tuple[Rows, Size, int] | None" = None  # for a slice, also its first index and its step
    taken: dict[tuple[int, int], tuple[Size, Tensor]] = field(default_factory=dict)  # by column and likely index

    @property
    def is_flat(self) -> bool:
        return self.outline is None and self.forms[0] is not None and self.item_form is None

    @property
    def has_containers(self) -> bool:
        """Then an item is made only once, or a change to it would be lost."""
        return self.item_form is not None or _has_containers(self.outline)

    def item(self, t: Tracer, index: Size) -> Any:
        leaves = [self.leaf(t, place, index) for place in range(len(self.forms))]
        if self.item_form is not None:
            return t.watching(t.made([Rows(None, [self.item_form], leaves, leaves[0]._layout.shape[0])]))
        return assembled(self.outline, iter(leaves), t.made)

    def leaf(self, t: Tracer, place: int, index: Size) -> Any:
        if self.part_of:
            whole, first, step = self.part_of
            return whole.leaf(t, place, first + step * index)
        if (form := self.forms[place]) is None:
            return self.columns[place]
        known = None if is_late(index) else self.taken.get((place, hint(index)))
        if known and t.natively(holds, [known[0], operator.eq, index]):
            return known[1]
        row = t.natively(
            self.columns[place].__getitem__, [(wrapped(index), ...) if not is_late(index) else wrapped(index)]
        )
        if form.array is None:
            return wrapped(held(read(row)))
        if form.array.is_scalar:
            return form.array.tensor(t, read(row))
        if row._is_scalar:
            raise Stop
        if not is_late(index):
            self.taken[place, hint(index)] = index, row
        return row

    def recipe(self) -> tuple[Any, ...]:
        """A function that makes the items on each call, and its arguments."""
        if self.part_of:
            whole, first, step = self.part_of
            return _part_of_items, whole, wrapped(first), step, wrapped(self.count)
        taken = tuple([((place, wrapped(index)), row) for (place, _), (index, row) in self.taken.items()])
        return (
            partial(_items, self.outline, self.forms, self.item_form),
            wrapped(self.count),
            self.mask,
            taken,
            *self.columns,
        )


def _part_of_items(items: list[Any], first: int, step: int, count: int) -> list[Any]:
    return items[first : first + count] if step > 0 else items[::-1]


def _leaves(form: Form | None, column: Any, count: int) -> Any:
    if form is None or form.array is None:
        return repeat(column, count) if form is None else column.tolist()
    return list(column) if form.array.shape or form.array.is_scalar else [column[index, ...] for index in range(count)]


def _items(
    outline: Outline, forms: list[Form | None], item_form: Form | None, count: int, mask: Any, taken: Any, *columns: Any
) -> list[Any]:
    if mask is not None:
        columns = tuple([column[mask] if form else column for form, column in zip(forms, columns, strict=True)])
        count = int(mask.sum())
    found = [_leaves(form, column, count) for form, column in zip(forms, columns, strict=True)]
    for (place, index), array in taken:
        found[place][index] = array
    if outline is None:
        return [_leaves(item_form, row, len(row)) for row in found[0]] if item_form else list(found[0])
    return list(_all_assembled(outline, iter(found), count))


def _all_assembled(outline: Outline, columns: Iterator[Any], count: int) -> Any:
    """As `assembled` for each item, but with no Python call for any."""
    if outline is None:
        return next(columns)
    kind, keys, outlines = outline
    parts = [_all_assembled(part, columns, count) for part in outlines]
    rows: Any = zip(*parts, strict=True) if parts else repeat((), count)
    if kind is dict:
        return map(dict, map(zip, repeat(keys), rows))
    return rows if kind is tuple else map(list if kind is list else partial(tuple.__new__, kind), rows)


@dataclass(eq=False)
class Growth:
    """A list that the body being traced appends to. Its entries from `floor` on are the last ones in any iteration."""

    owner: Any
    floor: int


class ReadsDeeper(BaseException):
    """The body reads `args[1]` items back in the `Growth` that is `args[0]`."""


def _count_of(entry: Any) -> Size:
    return entry.count if type(entry) is Rows else 1


def _has_containers(outline: Outline) -> bool:
    return outline is not None and (not issubclass(outline[0], tuple) or any(map(_has_containers, outline[2])))


def put_items_in(t: Tracer, owner: list[Any]) -> None:
    if id(owner) in t.growths:
        raise Stop("a loop that reads all of a list that it appends to")
    lazy = [entry for entry in owner if type(entry) is Rows]
    has_numbers = any(form and not form.array for rows in lazy for form in rows.forms)
    if any(rows.mask is not None for rows in lazy):
        raise Stop("a list that grows on some runs alone")
    if t.may_stop and (has_numbers or sum(hint(rows.count) for rows in lazy) > _MOST_PUT_IN):
        raise Stop
    if lazy:
        t.changing(owner)
        owner[:] = [item for entry in owner for item in _items_of(t, entry)]
    if t.trial is None:
        del t.watched[id(owner)]


def _items_of(t: Tracer, entry: Any) -> Iterator[Any]:
    if type(entry) is not Rows:
        return iter([entry])
    return (entry.item(t, index) for index in range(constant(t, wrapped(entry.count))))


def last(t: Tracer, owner: list[Any], back: Size) -> Any:
    """The item that is `back` before the last."""
    growth = t.growths.get(id(owner))
    entries = owner[growth.floor :] if growth else owner
    found, beyond = _found(t, entries[::-1], back, is_reversed=True)
    if beyond is None:
        return found
    if growth and type(beyond) is int:
        raise ReadsDeeper(growth, beyond + 1)
    raise Unlike if growth else Stop


def _found(t: Tracer, entries: Sequence[Any], index: Size, *, is_reversed: bool) -> tuple[Any, Size | None]:
    """The item at `index`, or else how far that lies beyond the entries."""
    for entry in entries:
        if type(entry) is Rows and entry.mask is not None:
            raise Stop
        count = _count_of(entry)
        if type(entry) is Rows and _proves(t, count - 1 - index):
            if entry.has_containers:
                raise Stop
            return entry.item(t, count - 1 - index if is_reversed else index), None
        if type(entry) is not Rows and _proves(t, -index):
            return entry, None
        if not _proves(t, index := index - count):
            raise Unlike
    return None, index


def _proves(t: Tracer, gap: Size) -> bool:
    return gap >= 0 if type(gap) is int else t.natively(partial(is_nonnegative, shortens=t.is_rolling), [gap])


def _item(t: Tracer, owner: list[Any], index: Size) -> Any:
    if not _proves(t, index):
        if not _proves(t, -1 - index):
            raise Unlike
        return last(t, owner, -1 - index)
    found, beyond = _found(t, () if id(owner) in t.growths else owner, index, is_reversed=False)
    if beyond is not None:
        raise Stop
    return found


def _cursor(t: Tracer, owner: list[Any], step: int) -> Any:
    size, entries = sum(map(_count_of, owner)), owner[:]

    def fetch(position: Size) -> Any:
        if len(owner) != len(entries) or not all(map(operator.is_, owner, entries)):
            raise Stop("a list that changes while a loop goes through it")
        return _item(t, owner, position if step > 0 else size - 1 - position)

    return t.unbuildable(counting_cursor(t, owner, size, fetch))


def _sliced(t: Tracer, owner: list[Any], key: slice) -> Any:
    bounds = [t.value(bound) for bound in (key.start, key.stop, key.step)]
    if bounds[0] is bounds[1] is None and type(bounds[2]) is int and bounds[2] == -1:
        entries = [_part(t, x, None, None, -1) if type(x) is Rows else x for x in reversed(owner)]
        return t.watching(t.made(entries))
    if not all(bound is None or type(bound) is int for bound in bounds) or bounds[2] is not None:
        return NotImplemented
    entries, size = [], sum(map(_count_of, owner))
    start, stop = [x + size if x < 0 else x for x in (bounds[0] or 0, 0 if bounds[1] is None else bounds[1])]
    stop = size if bounds[1] is None else stop
    for entry in owner:
        count = _count_of(entry)
        first, end = start if _proves(t, start) else 0, stop if _proves(t, count - stop) else count
        if _proves(t, end - first - 1):
            entries.append(_part(t, entry, first, end, 1) if type(entry) is Rows else entry)
        start, stop = start - count, stop - count
    return t.watching(t.made(entries))


def _part(t: Tracer, rows: Rows, start: Any, stop: Any, step: int) -> Rows:
    key = slice(wrapped(start), wrapped(stop), step)
    columns = [
        t.natively(x.__getitem__, [key]) if form else x for form, x in zip(rows.forms, rows.columns, strict=True)
    ]
    first, count = (start, stop - start) if step > 0 else (rows.count - 1, rows.count)
    return Rows(rows.outline, rows.forms, columns, count, part_of=(rows, first, step))


def _stacked(t: Tracer, entry: Any) -> tuple[Value, Form | None]:
    """An entry's items along a first axis, and their form. That is None unless they are numbers or arrays."""
    if type(entry) is Rows:
        is_plain = entry.outline is None and entry.mask is None and entry.forms[0] is not None
        return (read(entry.columns[0]), entry.forms[0]) if is_plain else (value_of(0), None)
    is_lazy = type(entry) is list and Rows in map(type, entry)
    item = _as_array(t, entry) if is_lazy else t.value(entry)
    if type(item) is Tensor and item._layout.is_row_major():
        array = ArrayForm(item._layout.shape, item.dtype, item._is_scalar, None, t.trace.is_cupys(item))
        return views.reshape(read(item), (1, *array.shape)), Form(array, None)
    is_number = type(item) in (int, float, Symbolic)
    return views.reshape(value_of(unwrapped(item) if is_number else 0), (1,)), Form(
        None, item.__class__
    ) if is_number else None


def _as_array(t: Tracer, owner: list[Any]) -> Tensor | None:
    """All its items, stacked, if they are alike."""
    parts, forms = zip(*[_stacked(t, entry) for entry in owner], strict=True)
    form = forms[0]
    if form is None or any(other != form for other in forms) or (form.array and form.array.order):
        return None
    whole = wrap(views.concatenate(parts, 0) if parts[1:] else parts[0])
    return t.trace.placed(whole, bool(form.array and form.array.is_cupys))


def _joined(name: str, stack: Any, axis: Any = 0) -> Any:
    if name == "stack":
        return np.moveaxis(stack, 0, one_axis(axis, stack.ndim)).copy()
    if stack.ndim <= 1 + (name == "vstack") and name != "concatenate":
        return stack if name == "hstack" or stack.ndim == 2 else stack[:, None]
    axis = one_axis(int(stack.ndim > 2) if name == "hstack" else axis, stack.ndim - 1)
    moved = np.moveaxis(stack, 0, axis).copy()
    return moved.reshape(*moved.shape[:axis], moved.shape[axis] * moved.shape[axis + 1], *moved.shape[axis + 2 :])


def operate(t: Tracer, function: Any, owner: Any, rest: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """An operation whose first operand is a watched list. NotImplemented if it needs the items."""
    lazy = [entry for entry in (t.heap.appended(owner) if type(owner) is Place else owner) if type(entry) is Rows]
    if not (lazy or id(owner) in t.growths):
        return NotImplemented
    if function is getattr and len(rest) == 1 and type(rest[0]) is str and rest[0] == "append":
        return Bound(list.append, owner)
    if function is list.append and len(rest) == 1 and not keywords:
        t.changing(owner)
        return t.heap.append(owner, rest[0]) if type(owner) is Place else owner.append(rest[0])
    if type(owner) is Place or any(rows.mask is not None for rows in lazy):
        return NotImplemented
    has_containers, size = any(rows.has_containers for rows in lazy), sum(map(_count_of, owner))
    if function is operator.getitem and type(index := t.value(rest[0])) in (int, Symbolic) and index.__class__ is int:
        return NotImplemented if has_containers and id(owner) not in t.growths else _item(t, owner, unwrapped(index))
    if function in (operator.truth, operator.not_) and not rest:
        if not owner:
            raise Unlike
        return function is operator.truth
    if id(owner) in t.growths:
        return NotImplemented
    if function is operator.getitem and type(key := t.value(rest[0])) is slice and not has_containers:
        return _sliced(t, owner, key)
    if function is len and not rest:
        return wrapped(size)
    if function in (iter, reversed) and not (rest or has_containers) and (type(size) is not int or size > _FEW):
        return _cursor(t, owner, 1 if function is iter else -1)
    if function is sum and _holds_arrays(owner):
        return t.call(polyfills.POLYFILLS[sum], [owner, *rest], keywords)
    name = getattr(function, "__name__", None) if package_of(function) in ARRAY_LIBRARIES else None
    is_known = name in (*_JOINS, *_TAKE_AN_ARRAY) and getattr(sys.modules[package_of(function)], name, None) is function
    return _on_array(t, function, owner, rest, keywords) if is_known else NotImplemented


def _on_array(t: Tracer, function: Any, owner: list[Any], rest: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name, options = function.__name__, [for_rule(t, x) for x in (*rest, *keywords.values())]
    if name in _JOINS:
        takes_axis = name in ("stack", "concatenate") and keywords.keys() <= {"axis"}
        is_simple = not options or (takes_axis and [type(option) for option in options] == [int])
    else:  # NumPy checks that numbers fit a dtype
        is_simple = "copy" not in keywords and (not options or _holds_arrays(owner))
    stack = t.natively(_as_array, [t, owner], is_composite=True) if is_simple else None
    is_cupys = stack is not None and t.trace.is_cupys(stack)
    if stack is None or is_cupys != (package_of(function) == "cupy") or (is_cupys and name not in _JOINS):
        return NotImplemented
    return (
        t.natively(_joined, [name, stack, *options]) if name in _JOINS else t.call(function, [stack, *rest], keywords)
    )


def _holds_arrays(owner: list[Any]) -> bool:
    return all(
        form and form.array for x in owner if type(x) is Rows for form in ([x.item_form] if x.item_form else x.forms)
    )
