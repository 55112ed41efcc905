"""Writers of the views, of `update`, which writes through them, and of the values that are made from sizes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir.graph import Node, Primitive, Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import Shape, Size, product
from opruntime.onnx.exporting.terms import Term, carrier
from opruntime.onnx.exporting.translation import Translator, joined, writes
from opruntime.primitives import views
from opruntime.primitives.views import Path

_FAR = np.iinfo(np.int64).max  # Slice clamps it to the end of an axis


def reshaped(out: Translator, x: Term, before: Shape, after: Shape) -> Term:
    if before == after:
        return x
    if axes := _added_units(before, after):
        return x.op("Unsqueeze", axes)
    if axes := _added_units(after, before):
        return x.op("Squeeze", axes)
    fixed = [size for size in after if isinstance(size, int)]
    if len(after) - len(fixed) <= 1 and 0 not in fixed:
        return x.op("Reshape", [size if isinstance(size, int) else -1 for size in after])
    return x.op("Reshape", out.shape(after), allowzero=1)


def _added_units(short: Shape, long: Shape) -> list[int]:
    """The axes of size 1 that `long` has and `short` lacks, if that is all that tells them apart."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(added) :][:1] != (size,):
            added.append(axis)
    return added if len(long) - len(added) == len(short) and all(long[axis] == 1 for axis in added) else []


def transposed(out: Translator, x: Term, before: Shape, axes: tuple[int, ...]) -> Term:
    return x if list(axes) == sorted(axes) else x.op("Transpose", perm=list(axes))


def sliced(out: Translator, x: Term, before: Shape, starts: Shape, steps: Shape, counts: Shape) -> Term:
    cuts = []
    for axis, (size, start, step, count) in enumerate(zip(before, starts, steps, counts, strict=True)):
        if (start, step, count) == (0, 1, size):
            continue
        if bounds := _bounds(size, start, step, count):
            cuts.append((*bounds, axis, step))
        else:
            x = x.op("Gather", _progression(out, start, step, count), axis=axis)
    return x.op("Slice", *map(out.shape, zip(*cuts, strict=True))) if cuts else x


def _bounds(size: Size, start: Size, step: Size, count: Size) -> tuple[Size, Size] | None:
    """Slice's start and end. It counts negative ones from the end, so it cannot take any of unknown sign."""
    end = start + step * count
    if isinstance(step, int) and step > 0:
        return _from_end(start, size), _FAR if end == size else _from_end(end, size)
    if count == 0:
        return 0, 0
    if isinstance(end, int) and (isinstance(start, int) or start == size - 1) and isinstance(step, int):
        return _from_end(start, size), end if end >= 0 else -_FAR
    return None


def _from_end(position: Size, size: Size) -> Size:
    """A constant for a position at a fixed distance from the end."""
    gap = position - size
    return gap if not isinstance(position, int) and isinstance(gap, int) and gap < 0 else position


def _progression(out: Translator, start: Size, step: Size, count: Size) -> Term:
    return out.count_to(count) * out.size(step) + out.size(start)


def broadcast(out: Translator, x: Term, before: Shape, after: Shape) -> Term:
    padded = (1,) * (len(after) - len(before)) + before
    return x.op("Expand", out.shape([size if old == 1 else 1 for old, size in zip(padded, after, strict=True)]))


def _diagonal(out: Translator, x: Term, before: Shape) -> Term:
    side = before[-1]
    return reshaped(out, x, before, (*before[:-2], side * side)).op(
        "Gather", _progression(out, 0, side + 1, side), axis=-1
    )


def windows(out: Translator, x: Term, before: Shape, axis: int, width: Size) -> Term:
    places = out.count_to(before[axis] - width + 1).op("Unsqueeze", [1]) + out.count_to(width)
    order = (*range(axis + 1), *range(axis + 2, len(before) + 1), axis + 1)
    return transposed(out, x.op("Gather", places, axis=axis), before, order)


def _strided(out: Translator, x: Term, before: Shape, strides: Shape, offset: Size, shape: Shape) -> Term:
    places = out.scalar(offset)
    for size, stride in zip(shape, strides, strict=True):
        places = places.op("Unsqueeze", [-1]) + _progression(out, 0, stride, size)
    return x.op("Gather", places)


_VIEWS: dict[Primitive, Callable[..., Term]] = {
    views.RESHAPE: reshaped,
    views.TRANSPOSE: transposed,
    views.SLICE: sliced,
    views.BROADCAST: broadcast,
    views.DIAGONAL: _diagonal,
    views.WINDOWS: windows,
    views.STRIDED: _strided,
}


def _viewed(out: Translator, x: Term, shape: Shape, view: Primitive, attributes: tuple[Any, ...]) -> tuple[Term, Shape]:
    ((after, _),) = view.infer((Value(shape, x.dtype),), *attributes)
    return _VIEWS[view](out, x, shape, *attributes) if view in _VIEWS else x, after


@writes(*_VIEWS, views.Alias)
def _view(out: Translator, node: Node, x: Term) -> Term:
    source = node.operands[0]
    while node.primitive is views.RESHAPE and (earlier := out.made_by(source, views.RESHAPE)):
        source = earlier.operands[0]
    return _viewed(out, out.term(source), source.shape, node.primitive, node.attributes)[0]


@writes(views.UPDATE)
def _update(out: Translator, node: Node, base: Term, value: Term) -> Term:
    shape, (path,) = node.operands[0].shape, node.attributes
    if slabs := _tiling_slabs(out, node):
        return joined(*slabs)
    spread = out.made_by(node.operands[0], views.BROADCAST)
    if spread and not spread.operands[0].shape and (box := _box(path)):
        margins = [size - start - count for size, start, count in zip(shape, *box, strict=True)]
        return padded(out, value, [*box[0], *margins], out.term(spread.operands[0]))
    return _written(out, base, shape, path, value)


def padded(out: Translator, x: Term, margins: list[Size], fill: Term) -> Term:
    """`margins` has the sizes before each axis, and then those after."""
    dtype = carrier("Pad", x.dtype)
    return x.cast(dtype).op("Pad", out.shape(margins), fill.cast(dtype)).cast(x.dtype)


def _box(path: Path) -> tuple[Shape, Shape] | None:
    """The starts and sizes of a path that is one slice without steps."""
    if len(path) != 1 or path[0][0] is not views.SLICE:
        return None
    starts, steps, counts = path[0][1]
    return (starts, counts) if all(step == 1 for step in steps) else None


def _tiling_slabs(out: Translator, last: Node) -> tuple[list[Term], int] | None:
    """The parts and the axis, if this update and those before it fill their base as a concatenation does."""
    shape = last.outputs[0].shape
    slabs: dict[Size, tuple[Size, Value]] = {}  # by their starts
    axes: set[int] = set()
    covered: Size = 0
    node: Node | None = last
    while node and (box := _box(node.attributes[0])):
        axes.update(axis for axis, count in enumerate(box[1]) if count != shape[axis])
        if len(axes) != 1:
            return None
        (axis,) = axes
        start, count = box[0][axis], box[1][axis]
        if count != 0:
            slabs[start], covered = (count, node.operands[1]), covered + count
        if covered == shape[axis]:
            parts: list[Term] = []
            end: Size = 0
            while end in slabs:
                count, part = slabs.pop(end)
                parts, end = [*parts, out.term(part)], end + count
            return (parts, axis) if parts and end == covered else None
        node = out.made_by(node.operands[0], views.UPDATE)
    return None


def _written(out: Translator, base: Term, shape: Shape, path: Path, value: Term) -> Term:
    """`base` with `value` in its view at `path`."""
    if not path:
        return value
    (view, attributes), rest = path[0], path[1:]
    inner, inner_shape = _viewed(out, base, shape, view, attributes)
    if view is views.RESHAPE:
        return reshaped(out, _written(out, inner, inner_shape, rest, value), inner_shape, shape)
    if view is views.TRANSPOSE:
        value = _written(out, inner, inner_shape, rest, value)
        return transposed(out, value, inner_shape, inverse_permutation(*attributes))
    if box := _box(path[:1]):
        return _inset(out, base, shape, *box, _written(out, inner, inner_shape, rest, value))
    flat = (product(shape),)
    places, viewed_shape = reshaped(out, out.count_to(*flat), flat, shape), shape
    for view, attributes in path:
        places, viewed_shape = _viewed(out, places, viewed_shape, view, attributes)
    result = reshaped(out, base, shape, flat).op("ScatterElements", *[x.op("Reshape", [-1]) for x in (places, value)])
    return reshaped(out, result, flat, shape)


def _inset(out: Translator, base: Term, shape: Shape, starts: Shape, counts: Shape, value: Term) -> Term:
    """Grow `value` to the size of `base`, one axis at a time, by joining on what lies to either side."""
    origin, extent, steps = list(starts), list(counts), (1,) * len(shape)

    def beside(axis: int, start: Size, count: Size) -> list[Term]:
        origin[axis], extent[axis] = start, count
        return [sliced(out, base, shape, tuple(origin), steps, tuple(extent))] if count != 0 else []

    for axis, (size, start, count) in enumerate(zip(shape, starts, counts, strict=True)):
        value = joined([*beside(axis, 0, start), value, *beside(axis, start + count, size - start - count)], axis)
        origin[axis], extent[axis] = 0, size
    return value


@writes(views.EMPTY)
def _empty(out: Translator, node: Node) -> Term:
    shape, dtype = node.attributes
    return broadcast(out, out.constant(np.zeros((), dtype)), (), shape)


@writes(views.IOTA)
def _iota(out: Translator, node: Node) -> Term:
    return out.count_to(*node.outputs[0].shape)


@writes(views.SIZE)
def _size(out: Translator, node: Node) -> Term:
    return out.scalar(node.attributes[-1])
