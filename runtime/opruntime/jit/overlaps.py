"""Arrays that share memory."""

from collections.abc import Sequence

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


def copy_with_strides(array: Array) -> Array:
    device, (low, high) = device_of(array), bounds(array)
    memory = device.allocate(max(high - low, 1))
    start = device.address(memory) + (device.address(array) - low if array.size else 0)
    twin = device.view(memory, start, array.dtype, array.shape, array.strides)
    twin[...] = array
    return twin
