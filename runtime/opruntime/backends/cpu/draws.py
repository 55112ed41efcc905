"""Arguments for the kernels of pyx/kernels/draws.cpp, and where NumPy's generators keep their state."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.random import _generator

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu.library import kernel
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Size, product

_WORD = 8  # bytes
_NUMPY = ctypes.CDLL(_generator.__file__)  # it exports the functions of numpy/random/distributions.h


def state_words(bit_generator: type) -> range:
    """The words of its instances that the base class lacks, from an even one so that 128-bit fields stay aligned."""
    return range(np.random.BitGenerator.__basicsize__ // (2 * _WORD) * 2, bit_generator.__basicsize__ // _WORD)


@cache
def spare_normal_words() -> range:
    """Those of a `RandomState`. They follow its one pointer into itself."""
    (link,) = _links(np.random.RandomState(np.random.SFC64(0)), range(np.random.RandomState.__basicsize__ // _WORD))
    return range(link + 1, link + 3)


def _links(item: Any, words: range) -> dict[int, int]:
    """Those of these words of the object that point to others, with the others. Both count from the first."""
    start = id(item) + words.start * _WORD
    contents = (ctypes.c_uint64 * len(words)).from_address(start)
    return {at: (word - start) // _WORD for at, word in enumerate(contents) if 0 <= word - start < len(words) * _WORD}


@cache
def _interface(bit_generator: type) -> list[int]:
    """The `bits` and the links of a `Draw`."""
    example, words = bit_generator(0), state_words(bit_generator)
    state, *functions = (ctypes.c_int64 * 5).from_address(example.ctypes.bit_generator.value)
    links = list(_links(example, words).items())
    first, second = links + [(0, 0)] * (2 - len(links))
    return [words.index((state - id(example)) // _WORD), *functions, len(links), *first, *second]


def draw_kernel(spec: KernelSpec) -> KernelMod:
    (state, out, *spare), (sampler, _), module = spec.outputs, spec.attributes, KernelMod()
    count, extra = product(out.shape), spare[0] if spare else out
    if sampler.kernel == "subset":
        extra = module.workspace(out.dtype, 4 * count)
    elif sampler.kernel == "weighted":
        extra = module.workspace(spec.inputs[0].dtype, spec.inputs[0].shape[0])
    function = ctypes.c_void_p.from_buffer(_NUMPY[sampler.function]).value or 0 if sampler.function else 0
    words: list[Size | Ref] = [state, *_interface(sampler.bit_generator), function, int(sampler.option)]
    words += [out, count, extra]
    for parameter in spec.inputs:
        words += [parameter, int(bool(parameter.shape))]
    module.launches.append(Launch(kernel(f"draw_{sampler.kernel}"), words))
    return module


BUILDERS = {"draw": draw_kernel}
