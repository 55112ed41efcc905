"""The memory that the graphs of one function share."""

from typing import Protocol
from weakref import WeakSet

from opruntime.backends.base import Array, Device
from opruntime.kernels._lock import FairLock


class ArenaUser(Protocol):
    def arena_moved(self) -> None:
        """Drop everything that holds an address in the arena."""


class Arena:
    """Block 0 holds the buffers whose sizes a call's arguments decide; block k those that the k-th late size does.

    Separate blocks let one grow in the middle of a run without moving live data.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = FairLock()
        self.users: WeakSet[ArenaUser] = WeakSet()
        self._blocks: dict[int, Array] = {}

    def reserve(self, index: int, size: int) -> Array:
        """Block `index`, with at least `size` bytes. If it has to grow, its contents are lost."""
        block = self._blocks.get(index)
        if block is not None and block.size >= size:
            return block
        if block is not None:
            size = max(size, block.size * 3 // 2)
            self.device.synchronize()  # launches in flight still use the old block
            del self._blocks[index], block
            for user in list(self.users):
                user.arena_moved()
        self._blocks[index] = self.device.allocate(size)
        return self._blocks[index]
