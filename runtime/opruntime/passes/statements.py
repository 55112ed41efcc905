"""Statements: work on buffers, in order, before it is fused into kernels."""

from functools import lru_cache
from typing import Any

from opruntime.errors import Line
from opruntime.ir.kernel import Home, Ref
from opruntime.ir.layout import Layout, row_major
from opruntime.ir.symbolic import Shape, hint, is_nonnegative

COMPUTED = (Home.LITERAL, Home.SIZE, Home.IOTA)


class Statement:
    """A whole kernel, or, if it has a `shape`, one instruction of a loop over that shape.

    In a loop `reads` and `write` have the loop's shape, while `inputs` and `outputs` keep the shapes
    that the graph gave them. A reduce or column_sum has `row_rank` leading axes of rows. A gather first reads
    its table, at index 0 of the indexed axes, whose strides are its `detail`; it may touch any element of that buffer.
    """

    __slots__ = ("detail", "inputs", "line", "name", "op", "outputs", "reads", "row_rank", "shape", "write")

    write: Ref

    def __init__(
        self, op: str, name: str, inputs: list[Ref], outputs: list[Ref], detail: Any, line: Line | None
    ) -> None:
        self.op = op
        self.name = name
        self.inputs = self.reads = inputs
        self.outputs = outputs
        self.detail = detail
        self.line = line
        self.shape: Shape | None = None
        self.row_rank: int | None = None

    def loop_over(self, reads: list[Ref], write: Ref, axes: list[int] | None = None) -> "Statement":
        """Make it a loop over `axes` of these refs: by default the longer ones, in the order of `write`'s memory."""
        shape = write.shape
        if axes is None and (1 in shape or write.strides != row_major_strides(shape)):
            axes = memory_order(write)
        if axes is not None:
            shape = tuple([shape[axis] for axis in axes])
            write, *reads = [Ref(r[0], shape, tuple([r[2][axis] for axis in axes]), r[3]) for r in (write, *reads)]
        self.shape, self.reads, self.write = shape, reads, write
        return self


@lru_cache(maxsize=4096)
def row_major_strides(shape: Shape) -> Shape:
    return row_major(shape).strides


def memory_order(ref: Ref) -> list[int]:
    """The axes that are not of size 1, from the longest stride to the shortest. Broadcast axes come first."""
    lengths = [abs(hint(stride)) or float("inf") for stride in ref.strides]
    return sorted([axis for axis, size in enumerate(ref.shape) if size != 1], key=lengths.__getitem__, reverse=True)


def same_elements(a: Ref, b: Ref) -> bool:
    """Whether two refs of one shape name the same element at every index."""
    if a.buffer is not b.buffer or a.offset != b.offset:
        return False
    return a.strides == b.strides or all(
        n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True)
    )


def are_disjoint(a: Ref, b: Ref) -> bool:
    """Whether two refs into one buffer surely share no element."""
    if _lie_apart(a.layout, b.layout):
        return True
    # Such as two column ranges of a matrix: they lie apart within every period of a shared long stride.
    for period in {*a.strides} & {*b.strides}:
        if isinstance(period, int) and period > 1:
            first, second = _within_period(a, period), _within_period(b, period)
            if first and second and _lie_apart(first, second):
                return True
    return False


def _lie_apart(a: Layout, b: Layout) -> bool:
    (a_low, a_high), (b_low, b_high) = a.reach(), b.reach()
    return is_nonnegative(b_low - a_high) or is_nonnegative(a_low - b_high)


def _within_period(ref: Ref, period: int) -> Layout | None:
    """The positions of `ref` modulo `period`, if they do not wrap around."""
    axes = [axis for axis, stride in enumerate(ref.strides) if stride % period != 0]
    layout = Layout(tuple([ref.shape[a] for a in axes]), tuple([ref.strides[a] for a in axes]), ref.offset % period)
    low, high = layout.reach()
    return layout if is_nonnegative(low) and is_nonnegative(period - high) else None
