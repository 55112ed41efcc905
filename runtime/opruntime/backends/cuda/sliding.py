"""The words of `Images` in sliding.cuh."""

from opruntime.ir.kernel import Ref
from opruntime.ir.sliding import Slides, named
from opruntime.ir.symbolic import Shape, Size, product


def image_words(images: Ref, slides: Slides, counts: Shape) -> list[Size | Ref]:
    taps = product([slide.taps for slide in named(slides)])
    words: list[Size | Ref] = [images, images.strides[0], images.shape[1], images.strides[1], taps]
    for size, stride, count, slide in zip(images.shape[2:], images.strides[2:], counts, named(slides), strict=True):
        words += (size, stride, count, slide.stride, slide.before, slide.taps, slide.dilation)
    return words
