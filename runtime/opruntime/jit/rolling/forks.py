"""A branch on a run-time value inside a loop that rolls. Both arms are traced, and what they leave is merged."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opruntime.control_flow.aliases import sharing_with
from opruntime.control_flow.branch_rules import branch
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import expressions_in
from opruntime.jit import containers
from opruntime.jit._steps import ABSENT
from opruntime.jit.interpreter import NULL, Frame
from opruntime.jit.operands import cell_contents
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling import flow
from opruntime.jit.rolling.gains import Gain
from opruntime.jit.rolling.samples import Form, Sample, assembled, forms_of, memories_of
from opruntime.jit.rolling.trials import Exit, Spot, Trial, run_until
from opruntime.jit.tracer import Tracer
from opruntime.primitives import elementwise as ew
from opruntime.primitives.views import full
from opruntime.tracing.following import Follower
from opruntime.tracing.held_numbers import expect
from opruntime.tracing.ranges import is_late
from opruntime.tracing.tensor import Tensor, handle, write

_MOST_COPIES = 8  # of one branch; each path that has yet to meet the others has its own


def fork(t: Tracer, frame: Frame, jumps: Value, target: int) -> Frame | None:
    """The jump that the frame has just passed, which goes to `target` on the runs where `jumps` is true."""
    code, at = frame.code, frame.pc - 1
    if flow.always_raises(code, target, at):
        expect(ew.logical_not(jumps), "it raises no exception")
        return None
    if flow.always_raises(code, at + 1, at):
        expect(jumps, "it raises no exception")
        frame.pc = target
        return None
    loop = flow.loop_around(code, at)
    way_out = t.exits.get((frame, loop.start)) if loop else None
    ends = flow.meeting_point(code, at, target), loop.start if loop else -1

    def arm(start: int) -> None:
        frame.pc = start
        run_until(t, frame, ends, loop, way_out)

    outer, copies = t.forks, t.forks.get((frame, loop)) or Counter[int]()
    copies[at] += 1
    if copies[at] > _MOST_COPIES:
        raise Stop("branches that part again and again before they meet")
    t.forks = outer | {(frame, loop): copies}
    try:
        merge(t, frame, jumps, [partial(arm, target), partial(arm, at + 1)], way_out)
    finally:
        t.forks = outer
    return frame if frame.pc == len(code.instructions) else None


class _Arm:
    def __init__(self, t: Tracer, frame: Frame, run: Callable[[], None], way_out: Exit | None) -> None:
        self.trial = Trial(t, frame)

        def traced() -> None:
            run()
            spots, growths = self.trial.changes(way_out)
            self.gains = [Gain(t, self.trial, owner, added) for owner, added in growths]
            self.samples = {spot: Sample(t, spot.get(t)) for spot in spots}
            self.pc, self.stack = frame.pc, frame.stack[:]

        self.trial.run(traced)
        for gain in self.gains:
            gain.check(lambda sizes: not any(map(is_late, expressions_in(sizes))))
        holders = [*self.samples.values(), *[entry for gain in self.gains for entry in gain.entries]]
        own = [container for holder in holders for container in holder.containers]  # type: ignore[attr-defined]
        self.has_own_containers = all(self.trial.has_made(part) for part in own)
        self.has_own_containers &= len(set(map(id, own))) == len(own)

    def outer(self, tensor: Tensor) -> list[Tensor]:
        """The arrays from before the branch that the tensor may share memory with."""
        return [x for x in memories_of(tensor, self.trial.context) if x._storage.owner is not self.trial.context]


def merge(
    t: Tracer, frame: Frame, condition: Value, runs: Sequence[Callable[[], None]], way_out: Exit | None = None
) -> None:
    """Do the first of `runs` if `condition`, and else the second."""
    arms = [_Arm(t, frame, run, way_out) for run in runs]
    if arms[0].pc != arms[1].pc or len(arms[0].stack) != len(arms[1].stack):
        raise Stop("a branch whose arms do not meet")
    spots = list(dict.fromkeys([*arms[0].samples, *arms[1].samples]))
    if not all(arm.has_own_containers for arm in arms):
        raise Unlike
    samples = {spot: [arm.samples.get(spot) or _unchanged(t, spot, arm) for arm in arms] for spot in spots}
    forms = {spot: forms_of(t, pair) for spot, pair in samples.items()}
    chosen: dict[Any, tuple[Form, list[tuple[Any, Value | None]]]] = {}
    for spot, pair in samples.items():
        for place, form in enumerate(forms[spot]):
            if form is not None:
                chosen[_key(pair, place)] = form, [(sample.leaves[place], sample.values[place]) for sample in pair]
    written = list(dict.fromkeys([storage for arm in arms for storage in arm.trial.region.writes]))
    outputs = [_outputs(arm, side, chosen, written) for side, arm in enumerate(arms)]
    for side, arm in enumerate(arms):
        gained = arm.trial.region.run(partial(_gained, arm))
        outputs[side] += gained
        outputs[1 - side] += arms[1 - side].trial.region.run(partial(_blanks, gained))
    nodes = [arm.trial.nodes() for arm in arms]
    if any(nodes):
        found = iter(branch(condition, nodes, outputs))
    else:
        found = iter([ew.where(condition, *pair) for pair in zip(*outputs, strict=True)])
    leaves = {key: form.leaf(t, found) for key, (form, _) in chosen.items()}
    for storage in written:
        write(handle(storage), next(found))
    for gain in (*arms[0].gains, *arms[1].gains):
        gain.finish(found, 1, with_mask=True)
    for key, (form, sides) in chosen.items():
        if form.is_mutable:
            outer = [array for arm, (leaf, _) in zip(arms, sides, strict=True) for array in arm.outer(leaf)]
            leaves[key] = maybe_shared(t, leaves[key], outer)
    frame.pc, frame.stack[:] = arms[0].pc, arms[0].stack
    for spot, pair in samples.items():
        merged = [
            leaves[_key(pair, place)] if form else pair[0].leaves[place] for place, form in enumerate(forms[spot])
        ]
        spot.put(t, assembled(pair[0].outline, iter(merged), t.made))


def _key(pair: Sequence[Sample], place: int) -> tuple[int, ...]:
    return tuple([id(sample.leaves[place]) for sample in pair])


def _unchanged(t: Tracer, spot: Spot, arm: _Arm) -> Sample:
    item = spot.get(t)
    if item is NULL and type(spot.owner) is Place:
        is_cell = not isinstance(spot.owner.value, dict | list)
        item = cell_contents(t, spot.owner) if is_cell else containers.item(t, spot.owner, spot.key)
    sample = Sample(t, NULL if item is ABSENT else item)
    arrays = [x for leaf in sample.leaves if type(leaf) is Tensor for x in memories_of(leaf, None)]
    if sample.containers or any(x._storage in arm.trial.region.writes for x in arrays):
        raise Unlike  # the merged one would be a copy
    return sample


def _outputs(arm: _Arm, side: int, chosen: dict[Any, Any], written: list[Any]) -> list[Value]:
    leaves = [(form, *sides[side]) for form, sides in chosen.values()]
    arrays = [x for form, leaf, _ in leaves if form.is_mutable for x in memories_of(leaf, arm.trial.context)]
    arrays += [array for gain in arm.gains for array in gain.arrays]
    own = Counter(x._storage for x in arrays if x._storage.owner is arm.trial.context)
    if any(count > 1 for count in own.values()):
        raise Stop("a branch that leaves two arrays in one memory")
    writes = dict(arm.trial.region.writes)
    values = arm.trial.region.run(lambda: [x for form, leaf, value in leaves for x in form.values(leaf, value)])
    return [*values, *[writes.get(storage, storage.value) for storage in written]]


def _gained(arm: _Arm) -> list[Value]:
    return [value for gain in arm.gains for value in gain.values(with_mask=True)]


def _blanks(values: list[Value]) -> list[Value]:
    return [full(value.shape, 0, value.dtype) for value in values]


def maybe_shared(t: Tracer, result: Tensor, arrays: Sequence[Tensor]) -> Tensor:
    """`result`, which on some runs is one of `arrays` in plain Python. Neither may be written, nor both be kept."""
    shared = sharing_with(result, arrays, "a loop or a branch")
    if type(shared._storage) is Follower:
        t.merged_arrays[shared._storage] = t.number
        t.trace.placed(shared, t.trace.is_cupys(result))
    return shared
