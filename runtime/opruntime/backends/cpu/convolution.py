"""Arguments for the kernels of pyx/kernels/conv*.cpp and winograd.cpp, and constant weights packed ahead of time."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cpu import memory
from opruntime.backends.cpu._binding import address
from opruntime.backends.cpu.library import LIBRARY, VECTOR_BYTES, kernel, single_launch
from opruntime.backends.cpu.sliding import RANK, Sweep, image_words, sweeps_of
from opruntime.ir.kernel import Home, KernelSpec, Ref
from opruntime.ir.sliding import Slide, named
from opruntime.ir.symbolic import Size, hint, product


def _grouped(weight: Ref, groups: int) -> Ref:
    """The weights as (groups, outputs, inputs, *taps)."""
    outputs = weight.shape[0] // groups
    shape, strides = (groups, outputs, *weight.shape[1:]), (outputs * weight.strides[0], *weight.strides)
    return weight._replace(shape=shape, strides=strides)


def _filter_words(weights: Ref) -> list[Size]:
    """Those of `Filter` in conv_filter.h, after its address."""
    pairs = list(zip(weights.shape, weights.strides, strict=True))
    pairs[3:3] = [(1, 0)] * (3 + RANK - len(pairs))
    return [word for pair in pairs for word in pair]


def _packed_count(weights: Ref) -> Size:
    groups, outputs, inputs, *taps = weights.shape
    lanes = VECTOR_BYTES // weights.dtype.itemsize
    if outputs == inputs == 1:  # the groups lie side by side
        groups, outputs = 1, groups
    return groups * ((outputs + lanes - 1) // lanes * lanes) * inputs * product(taps)


def _is_fixed(weights: Ref) -> bool:
    layout = (*weights.shape, *weights.strides, weights.offset)
    return weights.buffer.home is Home.CONSTANT and all(type(number) is int for number in layout)


def _suits_winograd(images: Ref, weights: Ref, sweeps: Sequence[Sweep]) -> bool:
    """Whether it applies, and takes clearly fewer cycles at the sizes of the traced call."""
    is_plain = [(sweep.step, sweep.taps, sweep.spacing) for sweep in sweeps] == [(1, 3, 1)] * 2
    groups, outputs, inputs = weights.shape[:3]
    if not is_plain or groups != 1 or images.dtype != np.float32 or not isinstance(inputs * outputs, int):
        return False
    lanes, count = VECTOR_BYTES // 4, hint(images.shape[0])
    windows = count * math.prod(hint(sweep.windows) for sweep in sweeps)
    tiles = 12 * math.ceil(count * math.prod(math.ceil(hint(sweep.windows) / 4) for sweep in sweeps) / 12)
    in_vectors, out_vectors = (math.ceil(hint(channels) / lanes) for channels in (inputs, outputs))
    vectors = hint(inputs) * out_vectors  # of one tap's weights
    fetch = (2 if 36 * vectors * VECTOR_BYTES < 4 << 20 else VECTOR_BYTES / 4) * (1 if _is_fixed(weights) else 3)
    direct = 9 * vectors * (windows / 2 + fetch)
    return 36 * vectors * (tiles / 2 + fetch) + 150 * tiles * (in_vectors + out_vectors) < 0.8 * direct


def _packings(weights: Ref, by_winograd: bool) -> list[tuple[str, Size]]:
    """The kernel and the count of each form of the weights. Winograd's is made from the first, and needs it too."""
    count = _packed_count(weights)
    return [(f"conv_pack_{weights.dtype.name}", count), *[("winograd_pack_float32", 4 * count)] * by_winograd]


class _PackedWeights:
    def __init__(self, weights: Ref, by_winograd: bool) -> None:
        self.source = weights.buffer.contents  # its id is in the cache's key, and must not be reused
        itemsize = weights.dtype.itemsize
        words: Any = [address(self.source) + weights.offset * itemsize, *_filter_words(weights)]
        self.forms = []
        for name, count in _packings(weights, by_winograd):
            self.forms.append(memory.allocate(hint(count) * itemsize))
            words.append(address(self.forms[-1]))
            LIBRARY[name]((ctypes.c_int64 * len(words))(*words), None)


_packed: WeakValueDictionary[tuple, _PackedWeights] = WeakValueDictionary()


def _pack(module: KernelMod, weights: Ref, by_winograd: bool) -> Sequence[Ref | int]:
    """Where each form is. Constant weights are packed now, once for all the graphs that use them."""
    if _is_fixed(weights):
        key = (id(weights.buffer.contents), weights.layout, by_winograd)
        module.keep_alive.append(_packed.get(key) or _packed.setdefault(key, _PackedWeights(weights, by_winograd)))
        return [address(form) for form in module.keep_alive[-1].forms]
    forms: list[Ref] = []
    for name, count in _packings(weights, by_winograd):
        forms.append(module.workspace(weights.dtype, count))
        module.launches.append(Launch(kernel(name), [weights, *_filter_words(weights), *forms]))
    return forms


def _add_convolution(module: KernelMod, spec: KernelSpec, weights: Ref, sweeps: Sequence[Sweep], out: Ref) -> None:
    """`out` is the spec's output, or a slice of it."""
    images, _, *addends = spec.inputs
    bias: Ref | int = 0
    residual: Ref | int = 0
    for addend in addends:
        if len(addend.shape) == 1:
            bias = addend
        else:
            residual = addend._replace(offset=addend.offset + out.offset - spec.outputs[0].offset)
    by_winograd = _suits_winograd(images, weights, sweeps)
    panels, *transformed = _pack(module, weights, by_winograd)
    words = [*image_words(images, sweeps), 0, *_filter_words(weights), panels]
    words += (bias, residual, int(spec.attributes[2]), out, out.strides[0], *[0] * (RANK - len(sweeps)))
    name = f"{'winograd' if by_winograd else 'conv'}_{out.dtype.name}"
    module.launches.append(Launch(kernel(name), [*words, *out.strides[2:], *transformed]))


def _module_for(out: Ref) -> KernelMod:
    module = KernelMod(product(out.shape))
    module.keep_alive = []
    return module


def _conv(spec: KernelSpec) -> KernelMod:
    (out,), (slides, groups, _) = spec.outputs, spec.attributes
    module = _module_for(out)
    _add_convolution(module, spec, _grouped(spec.inputs[1], groups), sweeps_of(slides, out.shape[2:]), out)
    return module


class _Phase(NamedTuple):
    """Every `stride`-th place of a transposed convolution meets the same taps, as in a plain one of stride 1."""

    sweep: Sweep
    first_place: Size
    first_tap: int
    tap_step: int


def _phases(slide: Slide, size: Size) -> list[_Phase]:
    stride, dilation = slide.stride, slide.dilation
    common = math.gcd(stride, dilation)
    phases = []
    for residue in range(stride):
        taps = [tap for tap in range(slide.taps) if tap * dilation % stride == residue]
        last_tap, first_place = max(taps, default=0), (residue - slide.before) % stride
        first = (first_place + slide.before - last_tap * dilation) // stride
        sweep = Sweep((size - first_place + stride - 1) // stride, 1, first, len(taps), dilation // common)
        phases.append(_Phase(sweep, first_place, last_tap, -stride // common))
    return phases


def _conv_transpose(spec: KernelSpec) -> KernelMod:
    (out,), (slides, groups, *_) = spec.outputs, spec.attributes
    module, grouped = _module_for(out), _grouped(spec.inputs[1], groups)
    turned = grouped.layout.transposed((0, 2, 1, *range(3, len(grouped.shape))))
    steps = (1, 1, *[slide.stride for slide in named(slides)])
    for phases in itertools.product(*map(_phases, named(slides), out.shape[2:])):
        sweeps, first_places, first_taps, tap_steps = zip(*phases, strict=True)
        taps, windows = [sweep.taps for sweep in sweeps], [sweep.windows for sweep in sweeps]
        weights = turned.sliced((0, 0, 0, *first_taps), (1, 1, 1, *tap_steps), (*turned.shape[:3], *taps))
        places = out.layout.sliced((0, 0, *first_places), steps, (*out.shape[:2], *windows))
        _add_convolution(module, spec, Ref(grouped.buffer, *weights), sweeps, Ref(out.buffer, *places))
    return module


def _conv_weight_gradient(spec: KernelSpec) -> KernelMod:
    (images, cotangent), (out,), (slides, groups) = spec.inputs, spec.outputs, spec.attributes
    sweeps, weights = sweeps_of(slides, cotangent.shape[2:]), _grouped(out, groups)
    name = f"{'winograd' if _suits_winograd(images, weights, sweeps) else 'conv'}_weight_gradient_{out.dtype.name}"
    words = [*image_words(images, sweeps), out, *_filter_words(weights), cotangent]
    return single_launch(name, words, product(out.shape))


BUILDERS = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_weight_gradient": _conv_weight_gradient,
}
