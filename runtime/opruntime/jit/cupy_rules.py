"""Where an operation on CuPy's arrays means something else than on NumPy's.

CuPy has no scalars: a 0-d result is an array, which `+=` changes in place, and an element is a view. Its integer-array
indices wrap around. The rules for indexing learn of both from `state.follows_cupy`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.ops.host.library_arguments import nested_leaves
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import Tensor, read, wrap


def operands_of(function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    return nested_leaves((getattr(function, "__self__", None), tuple(arguments), keywords))


def call_following(cupy: bool, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `function` by CuPy's rules, or else by NumPy's."""
    outer, state.follows_cupy = state.follows_cupy, cupy
    try:
        result = function(*arguments, **keywords)
    finally:
        state.follows_cupy = outer
    return without_scalars(result) if cupy else result


def without_scalars(result: Any) -> Any:
    if type(result) is tuple:
        parts = tuple(map(without_scalars, result))
        return result if list(map(id, parts)) == list(map(id, result)) else parts
    return wrap(read(result)) if type(result) is Tensor and result._is_scalar else result
