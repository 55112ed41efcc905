"""A loop's body, traced for any iteration, and the `Loop` of it. See Note [Rolling] in `loops.py`."""

import operator
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opruntime.control_flow.loop_rules import always, loop
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint
from opruntime.jit import costs
from opruntime.jit.interpreter import NULL, Frame
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling import lists
from opruntime.jit.rolling.forks import maybe_shared
from opruntime.jit.rolling.iterations import Iteration
from opruntime.jit.rolling.samples import Form, Sample, assembled, form_of, memories_of
from opruntime.jit.rolling.trials import Spot
from opruntime.jit.stand_ins import Either, Unknown
from opruntime.jit.tracer import Tracer, is_immutable
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, holds
from opruntime.primitives.views import CARRIED, full, size_value
from opruntime.tracing.following import Follower
from opruntime.tracing.held_numbers import bounded, expect, held, holding, value_of
from opruntime.tracing.ranges import MOST_ITERATIONS, Counter, is_late, is_nonnegative, split
from opruntime.tracing.scalars import Symbolic, unwrapped, wrapped
from opruntime.tracing.tensor import Storage, Tensor, handle, read, storage_of, write

_FEWEST_EXPECTED = 8  # iterations, for the estimate of what a replay gains

Forms = dict[Spot, list[Form | None]]
Leaf = tuple[Spot, int]


@dataclass
class Changes:
    """What the trials have shown of a loop. Each spot that has samples has a step, or forms, or is hidden."""

    has_left: Any  # False, or else a run-time bool that says whether an iteration before has left the loop
    may_leave: bool  # by a branch on a value
    is_sure: bool = True  # that there is at least one iteration
    samples: dict[Spot, list[Sample]] = field(default_factory=dict)  # the first is what it holds now
    steps: dict[Spot, Size] = field(default_factory=dict)
    forms: Forms = field(default_factory=dict)
    hidden: set[Spot] = field(default_factory=set)
    written: dict[Storage, None] = field(default_factory=dict)
    lists: dict[int, Any] = field(default_factory=dict)


class Tail(Spot):
    """One of the last items of a list that grows. The key counts back from 0."""

    def get(self, t: Tracer) -> Any:
        return lists.last(t, self.owner, self.key)

    def put(self, t: Tracer, item: Any) -> None:
        t.changing(self.owner)
        self.owner.append(item)


def int_in(sample: Sample) -> Any:
    leaf = sample.leaves[0] if sample.outline is None else None
    return unwrapped(leaf) if type(leaf) in (int, Symbolic) and leaf.__class__ is int else None


def _values(forms: Forms, samples: Mapping[Spot, Sample]) -> list[Value]:
    leaves = [x for spot in forms for x in zip(forms[spot], samples[spot].leaves, samples[spot].values, strict=True)]
    return [x for form, leaf, value in leaves if form for x in form.values(leaf, value)]


def _arrays(forms: Forms, samples: Mapping[Spot, Sample]) -> dict[Leaf, Tensor]:
    """Those that could be written to."""
    places = [(spot, at) for spot, found in forms.items() for at, form in enumerate(found) if form and form.is_mutable]
    return {(spot, at): samples[spot].leaves[at] for spot, at in places}


class Body:
    def __init__(self, t: Tracer, frame: Frame, extent: range, changes: Changes) -> None:
        self._t, self._changes, self.may_leave = t, changes, changes.may_leave
        self._firsts = {spot: samples[0] for spot, samples in changes.samples.items()}
        self._starts: dict[Spot, Sample] = {}
        self._at_times_unchanged: set[Leaf] = set()
        contents = [storage_of(handle(storage)).value for storage in changes.written]
        firsts = [size_value(0), *contents, *_values(changes.forms, self._firsts)]
        self._carried = [apply(CARRIED, (value,)) for value in firsts]
        self.iteration = Iteration(t, frame, extent, self._carried)
        self._counter = self.iteration.counter = Counter(may_shorten=not changes.may_leave)  # as one of its symbols
        self.growths = [lists.Growth(x, 0 if type(x) is Place else len(x)) for x in changes.lists.values()]

    def trace(self) -> None:
        outer_growths = self._t.growths
        try:
            self.iteration.trial.run(self._any_iteration)
        finally:
            self._t.growths = outer_growths

    def _any_iteration(self) -> None:
        t, changes, values = self._t, self._changes, iter(self._carried)
        holding(self._counter, next(values))
        for storage in changes.written:
            storage_of(handle(storage)).value = next(values)
        items = {}
        for spot, forms in changes.forms.items():
            first = self._firsts[spot]
            leaves = [form.leaf(t, values) if form else leaf for form, leaf in zip(forms, first.leaves, strict=True)]
            items[spot] = assembled(first.outline, iter(leaves))
        self._starts = {spot: Sample(t, item) for spot, item in items.items()}
        items |= {spot: wrapped(int_in(self._firsts[spot]) + self._counter * x) for spot, x in changes.steps.items()}
        items |= {spot: t.watching(Unknown()) for spot in changes.hidden if self._firsts[spot].item is not NULL}
        for spot in sorted(items, key=lambda spot: -spot.key if type(spot) is Tail else 0):
            spot.put(t, items[spot])
        t.growths = t.growths | {id(t.watching(growth.owner)): growth for growth in self.growths}
        self.iteration.run()
        self.iteration.note_changes(list(self._firsts), Tally(id(x.owner) for x in items if type(x) is Tail))
        starts = _arrays(changes.forms, self._starts)
        if any(read(array) is not self._starts[spot].values[at] for (spot, at), array in starts.items()):
            raise Stop("a loop that writes to an array and then replaces it")
        if any(type(leaf) is Unknown or leaf is NULL for end in self.iteration.ends.values() for leaf in end.leaves):
            raise Unlike

    def uncarried(self) -> list[Spot]:
        """The spots for which a copy would not do, since the loop changes what they hold by another name."""
        forms, trial = self._changes.forms, self.iteration.trial
        arrays = [*_arrays(forms, self._firsts).items(), *_arrays(forms, self.iteration.ends).items()]
        found = [key[0] for key, x in arrays if any(y._storage in trial.region.writes for y in memories_of(x, None))]
        for spot in forms:
            before = [*self._firsts[spot].containers, *self._starts[spot].containers]
            found += [spot] * (any(map(trial.has_changed, before)) or not self._has_own_containers(spot))
        return found

    def _has_own_containers(self, spot: Spot) -> bool:
        iteration = self.iteration
        others = [part for other, end in iteration.ends.items() if type(other) is not Tail for part in end.containers]
        others += [part for gain in iteration.gains.values() for entry in gain.entries for part in entry.containers]
        own = iteration.ends[spot].containers
        return all(iteration.trial.has_made(part) and sum(part is x for x in others) == 1 for part in own)

    def record(self, remaining: Size | None) -> int:
        """Add the loop to the graph. Returns how many iterations have to follow by themselves, after `finish`."""
        changes, iteration, count = self._changes, self.iteration, self._counter.count
        starts, firsts = _arrays(changes.forms, self._starts), _arrays(changes.forms, self._firsts)
        links = {x._storage: (firsts[key], iteration.ends[key[0]].leaves[key[1]]) for key, x in starts.items()}
        for gain in iteration.gains.values():
            gain.check(iteration.is_fixed, self._counter, links)
        outputs = self._hidden_outputs()
        following = max(self._iterations_for_aliases(changes.forms | outputs), len(outputs) < len(changes.hidden))
        if changes.may_leave and (following or iteration.gains or count != remaining):
            raise Stop("a loop that is left early")
        if count is None and not changes.may_leave:
            raise Stop("a loop with no end")
        self._count = count = None if count is None else count - following
        is_too_short = count is not None and following and not (changes.is_sure and is_nonnegative(count - 1))
        if is_too_short or (iteration.gains and (is_late(count) or not changes.is_sure)):
            raise Unlike
        self._forms = changes.forms if following else changes.forms | outputs
        self._results = self._loop()
        return following

    def _loop(self) -> Iterator[Value]:
        changes, iteration, count, region = self._changes, self.iteration, self._count, self.iteration.trial.region
        is_counted = count is not None and not is_late(count) and not changes.may_leave
        if is_counted and holds(count, operator.gt, MOST_ITERATIONS):  # type: ignore[arg-type]
            raise Stop("a loop of too many iterations")
        limit = None if is_counted or count is None else bounded(count, -(2**62), MOST_ITERATIONS)
        writes = dict(region.writes)

        def goes_on(done: Value, has_left: Any) -> Value:
            tests = [ew.less(done, limit)] if limit else []
            tests += [ew.logical_not(value_of(unwrapped(has_left)))] if has_left is not False else []
            return ew.where(tests[0], tests[1], tests[0]) if tests[1:] else tests[0] if tests else always()

        def results() -> list[Value]:
            done, *contents = self._carried[: 1 + len(changes.written)]
            if count is None:
                expect(ew.less(done, MOST_ITERATIONS - 1), f"it ends within {MOST_ITERATIONS:,} iterations")
            ends = [ew.add(done, 1), *map(writes.get, changes.written, contents), *_values(self._forms, iteration.ends)]
            return [goes_on(ends[0], iteration.way_out.is_taken), *ends]

        test, *ends = region.run(results)
        rows = region.run(
            lambda: [x for gain in iteration.gains.values() for x in gain.values(with_mask=gain.is_masked)]
        )
        nodes = iteration.trial.nodes()
        if any(node.primitive.effect or node.primitive.exchanges for node in nodes):
            raise Stop("a loop with an effect")
        unset = [apply(CARRIED, (full(end.shape, 0, end.dtype),)) for end in ends[len(self._carried) :]]
        going = goes_on(size_value(0), changes.has_left)
        length, expected = (count, None) if is_counted else (None, None if changes.may_leave else count)
        found = loop("loop", nodes, going, [*self._carried, *unset], test, ends, rows, length, expected)
        return iter([found[0], *found[len(ends) :], *found[1 : len(ends)]])

    def _hidden_outputs(self) -> Forms:
        """For the hidden spots whose last item the loop can give."""
        found, iteration = {}, self.iteration
        for spot in self._firsts:
            if spot in self._changes.hidden and type(spot) is not Tail and self._has_own_containers(spot):
                try:
                    forms = [None if is_immutable(x) else form_of(self._t, [x]) for x in iteration.ends[spot].leaves]
                except Unlike:
                    continue
                if iteration.is_fixed(tuple([form.array.shape for form in forms if form and form.array])):
                    found[spot] = forms
        return found

    def _iterations_for_aliases(self, forms: Forms) -> int:
        """How many have to follow the loop, for its arrays to share memory as in Python. Its own results share none."""
        trial, gains = self.iteration.trial, self.iteration.gains.values()
        starts = {array._storage: key for key, array in _arrays(self._changes.forms, self._starts).items()}
        ends, stacked = _arrays(forms, self.iteration.ends), [array for gain in gains for array in gain.arrays]
        passed_on = [gain.entries[0].sample.leaves[place] for gain in gains for place in gain.carried]
        if len({x._storage for x in (*stacked, *passed_on)}) < len(stacked) + len(passed_on):
            raise Stop("a list whose items share memory")
        arrays = {id(array): array for array in (*ends.values(), *stacked)}.values()
        sharers = Tally(x._storage for array in arrays for x in memories_of(array, trial.context))
        for start in passed_on:
            following = ends[starts[start._storage]]
            owner = next((gain for gain in gains if any(x is following for x in gain.arrays)), None)
            is_apart = owner and not any(x is start for x in owner.entries[0].sample.leaves)
            is_own = (
                trial.has_made(following) and type(following._storage) is Storage and following._storage not in starts
            )
            if sharers[start._storage] or is_apart or not is_own or sum(x is following for x in ends.values()) > 1:
                raise Stop("a list whose items share memory")
        for key, array in ends.items():
            is_merged = type(array._storage) is Follower and trial.has_made(array)
            if is_merged or not self._changes.is_sure:
                own = Tally(x._storage for x in memories_of(array, trial.context))
                is_apart = all(
                    x.owner is trial.context and starts.get(x, key) == key and sharers[x] == own[x] for x in own
                )
                if not is_apart or sum(x is array for x in ends.values()) > 1:
                    raise Stop("an array that is one of several, by a branch")
                self._at_times_unchanged.add(key)

        def lag(key: Leaf, seen: int) -> int:
            if seen > len(ends):
                raise Stop("arrays that change places")
            storage = memories_of(ends[key], trial.context)[0]._storage
            if storage in starts:
                return 1 + max(lag(starts[storage], seen + 1), 1)
            is_alone = storage is ends[key]._storage and sharers[storage] == 1 and storage.on_write is None
            return 0 if key in self._at_times_unchanged or (storage.owner is trial.context and is_alone) else 1

        return max([lag(key, 0) for key in ends if type(key[0]) is not Tail], default=0)

    def finish(self) -> None:
        """Leave the frames and the objects as the loop does."""
        t, changes, iteration, results = self._t, self._changes, self.iteration, self._results
        trips = next(results)
        count = done = held(trips) if changes.may_leave or self._count is None else self._count
        if not (changes.is_sure or changes.may_leave):
            done = symbolic.maximum(count, 0)
        lasts: dict[int, Any] = {}  # by the id of the leaf that stands for each in any iteration
        for gain in iteration.gains.values():
            lasts |= gain.finish(results, count, with_mask=gain.is_masked)
        for storage in changes.written:
            write(handle(storage), next(results))
        for spot, forms in self._forms.items():
            end = iteration.ends[spot]
            leaves = [
                self._last(spot, at, form, lasts, count) if form else end.leaves[at] for at, form in enumerate(forms)
            ]
            if type(spot) is not Tail:
                spot.put(t, assembled(end.outline, iter(leaves), t.made))
        for spot in changes.hidden - self._forms.keys():
            if type(spot) is not Tail and self._firsts[spot].item is not NULL:
                spot.put(t, t.watching(Unknown()))
        for spot, step in changes.steps.items():
            spot.put(
                t, wrapped(int_in(self._firsts[spot]) + step * (count if spot.owner is iteration.limiter else done))
            )
        t.numpy_time += max(hint(count), _FEWEST_EXPECTED) * (
            iteration.numpy_time + costs.OPERATION * iteration.operations
        )

    def _last(self, spot: Spot, place: int, form: Form, lasts: dict[int, Any], count: Size) -> Any:
        leaf, last = self.iteration.ends[spot].leaves[place], form.leaf(self._t, self._results)
        if self._changes.is_sure:
            last = lasts.setdefault(id(leaf), self._plainest(last, leaf, count))
        if (spot, place) in self._at_times_unchanged and spot in self._changes.forms:
            return maybe_shared(self._t, last, [self._firsts[spot].leaves[place]])
        return last

    def _plainest(self, last: Any, leaf: Any, count: Size) -> Any:
        """After at least one iteration, more may be known of a number than that it is carried."""
        if type(last) is Either and type(leaf) is not Either:
            last = last.tensor if type(leaf) is Tensor else last.number
        if type(leaf) in (bool, int, float):
            return leaf
        if type(leaf) is Symbolic and leaf.expr.kind is int and (line := split(leaf.expr, self._counter)):
            return wrapped(line[0] * (count - 1) + line[1]) if self.iteration.is_fixed(line) else last
        return last
