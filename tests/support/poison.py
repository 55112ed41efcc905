"""A pytest plugin, `-p support.poison`: on the CPU, every arena buffer is poisoned before a run and fenced by guards.

A kernel that reads what nothing wrote then sees NaN or -1, and one that writes outside its buffer fails the test.
Each buffer is an allocation of its own, so that AddressSanitizer sees what goes past the guards.
"""

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends._slots import point_at
from opruntime.executor import Executor
from opruntime.kernels import plan
from opruntime.kernels._planner import MemoryPlanner

GUARD, POISON = 64, 0xFF
CPU = get_device("cpu")


class GuardedPlanner:
    def __init__(self, buffers, sizes):
        self.planner = MemoryPlanner(buffers, sizes)
        self.lay_out = self.planner.lay_out
        self.slots = [buffer[0] for buffer in buffers]
        self.blocks = []

    def place(self, base, owner):
        self.planner.place(base, owner)
        self.blocks = []
        for slot in self.slots if isinstance(owner, np.ndarray) else ():
            block = CPU.allocate(slot.size + 2 * GUARD)  # within a trace, np.full would be traced
            block.fill(POISON)
            point_at(slot, CPU.address(block) + GUARD, block)
            self.blocks.append(block)

    def check(self):
        for block in self.blocks:
            assert (block[:GUARD] == POISON).all() and (block[-GUARD:] == POISON).all(), "a kernel overran its buffer"


def install(monkeypatch):
    """Nothing is kept between runs, so each lays its buffers out in fresh poison and captures its walk anew."""
    prepare = Executor.prepare

    def checked(self, segment, walks):
        step = prepare(self, segment, walks)

        def run():
            is_taken = step()
            self.replayer.arena_moved()
            self.graph.plan.arena_moved()
            for stage in self.graph.plan.stages:
                if isinstance(stage.planner, GuardedPlanner):
                    stage.planner.check()
            return is_taken

        return run

    monkeypatch.setattr(plan, "MemoryPlanner", GuardedPlanner)
    monkeypatch.setattr(Executor, "prepare", checked)


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch, request):
    if not request.node.get_closest_marker("needs_replays"):
        install(monkeypatch)
