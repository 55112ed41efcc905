"""Functions that call the user's function on parts of an array. Tracing that function keeps its gradient."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from opruntime.errors import TraceError
from opruntime.ops.conversion import array, asarray
from opruntime.ops.host.library import call_library
from opruntime.ops.registry import implements
from opruntime.ops.shape_arguments import is_sequence, listed, one_axis
from opruntime.primitives.dispatch import is_tracing, shape_error, state
from opruntime.tracing.tensor import Tensor


def _in_library_if_possible(function: Any, traced: Callable[..., Tensor]) -> None:
    """NumPy's own lets the callback branch on values. It serves eager tensors that have no gradient."""

    @implements(function)
    def rule(*arguments: Any, **keywords: Any) -> Any:
        if not (state.tapes or is_tracing()):
            with suppress(TraceError):
                return call_library(function, arguments, keywords)
        return traced(*arguments, **keywords)


def _apply_along_axis(func1d: Callable[..., Any], axis: Any, arr: Any, *arguments: Any, **keywords: Any) -> Tensor:
    x = asarray(arr)
    axis = one_axis(axis, x.ndim)
    lines = x.transpose((*range(axis), *range(axis + 1, x.ndim), axis))
    outer = tuple(map(int, lines.shape[:-1]))
    if 0 in outer:
        raise shape_error("Cannot apply_along_axis when any iteration dimensions are 0")
    results = [asarray(func1d(lines[index], *arguments, **keywords)) for index in np.ndindex(outer)]
    stacked = array(results, results[0].dtype).reshape(outer + results[0].shape)
    inner = range(len(outer), stacked.ndim)
    return stacked.transpose((*range(axis), *inner, *range(axis, len(outer))))


def _piecewise(x: Any, condlist: Any, funclist: Any, *arguments: Any, **keywords: Any) -> Tensor:
    x = asarray(x)
    is_single = not is_sequence(condlist) or (x.ndim > 0 and not is_sequence(condlist[0]))
    masks = [asarray(condition, bool) for condition in ([condlist] if is_single else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~array(masks).any(0))
    if len(funclist) != len(masks):
        raise ValueError(f"piecewise: {len(masks)} conditions need that many functions, or one more")
    result = asarray(np.zeros_like(x))
    for mask, piece in zip(masks, funclist, strict=True):
        result[mask] = piece(x[mask], *arguments, **keywords) if callable(piece) else piece
    return result


_in_library_if_possible(np.apply_along_axis, _apply_along_axis)
_in_library_if_possible(np.piecewise, _piecewise)


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Any, axes: Any) -> Tensor:
    x = asarray(a)
    for axis in [one_axis(axis, x.ndim) for axis in listed(axes)]:
        result = asarray(func(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise shape_error("function is not returning an array of the correct shape")
        x = result if result.ndim == x.ndim else asarray(np.expand_dims(result, axis))
    return x
