"""The words of `Images` in pyx/kernels/sliding.h."""

from collections.abc import Sequence
from typing import NamedTuple

from opruntime.ir.kernel import Ref
from opruntime.ir.sliding import Slides, named
from opruntime.ir.symbolic import Shape, Size

RANK = 3


class Sweep(NamedTuple):
    """Along one axis, tap t of window i lies at `first + i * step + t * spacing`."""

    windows: Size
    step: int
    first: Size
    taps: int
    spacing: int


def sweeps_of(slides: Slides, counts: Shape) -> list[Sweep]:
    pairs = zip(named(slides), counts, strict=True)
    return [Sweep(count, slide.stride, -slide.before, slide.taps, slide.dilation) for slide, count in pairs]


def image_words(images: Ref, sweeps: Sequence[Sweep]) -> list[Size | Ref]:
    words: list[Size | Ref] = [images, images.shape[0], images.strides[0], images.shape[1], images.strides[1]]
    words += (1, 0, *Sweep(1, 1, 0, 1, 1)) * (RANK - len(sweeps))
    for size, stride, sweep in zip(images.shape[2:], images.strides[2:], sweeps, strict=True):
        words += (size, stride, *sweep)
    return words
