"""Resize and GridSample: weighted sums of the elements around computed coordinates."""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from opruntime.nn.resampling import blended, cubic_kernel, laid_along, linear_kernel, picked, taps_around, taps_inside
from opruntime.onnx.adapters.common import Array, axes_in, positions, saturated
from opruntime.onnx.limits import check_count
from opruntime.onnx.registry import register
from opruntime.onnx.sizes import known, number, numbers
from opruntime.ops.arrangement import creation
from opruntime.tracing.tensor import as_tensor

Transformation = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn",
    "align_corners", "asymmetric", "tf_crop_and_resize",
]  # fmt: skip

_NEAR_TIE = 1e-6  # what the rounding of a scale leaves of a tie
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - (0.5 + _NEAR_TIE)),
    "round_prefer_ceil": lambda x: np.floor(x + (0.5 + _NEAR_TIE)),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _taps(centres: Array, kernel: Any, reach: int, shrink: Any = 1) -> list[tuple[Array, Array]]:
    check_count("taps in a filter", 2 * reach)
    return taps_around(centres, kernel, reach, shrink)


def _float(item: Any) -> Array:
    return as_tensor(item).astype(np.float64)


def _working_dtype(x: Array) -> Any:
    return np.promote_types(x.dtype, np.float32)


class _Axis(NamedTuple):
    """The scale is `stretched / original`, kept apart so that a whole coordinate comes out exact."""

    size: Any
    count: Any
    stretched: Array
    original: Array
    precision: Any = np.float64

    def unscaled(self, places: Array) -> Array:
        return _float((places * self.original / self.stretched).astype(self.precision))

    def coordinates(self, transformation: str, start: Any, end: Any) -> Array:
        """Where each element of the result lies in the input."""
        places = creation.arange(self.count, dtype=np.float64)
        if transformation == "align_corners":
            return places * (self.size - 1) / np.maximum(_float(self.count - 1), 1)
        if transformation == "tf_crop_and_resize":
            fraction = places / (self.count - 1) if self.count > 1 else places + 0.5
            return (start + fraction * (end - start)) * (self.size - 1)
        if transformation == "asymmetric":
            return self.unscaled(places)
        centres = self.unscaled(places + 0.5)
        if transformation == "half_pixel_symmetric":
            return centres - 0.5 + (self.size - self.count * self.original / self.stretched) / 2
        if transformation == "pytorch_half_pixel" and self.count == 1:
            return places
        return centres if transformation == "tf_half_pixel_for_nn" else centres - 0.5


def _scaled_axes(old: list[Any], scales: Array, mode: str) -> list[_Axis | None]:
    """None for an axis that is known to stay as it is.

    A scale of 1.1 is stored a little too large. Only a division in float32 then takes element 11 from element 10.
    """
    precision = np.float32 if mode == "nearest" else np.float64
    counts = numbers(np.floor(as_tensor(old).astype(np.float32) * scales).astype(np.int64))
    found = zip(old, counts, scales, known(scales), strict=True)
    return [None if s == 1 else _Axis(size, count, _float(scale), 1.0, precision) for size, count, scale, s in found]


def _sized_axes(old: list[Any], sizes: Array, policy: str) -> list[_Axis | None]:
    if policy == "stretch":
        found = zip(old, numbers(sizes), known(sizes), strict=True)
        return [
            None if value == size else _Axis(size, count, _float(count), _float(size)) for size, count, value in found
        ]
    ratios = sizes / _float(old)
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    counts = numbers(np.floor(_float(old) * scale + 0.5).astype(np.int64))
    return [_Axis(size, count, scale, 1.0) for size, count in zip(old, counts, strict=True)]


@register("Resize", since=11)
def resize(
    x: Array, roi: Array = None, scales: Array = None, sizes: Array = None, *,
    mode: Literal["nearest", "linear", "cubic"], coordinate_transformation_mode: Transformation,
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0.0, antialias: int = 0,
    axes: list[int] | None = None,
) -> Array:  # fmt: skip
    axes, crops = axes_in(axes, x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    old = [x.shape[axis] for axis in axes]
    if sizes is not None and sizes.size:
        plans = _sized_axes(old, sizes, keep_aspect_ratio_policy)
    elif scales is not None and scales.size:
        plans = _scaled_axes(old, scales, mode)
    else:
        raise ValueError("Resize needs scales or sizes")
    kernel, radius = (linear_kernel, 1) if mode == "linear" else (partial(cubic_kernel, a=cubic_coeff_a), 2)
    y, masks = x if mode == "nearest" else x.astype(_working_dtype(x)), []
    for index, (axis, plan) in enumerate(zip(axes, plans, strict=True)):
        if plan is None and not crops:
            continue
        plan = plan or _Axis(old[index], old[index], 1.0, 1.0)
        bounds = _float(roi)[index :: len(axes)] if crops and roi is not None and roi.size else (0.0, 1.0)
        centres = plan.coordinates(coordinate_transformation_mode, *bounds)
        if crops:
            masks.append(laid_along((centres < 0) | (centres > plan.size - 1), axis, x.ndim))
        if mode == "nearest":
            y = picked(y, _ROUNDINGS[nearest_mode](centres), axis)
            continue
        shrink = np.minimum(_float(plan.stretched / plan.original), 1) if antialias else 1
        taps = _taps(
            centres, kernel, number(np.ceil(radius / shrink).astype(np.int64)) if antialias else radius, shrink
        )
        y = blended(y, taps_inside(taps, plan.size) if exclude_outside else taps, axis)
    y = np.where(reduce(np.logical_or, masks), extrapolation_value, y) if masks else y
    return y if y.dtype == x.dtype else saturated(y, x.dtype)


@register("Resize", since=10)
@register("Upsample")
def upsample(x: Array, scales: Any, *, mode: Literal["nearest", "linear"]) -> Array:
    """ONNX does not say how these round. Its runtime rounds up along an axis that shrinks, and down along the rest."""
    factors = as_tensor(scales).astype(np.float32)
    scaled = partial(resize, mode=mode, coordinate_transformation_mode="asymmetric")
    if mode == "nearest":
        x, factors = scaled(x, None, np.minimum(factors, 1), nearest_mode="ceil"), np.maximum(factors, 1)
    return scaled(x, None, factors, nearest_mode="floor")


def _within(places: Array, size: Any, padding: str, align_corners: int) -> Array:
    """Coordinates brought inside the input, by mirroring them if `padding` says so."""
    if padding == "reflection":
        low, span = (0.0, np.maximum(as_tensor(size - 1), 1).astype(places.dtype)) if align_corners else (-0.5, size)
        places = low + span - np.abs(np.remainder(places - low, 2 * span) - span)
    return np.clip(places, 0, size - 1)


@register("GridSample")
def grid_sample(
    x: Array, grid: Array, *, align_corners: int, padding_mode: Literal["zeros", "border", "reflection"],
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
) -> Array:  # fmt: skip
    choices = []
    for axis, size in enumerate(x.shape[2:]):
        unit = grid[..., -1 - axis].astype(_working_dtype(grid)) + 1
        centres = unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2
        if mode == "nearest":
            taps = [(np.rint(centres), np.ones_like(centres))]
        else:
            taps = _taps(centres, linear_kernel, 1) if mode.endswith("linear") else _taps(centres, cubic_kernel, 2)
        choices.append(taps)
    images, pixels = positions(grid.shape[:-1])[0], np.moveaxis(x, 1, -1)
    within = partial(_within, padding=padding_mode, align_corners=align_corners)
    terms = []
    for corner in itertools.product(*choices):
        places = [(place, size) for (place, _), size in zip(corner, x.shape[2:], strict=True)]
        found = pixels[(images, *[within(np.nan_to_num(place), size).astype(np.int64) for place, size in places])]
        weight = reduce(np.multiply, [weight for _, weight in corner])[..., None]
        if padding_mode == "zeros":  # a zero weight alone would let an infinity or a NaN at the edge through
            is_inside = reduce(np.logical_and, [(place >= 0) & (place < size) for place, size in places])[..., None]
            found, weight = np.where(is_inside, found, 0), np.where(is_inside, weight, 0)
        terms.append(found * weight)
    return np.moveaxis(reduce(np.add, terms), -1, 1).astype(x.dtype)
