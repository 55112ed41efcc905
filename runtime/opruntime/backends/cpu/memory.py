"""Host memory as NumPy arrays."""

from typing import Any

import numpy as np

from opruntime._cpu import address

ALIGNMENT = 64


def allocate(size: int) -> np.ndarray:
    block = np.empty(size + ALIGNMENT, np.uint8)
    start = -address(block) % ALIGNMENT
    return block[start : start + size]


class _Borrowed:
    """Becomes the `base` of a view, and so keeps the memory's owner alive."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, owner: Any, interface: dict[str, Any]) -> None:
        self.owner = owner
        self.__array_interface__ = interface


def view(owner: Any, start: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, dtype)  # an empty buffer may have no address
    # The interface cannot spell every dtype, so it is given only the size.
    interface = {"version": 3, "data": (start, False), "typestr": f"|V{dtype.itemsize}"}
    return np.asarray(_Borrowed(owner, {**interface, "shape": shape, "strides": strides})).view(dtype)
