"""Stable argsort and binary search. The kernels are in sorting.cuh."""

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.kernel import Kernel, blocks_for, define_kernel
from opruntime.backends.cuda.stream import CudaStream, Operation, per_element
from opruntime.ir.kernel import KernelSpec
from opruntime.ir.symbolic import is_nonnegative, product

_FIRST_RUN = 64  # elements that are put in order by counting, before any merge


class _Sort(Operation):
    kernel: Kernel

    def __init__(self, element: str) -> None:
        self.kernel = define_kernel("argsort", "sorting.cuh", 7, f"sort_runs<{element}>(words.as<SortPass>());")

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        rows, length, keys, out, spare, *key_buffers = words
        merges = (max(length - 1, 0) // _FIRST_RUN).bit_length()
        source = (keys, 0)
        for done in range(merges + 1):
            left = merges - done
            target = (key_buffers[left % 2] if left else 0, spare if left % 2 else out)
            stream.run(self.kernel, blocks_for(rows * length), [rows, length, _FIRST_RUN << done, *source, *target])
            source = target


def argsort(spec: KernelSpec) -> KernelMod:
    (x,), (out,) = spec.inputs, spec.outputs
    rows, length = product(x.shape[:-1]), x.shape[-1]
    mod = KernelMod(work=rows * length)
    is_one_run = is_nonnegative(_FIRST_RUN - length)
    spares = [0 if is_one_run else mod.workspace(ref.dtype, rows * length) for ref in (out, x, x)]
    mod.launches.append(Launch(_Sort(c_type(x.dtype)), [rows, length, x, out, *spares]))
    return mod


def searchsorted(spec: KernelSpec) -> KernelMod:
    (haystack, x), (out,), (right,) = spec.inputs, spec.outputs, spec.attributes
    words = [product(x.shape), haystack.shape[0], haystack, x, out, int(right)]
    return KernelMod(product(x.shape), per_element("sorting.cuh", "search_sorted", c_type(x.dtype), "Search", words))
