"""Ops that read shapes, make arrays from them, or move elements about."""

import math
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from opruntime.onnx.adapters.common import Array, DType, along, axes_in, axis_in
from opruntime.onnx.body import constant_value
from opruntime.onnx.limits import check_size
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import fixed, known, number, numbers
from opruntime.ops.arrangement import creation
from opruntime.primitives.elementwise import common_shape
from opruntime.primitives.views import broadcast_to
from opruntime.tracing.scalars import as_shape
from opruntime.tracing.tensor import as_tensor, read, wrap


@register("Identity")
def identity(x: Array) -> tuple[Array]:
    return (x,)


@register("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    sizes = x.shape[start:end]
    is_static = all(type(size) is int for size in sizes)
    return wrap(constant_value(np.array(sizes, np.int64))) if is_static else as_tensor(sizes)


@register("Size")
def size_of(x: Array) -> Array:
    return as_tensor(x.size)


@register("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array = None) -> Array:
    return creation.full(numbers(shape), np.float32(0) if value is None else value.reshape(()))


@register("EyeLike")
def eye_like(x: Array, *, k: int, dtype: DType | None = None) -> Array:
    return creation.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else dtype)


@register("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: DType | None = None) -> Array:
    if start.dtype.kind == "i":
        return creation.arange(number(start), number(limit), number(delta), start.dtype)
    first, last, step = (x.reshape(()).astype(np.float64) for x in (start, limit, delta))
    count = number(np.minimum(np.ceil((last - first) / step), 2.0**62).astype(np.int64))  # beyond, the cast would wrap
    check_size("the range", [max(count, 0)] if type(count) is int else [], start.dtype.itemsize)
    return (first + creation.arange(count) * step).astype(start.dtype)


@register("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = numbers(shape)
    return x.reshape(
        [x.shape[axis] if not allowzero and axis < x.ndim and n == 0 else n for axis, n in enumerate(sizes)]
    )


@register("Flatten")
def flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register("Squeeze")
def squeeze(x: Array, axes: Any = None) -> Array:
    return np.squeeze(x, None if axes is None else tuple(fixed(axes)) or None)


@register("Unsqueeze")
def unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, tuple(fixed(axes)))


@register("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return np.transpose(x, perm)


@register("Expand")
def expand(x: Array, shape: Array) -> Array:
    return wrap(broadcast_to(read(x), common_shape("Expand", [as_shape(x.shape), as_shape(numbers(shape))])))


@register("Tile")
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, numbers(repeats))


@register("Concat")
def concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def pieces(x: Array, axis: int, lengths: list[Any]) -> list[Array]:
    if sum(lengths) != x.shape[axis]:
        raise ValueError(f"cannot split an axis of size {x.shape[axis]} into pieces of sizes {lengths}")
    return [along(x, axis, slice(end - length, end)) for end, length in zip(accumulate(lengths), lengths, strict=True)]


@register("Split")
def split(x: Array, split: Any = None, *, axis: int, num_outputs: int = 0, output_count: int) -> tuple[Array, ...]:
    axis, count = axis_in(axis, x.ndim), num_outputs or output_count
    if split is not None:
        return tuple(pieces(x, axis, numbers(split)))
    length = (x.shape[axis] + count - 1) // count
    return tuple([along(x, axis, slice(piece * length, (piece + 1) * length)) for piece in range(output_count)])


@register("Slice")
def take_slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts = numbers(starts)
    axes = range(len(starts)) if axes is None else axes_in(axes, x.ndim)
    steps = [1] * len(starts) if steps is None else fixed(steps)
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, numbers(ends), steps, strict=True):
        starts_too_early = step < 0 and start < -x.shape[axis]  # NumPy would then take nothing
        key[axis] = slice(0 if starts_too_early else start, end, step)
    return x[tuple(key)]


@register("Pad")
def pad(
    x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: Literal["constant", "reflect", "edge", "wrap"]
) -> Array:
    """A negative amount crops."""
    axes, amounts = axes_in(axes, x.ndim), numbers(pads)
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        size = x.shape[axis] + before + after
        x = along(x, axis, slice(-before if before < 0 else None, after if after < 0 else None))
        first = 0 if before < 0 else before if after >= 0 else size - x.shape[axis]
        widths[axis] = (first, size - x.shape[axis] - first)
    if mode != "constant":
        return np.pad(x, widths, mode)
    has_value = value is not None and known(value) != []
    return np.pad(x, widths, constant_values=as_tensor(value).reshape(()) if has_value else 0)


@register("Trilu")
def triangle(x: Array, k: Array = None, *, upper: int) -> Array:
    distance = creation.arange(x.shape[-1]) - creation.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.reshape(())
    return np.where(distance >= offset if upper else distance <= offset, x, np.zeros_like(x))


@register("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * blocksize, width * blocksize)


@register("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)
