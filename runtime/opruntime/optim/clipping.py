"""Clipping by the norm of all gradients together."""

from typing import Any

import numpy as np

from opruntime import models
from opruntime.optim.parameters import require, widened
from opruntime.tracing.tensor import is_tensor


@np.errstate(all="ignore")
def global_norm(tree: Any) -> Any:
    """The Euclidean norm of all the elements of all the arrays in `tree`, in at least single precision."""
    squares = [np.square(abs(widened(leaf))).sum() for leaf in models.arrays_by_path(tree).values()]
    return np.sqrt(sum(squares[1:], squares[0]) if squares else np.float32(0))


@np.errstate(all="ignore")
def clip_by_global_norm(grads: Any, max_norm: Any) -> Any:
    """A new tree of `grads`, all scaled alike so that their `global_norm` is at most `max_norm`."""
    require(is_tensor(max_norm) or max_norm >= 0, "max_norm", "at least 0", max_norm)
    norm = global_norm(grads)
    factor = np.minimum(max_norm / (norm + 1e-6), 1).astype(norm.dtype)
    return models.map_arrays(lambda g: (g * factor).astype(g.dtype, copy=False), grads)
