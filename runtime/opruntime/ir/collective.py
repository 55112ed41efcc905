"""What the back ends know of an exchange between the ranks of a job.

Its `KernelSpec` is called "collective". It overwrites its one output, a row-major vector. The attributes are its
`Collective`, and the sizes of the arrays that lie in the vector.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Protocol

import numpy as np

Kind = Literal["sum", "broadcast"]


class Ranks(Hashable, Protocol):
    """The processes of a job. Every rank must make the same calls in the same order, and start each with `meet`."""

    rank: int
    size: int
    meetings: int  # how many there have been

    def meet(self, purpose: str, offer: tuple[int, int] = (0, 0)) -> list[tuple[int, int]]:
        """Wait for the others and return each one's offer. It raises if one has exited or has another purpose."""

    def gather(self, item: Any) -> list[Any]: ...

    def exchange(self, kind: Kind, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """The sum of a vector over the ranks, or rank 0's, in memory that the next exchange reuses."""


@dataclass(frozen=True)
class Collective:
    kind: Kind
    ranks: Ranks
    call: str  # as the user sees it
    arrays: tuple[tuple[str, int], ...]  # the name with the dtype, and the number of dimensions, of each

    def purpose(self, sizes: Sequence[int]) -> str:
        """Text that is equal on two ranks only if their vectors mean the same."""
        remaining = iter(sizes)
        return "\n".join(
            [self.call, *(f"{name}{[next(remaining) for _ in range(ndim)]}" for name, ndim in self.arrays)]
        )


@lru_cache(maxsize=256)
def digest(purpose: str) -> int:
    """A positive int64 that is the same in every process."""
    import hashlib  # it takes milliseconds to import

    return int.from_bytes(hashlib.sha256(purpose.encode()).digest()[:7]) + 1
