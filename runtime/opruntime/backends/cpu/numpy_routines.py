"""Arguments for the kernels of pyx/kernels/numpy_routines.cpp."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu._ufunc_loops import inner_loop, row_routines
from opruntime.backends.cpu.library import single_launch
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product

_KERNELS_ON_ROWS = {
    "sort": "numpy_sort",
    "stable_sort": "numpy_sort",
    "unstable_argsort": "numpy_argsort",
    "argmax": "numpy_find_extreme",
    "argmin": "numpy_find_extreme",
}


def lacks_routine(op: str, dtype: np.dtype[Any]) -> bool:
    """NumPy is moving its sorts to another interface."""
    return op in _KERNELS_ON_ROWS and not row_routines(dtype)[op]


def _on_rows(kernel: str, spec: KernelSpec) -> KernelMod:
    (x,), (out,) = spec.inputs, spec.outputs
    routine = row_routines(x.dtype)[spec.op]
    words: list[Size | Ref] = [routine, x.dtype.itemsize, x, out, product(x.shape[:-1]), x.shape[-1]]
    return single_launch(kernel, words, product(out.shape))


def _ufunc_pair(spec: KernelSpec) -> KernelMod:
    operands, count = spec.inputs + spec.outputs, product(spec.outputs[0].shape)
    loop = inner_loop(getattr(np, spec.op), tuple([operand.dtype for operand in operands]))
    words: list[Size | Ref] = [*loop, count, len(operands)]
    for operand in operands:
        words += [operand, operand.dtype.itemsize if operand.shape else 0]
    return single_launch("numpy_ufunc", words, count)


def _matmul(spec: KernelSpec) -> KernelMod:
    a, b, c = operands = spec.inputs + spec.outputs
    itemsize = c.dtype.itemsize
    words: list[Size | Ref] = [*inner_loop(np.matmul, (c.dtype,) * 3), a, b, c, *a.shape[-2:], b.shape[-1]]
    words += [stride * itemsize for operand in operands for stride in operand.strides[-2:]]
    words.append(len(c.shape) - 2)
    for axis, size in enumerate(c.shape[:-2]):
        words += [size, *[operand.strides[axis] * itemsize for operand in operands]]
    return single_launch("numpy_matmul", words, product(c.shape))


BUILDERS: dict[str, Callable[[KernelSpec], KernelMod]] = {
    **{op: partial(_on_rows, kernel) for op, kernel in _KERNELS_ON_ROWS.items()},
    **dict.fromkeys(("divmod", "frexp", "modf"), _ufunc_pair),
    "numpy_matmul": _matmul,
}
