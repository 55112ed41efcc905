"""Data-parallel training. The same script runs alone, or as the ranks of `mpiexec -n N`."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from opruntime import models, trees
from opruntime.distributed.job import current_job
from opruntime.distributed.packing import broadcast_leaves, mean_leaves
from opruntime.jit.function import jit
from opruntime.ops.operands import WEAK
from opruntime.primitives.dispatch import is_tracing
from opruntime.tracing.eager import array_of
from opruntime.tracing.tensor import is_array, is_tensor

__all__ = ["broadcast", "mean", "rank", "size"]

_Tree = TypeVar("_Tree")
_Exchange = Callable[[tuple[str, ...], list[Any]], list[Any]]


def rank() -> int:
    """This process's number in the job, from 0."""
    job = current_job()
    return job.rank if job else 0


def size() -> int:
    """How many processes the job has."""
    job = current_job()
    return job.size if job else 1


def broadcast(tree: _Tree) -> _Tree:
    """Overwrite the arrays of `tree` with those of rank 0, and return a tree of them.

    Scalars and read-only arrays cannot be overwritten, so only the returned tree holds rank 0's values of those.
    """
    if current_job() is None:
        return tree
    leaves = _numeric_leaves(tree)
    received = _exchanged(broadcast_leaves, leaves)
    for path, leaf in leaves.items():
        if leaf._writeable if is_tensor(leaf) else is_array(leaf) and getattr(leaf.flags, "writeable", True):
            received[path] = leaf
        elif type(leaf) in WEAK and not is_tracing():
            received[path] = type(leaf)(received[path].item())
    return models.map_with_paths(received.get, tree)


def mean(tree: _Tree) -> _Tree:
    """A new tree that holds the mean of each array and number over the ranks. Integers give float64, as in NumPy."""
    leaves = _numeric_leaves(tree)
    if current_job() is None:
        means = {path: _mean_of_one(leaf) for path, leaf in leaves.items()}
    else:
        means = _exchanged(mean_leaves, leaves)
    return models.map_with_paths(means.get, tree)


def _mean_of_one(leaf: Any) -> Any:
    if type(leaf) in WEAK:
        return np.multiply(leaf, np.float64(1))
    return leaf.astype(np.float64 if leaf.dtype.kind in "biu" else leaf.dtype)


def _numeric_leaves(tree: Any) -> dict[tuple[Any, ...], Any]:
    """In an order that does not depend on how a rank filled its dicts."""
    found = {}
    for path, leaf in sorted(models.arrays_by_path(tree).items(), key=lambda pair: repr(pair[0])):
        if is_tensor(leaf) or is_array(leaf) or type(leaf) in WEAK or isinstance(leaf, np.number | np.bool_):
            found[path] = leaf
        elif not (leaf is None or isinstance(leaf, str)):
            place = trees.spell("tree", path)
            raise TypeError(f"{place} is a {type(leaf).__name__}; pass arrays and numbers in dicts, lists or tuples")
    return found


def _exchanged(exchange: _Exchange, leaves: dict[tuple[Any, ...], Any]) -> dict[tuple[Any, ...], Any]:
    names, items = tuple([trees.spell("tree", path) for path in leaves]), list(leaves.values())
    if is_tracing():
        return dict(zip(leaves, exchange(names, items), strict=True))
    results = _compiled(exchange, names)([np.asarray(item)[()] if type(item) in WEAK else item for item in items])
    if not any(map(is_tensor, items)):  # a jit that is switched off leaves tensors
        results = [array_of(result) if is_tensor(result) else result for result in results]
    return dict(zip(leaves, results, strict=True))


@lru_cache(maxsize=32)
def _compiled(exchange: _Exchange, names: tuple[str, ...]) -> Callable[[list[Any]], list[Any]]:
    return jit(partial(exchange, names))
