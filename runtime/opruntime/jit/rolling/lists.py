"""Lists that a rolled loop appends to. One `Rows` stands in the list for all that the loop gives it.

The tracer watches such a list. It does the operations here as they come, and before any other it puts the items in.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from opruntime.ir.symbolic import Expr, Size, hint
from opruntime.jit import polyfills
from opruntime.jit.containers import constant, counting_cursor
from opruntime.jit.operands import for_rule
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling.samples import ArrayForm, Form, Outline, assembled
from opruntime.jit.stand_ins import Bound
from opruntime.jit.tracer import Tracer
from opruntime.ops.shape_arguments import one_axis
from opruntime.primitives import views
from opruntime.tracing.held_numbers import held, value_of
from opruntime.tracing.ranges import is_late, is_nonnegative
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, read, wrap

_MOST_PUT_IN = 1000  # the host takes a longer list
_TAKE_AN_ARRAY = (np.array, np.asarray, np.sum, np.mean, np.std, np.var, np.max, np.min, np.argmax, np.argmin)
_JOINS = (np.stack, np.concatenate, np.vstack, np.hstack)


@dataclass(eq=False)
class Rows:
    """`count` items of one outline. A leaf with a form has a column, which is an array of all; the others are fixed."""

    outline: Outline
    forms: list[Form | None]
    columns: list[Any]
    count: Size
    values: list[Any] = field(default_factory=list)  # of the columns, for a loop around this one
    taken: dict[tuple[int, Size], Tensor] = field(default_factory=dict)  # by column and index

    def item(self, t: Tracer, index: Size) -> Any:
        leaves = [self.leaf(t, place, index) for place in range(len(self.forms))]
        return assembled(self.outline, iter(leaves), t.made)

    def leaf(self, t: Tracer, place: int, index: Size) -> Any:
        form, column = self.forms[place], self.columns[place]
        if form is None or (place, index) in self.taken:
            return column if form is None else self.taken[place, index]
        row = t.natively(column.__getitem__, [(wrapped(index), ...) if not is_late(index) else wrapped(index)])
        if form.array is None:
            return wrapped(held(read(row)))
        if form.array.is_scalar:
            return form.array.tensor(t, read(row))
        if row._is_scalar:
            raise Stop
        return row if is_late(index) else self.taken.setdefault((place, index), row)

    def builder(self) -> Callable[..., list[Any]]:
        """What makes the list on each call, from the count, the arrays that were `taken`, and the columns."""
        return partial(_items, self.outline, self.forms)


def _items(outline: Outline, forms: list[Form | None], count: int, taken: tuple[Any, ...], *columns: Any) -> list[Any]:
    def leaves(form: Form | None, column: Any) -> Any:
        if form is None or form.array is None:
            return repeat(column, count) if form is None else column.tolist()
        is_scalar = form.array.shape or form.array.is_scalar
        return list(column) if is_scalar else [column[index, ...] for index in range(count)]

    found = list(map(leaves, forms, columns))
    for (place, index), array in taken:
        found[place][index] = array
    rows = zip(*found, strict=True) if found else repeat((), count)
    return list(found[0]) if outline is None else [assembled(outline, iter(row)) for row in rows]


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
        count = _count_of(entry)
        if type(entry) is Rows and _proves(t, count - 1 - index):
            if _has_containers(entry.outline):
                raise Stop  # a change to this copy would be lost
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


def _as_array(t: Tracer, owner: list[Any]) -> Tensor | None:
    """All its items, stacked, if they are alike."""
    parts, forms = [], set[Form | None]()
    for entry in owner:
        entry = entry if type(entry) is Rows else t.value(entry)
        if type(entry) is Rows and entry.outline is None and entry.forms[0]:
            forms.add(entry.forms[0])
            parts.append(read(entry.columns[0]))
        elif type(entry) is Tensor and entry._layout.is_row_major():
            forms.add(
                Form(ArrayForm(entry._layout.shape, entry.dtype, entry._is_scalar, None, t.trace.is_cupys(entry)), None)
            )
            parts.append(views.reshape(read(entry), (1, *entry._layout.shape)))
        elif type(entry) in (float, Symbolic) and entry.__class__ is float:
            forms.add(Form(None, float))
            parts.append(views.reshape(value_of(unwrapped(entry)), (1,)))
        else:
            return None
    form = forms.pop()
    if forms or form is None or (form.array and form.array.order):
        return None
    whole = wrap(views.concatenate(parts, 0) if parts[1:] else parts[0])
    return t.trace.placed(whole, bool(form.array and form.array.is_cupys))


def _joined(function: Any, stack: Tensor, axis: Any = 0) -> Any:
    if function is np.stack:
        return np.moveaxis(stack, 0, one_axis(axis, stack.ndim)).copy()
    if stack.ndim <= 1 + (function is np.vstack) and function is not np.concatenate:
        return stack if function is np.hstack or stack.ndim == 2 else stack[:, None]
    axis = one_axis(int(stack.ndim > 2) if function is np.hstack else axis, stack.ndim - 1)
    moved = np.moveaxis(stack, 0, axis).copy()
    return moved.reshape(*moved.shape[:axis], moved.shape[axis] * moved.shape[axis + 1], *moved.shape[axis + 2 :])


def operate(t: Tracer, function: Any, owner: Any, rest: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """An operation whose first operand is a watched list. NotImplemented if it needs the items."""
    if function is getattr and len(rest) == 1 and type(rest[0]) is str and rest[0] == "append":
        return Bound(list.append, owner)
    if function is list.append and len(rest) == 1 and not keywords:
        t.changing(owner)
        return t.heap.append(owner, rest[0]) if type(owner) is Place else owner.append(rest[0])
    if type(owner) is Place or not (id(owner) in t.growths or any(type(entry) is Rows for entry in owner)):
        return NotImplemented
    if function is operator.getitem and type(index := t.value(rest[0])) in (int, Symbolic) and index.__class__ is int:
        is_copied = id(owner) not in t.growths and any(type(x) is Rows and _has_containers(x.outline) for x in owner)
        return NotImplemented if is_copied else _item(t, owner, unwrapped(index))
    if function in (operator.truth, operator.not_) and not rest:
        if not owner:
            raise Unlike
        return function is operator.truth
    if id(owner) in t.growths:
        return NotImplemented
    if function is len and not rest:
        return wrapped(sum(map(_count_of, owner)))
    if (
        function in (iter, reversed)
        and not rest
        and not any(type(x) is Rows and _has_containers(x.outline) for x in owner)
    ):
        is_long = isinstance(size := sum(map(_count_of, owner)), Expr) or size >= t.fewest_iterations
        return _cursor(t, owner, 1 if function is iter else -1) if is_long else NotImplemented
    if function is sum:
        return t.call(polyfills.POLYFILLS[sum], [owner, *rest], keywords) if _holds_arrays(owner) else NotImplemented
    return _on_array(t, function, owner, rest, keywords) if function in (*_JOINS, *_TAKE_AN_ARRAY) else NotImplemented


def _on_array(t: Tracer, function: Any, owner: list[Any], rest: Sequence[Any], keywords: dict[str, Any]) -> Any:
    given, named = [for_rule(t, x) for x in rest], {name: for_rule(t, x) for name, x in keywords.items()}
    options = [*given, *named.values()]
    if function in _JOINS:
        takes_axis = function in (np.stack, np.concatenate) and named.keys() <= {"axis"}
        is_simple = not options or (takes_axis and [type(option) for option in options] == [int])
    else:  # NumPy checks that Python numbers fit a dtype
        is_simple = "copy" not in named and (not options or _holds_arrays(owner))
    stack = t.natively(_as_array, [t, owner], is_composite=True) if is_simple else None
    if stack is None:
        return NotImplemented
    return (
        t.natively(_joined, [function, stack, *options])
        if function in _JOINS
        else t.call(function, [stack, *rest], keywords)
    )


def _holds_arrays(owner: list[Any]) -> bool:
    return all(form and form.array for entry in owner if type(entry) is Rows for form in entry.forms)
