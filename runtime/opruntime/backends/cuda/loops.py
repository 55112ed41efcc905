"""Launches fused loops, several to a kernel, with a geometry chosen for the sizes of each run."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.kernel import (
    BLOCK,
    BLOCKS_TO_FILL_GPU,
    STATUS_WORDS,
    Kernel,
    blocks_for,
    ceil_divide,
    define_kernel,
)
from opruntime.backends.cuda.loop_plan import LoopPlan
from opruntime.backends.cuda.loop_source import Header, LoopSource
from opruntime.backends.cuda.stream import CudaStream, Operation
from opruntime.ir.kernel import Home, KernelSpec, Loop, Ref
from opruntime.ir.symbolic import Size, call

_MOST_WORDS = 4096 // 8 - STATUS_WORDS  # older drivers take no more in one launch
_WARP = 32
_FEWEST_UNITS_FOR_WHOLE_LINES = 1 << 22  # below this, more blocks matter more than reading 128 bytes at a time
_FEWEST_UNITS_TO_SPLIT = 32  # for each lane; with fewer, a second launch costs more than it saves
_UNITS_AFTER_SPLIT = 8


class Geometry(NamedTuple):
    """See `Team` in loop.cuh."""

    lanes: int
    pitch: int
    splits: int
    row_blocks: int


@lru_cache(maxsize=4096)
def choose_geometry(rows: int, units: int, across_rows: bool, passes: int) -> Geometry:
    enough = _power_of_two(BLOCKS_TO_FILL_GPU * BLOCK // 2 // max(rows, 1))  # more lanes would only have to combine
    if across_rows:
        rows_together = _WARP if rows * units >= _FEWEST_UNITS_FOR_WHOLE_LINES else 8
        lanes = min(BLOCK // min(rows_together, _power_of_two(rows)), _power_of_two(units // 4), enough)
    else:
        lanes = min(BLOCK, _power_of_two(max(min(units, _WARP), units // 2)))
        if passes == 1:  # otherwise few rows at a time stay in the cache between passes
            lanes = min(lanes, max(enough, min(_WARP, _power_of_two(units // 4))))
    row_blocks = ceil_divide(rows, BLOCK // lanes)
    splits = 1
    if rows and units >= lanes * _FEWEST_UNITS_TO_SPLIT:
        splits = max(1, min(BLOCKS_TO_FILL_GPU // row_blocks, units // (lanes * _UNITS_AFTER_SPLIT)))
    return Geometry(lanes, BLOCK // lanes if across_rows else 1, splits if splits > 2 else 1, row_blocks)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _partial_count(rows: int, units: int, across_rows: bool, passes: int) -> int:
    splits = choose_geometry(rows, units, across_rows, passes).splits
    return rows * splits if splits > 1 else 0


class _Member(NamedTuple):
    """What a launch needs to know of one loop."""

    start: int  # of its words
    is_flat: bool
    across_rows: bool
    passes: int  # over the elements of a row
    stores_rows: bool

    def set_stage(self, words: list[int], stage: int) -> int:
        """Fill in the geometry, and return the number of blocks: 0 once the loop is done."""
        rows, units = words[self.start + Header.ROWS], words[self.start + Header.UNITS]
        if self.is_flat:
            blocks = 0 if stage else blocks_for(units)
        else:
            lanes, pitch, splits, row_blocks = choose_geometry(rows, units, self.across_rows, self.passes)
            stages = self.passes + self.stores_rows if splits > 1 else 1
            slices = splits if stage < self.passes else 1
            blocks = row_blocks * slices if stage < stages else 0
            words[self.start + Header.LANES : self.start + len(Header)] = lanes, pitch, splits, slices, stage
        words[self.start + Header.BLOCKS] = blocks
        return blocks


class _Loops(Operation):
    kernel: Kernel

    def __init__(self, kernel: Kernel, members: list[_Member], guarded: bool, checks: bool) -> None:
        self.kernel = kernel
        self.guarded = guarded
        self.checks = checks
        self._members = members

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        stage = 0
        while blocks := sum([member.set_stage(words, stage) for member in self._members]):
            stream.run(self.kernel, blocks, words, self.guarded, self.checks)
            stage += 1


def fused(spec: KernelSpec) -> KernelMod:
    mod = KernelMod()
    mod.work = add_loops(mod, spec.attributes, spec.after_check)
    return mod


def add_loops(mod: KernelMod, loops: Sequence[Loop], after_check: bool = False) -> Size:
    """Append the launches for independent loops. Returns a size that is 0 when they have nothing to do."""
    plans = [plan for plan in map(LoopPlan, loops) if plan.work != 0]
    group: list[LoopSource] = []
    for plan in plans:
        source = LoopSource(plan, _partial_workspaces(mod, plan))
        if group and sum(len(member.words) for member in [*group, source]) > _MOST_WORDS:
            mod.launches.append(_launch(group, after_check))
            group = []
        group.append(source)
    if group:
        mod.launches.append(_launch(group, after_check))
    return sum(plan.work for plan in plans)


def _partial_workspaces(mod: KernelMod, plan: LoopPlan) -> dict[int, Ref] | None:
    if plan.is_flat:
        return None
    count = call(_partial_count, plan.rows, plan.units, plan.across_rows, plan.passes, kind=int, nonnegative=True)
    if count == 0:
        return None
    return {
        at: mod.workspace(np.dtype(np.float32) if step.dtype.itemsize < 4 else step.dtype, count)
        for at, step in enumerate(plan.instructions)
        if step.op == "reduce"
    }


def _launch(sources: list[LoopSource], after_check: bool) -> Launch:
    bodies = sorted({source.text for source in sources})
    words: list[Size | Ref] = []
    members = []
    for source in sources:
        plan = source.plan
        members.append(_Member(len(words), plan.is_flat, plan.across_rows, plan.passes, bool(plan.row_stores)))
        source.words[Header.BODY] = bodies.index(source.text)
        words += source.words
    steps = [step for source in sources for step in source.plan.instructions]
    # No address in a loop depends on a value, so after a fault only the caller's arrays need protecting.
    guarded = after_check and any(step.op == "store" and step.detail.buffer.home is Home.INPUT for step in steps)
    checks = any(step.op == "check_index" for step in steps)
    return Launch(_Loops(_kernel(bodies, len(sources), len(words)), members, guarded, checks), words)


def _kernel(bodies: list[str], loop_count: int, word_count: int) -> Kernel:
    helpers = "".join(
        f"DEVICE void loop{number}(const i64* w, i64 block, const Status& status) {{\n{body}}}\n"
        for number, body in enumerate(bodies)
    )
    if loop_count == 1:
        return define_kernel("fused", "loop.cuh", word_count, "loop0(words.at, blockIdx.x, words.status);", helpers)
    lines = ["i64 block = blockIdx.x;", "const i64* w = find_loop(words.at, block);"]
    calls = [f"if (w[BODY] == {number}) loop{number}(w, block, words.status);" for number in range(len(bodies))]
    lines.append("\n  else ".join(calls))
    # With the count rounded up, groups that differ only in how many loops they hold mostly share a kernel.
    return define_kernel("fused", "loop.cuh", min(_power_of_two(word_count), _MOST_WORDS), "\n  ".join(lines), helpers)
