"""Gather and scatter. The kernels are in indexing.cuh."""

from collections.abc import Sequence

import numpy as np

from opruntime.backends.axes import merged_layout
from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.expressions import COMBINERS, c_type
from opruntime.backends.cuda.stream import per_element
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, minimum, product


class _Selection:
    """The words of `Selection` in indexing.cuh."""

    def __init__(self, strided: Ref, indices: Sequence[Ref], dense: Ref, guarded: bool) -> None:
        indexed = len(indices)
        axes = merged_layout(strided.shape[indexed:], strided.strides[indexed:])
        # A check that failed in another graph leaves the index 0, which an empty array does not have either.
        has_places = minimum(product(strided.shape[:indexed]), 1)
        self.count = product(indices[0].shape) * has_places if indices else 1
        self.claims: Ref | Size = 0
        self._head: list[Size | Ref] = [self.count, product(strided.shape[indexed:]), strided, dense]
        self._tail = [word for pair in zip(indices, strided.strides, strict=False) for word in pair] or [0, 0]
        self._tail += [word for axis in axes for word in axis] or [0]
        self._type = f"Selection<{indexed}, {len(axes)}>"
        self._guarded = guarded

    def launch(self, function: str, types: str = "", *, counts: Sequence[int] = (0, 1)) -> Launch:
        """By default with a thread for each element of each selected slice."""
        words = [*self._head, self.claims, *self._tail]
        return per_element("indexing.cuh", function, types, self._type, words, counts=counts, guarded=self._guarded)


def gather(spec: KernelSpec) -> KernelMod:
    (x, *indices), (out,) = spec.inputs, spec.outputs
    return KernelMod(product(out.shape), _Selection(x, indices, out, spec.after_check).launch("gather", _bits_type(x)))


def scatter(spec: KernelSpec) -> KernelMod:
    (values, *indices), (x,), (combine,) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(work=product(values.shape))
    selection = _Selection(x, indices, values, spec.after_check)
    if combine is not None:
        mod.launches.append(selection.launch("scatter_combining", f"{COMBINERS[combine]}, {c_type(x.dtype)}"))
        return mod
    if selection.count != 1:
        # Threads run in no order, so the last position that names each place is found first.
        selection.claims = mod.workspace(np.dtype(np.uint64), 2 * selection.count, zeroed=True)
        mod.launches.append(selection.launch("claim_places", counts=(0,)))
    mod.launches.append(selection.launch("scatter_last", _bits_type(x)))
    return mod


def _bits_type(ref: Ref) -> str:
    """Dtypes of one size share the kernels that only move elements."""
    c_type(ref.dtype)  # refuses complex
    return f"u{8 * ref.dtype.itemsize}"
