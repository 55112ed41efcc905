"""A user's CUDA kernel as a launch, which is captured with the rest."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.kernel import BLOCK, ceil_divide
from opruntime.backends.cuda.stream import CudaStream, Operation
from opruntime.backends.custom import custom_kernel_mod
from opruntime.errors import DeviceError, Line, at_line
from opruntime.ir.custom import ArraySpec, CudaSource, CustomKernels
from opruntime.ir.kernel import KernelSpec, Ref

Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[Any, ...], int]  # grid, block, arguments, shared bytes


class _CustomLaunch(Operation):
    """Its words are the address of each array, and then their sizes."""

    def __init__(self, kernels: CustomKernels, arrays: Sequence[Ref], first_output: int, line: Line | None) -> None:
        self._kernels, self._first_output, self._line = kernels, first_output, line
        self._forms = [(len(array.shape), array.dtype) for array in arrays]
        self._function = _compiled(kernels)
        self._geometry = lru_cache(maxsize=64)(self._ask_geometry)

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        grid, block, arguments, shared = self._geometry(tuple(words[len(self._forms) :]))
        if 0 not in grid + block:  # CuPy would take a 0 for a 1
            given = tuple([np.uint64(words[item]) if type(item) is _Address else item for item in arguments])
            driver.launch_raw_kernel(self._function, grid, block, given, shared, stream.current)

    def _ask_geometry(self, sizes: tuple[int, ...]) -> Geometry:
        remaining = iter(sizes)
        specs = [ArraySpec(tuple([next(remaining) for _ in range(rank)]), dtype) for rank, dtype in self._forms]
        addresses = {spec: _Address(index) for index, spec in enumerate(specs)}
        if self._kernels.launch is None:
            count = specs[self._first_output].size
            return (ceil_divide(count, BLOCK),), (BLOCK,), (*addresses.values(), np.int64(count)), 0
        try:
            grid, block, arguments, *shared = self._kernels.launch(*specs)
            arguments = [addresses[item] if type(item) is ArraySpec else item for item in arguments]
            if not all(isinstance(item, int | float | np.generic) for item in arguments):
                raise TypeError("each kernel argument must be one of the given arrays, or a number")
            return _dimensions(grid), _dimensions(block), tuple(arguments), operator.index(*shared or [0])
        except Exception as error:
            name = getattr(self._kernels.launch, "__name__", "")
            problem = f"{self._kernels.name}: the launch function {name} gave no (grid, block, arguments): {error!r}"
            raise ValueError(at_line(problem, self._line)) from error


class _Address(int):
    """The place of an array's address among the words."""


def _dimensions(sizes: Any) -> tuple[int, ...]:
    dimensions = tuple(map(operator.index, sizes if np.iterable(sizes) else [sizes]))
    if not 1 <= len(dimensions) <= 3 or min(dimensions) < 0:
        raise ValueError(f"a grid or block has one to three sizes, not {sizes}")
    return dimensions


def _compiled(kernels: CustomKernels) -> Any:
    """A `RawKernel`, loaded now since a capture must not."""
    kernel = kernels.cuda
    if isinstance(kernel, CudaSource):
        kernel = driver.xp.RawKernel(kernel.code, kernel.entry)
    try:
        kernel.compile()
    except Exception as error:
        raise DeviceError(f"{kernels.name}: its CUDA kernel does not compile: {error}") from error
    return kernel


def custom(spec: KernelSpec) -> KernelMod:
    kernels = spec.attributes[0]
    mod, arrays, sizes = custom_kernel_mod(spec)
    mod.launches.append(Launch(_CustomLaunch(kernels, arrays, len(spec.inputs), spec.line), [*arrays, *sizes]))
    return mod
