"""From what an iteration or a branch appends to a list, to the `Rows` that the list gets after all of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint, product
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling.lists import Rows
from opruntime.jit.rolling.samples import ArrayForm, Form, Sample, assembled, form_of, is_same
from opruntime.jit.rolling.trials import Trial
from opruntime.jit.tracer import Tracer, is_immutable
from opruntime.ops.selection.indexing import Row
from opruntime.primitives.views import concatenate, full, reshape
from opruntime.tracing.ranges import Counter, is_nonnegative, split
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Storage, Tensor, read, wrap

_LARGEST_AT_TIMES = 64  # elements of an item that is appended on some runs; there is room for it in every iteration


class _Entry:
    """One item or one `Rows`, with its arrays as they are now. A list of nothing but rows is taken as one array."""

    def __init__(self, t: Tracer, entry: Any) -> None:
        self.rows = entry if type(entry) is Rows else None
        inner = entry[0] if type(entry) is list and len(entry) == 1 and type(entry[0]) is Rows else None
        is_nested = inner is not None and inner.is_flat and not inner.taken and inner.mask is None
        self.item_form = inner.forms[0] if inner and is_nested else self.rows.item_form if self.rows else None
        self.mask = self.rows and self.rows.mask is not None and read(self.rows.mask)
        self.count: Size = self.rows.count if self.rows else 1
        self.sample = Sample(
            t, tuple(entry.columns) if self.rows else inner.columns[0] if inner and is_nested else entry
        )
        self.outline = self.rows.outline if self.rows else self.sample.outline
        self.containers = self.sample.containers + [entry] * is_nested
        self.indices = [_index_of(t, leaf) for leaf in self.sample.leaves]


def _index_of(t: Tracer, leaf: Any) -> Any:
    """The number that has picked this row, if it needed no check."""
    if type(leaf) is not Tensor or type(row := leaf._storage) is not Row or leaf._path or len(row.indices) != 1:
        return None
    return next((number for number, value in t.trace.numbers.items() if value is row.indices[0]), None)


class Gain:
    """A leaf of the items is one of four things, which keep the list's arrays sharing memory as in Python:

    fixed, a row of an array from outside, an array that the loop carried in, or else a value of its own to be stacked.
    """

    def __init__(self, t: Tracer, trial: Trial, owner: Any, entries: list[Any]) -> None:
        self._t, self._trial, self.owner = t, trial, owner
        self.entries = [_Entry(t, entry) for entry in entries]
        self.each: Size = sum(entry.count for entry in self.entries)
        self.is_masked = any(entry.mask for entry in self.entries)
        self.arrays: list[Tensor] = []  # that are stacked
        self._forms: list[Form | None] = []
        self._picked: dict[int, tuple[Size, int]] = {}  # the first index and the step
        self.carried: dict[int, Tensor] = {}  # the array that the loop starts with
        self._earlier: dict[int, int] = {}  # the leaf whose array was carried on to this one

    def check(
        self,
        is_fixed: Callable[[Any], bool],
        counter: Counter | None = None,
        starts: Mapping[Storage, tuple[Tensor, Tensor]] = {},
    ) -> None:
        """`starts` has the first and the next array, by the storage of each that a loop carries in."""
        first, trial = self.entries[0], self._trial
        is_alike = all((x.outline, x.item_form) == (first.outline, first.item_form) for x in self.entries)
        if not is_alike or not is_fixed(self.each):
            raise Stop("a list whose items are not alike")
        containers = [part for entry in self.entries for part in entry.containers]
        if not all(map(trial.has_made, containers)) or len(set(map(id, containers))) < len(containers):
            raise Stop("a list that gains one object again and again")
        for place, leaf in enumerate(first.sample.leaves):
            leaves = [entry.sample.leaves[place] for entry in self.entries]
            is_outer = type(leaf) is Tensor and not first.rows and trial.is_older(leaf) and is_fixed(leaf._layout)
            is_outer = is_outer and self._t.context_of(leaf) is not trial.context  # or each is another object
            if (is_immutable(leaf) or is_outer) and all(is_same(leaf, other) for other in leaves):
                self._forms.append(None)
                continue
            if counter and len(self.entries) == 1 and (picked := self._picking(place, counter, is_fixed)):
                self._picked[place], layout = picked, leaf._layout
                array = ArrayForm(layout.shape, leaf.dtype, False, layout.order_of_copy(), self._t.trace.is_cupys(leaf))
                self._forms.append(Form(array, None))
                continue
            self._forms.append(form := self._form(place, is_fixed))
            if (
                form.is_mutable
                and leaf._storage in starts
                and len(self.entries) == 1
                and not (first.rows or leaf._path)
            ):
                self.carried[place], following = starts[leaf._storage]
                self._earlier.update((place, at) for at, x in enumerate(first.sample.leaves) if x is following)
            elif form.is_mutable:
                self.arrays += leaves
        if not all(type(x._storage) is Storage and trial.has_made(x) and x._storage not in starts for x in self.arrays):
            raise Stop("a list that gains an array from outside the loop")
        sizes = [hint(product(form.array.shape)) for form in self._forms if form and form.array]
        if (self.is_masked or not counter) and sum(sizes) > _LARGEST_AT_TIMES:
            raise Stop("a list that gains large arrays on some runs alone")

    def _picking(self, place: int, counter: Counter, is_fixed: Callable[[Any], bool]) -> tuple[Size, int] | None:
        entry = self.entries[0]
        line = split(index, counter) if (index := entry.indices[place]) is not None and not entry.rows else None
        if line is None or type(line[0]) is not int or not line[0] or not is_fixed(line):
            return None
        table = entry.sample.leaves[place]._storage.table
        return (line[1], line[0]) if self._trial.is_older(table) and is_fixed(table._layout) else None

    def _form(self, place: int, is_fixed: Callable[[Any], bool]) -> Form:
        forms = {x.rows.forms[place] if x.rows else form_of(self._t, [x.sample.leaves[place]]) for x in self.entries}
        form = forms.pop()
        if forms or form is None or (form.array and (form.kind or not is_fixed(form.array.shape))):
            raise Unlike
        return form

    def _stacked(self) -> list[tuple[int, Form]]:
        is_derived = self._picked.keys() | self._earlier.keys()
        return [(place, form) for place, form in enumerate(self._forms) if form and place not in is_derived]

    def values(self, *, with_mask: bool) -> list[Value]:
        """For each stacked leaf, the entries along a first axis. Then the mask."""

        def part(entry: _Entry, place: int, form: Form) -> Value:
            leaf, value = entry.sample.leaves[place], entry.sample.values[place]
            (value,) = [value] if entry.rows else form.values(leaf, value)
            return value if entry.rows else reshape(value, (1, *value.shape))

        columns = [[part(entry, place, form) for entry in self.entries] for place, form in self._stacked()]
        masks = [entry.mask or full((entry.count,), True, np.dtype(bool)) for entry in self.entries if with_mask]
        return [concatenate(parts, 0) if parts[1:] else parts[0] for parts in (*columns, masks) if parts]

    def finish(self, stacks: Iterator[Value], count: Size, *, with_mask: bool) -> dict[int, Tensor]:
        """Give the list `count` times its gain. Returns the last of each array, by the id of the one for any."""
        t, first, total = self._t, self.entries[0], count * self.each
        columns = list(first.sample.leaves)
        for place, form in self._stacked():
            shape, order = (form.array.shape, form.array.order) if form.array else ((), None)
            column = wrap(reshape(next(stacks), (total, *shape)), order=order and (0, *[axis + 1 for axis in order]))
            columns[place] = t.trace.placed(column, bool(form.array and form.array.is_cupys))
        for place, (start, step) in self._picked.items():
            table = _sliced(t, first.sample.leaves[place]._storage.table, start, None, step)
            columns[place] = _sliced(t, table, 0, count)
        mask = wrap(reshape(next(stacks), (total,))) if with_mask else None
        rows = Rows(first.outline, self._forms, columns, total, first.item_form, mask)
        if self.carried:
            rows = self._after_first(rows)
        self._append(rows)
        lasts: dict[int, Tensor] = {}
        index = rows.count - self.each
        for entry in self.entries if not with_mask else ():
            places = [place for place, form in self._stacked() if form.is_mutable and place not in self.carried]
            lasts |= {id(entry.sample.leaves[at]): rows.leaf(t, at, index) for at in places if not entry.rows}
            index = index + entry.count
        return lasts

    def _after_first(self, rows: Rows) -> Rows:
        """The first item holds the arrays that the loop started with, so it goes into the list by itself."""
        t = self._t
        if not is_nonnegative(rows.count - 2):
            raise Stop
        places = range(len(rows.forms))
        leaves = [self.carried[place] if place in self.carried else rows.leaf(t, place, 0) for place in places]
        self._append(assembled(rows.outline, iter(leaves), t.made))

        def rest(place: int) -> Any:
            if place in self._earlier:
                return _sliced(t, rows.columns[self._earlier[place]], 0, rows.count - 1)
            return _sliced(t, rows.columns[place], 1, None) if rows.forms[place] else rows.columns[place]

        return Rows(rows.outline, rows.forms, list(map(rest, places)), rows.count - 1)

    def _append(self, entry: Any) -> None:
        t, owner = self._t, self.owner
        t.changing(t.watching(owner))
        if type(owner) is Place:
            t.heap.append(owner, entry, list.extend if type(entry) is Rows else list.append)
        else:
            owner.append(entry)


def _sliced(t: Tracer, tensor: Tensor, *bounds: Size | None) -> Tensor:
    found: Tensor = t.natively(tensor.__getitem__, [slice(*map(wrapped, bounds))])
    return found
