"""Convolution as cuBLAS's product of the weights and the unfolded windows. The kernels are in convolution.cuh."""

from collections.abc import Callable
from functools import partial

from opruntime.backends.base import KernelMod
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.matmul import matmul
from opruntime.backends.cuda.sliding import image_words, per_element
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.layout import channels_last
from opruntime.ir.sliding import Slide, Slides, named
from opruntime.ir.symbolic import Shape, Size, hint, product

_MOST_DIRECT_PRODUCTS = 16  # inputs times outputs of a group; cuBLAS's tiles would be nearly empty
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


def _multiply(mod: KernelMod, a: Ref, b: Ref, c: Ref) -> None:
    part = matmul(KernelSpec("matmul", [a, b], [c], (False,)))
    mod.launches += part.launches
    mod.workspaces += part.workspaces
    mod.zeroed += part.zeroed


def _pointwise(rank: int) -> Slides:
    return (Slide(1, 1, 1, 0, 0),) * rank


def _unfolded(mod: KernelMod, images: Ref, slides: Slides, counts: Shape, groups: int) -> Ref:
    """The windows as (groups, windows, inputs and taps)."""
    dense = channels_last(images.shape).strides
    is_dense = all(size == 1 or a == b for size, a, b in zip(images.shape, images.strides, dense, strict=True))
    if is_dense and slides == _pointwise(len(slides)):
        return _pixels(images, groups)
    windows = images.shape[0] * product(counts)
    depth = images.shape[1] // groups * product([slide.taps for slide in named(slides)])
    matrix = mod.workspace(images.dtype, windows * groups * depth)
    words = [*matrix.shape, matrix, *image_words(images, slides, counts)]
    mod.launches.append(_launch("unfold", c_type(images.dtype), f"Unfolding<{len(slides)}>", words))
    return _by_group(matrix, windows, depth, groups)


def _epilogue_words(spec: KernelSpec) -> list[Size | Ref]:
    (out,), addends = spec.outputs, spec.inputs[2:]
    bias = addends[0] if addends and len(addends[0].shape) == 1 else 0
    residual = addends[-1] if addends and len(addends[-1].shape) > 1 else 0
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
    windows = _unfolded(mod, images, slides, out.shape[2:], groups)
    _multiply(mod, windows, _turned(_filters(weight, groups)), _pixels(out, groups))
    if addends or relu:
        mod.launches.append(_launch("finish", c_type(out.dtype), "Epilogue", _epilogue_words(spec)))
    return mod


def _conv_transpose(spec: KernelSpec) -> KernelMod:
    (source, weight, *_), (out,), (slides, groups, *_) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(product(out.shape))
    pixels = _unfolded(mod, source, _pointwise(len(slides)), source.shape[2:], groups)
    images = image_words(out, slides, source.shape[2:])
    if _has_small_groups(weight, groups):
        _add_direct(mod, "transpose_directly", spec, pixels, images)
        return mod
    filters = _filters(weight, groups)
    windows, depth = pixels.shape[1], filters.shape[2]
    matrix = mod.workspace(out.dtype, windows * groups * depth)
    _multiply(mod, pixels, filters, _by_group(matrix, windows, depth, groups))
    words = [*_epilogue_words(spec), matrix, *images]
    mod.launches.append(_launch("fold", c_type(out.dtype), f"Folding<{len(slides)}>", words))
    return mod


def _conv_weight_gradient(spec: KernelSpec) -> KernelMod:
    (images, cotangent), (out,), (slides, groups) = spec.inputs, spec.outputs, spec.attributes
    mod = KernelMod(product(out.shape))
    windows = _unfolded(mod, images, slides, cotangent.shape[2:], groups)
    _multiply(mod, _turned(_pixels(cotangent, groups)), windows, _filters(out, groups))
    return mod


BUILDERS: dict[str, Callable[[KernelSpec], KernelMod]] = {
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_weight_gradient": _conv_weight_gradient,
}
