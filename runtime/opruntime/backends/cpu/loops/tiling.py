"""Chooses the two axes of a loop's tiles. Everything here steers speed, and results only by rounding."""

from collections import Counter
from itertools import permutations
from math import prod

from opruntime.backends.cpu.library import VECTOR_BYTES
from opruntime.backends.cpu.loops._nest import Nest, is_plain
from opruntime.backends.cpu.loops._values import chain_dtypes
from opruntime.backends.cpu.loops.routines import FLOAT_LINKS
from opruntime.ir.kernel import Level
from opruntime.ir.symbolic import hint

# Rough costs in cycles. These are for a vector,
_PER_VECTOR = {
    "load": 1.5,
    "gather": 2,
    "store": 2,
    "iota": 1,
    "cast": 2,
    "random_bits": 12,
    "reduce": 1,
    "column_sum": 1,
}
_INTEGER_VECTOR = 2
# and these for an element, a line of a tile, and a tile.
_LIBRARY_ELEMENT, _STRIDED_ELEMENT, _SCATTERED_ELEMENT = 8, 1, 3
_LINE, _LINE_PER_INSTRUCTION, _LINE_PER_FOLD, _LINE_PER_EXPANSION = 10, 3, 5, 2
_TILE, _TILE_PER_INSTRUCTION = 60, 15

_TYPICAL_TILE = 1024
_SHORT_LINE, _FEW_LINES = VECTOR_BYTES, 8  # four vectors of float32
_CACHE_LINE_ELEMENTS = 16
_LONGEST_WHOLE_ROW = 8192
_LONGEST_WHOLE_ROW_ACROSS = 64  # with rows along the inner axis, a tile holds many of them
_MOST_AXES = 60  # the driver has a bit for each


def cycles_per_element(nest: Nest) -> float:
    level = max([instruction.level for instruction in nest.instructions], default=Level.SCALAR)
    total = 0.0
    for step, floats in zip(nest.instructions, chain_dtypes(nest.instructions), strict=True):
        if step.level == level or step.op == "reduce":
            vectors = (step.dtype if floats is None else floats).itemsize / VECTOR_BYTES
            if floats is not None:
                total += vectors * FLOAT_LINKS.get(step.op, 0.5)
            elif step.op in _PER_VECTOR or step.dtype.kind in "biu":
                total += vectors * _PER_VECTOR.get(step.op, _INTEGER_VECTOR)
            else:
                total += _LIBRARY_ELEMENT
            if step.op == "gather" and not any(step.detail.strides):
                total += _STRIDED_ELEMENT
    return total


def nanoseconds_per_element(nest: Nest) -> float:
    strided = sum([operand.strides[-1] not in (0, 1) for operand in nest.operands()])
    return 0.3 * (cycles_per_element(nest) + strided * _STRIDED_ELEMENT + _LINE / max(hint(nest.shape[-1]), 1))


def holds_whole_rows(nest: Nest) -> bool:
    """Whether a tile takes rows whole, so that values last from one pass to the next. If not they are recomputed."""
    return _fits_whole_rows(nest, len(nest.shape) - 2, len(nest.shape) - 1) and nest.pass_count() > 1


def _fits_whole_rows(nest: Nest, outer: int, inner: int) -> bool:
    longest = _LONGEST_WHOLE_ROW_ACROSS if nest.rows[inner] else _LONGEST_WHOLE_ROW
    return {*nest.axes(rows=False)} <= {outer, inner} and hint(nest.size(rows=False)) <= longest


def expands_broadcasts(nest: Nest) -> bool:
    """Whether broadcast values are best spread over the tile, so that its short lines run as one long one."""
    return _can_run_as_one_line(nest, len(nest.shape) - 2, len(nest.shape) - 1)


def _can_run_as_one_line(nest: Nest, outer: int, inner: int) -> bool:
    if hint(nest.shape[inner]) >= _SHORT_LINE or hint(nest.shape[outer]) < _FEW_LINES:
        return False
    strides = {(operand.strides[outer], operand.strides[inner]) for operand in nest.operands()}
    return all(0 in pair or pair == (nest.shape[inner], 1) for pair in strides)


def _without_needless_stages(nest: Nest) -> Nest:
    if is_plain(nest.instructions):  # every element may as well be a row of its own
        nest = Nest(nest.shape, (True,) * len(nest.shape), nest.instructions).with_level(Level.ELEMENT, Level.ROW)
    elif nest.pass_count() == 0:
        nest = nest.with_axes(nest.axes(rows=True))
    return nest.with_level(Level.SCALAR, Level.ROW) if nest.size(rows=True) == 1 else nest


def _in_memory_order(nest: Nest) -> Nest:
    """With the longest strides first, no axis of size 1, and axes merged where every operand allows it."""
    strides = Counter([operand.strides for operand in nest.operands()])
    axes = [axis for axis, size in enumerate(nest.shape) if size != 1]
    axes.sort(key=lambda axis: sum([abs(hint(each[axis])) * count for each, count in strides.items()]), reverse=True)
    shape = list(nest.shape)
    kept: list[int] = []
    for axis in axes:
        same_kind = kept and nest.rows[kept[-1]] == nest.rows[axis]
        if same_kind and all(each[kept[-1]] == each[axis] * shape[axis] for each in strides):
            shape[axis] = shape[axis] * shape[kept.pop()]
        kept.append(axis)
    if len(kept) > _MOST_AXES:
        raise ValueError(f"an operation runs over {len(kept)} axes that cannot be merged; the limit is {_MOST_AXES}")
    return Nest(tuple(shape), nest.rows, nest.instructions).with_axes([None] * (2 - len(kept)) + kept)


def _best_tile_axes(nest: Nest) -> tuple[int, int]:
    sizes = [max(hint(size), 1) for size in nest.shape]
    level = Level.ROW if all(nest.rows) else Level.ELEMENT
    steps = [step for step in nest.instructions if step.level == level or step.op == "reduce"]
    ops = Counter([step.op for step in steps])
    moves = Counter([step.detail.strides for step in steps if step.op in ("load", "store")])
    tables = [step.detail.strides for step in steps if step.op == "gather"]
    work, lanes, several_passes = cycles_per_element(nest), VECTOR_BYTES // 4, nest.pass_count() > 1

    def cost(axes: tuple[int, int]) -> float:
        outer, inner = axes
        width = min(sizes[inner], _TYPICAL_TILE)
        folds = ops["column_sum" if nest.rows[inner] else "reduce"]
        if _can_run_as_one_line(nest, outer, inner):
            broadcasts = folds + sum(
                [count for strides, count in moves.items() if 0 in (strides[outer], strides[inner])]
            )
            total = work + (_LINE_PER_EXPANSION * broadcasts + _LINE_PER_FOLD * folds) / width
        else:
            total = work * -(-width // lanes) * lanes / width
            total += (_LINE + _LINE_PER_INSTRUCTION * len(steps) + _LINE_PER_FOLD * folds) / width
        total += (_TILE + _TILE_PER_INSTRUCTION * len(steps)) / min(width * sizes[outer], _TYPICAL_TILE)
        for strides, count in moves.items():
            if strides[inner] not in (0, 1):
                step, pitch = abs(hint(strides[inner])), abs(hint(strides[outer]))
                total += count * (_STRIDED_ELEMENT if step < _CACHE_LINE_ELEMENTS or pitch == 1 else _SCATTERED_ELEMENT)
        total += _STRIDED_ELEMENT * sum([strides[inner] != 1 for strides in tables])
        return total * 1.5 if several_passes and not _fits_whole_rows(nest, outer, inner) else total

    innermost_first = permutations(reversed(range(len(sizes))), 2)  # so that a tie keeps the order of memory
    return min([(outer, inner) for inner, outer in innermost_first], key=cost)


def arrange(nest: Nest) -> Nest:
    """The same loop, with the outer and the inner axis of its tiles last. It has at least one row axis."""
    nest = _in_memory_order(_without_needless_stages(nest))
    axes: list[int | None] = [*range(len(nest.shape))]
    if nest.shape[0] != 1:  # else there is no choice
        tile_axes = _best_tile_axes(nest)
        axes = [*[axis for axis in axes if axis not in tile_axes], *tile_axes]
    if not any(nest.rows):
        axes.insert(0, None)
    return nest if axes == [*range(len(nest.shape))] else nest.with_axes(axes)


def element_count(nest: Nest) -> int:
    return prod(map(hint, nest.shape))
