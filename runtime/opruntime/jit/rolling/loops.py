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

from typing import Any

from opruntime.ir.symbolic import hint
from opruntime.jit.interpreter import NULL, Frame
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling.bodies import Body, Changes, Tail, int_in
from opruntime.jit.rolling.iterations import Iteration
from opruntime.jit.rolling.lists import ReadsDeeper, Rows
from opruntime.jit.rolling.samples import Sample, forms_of
from opruntime.jit.rolling.trials import Spot
from opruntime.jit.tracer import Tracer

_MOST_TRIALS = 7
_LONGEST_STEP = 2**24  # a longer one is likelier a hash, whose products would outgrow an int64
_DEEPEST_READ = 8  # items back in a list that grows


class Roller:
    """Finds what one loop changes, from its next iteration on. `has_left` is for the iterations before that."""

    def __init__(self, t: Tracer, frame: Frame, extent: range, has_left: Any) -> None:
        self._t, self._frame, self._extent = t, frame, extent
        self._changes = Changes(has_left, may_leave=has_left is not False)
        self.next = Iteration(t, frame, extent)
        self._has_run = False

    @property
    def may_peel(self) -> bool:
        """Whether the next iteration is sure to come, and can be traced by itself."""
        return self._has_run and self.next.limiter is None and self._changes.has_left is False

    def try_next(self) -> None:
        def traced() -> None:
            self.next.run()
            self._has_run = True
            self.next.note_changes((), {})

        self.next.trial.run(traced)

    def body(self, *, has_peeled: bool) -> Body:
        changes = self._changes
        changes.is_sure = self.may_peel
        self._learn(self.next)
        for _ in range(_MOST_TRIALS):
            self._choose_forms(may_peel=self.may_peel and not has_peeled)
            body = Body(self._t, self._frame, self._extent, changes)
            try:
                body.trace()
            except ReadsDeeper as signal:
                if signal.args[0] not in body.growths:
                    raise
                self._carry_tail(signal.args[0].owner, signal.args[1])
                continue
            if not self._learn(body.iteration):
                if not (spots := body.uncarried()):
                    return body
                changes.hidden.update(spots)
        raise Stop("a loop whose iterations keep differing")

    def _learn(self, iteration: Iteration) -> bool:
        """Returns whether the iteration has changed anything in a way that it was not traced for."""
        changes = self._changes
        known = len(changes.written), len(changes.lists), changes.may_leave
        changes.written.update(dict.fromkeys(iteration.trial.region.writes))
        changes.lists.update({key: gain.owner for key, gain in iteration.gains.items()})
        changes.may_leave |= iteration.way_out.is_taken is not False
        news = [self._learn_of(spot, end, iteration) for spot, end in iteration.ends.items()]
        return any(news) or known != (len(changes.written), len(changes.lists), changes.may_leave)

    def _learn_of(self, spot: Spot, end: Sample, iteration: Iteration) -> bool:
        t, changes, counter = self._t, self._changes, iteration.counter
        if spot not in changes.samples:
            first = Sample(t, spot.get(t))
            if type(spot.owner) in (dict, Place) and first.item is NULL:
                raise (Stop if type(spot.key) is int else Unlike)("new keys in a dict, where a list would roll")
            changes.samples[spot], before, after = [first, end], int_in(first), int_in(end)
            is_int = counter is None and before is not None and after is not None
            if is_int and iteration.is_fixed(after) and abs(hint(after - before)) < _LONGEST_STEP:
                changes.steps[spot] = after - before
            return True
        if spot in changes.hidden:
            return False
        samples = changes.samples[spot]
        samples.append(end)
        if spot in changes.steps and counter:
            if is_new := int_in(end) != int_in(samples[0]) + (counter + 1) * changes.steps[spot]:
                del changes.steps[spot]
            return bool(is_new)
        try:
            return forms_of(t, samples) != changes.forms[spot]
        except Unlike:
            return True

    def _choose_forms(self, *, may_peel: bool) -> None:
        changes = self._changes
        changes.forms = {}
        for spot, samples in changes.samples.items():
            if spot not in changes.steps and spot not in changes.hidden:
                try:
                    changes.forms[spot] = forms_of(self._t, samples)
                except Unlike:
                    changes.hidden.add(spot)
        if may_peel and any(form and form.array and form.kind for forms in changes.forms.values() for form in forms):
            raise Unlike  # as a sum that starts at 0
        if not changes.is_sure and (changes.hidden or any(changes.samples[x][0].containers for x in changes.forms)):
            raise Unlike  # with no iteration, each has to stay the very object that it is

    def _carry_tail(self, owner: list[Any], more: int) -> None:
        t, samples = self._t, self._changes.samples
        known = sum(type(spot) is Tail and spot.owner is owner for spot in samples)
        if known + more > _DEEPEST_READ:
            raise Stop
        if known + more > len(owner) and Rows not in map(type, owner):
            raise Unlike
        added = self.next.gains[id(owner)].entries[::-1] if id(owner) in self.next.gains else []
        for back in range(known, known + more):
            ends = [entry.sample for entry in added[back : back + 1] if not (entry.rows or entry.item_form)]
            samples[Tail(owner, back)] = [Sample(t, Tail(owner, back).get(t)), *ends]
