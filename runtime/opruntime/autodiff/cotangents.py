"""Adding up the terms of one value's cotangent, so that partial ones accumulate in place."""

from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, Size, hint
from opruntime.primitives.elementwise import add, cast
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import SLICE, Patch, Sprinkle, empty, follow, full, update

_FLOAT32 = np.dtype(np.float32)


class Cotangent:
    """Terms in half precision are added up in float32, and the sum is rounded once."""

    __slots__ = ("dense", "dtype", "patches", "shape", "sprinkles")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], dense: Value | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.dense = dense
        self.patches: list[Patch] = []
        self.sprinkles: list[Sprinkle] = []

    def _widened(self, term: Value) -> Value:
        return cast(term, _FLOAT32) if self.dtype.itemsize == 2 else term

    def add(self, term: Value | Patch | Sprinkle | list[Patch]) -> None:
        if isinstance(term, Value):
            self.dense = term if self.dense is None else add(self._widened(self.dense), self._widened(term))
        elif isinstance(term, Sprinkle):
            self.sprinkles.append(term)
        else:
            self.patches += term if isinstance(term, list) else [term]

    def total(self) -> Value:
        total = self.dense and self._widened(self.dense)
        patches = [Patch(path, self._widened(value)) for path, value in self.patches]
        dtype = _FLOAT32 if self.dtype.itemsize == 2 else self.dtype
        if total is None and _tile(patches, self.shape):
            total = empty(self.shape, dtype)
            for path, value in patches:
                total = update(total, path, value)
        else:
            for path, value in patches:
                if total is None:
                    total = update(full(self.shape, 0, dtype), path, value)
                else:
                    total = update(total, path, add(follow(total, path), value))
        if total is None:
            total = full(self.shape, 0, dtype)
        for indices, value, path in self.sprinkles:
            total = update(total, path, scatter(follow(total, path), indices, self._widened(value), "add"))
        return cast(total, self.dtype)


def _tile(patches: list[Patch], shape: Shape) -> bool:
    """Whether the patches are slabs along one axis that cover every element once."""
    slabs = [path[0][1] for path, _ in patches if len(path) == 1 and path[0][0] is SLICE]
    if not slabs or len(slabs) < len(patches) or any(step != 1 for _, steps, _ in slabs for step in steps):
        return False
    cut = {axis for _, _, sizes in slabs for axis, size in enumerate(sizes) if size != shape[axis]}
    if len(cut) != 1:
        return False
    (axis,) = cut
    end: Size = 0
    for starts, _, sizes in sorted(slabs, key=lambda slab: hint(slab[0][axis])):
        if starts[axis] != end:
            return False
        end = end + sizes[axis]
    return end == shape[axis]
