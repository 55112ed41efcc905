"""What the steps of a run return, kept without waiting for a GPU, and shown on a terminal."""

import sys
from typing import Any

import numpy as np

from opruntime import distributed, trees
from opruntime.backends import is_cuda_array
from opruntime.tracing.tensor import is_array
from opruntime.training.leaves import is_numeric, on_host, real_array

_MOST_UNSETTLED = 1024
_FLOATS = (np.float32, np.float64)


class Losses:
    """The items of `values` hold Python numbers once they are settled."""

    def __init__(self, total: int | None) -> None:
        self.values: list[Any] = []
        self._settled = 0
        self._bar: Any = None
        if sys.stderr is not None and sys.stderr.isatty() and distributed.rank() == 0:
            from tqdm import tqdm

            self._bar = tqdm(total=total, unit="step")

    def keep(self, result: Any) -> None:
        """An array is copied before the next step, since it may be one of the state's own."""
        self.values.append(result if type(result) in _FLOATS else _kept(result))

    def report(self) -> None:
        if len(self.values) - self._settled >= _MOST_UNSETTLED:
            self.settle()
        if self._bar is not None and self._bar.update(len(self.values) - self._bar.n):
            self._show_loss()

    def close(self) -> None:
        self.settle()
        if self._bar is not None:
            self._bar.update(len(self.values) - self._bar.n)
            self._show_loss()
            self._bar.close()

    def settle(self) -> None:
        recent = self.values[self._settled :]
        if recent and all(is_cuda_array(x) and not x.shape and x.dtype == recent[0].dtype for x in recent):
            recent = list(on_host(np.stack(recent)))  # one wait for all
        self.values[self._settled :] = [float(x) if type(x) in _FLOATS else trees.map_leaves(_plain, x) for x in recent]
        self._settled = len(self.values)

    def _show_loss(self) -> None:
        self.settle()
        leaves = trees.leaves_by_path(self.values[-1]) if self.values else {}
        numbers = {".".join(map(str, path)) or "loss": x for path, x in leaves.items() if isinstance(x, int | float)}
        self._bar.set_postfix(numbers)


def _kept(result: Any) -> Any:
    return trees.map_leaves(lambda leaf: array.copy() if is_array(array := real_array(leaf)) else leaf, result)


def _plain(leaf: Any) -> Any:
    if not is_numeric(leaf):
        return leaf
    array = on_host(leaf)
    return array if array.shape else array.item()
