"""The words of `Images` in sliding.cuh, and launches of the kernels that take them."""

from collections.abc import Sequence

from opruntime.backends.base import Launch
from opruntime.backends.cuda.kernel import define_kernel
from opruntime.backends.cuda.stream import PerElement
from opruntime.ir.kernel import Ref
from opruntime.ir.sliding import Slides, named
from opruntime.ir.symbolic import Shape, Size, product


def per_element(header: str, function: str, types: str, struct: str, words: Sequence[Size | Ref]) -> Launch:
    """`function<types>(struct)`, with as many threads as the first word says."""
    body = f"{function}<{types}>(words.as<{struct}>());"
    return Launch(PerElement(define_kernel(function, header, len(words), body)), words)


def image_words(images: Ref, slides: Slides, counts: Shape) -> list[Size | Ref]:
    taps = product([slide.taps for slide in named(slides)])
    words: list[Size | Ref] = [images, images.strides[0], images.shape[1], images.strides[1], taps]
    for size, stride, count, slide in zip(images.shape[2:], images.strides[2:], counts, named(slides), strict=True):
        words += (size, stride, count, slide.stride, slide.before, slide.taps, slide.dilation)
    return words
