"""Resizing, as weighted sums of the elements around computed coordinates. ONNX's Resize is made of the same parts."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from opruntime.nn.arguments import Array, float_dtype, layer
from opruntime.ops.arrangement.creation import arange
from opruntime.ops.operands import widened
from opruntime.ops.shape_arguments import listed
from opruntime.primitives.dispatch import shape_error, shown
from opruntime.tracing.tensor import Tensor, as_tensor, read

Taps = list[tuple[Array, Array]]  # for each term of the sums, where it is taken from and what it weighs

_NAME = "interpolate"
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)


def linear_kernel(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def cubic_kernel(distance: Array, a: float = -0.75) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _lanczos_kernel(distance: Array) -> Array:
    angle = np.maximum(distance, 1e-9) * math.pi
    return np.where(distance < 3, 3 * np.sin(angle) * np.sin(angle / 3) / (angle * angle), 0)


def taps_around(centres: Array, kernel: Callable[[Array], Array], reach: int, shrink: Any = 1) -> Taps:
    """The positions within `reach` of each centre, with their weights."""
    places = [np.floor(centres) + offset for offset in range(1 - reach, reach + 1)]
    return [(place, kernel(np.abs(place - centres) * shrink)) for place in places]


def taps_inside(taps: Taps, size: Any) -> Taps:
    return [(place, weight * ((place >= 0) & (place < size))) for place, weight in taps]


def laid_along(line: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis of an array of that rank."""
    return line.reshape(line.size, *[1] * (rank - 1 - axis))


def picked(x: Array, places: Array, axis: int) -> Array:
    """A place beyond an end gives the element at that end."""
    return np.take(x, np.clip(places, 0, x.shape[axis] - 1).astype(np.int64), axis)


def blended(x: Array, taps: Taps, axis: int) -> Array:
    """The weights are scaled so that they sum to 1."""
    total = reduce(np.add, [weight for _, weight in taps])
    terms = [picked(x, at, axis) * laid_along((weight / total).astype(x.dtype), axis, x.ndim) for at, weight in taps]
    return reduce(np.add, terms)


@layer
def interpolate(
    input: Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """Resizes the one to three axes that follow the batch and the channels, to `size` or by `scale_factor`."""
    x = as_tensor(input)
    _check_mode(x, mode, align_corners, antialias)
    counts, factors = _new_sizes(x, size, scale_factor, recompute_scale_factor)
    dtype = x.dtype if mode.startswith("nearest") else float_dtype(_NAME, x)
    precision = np.float64 if dtype == np.float64 else np.float32
    y = x if mode.startswith("nearest") else x.astype(widened(dtype))
    for axis in reversed(range(2, x.ndim)):
        old, new, factor = x.shape[axis], counts[axis - 2], factors[axis - 2]
        places = arange(new, dtype=np.float64)
        stride = old / new if factor is None else 1 / factor
        if mode.startswith("nearest"):  # PyTorch's rounding decides which neighbour a place on a border gets
            centres = (places + 0.5 * (mode != "nearest")).astype(precision) * as_tensor(stride).astype(precision)
            y = picked(y, np.floor(centres.astype(np.float32)), axis)
        elif mode == "area":
            y = blended(y, _area_taps(places, old, new), axis)
        else:
            stride = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else stride
            if mode == "bicubic" and not antialias:
                y = blended(y, taps_around(_centres(places, stride, align_corners), cubic_kernel, 2), axis)
            elif (antialias or factor is not None) and new == old:  # PyTorch ignores a factor that changes no size
                continue
            elif antialias:
                y = blended(y, _smoothing_taps(mode, places, stride, old), axis)
            else:
                y = blended(y, taps_around(_centres(places, stride, align_corners), linear_kernel, 1), axis)
    return read(y.astype(dtype))


def _centres(places: Array, stride: Any, align_corners: bool | None) -> Array:
    return places * stride if align_corners else (places + 0.5) * stride - 0.5


def _area_taps(places: Array, old: Any, new: Any) -> Taps:
    """The windows of adaptive average pooling."""
    starts, ends = np.floor(places * old / new), np.ceil((places + 1) * old / new)
    longest = int(-(-old // new) + (old % new != 0))
    return [(np.minimum(starts + tap, ends - 1), (starts + tap < ends) * 1.0) for tap in range(longest)]


def _smoothing_taps(mode: str, places: Array, stride: Any, size: Any) -> Taps:
    """As in Pillow, the kernel widens as the image shrinks."""
    kernels: dict[str, tuple[Callable[[Array], Array], int]] = {
        "bilinear": (linear_kernel, 1),
        "bicubic": (partial(cubic_kernel, a=-0.5), 2),
        "lanczos": (_lanczos_kernel, 3),
    }
    (kernel, radius), width = kernels[mode], max(stride, 1)
    return taps_inside(taps_around(_centres(places, stride, False), kernel, math.ceil(radius * width), 1 / width), size)


def _check_mode(x: Tensor, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _MODES:
        raise shape_error(f"{_NAME}: mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if x.ndim - 2 not in ([_RANKS[mode]] if mode in _RANKS else [1, 2, 3]):
        wanted = f"a batch, channels and {_RANKS.get(mode, '1 to 3')} more axes"
        raise shape_error(f"{_NAME}: mode {mode!r} needs {wanted}, not shape {shown(read(x).shape)}")
    if align_corners is not None and mode not in _RANKS:
        raise shape_error(f"{_NAME}: align_corners has no meaning in mode {mode!r}")
    if antialias and _RANKS.get(mode) != 2:
        raise shape_error(f"{_NAME}: antialias is for the modes bilinear, bicubic and lanczos, not {mode!r}")
    if mode == "lanczos" and (align_corners or not antialias):
        raise shape_error(f"{_NAME}: mode 'lanczos' needs antialias=True, and no align_corners")


def _new_sizes(x: Tensor, size: Any, scale_factor: Any, recompute: bool | None) -> tuple[list[Any], list[Any]]:
    """And for each axis the factor that decides the coordinates, or None if the sizes do."""
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise shape_error(f"{_NAME}: give either size, or scale_factor and perhaps recompute_scale_factor")
    rank, given = x.ndim - 2, scale_factor if size is None else size
    numbers = [*listed(given)] if isinstance(given, list | tuple) or getattr(given, "shape", None) else [given] * rank
    if len(numbers) != rank:
        raise shape_error(f"{_NAME}: an input of shape {shown(read(x).shape)} needs {rank} sizes, not {len(numbers)}")
    counts = numbers
    if size is None:
        numbers = [*map(float, numbers)]
        pairs = zip(x.shape[2:], numbers, strict=True)
        counts = [old * int(factor) if factor.is_integer() else math.floor(old * factor) for old, factor in pairs]
    elif any(isinstance(number, float | np.floating) for number in numbers):
        raise shape_error(f"{_NAME}: size must hold integers, not {given}; a factor is given as scale_factor")
    if any(count < 1 for count in (*counts, *x.shape[2:])):
        raise shape_error(f"{_NAME}: cannot resize {shown(read(x).shape[2:])} to {tuple(map(int, counts))}")
    return counts, [None] * rank if size is not None or recompute else numbers
