"""The devices that graphs run on. A back end is imported when it is first asked for."""

import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from opruntime.backends.base import Device


def get_device(name: str) -> Device:
    """The device called "cpu", "cuda" (the current GPU) or "cuda:N"."""
    if name == "cpu":
        return _cpu()
    match = re.fullmatch(r"cuda(?::([0-9]+))?", name) if isinstance(name, str) else None
    if match is None:
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {name!r}')
    from opruntime.backends.cuda import open_device

    return open_device(None if match[1] is None else int(match[1]))


@cache
def _cpu() -> Device:
    from opruntime.backends.cpu import CpuDevice

    return CpuDevice()


def is_cuda_array(item: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and issubclass(type(item), cupy.ndarray)


def device_of(array: Any) -> Device:
    return get_device(f"cuda:{array.device.id}") if is_cuda_array(array) else _cpu()


def may_share_memory(a: Any, b: Any) -> bool:
    """By addresses. CuPy's own function misses two imports of the same memory."""
    if device_of(a) is not device_of(b) or not (a.size and b.size):
        return False
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return a_low < b_high and b_low < a_high


def bounds(array: Any) -> tuple[int, int]:
    """The address of its first byte, and of the one after its last."""
    low = high = device_of(array).address(array)
    if array.size == 0:
        return 0, 0
    if array.flags.c_contiguous:
        return low, low + array.nbytes
    for size, stride in zip(array.shape, array.strides, strict=True):
        low, high = low + min((size - 1) * stride, 0), high + max((size - 1) * stride, 0)
    return low, high + array.itemsize


def copy_with_strides(array: Any, strides: tuple[int, ...] | None = None) -> Any:
    """By default with the array's own. They count bytes, and may be negative or make elements overlap."""
    device, strides = device_of(array), array.strides if strides is None else strides
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, strides, strict=True) if array.size]
    memory = device.allocate(sum(map(abs, reaches)) + array.itemsize)
    start = device.address(memory) - sum(reach for reach in reaches if reach < 0)
    copy = device.view(memory, start, array.dtype, array.shape, strides)
    copy[...] = array
    return copy


def clusters(arrays: Sequence[Any]) -> list[list[int]]:
    """The positions of the arrays, in groups that chains of overlaps join."""
    groups: list[list[int]] = []
    end = 0
    for (low, high), position in sorted((bounds(array), position) for position, array in enumerate(arrays)):
        if low >= end:
            groups.append([])
        groups[-1].append(position)
        end = max(end, high)
    return groups
