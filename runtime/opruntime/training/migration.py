"""Brings the optimisers in a file of format 1 up to date."""

from typing import Any

import numpy as np

from opruntime import trees
from opruntime.optim.optimizers import Adam, Optimizer
from opruntime.training.leaves import on_host
from opruntime.trees import Path


def with_new_fields(found: dict[Path, Any], wanted: Any, path: Path = ()) -> dict[Path, Any]:
    """`found`, the leaves of a file, with what the optimisers in the tree `wanted` have gained since format 1.

    Zeros are right for both fields: all parameters shared one count then, and a master copy that does not round to its
    parameter is replaced by it.
    """
    if isinstance(wanted, Optimizer) and (*path, "step_count") in found:
        for field in ["master", "skipped"] if isinstance(wanted, Adam) else ["master"]:
            leaves = trees.leaves_by_path(getattr(wanted, field))
            new = {(*path, field, *inner): x if x is None else np.zeros_like(on_host(x)) for inner, x in leaves.items()}
            if found.keys().isdisjoint(new):
                found = found | new
    for key, child in trees.children(wanted) or ():
        found = with_new_fields(found, child, (*path, key))
    return found
