"""Convolution and pooling."""

import math
from typing import Any, Literal

import numpy as np

from opruntime.nn import sliding
from opruntime.onnx.adapters.common import Array, positions, wide
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import fixed, numbers
from opruntime.ops.arrangement import creation

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None


def _pairs(pads: Ints, rank: int) -> list[tuple[Any, Any]]:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _geometry(sizes: Any, window: Any, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    """The keywords that `sliding` takes."""
    rank = len(window)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    if not len(sizes) == len(strides) == len(dilations) == rank or min(*strides, *dilations) < 1:
        problem = f"a window of shape {tuple(window)} with strides {strides} and dilations {dilations}"
        raise ValueError(f"{problem} cannot slide over sizes {tuple(sizes)}")
    if pads and len(pads) != 2 * rank:
        raise ValueError(f"a window of rank {rank} takes {2 * rank} pads, not {pads}")
    pairs = _pairs(pads if auto_pad == "NOTSET" else None, rank)
    if auto_pad.startswith("SAME"):
        for axis, (size, width, stride, gap) in enumerate(zip(sizes, window, strides, dilations, strict=True)):
            total = (width - 1) * gap - (size - 1) % stride
            pairs[axis] = _halves(max(total, 0), auto_pad)
    return {"strides": strides, "pads": pairs, "dilations": dilations}


@register("Conv")
def conv(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: AutoPad, group: int,
    dilations: Ints = None, kernel_shape: Ints = None, pads: Ints = None, strides: Ints = None,
) -> Array:  # fmt: skip
    geometry = _geometry(x.shape[2:], weight.shape[2:], auto_pad, pads, strides, dilations)
    return sliding.convolve(x, weight, bias, groups=group, **geometry)


@register("ConvTranspose")
def conv_transpose(
    x: Array, weight: Array, bias: Array = None, *, auto_pad: AutoPad, group: int,
    dilations: Ints = None, kernel_shape: Ints = None, pads: Ints = None, strides: Ints = None,
    output_padding: Ints = None, output_shape: Ints = None,
) -> Array:  # fmt: skip
    sizes, window = x.shape[2:], weight.shape[2:]
    geometry = _geometry(sizes, window, "NOTSET", pads if auto_pad == "NOTSET" else None, strides, dilations)
    for axis, extra in enumerate(output_padding or [0] * len(window)):
        (before, after), stride = geometry["pads"][axis], geometry["strides"][axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(window)] if output_shape else sizes[axis] * stride
            total = stride * (sizes[axis] - 1) + extra + (window[axis] - 1) * geometry["dilations"][axis] + 1 - wanted
            before, after = _halves(total, auto_pad) if total >= 0 else (0, total)
        geometry["pads"][axis] = (before, after - extra)
    return sliding.convolve_transposed(x, weight, bias, groups=group, **geometry)


def _pooling(x: Array, window: list[int], auto_pad: str, ceil_mode: int, *options: Ints) -> dict[str, Any]:
    return _geometry(x.shape[2:], window, auto_pad, *options) | {"ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET"}


def _overhang_as_padding(x: Array, window: list[int], geometry: dict[str, Any]) -> dict[str, Any]:
    """The same windows without `ceil_mode`, so that the last has as many elements as the others."""
    if not geometry["ceil_mode"]:
        return geometry
    counts, pads = sliding.max_pool(x, window, **geometry).shape[2:], []
    for axis, (before, after) in enumerate(geometry["pads"]):
        end = (counts[axis] - 1) * geometry["strides"][axis] + (window[axis] - 1) * geometry["dilations"][axis] + 1
        pads.append((before, max(after, end - before - x.shape[2 + axis])))
    return geometry | {"pads": pads, "ceil_mode": False}


@register("MaxPool")
def max_pool(
    x: Array, *, kernel_shape: list[int], auto_pad: AutoPad, ceil_mode: int = 0, storage_order: int = 0,
    dilations: Ints = None, pads: Ints = None, strides: Ints = None, output_count: int,
) -> Array:  # fmt: skip
    geometry = _pooling(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    peaks = sliding.max_pool(x, kernel_shape, **geometry)
    if output_count == 1:
        return peaks
    sizes, places = x.shape[2:], sliding.max_pool_indices(x, kernel_shape, **geometry)
    if storage_order:
        places = creation.arange(math.prod(sizes)).reshape(sizes[::-1]).T.ravel()[places]
    planes = creation.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * len(sizes))
    return peaks, planes * math.prod(sizes) + places


@register("AveragePool")
def average_pool(
    x: Array, *, kernel_shape: list[int], auto_pad: AutoPad, ceil_mode: int = 0, count_include_pad: int,
    dilations: Ints = None, pads: Ints = None, strides: Ints = None,
) -> Array:  # fmt: skip
    """What a last window overhangs is not padding, and is never counted. So it is in ONNX Runtime and PyTorch."""
    geometry = _pooling(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    return sliding.average_pool(x, kernel_shape, count_include_pad=bool(count_include_pad), **geometry)


@register("LpPool")
def lp_pool(
    x: Array, *, kernel_shape: list[int], auto_pad: AutoPad, p: int, ceil_mode: int = 0,
    dilations: Ints = None, pads: Ints = None, strides: Ints = None,
) -> Array:  # fmt: skip
    geometry = _overhang_as_padding(
        x, kernel_shape, _pooling(x, kernel_shape, auto_pad, ceil_mode, pads, strides, dilations)
    )
    means = sliding.average_pool(np.abs(wide(x)) ** p, kernel_shape, count_include_pad=True, **geometry)
    return ((means * math.prod(kernel_shape)) ** (1 / p)).astype(x.dtype)


@register("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return np.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@register("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return np.max(x, tuple(range(2, x.ndim)), keepdims=True)


@register("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int) -> Array:
    return np.linalg.vector_norm(wide(x), axis=tuple(range(2, x.ndim)), keepdims=True, ord=p).astype(x.dtype)


@register("MaxUnpool")
def max_unpool(
    x: Array, indices: Array, shape: Array = None, *, kernel_shape: list[int], pads: Ints = None, strides: Ints = None
) -> Array:
    geometry = _geometry(x.shape[2:], kernel_shape, "NOTSET", pads, strides, None)
    axes = zip(x.shape[2:], kernel_shape, geometry["strides"], geometry["pads"], strict=True)
    sizes = [(size - 1) * stride + width - sum(pair) for size, width, stride, pair in axes]
    result = creation.zeros([*x.shape[:2], *sizes] if shape is None else numbers(shape), x.dtype)
    result.reshape(-1)[indices] = x
    return result


@register("Col2Im")
def columns_to_image(
    x: Array, image_shape: Array, block_shape: Array, *, dilations: Ints = None, pads: Ints = None, strides: Ints = None
) -> Array:
    sizes, window = numbers(image_shape), fixed(block_shape)
    geometry, rank = _geometry(sizes, window, "NOTSET", pads, strides, dilations), len(window)
    padded = [size + sum(pair) for size, pair in zip(sizes, geometry["pads"], strict=True)]
    gaps, steps = geometry["dilations"], geometry["strides"]
    counts = [(padded[axis] - (window[axis] - 1) * gaps[axis] - 1) // steps[axis] + 1 for axis in range(rank)]
    planes = (x.shape[0], x.shape[1] // math.prod(window))
    columns = wide(x).reshape(*planes, *window, *counts)
    grid, image = positions([*window, *counts]), creation.zeros([*planes, *padded], columns.dtype)
    places = [grid[axis] * gaps[axis] + grid[rank + axis] * steps[axis] for axis in range(rank)]
    key: Any = (..., *places)
    np.add.at(image, key, columns)
    inner = [slice(pair[0], pair[0] + size) for size, pair in zip(sizes, geometry["pads"], strict=True)]
    return image[(..., *inner)].astype(x.dtype)
