"""A pytest plugin, `-p support.poison`: on the CPU, every arena buffer is poisoned before a run and fenced by guards.

A kernel that reads what nothing wrote then sees NaN or -1, and one that writes outside its buffer fails the test.
Each buffer is an allocation of its own, so that AddressSanitizer sees what goes past the guards.
"""

import numpy as np
import pytest

from opruntime._planner import MemoryPlanner
from opruntime._runtime_info import point_at
from opruntime.executor import Executor
from opruntime.kernels import plan

GUARD, POISON = 64, 0xFF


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
            block = np.full(slot.size + 3 * GUARD, POISON, np.uint8)
            start = GUARD + -block.ctypes.data % GUARD
            point_at(slot, block.ctypes.data + start, block)
            self.blocks.append((block, start, start + slot.size))

    def poison(self):
        for block, _, _ in self.blocks:
            block.fill(POISON)

    def check(self):
        for block, start, end in self.blocks:
            assert (block[:start] == POISON).all() and (block[end:] == POISON).all(), "a kernel overran its buffer"


def install(monkeypatch):
    plain_call = Executor._call

    def call(self, arrays, parameters=None):
        self.replay = self._may_shortcut = False
        self._drop_captures()
        planners = [stage.planner for stage in self.graph._plan.stages if isinstance(stage.planner, GuardedPlanner)]
        for planner in planners:
            planner.poison()
        results = plain_call(self, arrays, parameters)
        for planner in planners:
            planner.check()
        return results

    monkeypatch.setattr(plan, "MemoryPlanner", GuardedPlanner)
    monkeypatch.setattr(Executor, "_call", call)


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    install(monkeypatch)
