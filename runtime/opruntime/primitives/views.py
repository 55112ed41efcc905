"""Primitives that launch nothing, and `update`, which writes through a chain of them."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.layout import Layout, inverse_permutation, row_major
from opruntime.ir.symbolic import Shape, Size, hint, product
from opruntime.primitives.dispatch import apply, decide, holds, literal, shape_error, shown

INDEX = np.dtype(np.int64)
Path = tuple[tuple["View", tuple[Any, ...]], ...]  # views and their attributes, applied in order


class Patch(NamedTuple):
    """A cotangent that is zero outside one view, kept apart so that it can be added in place."""

    path: Path
    value: Value


class Sprinkle(NamedTuple):
    """A cotangent that is the sum of `value` at integer indices of the leading axes, of the view at `path`."""

    indices: tuple[Value, ...]
    value: Value
    path: Path = ()


class Fold(NamedTuple):
    """A cotangent that has yet to be summed down to the operand's shape."""

    value: Value


class Linear(Primitive):
    """It is linear in its first operand, and has no gradient for the others."""

    differentiates_complex = True

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        return [tangents[0] and apply(self, (tangents[0], *node.operands[1:]), *node.attributes)]


class View(Linear):
    takes_memory = False

    def layout(self, base: Layout, *attributes: Any) -> Layout | None:
        """Where the view's elements lie, or None if it needs a row-major copy of its operand first."""
        raise NotImplementedError

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        """What takes this view of each of `size` stacked examples of `shape`."""
        return ((self, attributes),)

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        return [follow(operands[0], self.of_each(size, node.operands[0].shape, *node.attributes))]

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        layout = self.layout(row_major(operands[0].shape), *attributes)
        assert layout is not None
        return [(layout.shape, operands[0].dtype)]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def gradient(self, cotangent: Value, position: int, node: Node) -> Any:
        return Patch(((self, node.attributes),), cotangent)


class _ToShape(View):
    """A view whose last attribute is its shape."""

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(attributes[-1], operands[0].dtype)]


class _Reshape(_ToShape):
    name = "reshape"

    def layout(self, base: Layout, *attributes: Any) -> Layout | None:
        return base.reshaped(*attributes)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        return ((self, ((size, *attributes[0]),)),)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return reshape(cotangent, node.operands[0].shape)


class _Transpose(View):
    name = "transpose"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return base.transposed(*attributes)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        return ((self, ((0, *[axis + 1 for axis in attributes[0]]),)),)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [(tuple([operands[0].shape[axis] for axis in attributes[0]]), operands[0].dtype)]

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return transpose(cotangent, inverse_permutation(*node.attributes))


class _Slice(_ToShape):
    """Attributes: starts, steps, shape. The caller keeps them within bounds."""

    name = "slice"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return base.sliced(*attributes)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        starts, steps, sizes = attributes
        return ((self, ((0, *starts), (1, *steps), (size, *sizes))),)


class _Broadcast(_ToShape):
    """Only axes of the literal size 1 stretch."""

    name = "broadcast"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return base.broadcast(*attributes)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        padded = (size, *[1] * (len(attributes[0]) - len(shape)), *shape)
        return (RESHAPE, (padded,)), (self, ((size, *attributes[0]),))

    def gradient(self, cotangent: Value, position: int, node: Node) -> Fold:
        return Fold(cotangent)


class _Diagonal(View):
    """Of the last two axes, which have one size."""

    name = "diagonal"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return Layout(base.shape[:-1], (*base.strides[:-2], base.strides[-2] + base.strides[-1]), base.offset)


class _Windows(View):
    """Attributes: axis, width. The position within a window becomes the last axis."""

    name = "windows"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return base.windows(*attributes)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        return ((self, (attributes[0] + 1, attributes[1])),)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Any:
        axis, width = node.attributes
        shape = cotangent.shape[:-1]
        origin, steps = (0,) * len(shape), (1,) * len(shape)
        patches = []
        for tap in range(decide(width)):
            part = reshape(take_slice(cotangent, (*origin, tap), (*steps, 1), (*shape, 1)), shape)
            patches.append(Patch(((SLICE, ((*origin[:axis], tap, *origin[axis + 1 :]), steps, shape)),), part))
        return patches


class _Strided(_ToShape):
    """Attributes: strides, offset, shape, over a 1-d operand. Its elements may repeat."""

    name = "strided"

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        strides, offset, shape = attributes
        (step,) = base.strides
        return Layout(shape, tuple([stride * step for stride in strides]), base.offset + offset * step)

    def of_each(self, size: Size, shape: Shape, *attributes: Any) -> Path:
        (length,), (strides, offset, sizes) = shape, attributes
        return (RESHAPE, ((size * length,),)), (self, ((length, *strides), offset, (size, *sizes)))

    def gradient(self, cotangent: Value, position: int, node: Node) -> Sprinkle:
        return Sprinkle((apply(self, (iota(node.operands[0].shape[0]),), *node.attributes),), cotangent)


class Alias(View):
    """The operand under a new identity."""

    mergeable = False
    infer = Primitive.infer

    def __init__(self, name: str, *, differentiable: bool = True) -> None:
        self.name = name
        self.differentiable = differentiable

    def layout(self, base: Layout, *attributes: Any) -> Layout:
        return base

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value | None:
        return cotangent if self.differentiable else None


class _Update(Primitive):
    """A copy of the first operand whose view at `path` holds the second, which has that view's shape."""

    name = "update"
    differentiates_complex = True

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        (path,) = node.attributes
        part = follow(cotangent, path)  # first for either position, so that nothing reads the whole after the update
        return part if position else update(cotangent, path, full(part.shape, 0, cotangent.dtype))

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value]:
        base, part = map(or_zeros, tangents, node.operands)
        return [update(base, node.attributes[0], part)]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        base, part = all_mapped(operands, node.operands, size)
        example = node.operands[0]
        if example.node is not None and example.node.primitive is EMPTY:
            base = empty(base.shape, base.dtype)
        return [update(base, of_each(size, example.shape, node.attributes[0]), part)]


class _Source(Primitive):
    """A value made from its attributes, shape and dtype first, alone."""

    def __init__(self, name: str, *, mergeable: bool = True) -> None:
        self.name = name
        self.mergeable = mergeable

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return [attributes[:2]]


RESHAPE, TRANSPOSE, SLICE, BROADCAST = _Reshape(), _Transpose(), _Slice(), _Broadcast()
DIAGONAL, WINDOWS, STRIDED = _Diagonal(), _Windows(), _Strided()
IDENTITY = Alias("identity")
STOP_GRADIENT = Alias("stop_gradient", differentiable=False)
BARRIER = Alias("barrier")  # work on either side of it is never merged
COMMIT = Alias("commit")  # the graph input in its attribute takes this value at this point of the program
COMMIT.foldable = False
BASIS = Alias("basis")  # its operand is an identity matrix, whose rows are the tangents or cotangents of a Jacobian
CARRIED = Alias("carried")  # it stands for the value of any iteration or any example, so it is never a constant
CARRIED.foldable = False
UPDATE = _Update()
EMPTY, IOTA, SIZE = _Source("empty", mergeable=False), _Source("iota"), _Source("size")


def reshape(x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    if not holds(product(shape), operator.eq, product(x.shape)):
        raise shape_error(f"reshape: cannot reshape an array of shape {shown(x.shape)} into shape {shown(shape)}")
    return apply(RESHAPE, (x,), shape)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    axes = tuple(axes)
    if sorted(axes) != list(range(x.ndim)):
        raise shape_error(f"transpose: {axes} is not an order of the axes of shape {shown(x.shape)}")
    return x if axes == tuple(range(x.ndim)) else apply(TRANSPOSE, (x,), axes)


def moved(x: Value, source: int, destination: int) -> Value:
    others = [axis for axis in range(x.ndim) if axis != source]
    return transpose(x, (*others[:destination], source, *others[destination:]))


def take_slice(x: Value, starts: Shape, steps: Shape, shape: Shape) -> Value:
    return apply(SLICE, (x,), starts, steps, shape)


def sliced(x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
    """A slice of one axis that is known to be within bounds."""
    starts, steps, shape = list[Size]([0] * x.ndim), list[Size]([1] * x.ndim), list(x.shape)
    starts[axis], steps[axis], shape[axis] = start, step, count
    return take_slice(x, tuple(starts), tuple(steps), tuple(shape))


def flipped(x: Value, axis: int = 0) -> Value:
    return sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def stretchable(shape: Shape, target: Shape) -> Shape | None:
    """`shape` with a literal 1 for each size that stretches to `target`, or None if it does not broadcast."""
    if len(shape) > len(target):
        return None
    sizes = []
    for size, wanted in zip(shape, target[len(target) - len(shape) :], strict=True):
        if size == 1 or size == wanted or holds(size, operator.eq, wanted):
            sizes.append(size)
        elif holds(size, operator.eq, 1):
            sizes.append(1)
        else:
            return None
    return tuple(sizes)


def broadcast_to(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    source = stretchable(x.shape, shape)
    if source is None:
        raise shape_error(f"could not broadcast input array from shape {shown(x.shape)} into shape {shown(shape)}")
    return apply(BROADCAST, (x if source == x.shape else apply(RESHAPE, (x,), source),), shape)


def repeats_elements(layout: Layout) -> bool:
    """Whether two of its elements may lie at one address. Under a trace, this records the guards."""
    if 0 in layout.shape or layout.is_dense():
        return False
    reach: Size = 1
    for axis in reversed(layout.axis_order()):
        size, stride = layout.shape[axis], layout.strides[axis]
        stride = stride if hint(stride) >= 0 else -stride
        if size != 1 and holds(stride, operator.lt, reach):
            return True
        reach = reach + (size - 1) * stride
    return False


def may_overlap(path: Path) -> bool:
    """Whether the path has a view that can show one element twice and yet be written."""
    return any(view is WINDOWS or view is STRIDED for view, _ in path)


def of_each(size: Size, shape: Shape, path: Path) -> Path:
    """`View.of_each`, for a whole path."""
    found: Path = ()
    for view, attributes in path:
        found += view.of_each(size, shape, *attributes)
        ((shape, _),) = view.infer((Value(shape, INDEX),), *attributes)
    return found


def follow(x: Value, path: Path) -> Value:
    for view, attributes in path:
        x = apply(view, (x,), *attributes)
    return x


def shortened(path: Path, base: Layout, layout: Layout) -> Path:
    """At most three views that lead from `base` to `layout` as `path` does, or `path` if `base` has gaps."""
    if not base.is_dense():
        return path
    flatten = (TRANSPOSE, (base.axis_order(),)), (RESHAPE, ((product(base.shape),),))
    return (*flatten, (STRIDED, (layout.strides, layout.offset - base.offset, layout.shape)))


def update(base: Value, path: Path, value: Value) -> Value:
    return apply(UPDATE, (base, value), path) if path else value


def full(shape: Shape, number: Any, dtype: np.dtype[Any]) -> Value:
    return broadcast_to(literal(number, dtype), shape)


def or_zeros(x: Value | None, like: Value) -> Value:
    return x or full(like.shape, 0, like.dtype)


def mapped(x: Value, example: Value, size: Size) -> Value:
    """`x` with a leading axis of `size`, if it has none beyond the axes of `example`. See `Primitive.batch`."""
    return x if x.ndim > example.ndim else apply(BROADCAST, (x,), (size, *x.shape))


def all_mapped(values: Sequence[Value], examples: Sequence[Value], size: Size) -> list[Value]:
    return [mapped(x, example, size) for x, example in zip(values, examples, strict=True)]


def batch_by_merging(operands: Sequence[Value], node: Node, size: Size, count: int) -> list[Value]:
    """A batching rule for a node whose output and first `count` operands already have a batch as their first axis."""
    stacks = all_mapped(operands[:count], node.operands[:count], size)
    merged = [reshape(x, (size * x.shape[1], *x.shape[2:])) for x in stacks]
    result = apply(node.primitive, (*merged, *operands[count:]), *node.attributes)
    return [reshape(result, (size, *node.outputs[0].shape))]


def empty(shape: Shape, dtype: np.dtype[Any]) -> Value:
    """Unspecified contents: every element must be updated before it is read."""
    return apply(EMPTY, (), shape, dtype)


def iota(count: Size) -> Value:
    """0, 1, ..., count - 1 as int64. It and its views take no memory."""
    return apply(IOTA, (), (count,), INDEX)


def index_along(shape: Shape, axis: int) -> Value:
    """Each element's index on `axis`."""
    return broadcast_to(reshape(iota(shape[axis]), (shape[axis],) + (1,) * (len(shape) - axis - 1)), shape)


def size_value(size: Size) -> Value:
    """A size as a 0-d int64."""
    return literal(size, INDEX) if isinstance(size, int) else apply(SIZE, (), (), INDEX, size)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """Of values that have one dtype, and one shape but for `axis`. Each is computed straight into its place."""
    shape = parts[0].shape
    result = empty((*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), parts[0].dtype)
    starts: list[Size] = [0] * len(shape)
    for part in parts:
        result = update(result, ((SLICE, (tuple(starts), (1,) * len(shape), part.shape)),), part)
        starts[axis] = starts[axis] + part.shape[axis]
    return result
