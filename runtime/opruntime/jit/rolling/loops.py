"""From a Python loop whose iterations are alike to one `Loop`.

Note [Rolling]. The next iteration is traced on trial, to see what it changes: variables, attributes, iterators, the
contents of arrays, the length of lists. Then it is traced again for any iteration. An int that grows by a fixed step,
such as an iterator's position, is then a multiple of the loop's counter, and any other number or array that changes is
carried. If that shows more changes, it is traced once more. How many iterations it stands for follows from the
comparisons that it makes (Note [Shortening]), so no kind of iterator needs a rule, and `while i < n` rolls too.

What cannot be carried is hidden. If the body does without it, the last iteration is traced by itself, and sets it. If
the body needs it, the first is traced by itself, in the hope that the rest are alike. A trial changes nothing, so a
loop that fails all this is simply unrolled.
"""

import operator
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opruntime.control_flow.loop_rules import always, loop
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, expressions_in, hint, symbols_of
from opruntime.jit.interpreter import NULL, Frame
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling import lists
from opruntime.jit.rolling.forks import maybe_shared
from opruntime.jit.rolling.lists import Growth, ReadsDeeper, Rows
from opruntime.jit.rolling.samples import (
    Form,
    Sample,
    assembled,
    form_of,
    forms_of,
    is_empty,
    is_made_in,
    is_same,
    memories_of,
)
from opruntime.jit.rolling.trials import Spot, Trial, run_until
from opruntime.jit.stand_ins import Cursor, Either, Unknown
from opruntime.jit.tracer import Tracer, is_plain
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, holds
from opruntime.primitives.views import CARRIED, concatenate, full, reshape, size_value
from opruntime.tracing.following import Follower
from opruntime.tracing.held_numbers import bounded, holding
from opruntime.tracing.ranges import NARROW, Counter, is_late, is_nonnegative, split
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Storage, Tensor, handle, read, storage_of, wrap, write

_MOST_TRIALS = 6
_DEEPEST_READ = 8  # items back in a list that grows


def iterate(t: Tracer, frame: Frame, extent: range) -> None:
    """Trace one iteration, from just after the loop's head to just after it again."""
    run_until(t, frame, (extent.start,), extent)
    frame.pc += 1


class _Tail(Spot):
    """One of the last items of a list that grows. The key counts back from 0."""

    def get(self, t: Tracer) -> Any:
        return lists.last(t, self.owner, self.key)  # type: ignore[arg-type]

    def put(self, t: Tracer, item: Any) -> None:
        t.changing(self.owner)
        self.owner.append(item)


class Iteration:
    """One iteration, on trial. With a `counter` it is any iteration, and otherwise the next."""

    def __init__(self, t: Tracer, frame: Frame, extent: range, carried: Sequence[Value] = ()) -> None:
        self._t, self._frame, self._extent = t, frame, extent
        self.trial = Trial(t, frame, list(carried))
        self.counter: Counter | None = None
        self.has_forked = False
        self.is_sure = True  # or else there may be no next iteration
        self.limiters: list[Cursor] = []  # whose end only a run finds
        self.ends: dict[Spot, Sample] = {}
        self.gains: dict[int, tuple[Any, list[Sample | Rows]]] = {}  # by the id of the list
        self.operations = self.array_calls = 0
        self._serial = Counter().serial

    def run(self) -> None:
        t = self._t
        operations, array_calls = t.operations, t.array_calls
        t.iterations.append(self)
        try:
            iterate(t, self._frame, self._extent)
        finally:
            t.iterations.pop()
            self.operations, self.array_calls, t.array_calls = (
                t.operations - operations,
                t.array_calls - array_calls,
                array_calls,
            )

    def note_changes(self, spots: Sequence[Spot], floors: dict[int, int]) -> None:
        t = self._t
        changed, growths = self.trial.changes()
        self.ends = {spot: Sample(t, spot.get(t)) for spot in dict.fromkeys([*spots, *changed])}
        for owner, added in growths:
            added = added[floors.get(id(owner), 0) :]
            for rows in [entry for entry in added if type(entry) is Rows]:
                rows.values = [form and read(column) for form, column in zip(rows.forms, rows.columns, strict=True)]
            self.gains[id(owner)] = owner, [entry if type(entry) is Rows else Sample(t, entry) for entry in added]

    def is_fixed(self, item: Any) -> bool:
        """Whether the sizes in it are the same in each iteration."""
        return all(symbol.serial < self._serial or not symbol.is_late for symbol in symbols_of(expressions_in(item)))

    def has_made(self, tensor: Tensor) -> bool:
        return tensor._storage.owner is self.trial.context


class Roller:
    """What the trials have shown of one loop, from its next iteration on."""

    def __init__(self, t: Tracer, frame: Frame, extent: range) -> None:
        self._t, self._frame, self._extent = t, frame, extent
        self._samples: dict[Spot, list[Sample]] = {}  # the first is what it holds now
        self._steps: dict[Spot, Size] = {}
        self._hidden: set[Spot] = set()
        self._written: dict[Storage, None] = {}
        self._lists: dict[int, Any] = {}
        self.next = Iteration(t, frame, extent)
        self.has_recorded = False
        self.has_run = False  # the next iteration can be traced, so it can be traced by itself

    def try_next(self) -> None:
        def traced() -> None:
            self.next.run()
            self.has_run = True
            self.next.note_changes((), {})

        self.next.trial.run(traced)

    def roll(self, *, has_peeled: bool) -> int:
        """Record the loop, and leave the frame as it does. Returns how many iterations have to follow by themselves."""
        self._learn(self.next)
        for _ in range(_MOST_TRIALS):
            forms = self._forms(may_peel=self.next.is_sure and not has_peeled)
            try:
                body = _Body(self._t, self._frame, self._extent, self._samples, forms)
                body.trace(self._steps, self._hidden, list(self._written), self._lists)
            except ReadsDeeper as signal:
                if signal.args[0] not in body.growths:
                    raise
                self._carry_tail(signal.args[0].owner, signal.args[1])
                continue
            if not self._learn(body.iteration, forms):
                if spots := body.uncarried():
                    self._hidden.update(spots)
                    continue
                finish = body.record(is_sure=self.next.is_sure)
                self.has_recorded = True
                return finish()
        raise Stop("a loop whose iterations keep differing")

    def _learn(self, iteration: Iteration, forms: dict[Spot, list[Form | None]] | None = None) -> bool:
        """Returns whether the iteration has changed anything in a way that it was not traced for."""
        t, known = self._t, (len(self._written), len(self._lists))
        self._written.update(dict.fromkeys(iteration.trial.region.writes))
        self._lists.update({key: owner for key, (owner, _) in iteration.gains.items()})
        is_new = known != (len(self._written), len(self._lists))
        for spot, end in iteration.ends.items():
            if spot not in self._samples:
                self._samples[spot], is_new = [Sample(t, spot.get(t)), end], True
                if type(spot.owner) in (dict, Place) and self._samples[spot][0].item is NULL:
                    raise Stop if type(spot.key) is int else Unlike
                first, last = [_int_in(sample) for sample in self._samples[spot]]
                if forms is None and first is not None and last is not None and iteration.is_fixed(last):
                    self._steps[spot] = last - first
            elif spot in self._steps:
                expected = _int_in(self._samples[spot][0]) + (iteration.counter + 1) * self._steps[spot]  # type: ignore[operator]
                if _int_in(end) != expected:
                    del self._steps[spot]
                    self._samples[spot].append(end)
                    is_new = True
            elif spot not in self._hidden and forms is not None:
                self._samples[spot].append(end)
                try:
                    is_new |= forms_of(t, self._samples[spot]) != forms[spot]
                except Unlike:
                    is_new = True
        return is_new

    def _forms(self, *, may_peel: bool) -> dict[Spot, list[Form | None]]:
        forms = {}
        for spot, samples in self._samples.items():
            if spot not in self._steps and spot not in self._hidden:
                try:
                    forms[spot] = forms_of(self._t, samples)
                except Unlike:
                    self._hidden.add(spot)
        if may_peel and any(form and form.array and form.kind for found in forms.values() for form in found):
            raise Unlike  # as a sum that starts at 0
        if self._hidden and not self.next.is_sure:
            raise Unlike
        return forms

    def _carry_tail(self, owner: list[Any], more: int) -> None:
        t, known = self._t, [spot for spot in self._samples if type(spot) is _Tail and spot.owner is owner]
        if len(known) + more > _DEEPEST_READ:
            raise Stop
        added = self.next.gains.get(id(owner), (owner, []))[1][::-1]
        for back in range(len(known), len(known) + more):
            if back >= len(owner) and not any(type(entry) is Rows for entry in owner):
                raise Unlike
            ends = [end for end in added[back : back + 1] if type(end) is Sample]
            self._samples[_Tail(owner, back)] = [Sample(t, _Tail(owner, back).get(t)), *ends]


def _int_in(sample: Sample) -> Any:
    leaf = sample.leaves[0] if sample.outline is None else None
    return unwrapped(leaf) if type(leaf) in (int, Symbolic) and leaf.__class__ is int else None


class _Body:
    """Any iteration of a loop, and then the loop."""

    def __init__(
        self,
        t: Tracer,
        frame: Frame,
        extent: range,
        samples: dict[Spot, list[Sample]],
        forms: dict[Spot, list[Form | None]],
    ) -> None:
        self._t, self._frame, self._extent = t, frame, extent
        self._firsts, self._forms = {spot: found[0] for spot, found in samples.items()}, forms
        self._starts: dict[Spot, Sample] = {}
        self.growths: list[Growth] = []

    def trace(self, steps: dict[Spot, Size], hidden: set[Spot], written: list[Storage], owners: dict[int, Any]) -> None:
        t, counter = self._t, Counter()
        self._steps, self._hidden, self._written = steps, hidden, written
        firsts = [x for spot, forms in self._forms.items() for x in _values(forms, self._firsts[spot])]
        firsts = [size_value(0), *[storage_of(handle(storage)).value for storage in written], *firsts]
        self._carried = [apply(CARRIED, (value,)) for value in firsts]
        self.iteration = iteration = Iteration(t, self._frame, self._extent, self._carried)
        iteration.counter = counter
        tails = sorted((spot for spot in self._firsts if type(spot) is _Tail), key=lambda spot: -spot.key)  # type: ignore[operator]
        self.growths = [Growth(owner, 0 if type(owner) is Place else len(owner)) for owner in owners.values()]
        outer_growths = t.growths

        def traced() -> None:
            values = iter(self._carried)
            holding(counter, next(values))
            for storage in written:
                storage_of(handle(storage)).value = next(values)
            items = {spot: _item(t, self._firsts[spot], forms, values) for spot, forms in self._forms.items()}
            self._starts = {spot: Sample(t, item) for spot, item in items.items()}
            items |= {spot: wrapped(_int_in(self._firsts[spot]) + counter * step) for spot, step in steps.items()}
            items |= {spot: t.watching(Unknown()) for spot in hidden if not is_empty(self._firsts[spot].item)}
            for spot in [*[spot for spot in items if type(spot) is not _Tail], *tails]:
                spot.put(t, items[spot])
            t.growths = t.growths | {id(t.watching(growth.owner)): growth for growth in self.growths}
            iteration.run()
            iteration.note_changes(list(self._firsts), Tally(id(spot.owner) for spot in tails))
            self._are_starts_written = any(
                read(leaf) is not value and not leaf._is_scalar
                for start in self._starts.values()
                for leaf, value, form in zip(start.leaves, start.values, self._forms_for(start), strict=True)
                if form and form.is_mutable
            )

        try:
            iteration.trial.run(traced)
        finally:
            t.growths = outer_growths
        if any(type(leaf) is Unknown for end in iteration.ends.values() for leaf in end.leaves):
            raise Unlike

    def _forms_for(self, start: Sample) -> list[Form | None]:
        return next(self._forms[spot] for spot, own in self._starts.items() if own is start)

    def _arrays(self, samples: dict[Spot, Sample]) -> Iterator[tuple[tuple[Spot, int], Tensor]]:
        """The carried arrays that could be written to."""
        for spot, forms in self._forms.items():
            for place, form in enumerate(forms):
                if form and form.is_mutable:
                    yield (spot, place), samples[spot].leaves[place]

    def uncarried(self) -> list[Spot]:
        """The spots for which a copy would not do, since the loop changes what they hold by another name."""
        t, iteration, trial = self._t, self.iteration, self.iteration.trial
        if self._are_starts_written:
            raise Stop("a loop that writes to an array and then replaces it")
        found = [
            spot
            for samples in (self._firsts, iteration.ends)
            for (spot, _), array in self._arrays(samples)
            if any(x._storage in trial.region.writes for x in memories_of(array, None))
        ]
        owners = Tally(id(part) for end in self._all_ends() for part in end.containers)
        for spot in self._forms:
            before = [*self._firsts[spot].containers, *self._starts[spot].containers]
            is_own = all(
                is_made_in(t, x, trial.context) and owners[id(x)] == 1 for x in iteration.ends[spot].containers
            )
            found += [spot] * (not is_own or any(map(trial.has_changed, before)))
        return found

    def _all_ends(self) -> list[Sample]:
        gained = [end for _, ends in self.iteration.gains.values() for end in ends if type(end) is Sample]
        return [end for spot, end in self.iteration.ends.items() if type(spot) is not _Tail] + gained

    def record(self, *, is_sure: bool) -> Callable[[], int]:
        t, iteration = self._t, self.iteration
        counter, region = iteration.counter, iteration.trial.region
        assert counter is not None
        if counter.count is None:
            raise Stop("a loop with no counter")
        columns = [_Columns(t, iteration, owner, ends) for owner, ends in iteration.gains.values() if ends]
        outputs = self._hidden_outputs()
        following = max(self._iterations_for_aliases(outputs, columns), len(outputs) < len(self._hidden))
        outputs = {} if following else outputs
        count = counter.count - following
        has_arrays = any(True for _ in self._arrays(self._firsts))
        is_sure = is_sure and (not following or is_nonnegative(count - 1))
        if (not is_sure and (following or has_arrays or columns)) or (is_late(count) and columns):
            raise Unlike
        if not is_late(count) and holds(count, operator.gt, NARROW):
            raise Stop("a loop of too many iterations")
        limit = bounded(count, -(2**62), NARROW) if is_late(count) else None
        writes, forms = dict(region.writes), self._forms | outputs

        def results() -> list[Value]:
            ends = [
                ew.add(self._carried[0], 1),
                *[writes.get(s, x) for s, x in zip(self._written, self._carried[1:], strict=False)],
            ]
            ends += [x for spot, found in forms.items() for x in _values(found, iteration.ends[spot])]
            return [ew.less(ends[0], limit) if limit else always(), *ends]

        goes_on, *ends = region.run(results)
        rows = region.run(lambda: [row for column in columns for row in column.rows()])
        unset = [apply(CARRIED, (full(end.shape, 0, end.dtype),)) for end in ends[len(self._carried) :]]
        going, length = (ew.greater(limit, 0), None) if limit else (always(), count)
        nodes = iteration.trial.nodes()
        if any(node.primitive.effect or node.primitive.exchanges for node in nodes):
            raise Stop("a loop with an effect")
        found = loop("loop", nodes, going, [*self._carried, *unset], goes_on, ends, rows, length)

        def finish() -> int:
            self._finish(found[1 : len(ends)], found[len(ends) :], forms, columns, count, is_sure=is_sure)
            t.array_calls += hint(count) * (iteration.array_calls + iteration.operations // 10)
            return following

        return finish

    def _hidden_outputs(self) -> dict[Spot, list[Form | None]]:
        """Forms for the hidden spots whose last item the loop can give."""
        found, iteration = {}, self.iteration
        owners = Tally(id(part) for end in self._all_ends() for part in end.containers)
        for spot in [spot for spot in self._firsts if spot in self._hidden and type(spot) is not _Tail]:
            end = iteration.ends[spot]
            if all(is_made_in(self._t, x, iteration.trial.context) and owners[id(x)] == 1 for x in end.containers):
                try:
                    forms = [None if is_plain(leaf) else form_of(self._t, [leaf]) for leaf in end.leaves]
                except Unlike:
                    continue
                if iteration.is_fixed(tuple([form.array.shape for form in forms if form and form.array])):
                    found[spot] = forms
        return found

    def _iterations_for_aliases(self, outputs: dict[Spot, list[Form | None]], columns: list["_Columns"]) -> int:
        """How many have to follow the loop, for its arrays to share memory as in Python. Its own results share none."""
        iteration, context = self.iteration, self.iteration.trial.context
        starts = {array._storage: key for key, array in self._arrays(self._starts)}
        ends = dict(self._arrays(iteration.ends))
        for spot, forms in outputs.items():
            ends |= {
                (spot, at): x for at, x in enumerate(iteration.ends[spot].leaves) if forms[at] and forms[at].is_mutable
            }  # type: ignore[union-attr]
        stacked = [array for column in columns for array in column.arrays]
        if len({x._storage for x in stacked}) < len(stacked) or any(x._storage in starts for x in stacked):
            raise Stop("a list whose items share memory")
        arrays = {id(array): array for array in (*ends.values(), *stacked)}.values()
        sharers = Tally(x._storage for array in arrays for x in memories_of(array, context))
        self._unchanged_at_times = set()
        for key, array in ends.items():
            memories = memories_of(array, context)
            if type(array._storage) is Follower and iteration.has_made(array):
                own = all(iteration.has_made(x) and starts.get(x._storage, key) == key for x in memories)
                mine = Tally(x._storage for x in memories)
                if not own or any(sharers[x] > mine[x] for x in mine) or sum(x is array for x in ends.values()) > 1:
                    raise Stop("an array that is one of several, by a branch")
                self._unchanged_at_times.add(key)

        def lag(key: tuple[Spot, int], seen: int) -> int:
            if seen > len(ends):
                raise Stop("arrays that change places")
            (memory, *_) = memories_of(ends[key], context)
            if memory._storage in starts:
                return 1 + max(lag(starts[memory._storage], seen + 1), 1)
            is_alone = memory is ends[key] and sharers[memory._storage] == 1 and memory._storage.on_write is None
            return 0 if key in self._unchanged_at_times or (iteration.has_made(memory) and is_alone) else 1

        return max([lag(key, 0) for key in ends if type(key[0]) is not _Tail], default=0)

    def _finish(
        self,
        values: Sequence[Value],
        stacks: Sequence[Value],
        forms: dict[Spot, list[Form | None]],
        columns: list["_Columns"],
        count: Size,
        *,
        is_sure: bool,
    ) -> None:
        t, iteration, remaining, rows = self._t, self.iteration, iter(values), iter(stacks)
        for storage in self._written:
            write(handle(storage), next(remaining))
        known: dict[int, Any] = {}  # the last of each leaf, by the id of what stands for it in any iteration
        for column in columns:
            known |= column.finish(rows, count)
        for spot, found in forms.items():
            end, first, leaves = iteration.ends[spot], self._firsts[spot], []
            for place, (form, leaf) in enumerate(zip(found, end.leaves, strict=True)):
                last = form.leaf(t, remaining) if form else leaf
                if form and is_sure:
                    last = known.setdefault(id(leaf), self._plainest(last, leaf, count))
                if (spot, place) in self._unchanged_at_times and spot in self._forms:
                    last = maybe_shared(t, last, [first.leaves[place]])
                leaves.append(last)
            if type(spot) is not _Tail:
                spot.put(t, assembled(end.outline, iter(leaves), t.made))
        for spot in self._hidden - forms.keys():
            if type(spot) is not _Tail and not is_empty(self._firsts[spot].item):
                spot.put(t, t.watching(Unknown()))
        done = count if is_sure else symbolic.maximum(count, 0)
        for spot, step in self._steps.items():
            spot.put(
                t,
                wrapped(
                    _int_in(self._firsts[spot])
                    + step * (count if any(spot.owner is cursor for cursor in iteration.limiters) else done)
                ),
            )

    def _plainest(self, last: Any, leaf: Any, count: Size) -> Any:
        """After at least one iteration more may be known of a number than that it is carried."""
        if type(last) is Either and type(leaf) is not Either:
            last = last.tensor if type(leaf) is Tensor else last.number
        if type(leaf) in (bool, int, float):
            return leaf
        if type(leaf) is Symbolic and leaf.expr.kind is int and (line := split(leaf.expr, self.iteration.counter)):  # type: ignore[arg-type]
            return wrapped(line[0] * (count - 1) + line[1]) if self.iteration.is_fixed(line) else last
        return last


def _values(forms: list[Form | None], sample: Sample) -> list[Value]:
    leaves = zip(forms, sample.leaves, sample.values, strict=True)
    return [x for form, leaf, value in leaves if form for x in form.values(leaf, value)]


def _item(t: Tracer, sample: Sample, forms: list[Form | None], values: Iterator[Value]) -> Any:
    leaves = [form.leaf(t, values) if form else leaf for form, leaf in zip(forms, sample.leaves, strict=True)]
    return assembled(sample.outline, iter(leaves))


class _Columns:
    """What each iteration appends to one list, by leaf."""

    def __init__(self, t: Tracer, iteration: Iteration, owner: Any, ends: list[Sample | Rows]) -> None:
        self._t, self._owner, self._ends = t, owner, ends
        self._each: Size = sum(end.count if type(end) is Rows else 1 for end in ends)
        if any(end.outline != ends[0].outline for end in ends) or not iteration.is_fixed(self._each):
            raise Stop("a list whose items are not alike")
        self._forms: list[Form | None] = []
        self.arrays: list[Tensor] = []
        for place in range(len(_leaves_of(ends[0]))):
            leaves = [_leaves_of(end)[place] for end in ends]
            if all(is_plain(leaf) and is_same(leaf, leaves[0]) for leaf in leaves):
                self._forms.append(None)
                continue
            forms = {
                end.forms[place] if type(end) is Rows else form_of(t, [leaf])
                for end, leaf in zip(ends, leaves, strict=True)
            }
            form = forms.pop()
            if forms or form is None or (form.array and (form.kind or not iteration.is_fixed(form.array.shape))):
                raise Unlike
            self._forms.append(form)
            self.arrays += leaves * form.is_mutable
        is_own = all(
            type(x._storage) is Storage and iteration.has_made(x) and not x._storage.on_write for x in self.arrays
        )
        containers = [part for end in ends if type(end) is Sample for part in end.containers]
        if not is_own or not all(is_made_in(t, part, iteration.trial.context) for part in containers):
            raise Stop("a list that gains an object from outside the loop")
        if len(set(map(id, containers))) < len(containers):
            raise Stop("a list that gains one object twice")

    def rows(self) -> list[Value]:
        def part(end: Sample | Rows, place: int, form: Form) -> Value:
            if isinstance(end, Rows):
                return end.values[place]
            (value,) = form.values(end.leaves[place], end.values[place])
            return value if self._each == 1 else reshape(value, (1, *value.shape))

        found = [[part(end, place, form) for end in self._ends] for place, form in enumerate(self._forms) if form]
        return [concatenate(parts, 0) if parts[1:] else parts[0] for parts in found]

    def finish(self, stacks: Iterator[Value], count: Size) -> dict[int, Any]:
        """Give the list its rows. Returns the last of each array, by the id of the one that stands for any."""
        t, total, columns = self._t, count * self._each, []
        for form, leaf in zip(self._forms, _leaves_of(self._ends[0]), strict=True):
            if form is None:
                columns.append(leaf)
                continue
            shape, order = (form.array.shape, form.array.order) if form.array else ((), None)
            column = wrap(reshape(next(stacks), (total, *shape)), order=order and (0, *[axis + 1 for axis in order]))
            columns.append(t.trace.placed(column, bool(form.array and form.array.is_cupys)))
        rows = Rows(self._ends[0].outline, self._forms, columns, total)
        t.changing(self._owner)
        if type(self._owner) is Place:
            t.heap.change(self._owner, list.extend, rows)
        else:
            t.watching(self._owner).append(rows)
        lasts, index = {}, total - self._each
        for end in self._ends:
            if type(end) is Sample:
                arrays = [place for place, form in enumerate(self._forms) if form and form.is_mutable]
                lasts |= {id(end.leaves[place]): rows.leaf(t, place, index) for place in arrays}
            index = index + (end.count if type(end) is Rows else 1)
        return lasts


def _leaves_of(end: Sample | Rows) -> list[Any]:
    return end.columns if isinstance(end, Rows) else end.leaves
