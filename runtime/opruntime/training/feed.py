"""Reads batches ahead of the steps, as the arguments that a step takes."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.tracing.eager import array_of, asarray
from opruntime.tracing.tensor import is_array


class Feed:
    """`ready` holds what has been read and not yet used. `failure` is what the iterator raised after that."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.iterator = iter(batches)
        self.ready: deque[tuple[Any, ...]] = deque()
        self.failure: BaseException | None = None
        self._allowance = sys.maxsize
        self._convert = _shared if type(batches) in (list, tuple) else _copied  # an iterator may refill one buffer

    def limit_to(self, steps: int | None) -> None:
        """Read no more than this many steps need."""
        self._allowance = sys.maxsize if steps is None else max(steps - len(self.ready), 0)

    def read(self, count: int) -> None:
        wanted = 0 if self.failure is not None else min(count, self._allowance)
        convert, found = self._convert, 0
        try:
            for batch in islice(self.iterator, wanted):
                self.ready.append(tuple(map(convert, batch)) if isinstance(batch, tuple | list) else (convert(batch),))
                found += 1
        except BaseException as error:
            self.failure = error
        self._allowance = self._allowance - found if found == wanted else 0

    def taking(self, count: int) -> Iterator[tuple[Any, ...]]:
        """Each batch leaves `ready` only when it is asked for, so those after a failed step stay."""
        return islice(iter(self.ready.popleft, None), count)

    def raise_failure(self) -> None:
        failure, self.failure = self.failure, None
        if failure is not None:
            raise failure


def _shared(part: Any) -> Any:
    return part if type(part) is np.ndarray else trees.map_leaves(_as_array, part)


def _copied(part: Any) -> Any:
    return part.copy("K") if type(part) is np.ndarray else trees.map_leaves(_as_copy, part)


def _as_array(leaf: Any) -> Any:
    """Another library's tensor as a NumPy or CuPy array over the same memory."""
    return array_of(asarray(leaf)) if hasattr(leaf, "__dlpack__") and not is_array(leaf) else leaf


def _as_copy(leaf: Any) -> Any:
    array = _as_array(leaf)
    return array.copy("K") if is_array(array) else array
