"""Decides how threads walk a fused loop: its axes, its passes over a row, and how many elements move at once."""

from opruntime.backends.axes import Axis, merged
from opruntime.ir.kernel import Instruction, Level, Loop
from opruntime.ir.symbolic import Size, hint, product

_WIDEST_ACCESS = 16  # bytes
_MOST_ELEMENTS_IN_REGISTERS = 64


class LoopPlan:
    """A thread takes one unit at a time: `width` neighbours along the innermost axis.

    A loop with nothing to do once a row is flat: all its axes count as one long row.
    """

    def __init__(self, loop: Loop) -> None:
        self.instructions = instructions = loop.instructions
        self.operands = [at for at, step in enumerate(instructions) if step.op in ("load", "store", "iota")]
        self.is_flat = not any(step.op == "reduce" or _is_rare_effect(step, loop) for step in instructions)
        self.per_element = [self._varies_along_row(step) for step in instructions]

        axes = [
            Axis(size, tuple([_stride(instructions[at], axis, loop.row_rank) for at in self.operands]))
            for axis, size in enumerate(loop.shape)
        ]
        row_rank = 0 if self.is_flat else loop.row_rank
        self.row_axes = _in_memory_order(axes[:row_rank])
        self.element_axes = _in_memory_order(axes[row_rank:]) or [Axis(1, (0,) * len(self.operands))]

        along_row = self._contiguous_along(self.element_axes[-1])
        best = min(reversed(self.row_axes), key=self._waste, default=self.element_axes[-1])
        self.across_rows = self._waste(best) < self._waste(self.element_axes[-1])
        if self.across_rows:
            self.row_axes.sort(key=lambda axis: axis is best)
        self.width = 1
        if along_row and not self.across_rows:
            widest = max(instructions[at].detail.dtype.itemsize for at in along_row)
            self.width = min(_WIDEST_ACCESS // widest, 8)
            while self.width > 1 and self.width * len(along_row) > _MOST_ELEMENTS_IN_REGISTERS:
                self.width //= 2
        self.packed = set(along_row if self.width > 1 else ())

        self.rows = product(axis.size for axis in self.row_axes)
        self.inner_units = (self.element_axes[-1].size + self.width - 1) // self.width
        self.units = product(axis.size for axis in self.element_axes[:-1]) * self.inner_units

        self.ready_after: list[int] = []  # how many passes over the row each value needs
        for step in instructions:
            needed = max((self.ready_after[argument] for argument in step.arguments), default=0)
            self.ready_after.append(needed + (step.op == "reduce"))
        self.reducing_passes = max(self.ready_after, default=0)
        effects = [at for at, step in enumerate(instructions) if step.op in ("store", "check_index")]
        self.element_effects = [at for at in effects if self.per_element[at]]
        self.row_stores = [at for at in effects if not self.per_element[at] and instructions[at].op == "store"]

    @property
    def work(self) -> Size:
        return self.units if self.is_flat else self.rows

    @property
    def passes(self) -> int:
        """Over the elements of a row."""
        return self.reducing_passes + bool(self.element_effects)

    def _varies_along_row(self, step: Instruction) -> bool:
        if self.is_flat:
            return step.op == "store" or step.level != Level.SCALAR
        return step.op != "reduce" and step.level == Level.ELEMENT

    def _contiguous_along(self, axis: Axis) -> list[int]:
        """The loads and stores of each element whose neighbours in memory lie along `axis`."""
        return [
            at
            for at, stride in zip(self.operands, axis.strides, strict=True)
            if stride == 1 and self.per_element[at] and self.instructions[at].op != "iota"
        ]

    def _waste(self, axis: Axis) -> int:
        """How many loads and stores of each element would scatter, if neighbouring threads went along `axis`."""
        return sum(
            stride not in (-1, 0, 1) and self.per_element[at] and self.instructions[at].op != "iota"
            for at, stride in zip(self.operands, axis.strides, strict=True)
        )

    def needed_for(self, roots: list[int]) -> list[int]:
        """The instructions that run for each element in order to compute `roots`."""
        needed = set(roots)
        for at in reversed(range(len(self.instructions))):
            if at in needed and self.per_element[at]:
                needed.update(self.instructions[at].arguments)
        return sorted(at for at in needed if self.per_element[at])


def _is_rare_effect(step: Instruction, loop: Loop) -> bool:
    """Whether it is a store that does not happen exactly once for each element."""
    if step.op != "store" or step.level == Level.ELEMENT:
        return False
    return any(size != 1 for size in loop.shape[loop.row_rank if step.level == Level.ROW else 0 :])


def _stride(step: Instruction, axis: int, row_rank: int) -> Size:
    varies = step.level == Level.ELEMENT or (step.level == Level.ROW and axis < row_rank)
    return step.detail.strides[axis] if varies else 0


def _in_memory_order(axes: list[Axis]) -> list[Axis]:
    if len(axes) > 1:
        axes = sorted(axes, key=lambda axis: -sum(abs(hint(stride)) for stride in axis.strides))
    return merged(axes)
