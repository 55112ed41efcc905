"""Where the elements of an array lie in a flat buffer, and how each kind of view changes that."""

from collections.abc import Sequence
from typing import NamedTuple

from opruntime.ir.symbolic import Expr, Shape, Size, exact_quotient, is_nonnegative, maximum, minimum, stride_length


class Layout(NamedTuple):
    """Element `index` lies at `offset + sum(index * strides)`. All three count elements, not bytes."""

    shape: Shape
    strides: Shape
    offset: Size = 0

    def is_row_major(self) -> bool:
        """Whether the elements follow one another without gaps, from `offset` on."""
        expected: Size = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if size != 1:
                if stride != expected:
                    return 0 in self.shape
                expected = expected * size
        return True

    def axis_order(self) -> tuple[int, ...]:
        """The axes from the longest stride to the shortest."""
        lengths = self.stride_lengths()
        return tuple(sorted(range(len(lengths)), key=lambda axis: -lengths[axis]))

    def stride_lengths(self) -> list[int]:
        """For putting the axes in order."""
        if all(type(stride) is int for stride in self.strides):
            return list(map(stride_length, self.strides))
        lengths = {stride: stride_length(stride) for stride in (0, 1, *self.strides)}
        if len(set(lengths.values())) < len(lengths) or any(isinstance(x, Expr) and x.late for x in lengths):
            _lengthen_multiples(lengths)
        return [lengths[stride] for stride in self.strides]

    def order_of_copy(self) -> tuple[int, ...] | None:
        """`axis_order` for a new array like it, or None for row-major, which a broadcast also gives."""
        return None if self.is_row_major() or 0 in self.strides else self.axis_order()

    def is_dense(self) -> bool:
        """Whether some transpose of it is row-major."""
        return self.is_row_major() or self.transposed(self.axis_order()).is_row_major()

    def reach(self) -> tuple[Size, Size]:
        """The first position that it touches and one past the last, if it has any elements."""
        low, high = self.offset, self.offset + 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            span = (size - 1) * stride
            if is_nonnegative(stride):
                high = high + span
            elif is_nonnegative(-stride):
                low = low + span
            else:
                low, high = low + minimum(span, 0), high + maximum(span, 0)
        return low, high

    def transposed(self, axes: Sequence[int]) -> "Layout":
        return Layout(tuple([self.shape[a] for a in axes]), tuple([self.strides[a] for a in axes]), self.offset)

    def sliced(self, starts: Shape, steps: Shape, shape: Shape) -> "Layout":
        offset = self.offset
        for start, stride in zip(starts, self.strides, strict=True):
            offset = offset + start * stride
        return Layout(shape, tuple([stride * step for stride, step in zip(self.strides, steps, strict=True)]), offset)

    def broadcast(self, shape: Shape) -> "Layout":
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return Layout(shape, (0,) * (len(shape) - len(kept)) + tuple(kept), self.offset)

    def windows(self, axis: int, width: Size) -> "Layout":
        shape = (*self.shape[:axis], self.shape[axis] - width + 1, *self.shape[axis + 1 :], width)
        return Layout(shape, (*self.strides, self.strides[axis]), self.offset)

    def reshaped(self, shape: Shape) -> "Layout | None":
        """The same elements in row-major order under another shape, or None if no strides can do that."""
        if self.is_row_major() or 0 in shape:
            return row_major(shape, self.offset)
        runs = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        if len(runs) == 1:  # whatever its sizes are made of
            return Layout(shape, tuple([runs[0][1] * stride for stride in row_major(shape).strides]), self.offset)
        left: Size = 1
        step: Size = 1
        strides = []
        for size in reversed(shape):
            while (quotient := exact_quotient(left, size)) is None:
                if not runs:
                    return None
                outer_size, outer_stride = runs.pop()
                if left == 1:
                    left, step = outer_size, outer_stride
                elif outer_stride == left * step:
                    left = left * outer_size
                else:
                    return None
            strides.append(step)
            left, step = quotient, step * size
        return Layout(shape, tuple(strides[::-1]), self.offset) if left == 1 and not runs else None


def _lengthen_multiples(lengths: dict[Size, int]) -> None:
    """A multiple of a stride is longer than that, even if the factor is 0 or 1 in the traced call."""
    strides = [stride for stride in lengths if stride != 0]
    factors = {
        stride: {part: factor for part in strides if (factor := exact_quotient(stride, part)) not in (None, 1, -1)}
        for stride in strides
    }
    for stride in sorted(strides, key=lambda stride: len(factors[stride])):  # its divisors come before it
        for part, factor in factors[stride].items():
            lengths[stride] = max(lengths[stride], lengths[part] * max(stride_length(factor or 0), 2))


def row_major(shape: Shape, offset: Size = 0) -> Layout:
    strides: list[Size] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return Layout(shape, tuple(strides), offset)


def channels_last(shape: Shape) -> Layout:
    """The dense layout of images shaped (batch, channels, *spatial) whose channels lie innermost."""
    batch_stride, *spatial_strides, _ = row_major((shape[0], *shape[2:], shape[1])).strides
    return Layout(shape, (batch_stride, 1, *spatial_strides))


def inverse_permutation(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def common_axis_order(layouts: Sequence[Layout]) -> list[int]:
    """The memory order that NumPy gives the result of an elementwise op on layouts of one shape."""

    lengths = [layout.stride_lengths() for layout in layouts]

    def goes_inside(axis: int, other: int) -> bool | None:
        votes = [each[axis] < each[other] for each in lengths if each[axis] and each[other]]
        return all(votes) if votes else None

    order: list[int] = []  # innermost first
    for axis in reversed(range(len(layouts[0].shape))):
        place = len(order)
        for index in reversed(range(len(order))):
            verdict = goes_inside(axis, order[index])
            if verdict:
                place = index
            elif verdict is not None:
                break
        order.insert(place, axis)
    return order[::-1]
