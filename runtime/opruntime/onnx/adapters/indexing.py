"""Reading and writing at indices."""

from typing import Any, Literal

import numpy as np

from opruntime.nn.resampling import laid_along
from opruntime.onnx.adapters.common import Array, along, axis_in, positions, wide
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import known, number
from opruntime.ops.arrangement import creation

Reduction = Literal["none", "add", "mul", "max", "min"]
_COMBINERS: dict[str, Any] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@register("Gather")
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    axis = axis_in(axis, x.ndim)
    if indices.ndim == 0 and (index := known(indices)[0]) is not None:
        return along(x, axis, index)  # a view
    return np.take(x, indices, axis)


def _key_along(indices: Array, axis: int) -> tuple[Array, ...]:
    key = positions(indices.shape)
    key[axis] = indices
    return tuple(key)


def _components(indices: Array) -> list[Array]:
    return [indices[..., component] for component in range(indices.shape[-1])]


@register("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return x[_key_along(indices, axis)]


@register("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return x[(*positions(indices.shape[:-1])[:batch_dims], *_components(indices))]


def _scattered(x: Array, key: tuple[Array, ...], updates: Array, reduction: str = "none") -> Array:
    if reduction == "none":
        result = x.copy()
        result[key] = updates
        return result
    result = wide(x).copy()
    _COMBINERS[reduction].at(result, key, wide(updates))
    return result.astype(x.dtype)


@register("Scatter")
@register("ScatterElements")
def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int, reduction: Reduction = "none") -> Array:
    return _scattered(x, _key_along(indices, axis), updates, reduction)


@register("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    return _scattered(x, tuple(_components(indices)), updates, reduction)


@register("TensorScatter")
def tensor_scatter(
    cache: Array, update: Array, starts: Array = None, *, axis: int, mode: Literal["linear", "circular"]
) -> Array:
    axis = axis_in(axis, cache.ndim)
    *leading, places = positions(update.shape[: axis + 1])
    places = places if starts is None else places + laid_along(starts, 0, axis + 1)
    return _scattered(cache, (*leading, places % cache.shape[axis] if mode == "circular" else places), update)


@register("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    axis, count = axis_in(axis, indices.ndim + 1), number(depth.astype(np.int64))
    chosen = np.expand_dims(indices.astype(np.int64), axis)
    classes = laid_along(creation.arange(count), axis, chosen.ndim)
    return np.where(np.where(chosen < 0, chosen + count, chosen) == classes, values[1], values[0])


@register("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition, x, axis)


@register("NonZero")
def nonzero(x: Array) -> Array:
    return np.argwhere(x).T


@register("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    key = positions(x.shape[:2])
    ends, steps = laid_along(lengths, batch_axis, 2), key[time_axis]
    key[time_axis] = np.where(steps < ends, ends - 1 - steps, steps)
    return x[tuple(key)]
