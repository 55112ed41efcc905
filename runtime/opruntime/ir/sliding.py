"""How a window slides over the spatial axes of images shaped (batch, channels, *spatial)."""

from typing import NamedTuple

from opruntime.ir.symbolic import Shape, Size


class Slide(NamedTuple):
    """Along one axis, tap t of window i lies at `i * stride + t * dilation - before`. A negative padding crops."""

    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def windows_in(self, size: Size) -> Size:
        """How many windows fit an axis of this size."""
        return (size + self.before + self.after - self.reach) // self.stride + 1


Slides = tuple[tuple[int, int, int, Size, Size], ...]  # as plain tuples, which a node's attributes need


def named(slides: Slides) -> list[Slide]:
    return [Slide(*slide) for slide in slides]


def window_counts(slides: Slides, image_shape: Shape) -> Shape:
    return tuple([slide.windows_in(size) for slide, size in zip(named(slides), image_shape[2:], strict=True)])
