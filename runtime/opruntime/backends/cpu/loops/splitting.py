"""Decides how threads share a loop.

They take runs of one row axis where they can. A fold across the shared axis leaves one partial
result for each thread's part in a workspace, and a further loop combines those.
"""

from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.cpu.library import THREADS
from opruntime.backends.cpu.loops._nest import Nest, Operand
from opruntime.backends.cpu.loops.tiling import arrange, element_count, nanoseconds_per_element
from opruntime.ir.kernel import Instruction, Level
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Shape, Size, hint

_LEAST_PART_NANOSECONDS = 4000
_NARROWEST_STRIP = 256  # elements of the inner axis that are worth a thread of their own
_GAP = 1024  # elements between the partial results of two parts, lest one core prefetch what another is adding to


class Piece(NamedTuple):
    """An arranged loop, and how it is cut."""

    nest: Nest
    shared_axis: int
    parts: int = 0  # 0 leaves it to each launch
    partial_count: Size = 0  # the elements of one part's partial result
    partial_stride: Size = 0


def _shares_well(nest: Nest, axis: int) -> bool:
    size = hint(nest.shape[axis])
    if axis == len(nest.shape) - 1:
        return size >= _NARROWEST_STRIP * THREADS
    return size >= 4 * THREADS or size % THREADS == 0


def _axis_to_share(nest: Nest, *, rows: bool) -> int:
    axes = nest.axes(rows=rows)
    suitable = [axis for axis in axes if _shares_well(nest, axis)]
    return suitable[0] if suitable else max(axes, key=lambda axis: hint(nest.shape[axis]))


def _worthwhile_parts(nest: Nest) -> int:
    return max(1, min(THREADS, int(element_count(nest) * nanoseconds_per_element(nest) / _LEAST_PART_NANOSECONDS)))


def _dense_strides(nest: Nest, *, rows: bool) -> Shape:
    """Row-major over the row axes, or over the others, and 0 along the rest."""
    shape = tuple(
        [size if numbers_rows == rows else 1 for size, numbers_rows in zip(nest.shape, nest.rows, strict=True)]
    )
    return tuple([0 if size == 1 else stride for size, stride in zip(shape, row_major(shape).strides, strict=True)])


def _combining_loop(piece: Piece, rows: bool, folds: list[tuple[str, Instruction, Instruction]]) -> Nest:
    """Each fold is a ufunc, the instruction that wrote the partial results, and one that names the destination."""
    nest = piece.nest
    instructions: list[Instruction] = []

    def add(op: str, dtype: np.dtype[Any], detail: Any = None) -> None:
        instructions.append(Instruction(op, dtype, (len(instructions) - 1,), detail, Level.ROW))

    for ufunc, source, destination in folds:
        partials = source.detail.with_strides((*source.detail.strides, piece.partial_stride))
        instructions.append(Instruction("load", source.dtype, (), partials, Level.ELEMENT))
        add("reduce", source.dtype, ufunc)
        if destination.dtype != source.dtype:
            add("cast", destination.dtype)
        add("store", destination.dtype, destination.detail.with_strides((*destination.detail.strides, 0)))
    rank = len(nest.shape)
    combining = Nest((*nest.shape, piece.parts), (True,) * rank + (False,), tuple(instructions))
    return combining.with_axes([*nest.axes(rows=rows), rank])


class Splitter:
    def __init__(self, address_count: int) -> None:
        self.address_count = address_count  # those of the workspaces follow
        self.workspaces: list[tuple[np.dtype[Any], Size]] = []

    def split(self, nest: Nest) -> list[Piece]:
        """Loops that do the work of `nest`, one after another."""
        nest = arrange(nest)
        shared_axis = _axis_to_share(nest, rows=True)
        if nest.positions(["column_sum"]):
            return self._split_column_sums(nest, shared_axis)
        if nest.positions(["reduce"]) and not _shares_well(nest, shared_axis):
            parts = _worthwhile_parts(nest)
            few_rows = hint(nest.size(rows=True)) < hint(nest.size(rows=False))
            if parts > 1 and few_rows and not nest.early_overwritten_loads():
                return self._split_first_pass(nest, parts)
        return [Piece(nest, shared_axis)]

    def _workspace(self, dtype: np.dtype[Any], count: Size, strides: Shape, *, partial: bool) -> Operand:
        address = self.address_count + len(self.workspaces)
        self.workspaces.append((dtype, count))
        return Operand(address, address, strides, partial)

    def _split_column_sums(self, nest: Nest, shared_axis: int) -> list[Piece]:
        parts, count, strides = _worthwhile_parts(nest), nest.size(rows=False), _dense_strides(nest, rows=False)
        stride = count + _GAP * (parts > 1)
        instructions = list(nest.instructions)
        folds = []
        for position in nest.positions(["column_sum"]):
            step = instructions[position]
            dtype = instructions[step.arguments[0]].dtype
            if parts == 1 and step.dtype == dtype and step.detail.strides == strides:
                instructions[position] = step._replace(detail=step.detail.with_strides(strides, partial=True))
            else:
                partials = self._workspace(dtype, (parts - 1) * stride + count, strides, partial=True)
                instructions[position] = step._replace(dtype=dtype, detail=partials)
                folds.append(("add", instructions[position], step))
        piece = Piece(nest.with_instructions(instructions), shared_axis, parts, count, stride)
        return [piece, *self.split(_combining_loop(piece, False, folds))] if folds else [piece]

    def _split_first_pass(self, nest: Nest, parts: int) -> list[Piece]:
        """Threads share the elements of each row. What follows the first pass loads its results."""
        count, strides, depths = nest.size(rows=True), _dense_strides(nest, rows=True), nest.depths()
        first, rest = list(nest.instructions), list(nest.instructions)
        folds = []
        for position in nest.positions(["reduce"]):
            if depths[position] == 1:
                _, dtype, _, ufunc, _ = nest.instructions[position]
                partials = self._workspace(dtype, parts * (count + _GAP), strides, partial=True)
                totals = self._workspace(dtype, count, strides, partial=False)
                first.append(Instruction("store", dtype, (position,), partials, Level.ROW))
                rest[position] = Instruction("load", dtype, (), totals, Level.ROW)
                folds.append((ufunc, first[-1], rest[position]))

        effects = nest.effects()
        # A store must wait for the last pass, in case it overwrites what a pass loads.
        early = [at for at in effects if first[at].level == Level.ELEMENT] if nest.pass_count() == 1 else []
        first_pass = nest.with_instructions(first).only([*early, *range(len(rest), len(first))])
        piece = Piece(first_pass, _axis_to_share(nest, rows=False), parts, count, count + _GAP)
        remainder = nest.with_instructions(rest).only({*effects} - {*early})
        return [piece, *self.split(_combining_loop(piece, True, folds)), *self.split(remainder)]
