"""What several families share."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opruntime.onnx.sizes import fixed
from opruntime.ops.arrangement import creation
from opruntime.ops.operands import widened

Array = Any  # a Tensor, which NumPy's annotations do not admit
DType = np.dtype[Any]


def axis_in(axis: Any, rank: int) -> int:
    """A non-negative axis, from an attribute or a tensor."""
    (position,) = fixed(axis)
    return normalize_axis_index(position, rank)


def axes_in(axes: Any, rank: int) -> list[int]:
    """Non-negative axes, from an attribute or a tensor. None is all."""
    return list(range(rank)) if axes is None else [normalize_axis_index(axis, rank) for axis in fixed(axes)]


def along(x: Array, axis: int, key: Any) -> Array:
    return x[(*[slice(None)] * axis, key)]


def row_at(x: Array, index: Any) -> Array:
    """Zeros if there are no rows: a loop without iterations still traces one, for the shapes of its results."""
    return x[index] if x.shape[0] else creation.zeros(x.shape[1:], x.dtype)


def positions(shape: Any) -> list[Array]:
    """For each axis its indices, shaped to broadcast against the others."""
    return list(creation.indices(shape, sparse=True))


def wide(x: Array) -> Array:
    """Half precision as float32, so that a formula of several steps rounds only once."""
    return x.astype(widened(x.dtype))


def log_of_sum(terms: Array, axes: tuple[int, ...]) -> Array:
    """For exponentials that are shifted so that the largest is 1. Adding the rest to that would round them away."""
    ones = (terms == 1).astype(terms.dtype)
    count, rest = np.sum(ones, axes, keepdims=True), np.sum(terms - ones, axes, keepdims=True)
    return np.where(count > 0, np.log1p(rest + np.maximum(count - 1, 0)), np.log(np.where(count > 0, 1, rest)))


def saturated(x: Array, dtype: DType) -> Array:
    """Floats as `dtype`: for integers, the nearest within its range."""
    return (np.clip(np.rint(x), np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else x).astype(dtype)
