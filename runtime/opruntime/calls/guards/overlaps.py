"""Arrays that share memory. If the step writes one, they are traced as views of one flat input."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from opruntime.backends import bounds, device_of
from opruntime.backends.base import Array


def clusters(arrays: Sequence[Array]) -> list[list[int]]:
    """The positions of the arrays, in groups that chains of overlaps join."""
    groups: list[list[int]] = []
    end = 0
    for (low, high), position in sorted((bounds(array), position) for position, array in enumerate(arrays)):
        if low >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, high)
    return groups


def cover(*arrays: Array) -> Array:
    """One 1-d array over all the memory of arrays of one dtype. Raises LookupError unless they overlap."""
    lows, highs = zip(*map(bounds, arrays), strict=True)
    low, itemsize = min(lows), arrays[0].itemsize
    if len(clusters(arrays)) > 1 or any((start - low) % itemsize for start in lows):
        raise LookupError("the arrays no longer overlap element for element")
    count = (max(highs) - low) // itemsize
    return device_of(arrays[0]).view(arrays, low, arrays[0].dtype, (count,), (itemsize,))


def offset_in(flat: Array, array: Array) -> int:
    device = device_of(flat)
    return (device.address(array) - device.address(flat)) // flat.itemsize


def copy_with_strides(array: Array) -> Array:
    device, (low, high) = device_of(array), bounds(array)
    memory = device.allocate(max(high - low, 1))
    start = device.address(memory) + (device.address(array) - low if array.size else 0)
    twin = device.view(memory, start, array.dtype, array.shape, array.strides)
    twin[...] = array
    return twin


def region_of(array: Array, regions: Iterable[Array]) -> Any:
    """The flat array among `regions` that `array` is a view of, or None."""
    for flat in regions:
        (low, high), (start, end) = bounds(flat), bounds(array)
        if low <= start < end <= high and flat.dtype == array.dtype and (start - low) % flat.itemsize == 0:
            return flat
    return None


class Setting(NamedTuple):
    """What an attempt at a trace must know from its start, and only an earlier attempt can find out."""

    device: Any = None
    regions: tuple[Array, ...] = ()


class TraceAgain(BaseException):
    """No handler in the user's step should catch this."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
