"""Keeps fusion from raising the peak of memory much above that of the statements' own order.

A statement that sinks into a later loop keeps its operands alive until then. Unchecked, `total += chunk(i)` would
become one loop at the end that needs every chunk at once.
"""

from itertools import accumulate
from typing import Any

import numpy as np

from opruntime.ir.kernel import Buffer, Home
from opruntime.ir.symbolic import hint
from opruntime.passes.statements import Statement

GROWTH, SLACK_BYTES = 1.25, 1 << 20


def arena_bytes(buffer: Buffer) -> int:
    return hint(buffer.count) * buffer.dtype.itemsize if buffer.home is Home.ARENA else 0


class MemoryBudget:
    """Follows `fuse` from the last statement to the first. Groups are numbered as it makes them, the latest first."""

    def __init__(self, statements: list[Statement]) -> None:
        self._buffers = [
            {ref.buffer for ref in statement.inputs + statement.outputs if ref.buffer.home is Home.ARENA}
            for statement in statements
        ]
        deaths = {buffer: position for position, buffers in enumerate(self._buffers) for buffer in buffers}
        self._births = {buffer: at for at in reversed(range(len(statements))) for buffer in self._buffers[at]}
        self._sizes = {buffer: arena_bytes(buffer) for buffer in deaths}
        changes = [0] * (len(statements) + 1)
        for buffer, size in self._sizes.items():
            changes[self._births[buffer]] += size
            changes[deaths[buffer] + 1] -= size
        self._limit = GROWTH * max(accumulate(changes)) + SLACK_BYTES
        self._can_be_passed = sum(self._sizes.values()) > self._limit
        self._live = np.zeros(len(statements))  # bytes during each group
        self._group_count = 0
        self._last_groups: dict[Buffer, int] = {}  # in which each buffer is needed
        self._awaited = 0  # the bytes that the groups need from statements that are not placed yet

    def allows(self, position: int, group: int) -> bool:
        return not self._can_be_passed or bool(self._live_with(position, group).max() <= self._limit)

    def place(self, position: int, group: int) -> None:
        if not self._can_be_passed:
            return
        if group == self._group_count:
            self._live[group] = self._awaited
            self._group_count += 1
        self._live[group : self._group_count] = self._live_with(position, group)
        for buffer in self._buffers[position]:
            if buffer not in self._last_groups:
                self._awaited += self._sizes[buffer]
            if self._births[buffer] == position:
                self._awaited -= self._sizes[buffer]
            self._last_groups[buffer] = min(group, self._last_groups.get(buffer, group))

    def _live_with(self, position: int, group: int) -> np.ndarray[Any, Any]:
        """From that group back to the earliest so far, if the statement runs in it."""
        live = self._live[group : self._group_count].copy()
        for buffer in self._buffers[position]:
            last = self._last_groups.get(buffer, self._group_count)
            if self._births[buffer] < position:
                if last > group:
                    live[: last - group] += self._sizes[buffer]
            elif last <= group:  # what only this group needs is never stored
                live[int(last < group) :] -= self._sizes[buffer]
        return live
