"""Library calls of `numpy.linalg` as launches of NumPy's own inner loops, which spares the return to Python."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import _umath_linalg

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu._ufunc_loops import inner_loop
from opruntime.backends.cpu.library import kernel
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product

_DOUBLE = np.dtype(np.float64)


class Routine(NamedTuple):
    ufunc: str
    ranks: tuple[int, ...]  # of one item of each input and output
    failure: str = ""


ROUTINES = {
    "solve": [Routine("solve1", (2, 1, 1), "Singular matrix"), Routine("solve", (2, 2, 2), "Singular matrix")],
    "inv": [Routine("inv", (2, 2), "Singular matrix")],
    "cholesky": [Routine("cholesky_lo", (2, 2), "Matrix is not positive definite")],
    "det": [Routine("det", (2, 0))],
    "slogdet": [Routine("slogdet", (2, 0, 0))],
}


def routine_for(name: str, refs: Sequence[Ref]) -> Routine | None:
    """One that suits these inputs and outputs, whatever their symbolic sizes turn out to be."""
    if any(ref.dtype not in (np.float32, _DOUBLE) for ref in refs):
        return None
    *stack, _, rows = refs[0].shape
    for routine in ROUTINES[name] if len(stack) <= 1 else ():
        columns = refs[1].shape[-1] if routine.ufunc == "solve" else rows
        items = [(rows, rows), *[(rows, columns)[:rank] for rank in routine.ranks[1:]]]
        is_ambiguous = routine.ufunc == "solve1" and stack  # NumPy takes a stack of vectors for one matrix
        if not is_ambiguous and [ref.shape for ref in refs] == [(*stack, *item) for item in items]:
            return routine
    return None


def linalg_kernel(spec: KernelSpec) -> KernelMod:
    (routine, fault_code), refs = spec.attributes, spec.inputs + spec.outputs
    operands: list[Size | Ref] = []
    elements: Size = 0
    for ref, rank in zip(refs, routine.ranks, strict=True):
        lead = len(ref.shape) - rank
        shape, strides = (*ref.shape[lead:], 1, 1)[:2], (*ref.strides[lead:], 0, 0)[:2]
        operands += [ref, int(ref.dtype != _DOUBLE), rank, *shape, ref.strides[0] if lead else 0, *strides]
        elements += product(shape)
    module = KernelMod(product(spec.outputs[0].shape))
    loop = inner_loop(getattr(_umath_linalg, routine.ufunc), (_DOUBLE,) * len(refs))
    counts = [fault_code, product(refs[0].shape[:-2]), len(spec.inputs), len(refs)]
    words = [*loop, *counts, module.workspace(_DOUBLE, elements), *operands]
    module.launches.append(Launch(kernel("call_linalg"), words))
    return module


BUILDERS = {"linalg": linalg_kernel}
