"""What the back ends know of an op that a user defined.

Its `KernelSpec` is called "custom". The attributes are its `CustomKernels`, the types of its outputs, and its
workspace in bytes. All inputs and outputs are row-major.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class ArraySpec:
    """What a user's shape, workspace and launch functions see of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class CudaSource:
    code: str
    entry: str


@dataclass(frozen=True, eq=False)
class CustomKernels:
    name: str
    c_address: int | None
    c_owner: Any  # dropping this might free the code at `c_address`
    cuda: Any  # a CudaSource, a cupy.RawKernel or None
    launch: Callable[..., Any] | None
    has_workspace: bool
    zeroed: bool

    is_sealed = True  # a trace does not look into it
