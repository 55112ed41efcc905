"""Reductions, running totals and the ops that rank elements."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.nn.resampling import laid_along
from opruntime.onnx.adapters.common import Array, along, axes_in, axis_in, log_of_sum, wide
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import number
from opruntime.ops.arrangement import creation
from opruntime.transforms.gradients import stop_gradient


def _extremes(x: Array) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype.kind == "b" else (-np.inf, np.inf)


def _maximum(x: Array, **options: Any) -> Array:
    return np.max(x, **options) if x.size else np.max(x, initial=_extremes(x)[0], **options)


def _minimum(x: Array, **options: Any) -> Array:
    return np.min(x, **options) if x.size else np.min(x, initial=_extremes(x)[1], **options)


def _log_sum_exp(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    x = x.astype(np.float64) if x.dtype.kind in "iu" else x
    peak = stop_gradient(_maximum(x, axis=axis, keepdims=True))
    shift = np.where(np.isfinite(peak), peak, 0)
    result = log_of_sum(np.exp(x - shift), axis) + shift
    return result if keepdims else np.squeeze(result, axis)


_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "ReduceL1": lambda x, **options: np.sum(np.abs(x), **options),
    "ReduceL2": lambda x, **options: np.linalg.vector_norm(x, **options) if options["axis"] else np.abs(x),
    "ReduceLogSum": lambda x, **options: np.log(np.sum(x, **options)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": _maximum,
    "ReduceMean": np.mean,
    "ReduceMin": _minimum,
    "ReduceProd": np.prod,
    "ReduceSum": np.sum,
    "ReduceSumSquare": lambda x, **options: np.sum(x * x, **options),
}


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def adapter(x: Array, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Array:
        chosen = axes_in([] if axes is None else axes, x.ndim) or ([] if noop_with_empty_axes else range(x.ndim))
        return function(wide(x), axis=tuple(sorted(set(chosen))), keepdims=bool(keepdims)).astype(x.dtype)

    return adapter


def _position_of(function: Callable[..., Array]) -> Callable[..., Array]:
    def adapter(x: Array, *, axis: int, keepdims: int, select_last_index: int = 0) -> Array:
        if select_last_index:
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))

    return adapter


def _running(function: Callable[..., Array], identity: int) -> Callable[..., Array]:
    def adapter(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
        axis = axis_in(axis, x.ndim)
        terms = np.flip(x, axis) if reverse else x
        if exclusive:
            first = np.full_like(along(terms, axis, slice(1)), identity)
            terms = np.concatenate([first, along(terms, axis, slice(-1))], axis)
        totals = function(terms, axis, dtype=x.dtype)
        return np.flip(totals, axis) if reverse else totals

    return adapter


for _name, _function in _REDUCTIONS.items():
    register(_name)(_reduction(_function))
register("ArgMax")(_position_of(np.argmax))
register("ArgMin")(_position_of(np.argmin))
register("CumSum")(_running(np.cumsum, 0))
register("CumProd")(_running(np.cumprod, 1))


@register("Hardmax", since=13)
def hardmax(x: Array, *, axis: int) -> Array:
    if not x.size:
        return x
    places = laid_along(creation.arange(x.shape[axis]), axis_in(axis, x.ndim), x.ndim)
    return (places == np.argmax(x, axis, keepdims=True)).astype(x.dtype)


@register("TopK")
def top_k(x: Array, k: Any, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    """Of equal elements, the one with the lower index comes first."""
    axis, count = axis_in(axis, x.ndim), number(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"TopK cannot take {count} of {x.shape[axis]} elements")
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    order = along(order, axis, slice(count))
    return np.take_along_axis(x, order, axis), order


@register("Unique")
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, axis=axis)
    if sorted:
        return values, first, inverse.ravel(), counts
    order = np.argsort(first)
    return np.take(values, order, axis or 0), first[order], np.argsort(order)[inverse.ravel()], counts[order]
