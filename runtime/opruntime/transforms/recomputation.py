"""`recompute`: keep a function's inputs alone, and run its primitives again in the backward pass."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from opruntime.control_flow.marks import recomputing
from opruntime.transforms.gradients import require_function


def recompute(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun`, but a gradient through it computes its intermediate values again instead of keeping them."""
    require_function(fun)

    @wraps(fun, updated=())
    def recomputed(*arguments: Any, **keywords: Any) -> Any:
        with recomputing():
            return fun(*arguments, **keywords)

    return recomputed
