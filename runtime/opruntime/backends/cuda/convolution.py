"""Convolution as cuBLAS's product of the weights and the unfolded windows. The kernels are in convolution.cuh.

The unfolded matrix holds each pixel once for each tap, so a large batch goes through it in parts.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from opruntime.backends.base import KernelMod
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.kernel import ceil_divide
from opruntime.backends.cuda.matmul import matmul
from opruntime.backends.cuda.sliding import image_words
from opruntime.backends.cuda.stream import per_element
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.layout import channels_last
from opruntime.ir.sliding import Slide, Slides, named
from opruntime.ir.symbolic import Shape, Size, hint, minimum, product

_MOST_DIRECT_PRODUCTS = 16  # inputs times outputs of a group; cuBLAS's tiles would be nearly empty
_MOST_UNFOLDED_BYTES = 64_000_000
_Cut = Callable[[Ref], Ref]
_launch = partial(per_element, "convolution.cuh")


def _by_group(matrix: Ref, rows: Size, columns: Size, groups: int) -> Ref:
    """A row-major matrix as a stack of its groups' `columns` columns."""
    return matrix._replace(shape=(groups, rows, columns), strides=(columns, groups * columns, 1))


def _pixels(images: Ref, groups: int) -> Ref:
    """Dense channels-last images as (groups, pixels, channels)."""
    return _by_group(images, product((images.shape[0], *images.shape[2:])), images.shape[1] // groups, groups)


def _filters(weight: Ref, groups: int) -> Ref:
    """The weights as (groups, outputs, inputs and taps)."""
    outputs, depth = weight.shape[0] // groups, product(weight.shape[1:])
    return weight._replace(shape=(groups, outputs, depth), strides=(outputs * depth, depth, 1))


def _turned(stack: Ref) -> Ref:
    return Ref(stack.buffer, *stack.layout.transposed((0, 2, 1)))


def _multiply(mod: KernelMod, a: Ref, b: Ref, c: Ref, *, adds: bool = False) -> None:
    part = matmul(KernelSpec("matmul", [a, b, c] if adds else [a, b], [c], (False,)))
    mod.launches += part.launches
    mod.workspaces += part.workspaces
    mod.zeroed += part.zeroed


def _pointwise(rank: int) -> Slides:
    return (Slide(1, 1, 1, 0, 0),) * rank


def _is_unfolded(images: Ref, slides: Slides) -> bool:
    dense = channels_last(images.shape).strides
    is_dense = all(size == 1 or a == b for size, a, b in zip(images.shape, images.strides, dense, strict=True))
    return is_dense and slides == _pointwise(len(slides))


def _unfolded(mod: KernelMod, images: Ref, slides: Slides, counts: Shape, groups: int, matrix: Ref) -> Ref:
    """The windows as (groups, windows, inputs and taps)."""
    windows = images.shape[0] * product(counts)
    depth = images.shape[1] // groups * _taps(slides)
    words = [windows * groups * depth, matrix, *image_words(images, slides, counts)]
    mod.launches.append(_launch("unfold", c_type(images.dtype), f"Unfolding<{len(slides)}>", words))
    return _by_group(matrix, windows, depth, groups)


def _taps(slides: Slides) -> Size:
    return product([slide.taps for slide in named(slides)])


def _parts(
    mod: KernelMod, batch: Size, dtype: np.dtype[Any], unfolded: Size, beside: Size = 0
) -> Iterator[tuple[_Cut, Ref]]:
    """For each part of the batch: what cuts it out, and room for `unfolded` elements for each of its images.

    The caller may take `beside` more for each.
    """
    fitting = max(1, _MOST_UNFOLDED_BYTES // max(1, hint(unfolded + beside) * dtype.itemsize))
    count = max(1, ceil_divide(hint(batch), fitting))
    length = (batch + count - 1) // count
    matrix = mod.workspace(dtype, length * unfolded)
    for part in range(count):
        start = minimum(part * length, batch) if part else 0
        yield partial(_cut, start, batch if count == 1 else minimum(length, batch - start)), matrix


def _whole(images: Ref) -> Ref:
    return images


def _cut(start: Size, length: Size, images: Ref) -> Ref:
    return images._replace(shape=(length, *images.shape[1:]), offset=images.offset + start * images.strides[0])


def _unfolded_parts(
    mod: KernelMod, images: Ref, slides: Slides, counts: Shape, groups: int
) -> Iterator[tuple[_Cut, Ref]]:
    """For each part of the batch: what cuts it out, and its windows."""
    if _is_unfolded(images, slides):
        yield _whole, _pixels(images, groups)
        return
    for cut, matrix in _parts(mod, images.shape[0], images.dtype, product(counts) * images.shape[1] * _taps(slides)):
        yield cut, _unfolded(mod, cut(images), slides, counts, groups, matrix)


def _epilogue_words(spec: KernelSpec, cut: _Cut = _whole) -> list[Size | Ref]:
    out, addends = cut(spec.outputs[0]), spec.inputs[2:]
    bias = addends[0] if addends and len(addends[0].shape) == 1 else 0
    residual = cut(addends[-1]) if addends and len(addends[-1].shape) > 1 else 0
    return [product(out.shape), out.shape[1], out, bias, residual, int(spec.attributes[2])]


def _has_small_groups(weight: Ref, groups: int) -> bool:
    return groups > 1 and hint(weight.shape[0] * weight.shape[1]) <= groups * _MOST_DIRECT_PRODUCTS


def _add_direct(mod: KernelMod, function: str, spec: KernelSpec, source: Ref | int, images: list[Size | Ref]) -> None:
    weight, (out,), (slides, groups, *_) = spec.inputs[1], spec.outputs, spec.attributes
    words = [*_epilogue_words(spec), weight, weight.shape[1], weight.shape[0] // groups, source, *images]
    types = f"{c_type(out.dtype)}, {c_type(weight.dtype)}"
    mod.launches.append(_launch(function, types, f"Direct<{len(slides)}>", words))


def _conv(spec: KernelSpec) -> KernelMod:
    (images, weight, *addends), (out,), (slides, groups, relu) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(product(out.shape))
    if _has_small_groups(weight, groups):
        _add_direct(mod, "convolve_directly", spec, 0, image_words(images, slides, out.shape[2:]))
        return mod
    for cut, windows in _unfolded_parts(mod, images, slides, out.shape[2:], groups):
        _multiply(mod, windows, _turned(_filters(weight, groups)), _pixels(cut(out), groups))
    if addends or relu:
        mod.launches.append(_launch("finish", c_type(out.dtype), "Epilogue", _epilogue_words(spec)))
    return mod


def _conv_transpose(spec: KernelSpec) -> KernelMod:
    (source, weight, *_), (out,), (slides, groups, *_) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(product(out.shape))
    counts, pointwise = source.shape[2:], _pointwise(len(slides))
    is_dense = _is_unfolded(source, pointwise)
    copy: Ref | None = None

    def pixels_of(part: Ref) -> Ref:
        nonlocal copy
        if is_dense:
            return _pixels(part, groups)
        copy = copy or mod.workspace(part.dtype, product(part.shape))  # no part is longer than the first
        return _unfolded(mod, part, pointwise, counts, groups, copy)

    if _has_small_groups(weight, groups):
        _add_direct(mod, "transpose_directly", spec, pixels_of(source), image_words(out, slides, counts))
        return mod
    filters = _filters(weight, groups)
    depth, copied = filters.shape[2], 0 if is_dense else product(source.shape[1:])
    for cut, matrix in _parts(mod, out.shape[0], out.dtype, product(counts) * groups * depth, copied):
        pixels = pixels_of(cut(source))
        _multiply(mod, pixels, filters, _by_group(matrix, pixels.shape[1], depth, groups))
        words = [*_epilogue_words(spec, cut), matrix, *image_words(cut(out), slides, counts)]
        mod.launches.append(_launch("fold", c_type(out.dtype), f"Folding<{len(slides)}>", words))
    return mod


def _conv_weight_gradient(spec: KernelSpec) -> KernelMod:
    (images, cotangent), (out,), (slides, groups) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(product(out.shape))
    for part, (cut, windows) in enumerate(_unfolded_parts(mod, images, slides, cotangent.shape[2:], groups)):
        _multiply(mod, _turned(_pixels(cut(cotangent), groups)), windows, _filters(out, groups), adds=part > 0)
    return mod


BUILDERS = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_weight_gradient": _conv_weight_gradient,
}
