"""Adding up the terms of one value's cotangent, so that partial ones accumulate in place."""

from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, Size, hint
from opruntime.primitives.elementwise import add
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import SLICE, Patch, Sprinkle, empty, follow, full, update


class Cotangent:
    __slots__ = ("dense", "dtype", "patches", "shape", "sprinkles")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], dense: Value | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.dense = dense
        self.patches: list[Patch] = []
        self.sprinkles: list[Sprinkle] = []

    def add(self, term: Value | Patch | Sprinkle | list[Patch]) -> None:
        if isinstance(term, Value):
            self.dense = term if self.dense is None else add(self.dense, term)
        elif isinstance(term, Sprinkle):
            self.sprinkles.append(term)
        else:
            self.patches += term if isinstance(term, list) else [term]

    def total(self) -> Value:
        total, patches = self.dense, self.patches
        if total is None and _tile(patches, self.shape):
            total = empty(self.shape, self.dtype)
            for path, value in patches:
                total = update(total, path, value)
        else:
            for path, value in patches:
                if total is None:
                    total = update(full(self.shape, 0, self.dtype), path, value)
                else:
                    total = update(total, path, add(follow(total, path), value))
        if total is None:
            total = full(self.shape, 0, self.dtype)
        for indices, value in self.sprinkles:
            total = scatter(total, indices, value, "add")
        return total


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
