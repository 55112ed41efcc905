"""Arguments for the kernels of pyx/kernels/journal.cpp."""

import ctypes
from collections.abc import Callable
from functools import partial

from opruntime.backends.base import KernelMod
from opruntime.backends.cpu._binding import address
from opruntime.backends.cpu.indexing import merged_axes
from opruntime.backends.cpu.library import LIBRARY, single_launch
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product


def _region(ref: Ref, first_axis: int = 0) -> list[Size | Ref]:
    axes = merged_axes(ref, [axis for axis in ref.layout.axis_order() if axis >= first_axis])
    return [ref, len(axes), *[number for axis in axes for number in axis]]


def save_kernel(spec: KernelSpec) -> KernelMod:
    (whole, part, *indices), (journal,) = spec.inputs, spec.outputs
    itemsize = whole.dtype.itemsize
    words: list[Size | Ref] = [journal, itemsize, *_region(whole), *_region(part, len(indices))]
    words += [product(indices[0].shape) if indices else 1, len(indices)]
    for index, stride in zip(indices, part.strides, strict=False):
        words += [index, stride * itemsize]
    return single_launch("journal_save", words, 1)


def forget_kernel(spec: KernelSpec) -> KernelMod:
    return single_launch("journal_forget", [len(spec.outputs), *spec.outputs], 1)


def undoer(journal: Ref) -> Callable[[], object]:
    """Calling it runs no Python, so a second Ctrl-C cannot come between."""
    return partial(LIBRARY.journal_undo, ctypes.c_void_p(address(journal.buffer.contents)))
