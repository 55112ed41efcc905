"""What the earlier traces of one function have taught. Everything starts static."""

from collections.abc import Hashable
from typing import Any

from opruntime.jit._guard import is_equal

_MOST_ROUTES = 100_000


class History:
    def __init__(self, dynamic: bool | None) -> None:
        self.dynamic = dynamic
        self.library_shapes_vary = False
        self.unsteady: set[int] = set()  # containers that were seen to change, perhaps in parts that are never read
        self.unsealed: set[int] = set()  # large containers that the step was seen to use
        self.settled: set[Hashable] = set()  # numbers that the step cannot take as run-time values
        self._first: dict[Hashable, Any] = {}
        self._varying: set[Hashable] = set()

    def varies(self, key: Hashable, number: Any, *, is_argument: bool) -> bool:
        """Note the number that a trace found at `key`, and say whether it should be a run-time value."""
        if self.dynamic is False or key in self.settled:
            return False
        if len(self._first) > _MOST_ROUTES:
            self._first.clear()
        if not is_equal(self._first.setdefault(key, number), number):
            self._varying.add(key)
        return key in self._varying or (is_argument and self.dynamic is True)
