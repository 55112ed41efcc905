"""What stands between the brackets of `x[...]`: a view for its basic part, and checked indices for the rest."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.errors import at_line, user_line
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Expr, Shape, Size, hint, product
from opruntime.ops.shape_arguments import known_contents
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import UNSTABLE_ARGSORT
from opruntime.primitives.dispatch import holds, is_tracing, state
from opruntime.primitives.indexing import ARGSORT
from opruntime.primitives.views import (
    BROADCAST,
    INDEX,
    IOTA,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    iota,
    reshape,
    size_value,
)
from opruntime.tracing.ranges import is_late, is_provable
from opruntime.tracing.scalars import Symbolic, as_size, scalar_value, unwrapped, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, handle, is_array, is_tensor, read, view, wrap

_LONGEST_GATHERED_ROW = 8192
_VALID_KEYS = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean arrays "
    "are valid indices"
)


class Selection(NamedTuple):
    target: Tensor  # the view that the basic part selects, with the axes that `picks` index moved to the front
    picks: list[Value]  # masks, and int64 indices that are in range
    place: int  # where the picks' axes go among the remaining ones
    is_element: bool  # NumPy gives a scalar
    is_view: bool  # NumPy gives a view, since every pick stands for one integer
    index_arrays: Sequence[Tensor] = ()  # those of integers, whose memory order the result may follow


def index_error(message: str) -> IndexError:
    return IndexError(at_line(message, user_line()))


def _out_of_bounds(axis: int) -> str:
    return f"index {{index}} is out of bounds for axis {axis} with size {{size}}"


def progression(start: Size, step: Size, count: Size) -> Value:
    """`start, start + step, ...` as int64."""
    steps = iota(count) if step == 1 else ew.multiply(iota(count), size_value(step))
    return steps if start == 0 else ew.add(steps, size_value(start))


def open_grid(shape: Shape) -> list[Value]:
    """For each axis its positions, shaped to broadcast against the others."""
    ones = (1,) * len(shape)
    return [reshape(iota(size), (*ones[:axis], size, *ones[axis + 1 :])) for axis, size in enumerate(shape)]


# A guard settles each comparison of early sizes, which keeps the results plain. Late ones are compared on each run.
def smaller(a: Size, b: Size) -> Size:
    if not is_late(a - b):
        return a if holds(a, operator.le, b) else b
    return a if is_provable(b - a) else b if is_provable(a - b) else symbolic.minimum(a, b)


def larger(a: Size, b: Size) -> Size:
    if not is_late(a - b):
        return a if holds(a, operator.ge, b) else b
    return a if is_provable(a - b) else b if is_provable(b - a) else symbolic.maximum(a, b)


def range_length(start: Size, stop: Size, step: Size) -> Size:
    if holds(step, operator.lt, 0):
        start, stop, step = stop, start, -step
    return (larger(stop - start, 0) + step - 1) // step


def _as_position(item: Any) -> Size | None:
    """A computed `i + 5` is read as `i`, so that `x[i : i + 5]` is seen to have at most 5 elements."""
    node = read(item).node if is_tensor(item) and not item.ndim and item._dtype == INDEX and is_tracing() else None
    if (
        node is None
        or node.primitive not in (ew.add, ew.subtract)
        or not isinstance(node.operands[1].array, np.generic)
    ):
        return None if item is None else as_size(item)
    x, shift = node.operands
    return as_size(wrap(x, scalar=True)) + (1 if node.primitive is ew.add else -1) * int(shift.array)


def _bound(position: Size, size: Size) -> Size:
    if is_late(position) and not (is_provable(position) or is_provable(-1 - position)):
        return symbolic.call(symbolic.from_end, position, size, kind=int)
    return position + size if holds(position, operator.lt, 0) else position


def _sliced(key: slice, size: Size) -> tuple[Size, Size, Size]:
    """The first position, the step and the count."""
    start, stop, step = key.start, key.stop, key.step
    if step is None:
        if start is None and stop is None:
            return 0, 1, size
        if type(size) is int and (start is None or type(start) is int) and (stop is None or type(stop) is int):
            start, stop, _ = key.indices(size)
            return (start, 1, stop - start) if stop > start else (0, 1, 0)
    start, stop, step = _as_position(start), _as_position(stop), 1 if step is None else as_size(step)
    if holds(step, operator.gt, 0):
        first = 0 if start is None else larger(_bound(start, size), 0)
        end = size if stop is None else smaller(_bound(stop, size), size)
    elif holds(step, operator.lt, 0):
        first = size - 1 if start is None else smaller(_bound(start, size), size - 1)
        end = -1 if stop is None else larger(_bound(stop, size), -1)
    else:
        raise ValueError("slice step cannot be zero")
    count = range_length(first, end, step)
    if step == 1 and is_late(count) and start is not None and stop is not None:
        gap = stop - start
        count = symbolic.minimum(count, gap) if not is_late(gap) and holds(gap, operator.ge, 0) else count
    return (0, 1, 0) if count == 0 else (first, 1 if count == 1 else step, count)  # a vast step would overflow


def _position(index: Size, size: Size, axis: int) -> Size:
    is_negative = holds(index, operator.lt, 0)
    if holds(-index - 1 if is_negative else index, operator.ge, size):
        raise index_error(_out_of_bounds(axis).format(index=hint(index), size=hint(size)))
    return index + size if is_negative else index


def _proven_position(index: Expr, size: Size) -> Value | None:
    """For an index that needs no check on each run, such as a loop's counter."""
    for position in (index, index + size):
        if is_provable(position) and is_provable(size - 1 - position):
            return scalar_value(wrapped(position), INDEX)
    return None


def _limit(index: Value) -> Size | None:
    """A size such that the way `index` was made keeps it in [0, size)."""
    while (node := index.node) is not None:
        if node.primitive in (IOTA, ARGSORT, UNSTABLE_ARGSORT):
            return index.shape[-1]
        if node.primitive not in (RESHAPE, BROADCAST, TRANSPOSE):
            break
        index = node.operands[0]
    return None


def checked(index: Value, size: Size, axis: int = 0, *, wraps: bool = False) -> Value:
    """Integers brought into [0, size). They are checked now if they are constant, and else on each run.

    If it `wraps`, only an empty axis refuses them.
    """
    limit = _limit(index)
    if limit is not None and (limit == size or (not is_late(limit - size) and holds(limit, operator.le, size))):
        return index
    index = ew.cast(index, INDEX)
    if wraps and holds(size, operator.gt, 0):
        return ew.primitive_for(np.remainder)(index, size_value(size))
    contents = None if is_late(size) else known_contents(index)
    if contents is None:
        # A faulty index is replaced by 0, which an empty axis lacks too.
        may_be_empty = is_late(size) or holds(size, operator.eq, 0)
        if may_be_empty and holds(symbolic.minimum(product(index.shape), 1), operator.gt, size):
            raise index_error(f"an index is out of bounds for axis {axis} with size 0")
        return ew.check_index(index, size, _out_of_bounds(axis))
    if contents.size:
        lowest = int(contents.min())
        _position(lowest, size, axis)
        _position(int(contents.max()), size, axis)
        if lowest < 0:
            return ew.where(ew.less(index, 0), ew.add(index, size_value(size)), index)
    return index


def index_tensor(item: Any) -> Tensor:
    """An argument that holds indices. An empty list holds integers."""
    if type(item) is range and item.start == 0 and item.step == 1:
        return wrap(iota(len(item)))
    tensor = as_tensor(item)
    is_empty_list = 0 in tensor._layout.shape and not (is_tensor(item) or is_array(item))
    return wrap(ew.cast(read(tensor), INDEX)) if is_empty_list else tensor


def _classified(item: Any) -> Any:
    """A size for whatever acts as one known integer, else a tensor of integers or a mask."""
    kind = type(item)
    if kind is Symbolic and item.expr.kind is not bool:
        if item.expr.kind is not int:
            raise index_error(_VALID_KEYS)
        holder = state.context.holder_of(item.expr, INDEX) if item.expr.late else None
        return item.expr if holder is None else wrap(holder, scalar=True)
    if not (is_tensor(item) or is_array(item) or isinstance(item, list | tuple | range | bool | np.bool_)):
        if not hasattr(kind, "__index__"):
            raise index_error(_VALID_KEYS)
        return operator.index(item)
    tensor = index_tensor(item)
    if tensor._dtype.kind not in "biu":
        raise index_error("arrays used as indices must be of integer (or boolean) type")
    if tensor._is_scalar and tensor._dtype.kind != "b" and (read(tensor).constant or not is_tracing()):
        return int(state.context.contents(read(tensor)))
    return tensor


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if is_tensor(item) and item._dtype.kind == "b" else 1


def is_counter(item: Any) -> bool:
    """Whether it comes from a Python int of the call. As a value in the graph, it changes with no resize."""
    return isinstance(item, Expr) and not all(symbol.is_dimension or symbol.is_late for symbol in item.symbols)


def _is_worth_gathering(sizes: Shape, axis: int, items: list[Any]) -> bool:
    """Copying a short row costs less than a resize, and token ids would need one on every call.

    A GPU could not return such a row as a view.
    """
    if len(items) == len(sizes) and all(type(item) is not slice and _axes_used(item) == 1 for item in items):
        return True
    is_short = hint(product(sizes[:axis] + sizes[axis + 1 :])) <= _LONGEST_GATHERED_ROW
    return is_short and state.context.device.name == "cpu"


def select(tensor: Tensor, key: Any) -> Selection:
    items = list(key) if isinstance(key, tuple) else [key]
    sizes = tensor._layout.shape
    used = ellipses = 0
    numbers: dict[int, Expr | None] = {}  # the Python ints that the graph holds
    for number, item in enumerate(items):
        if type(item) is int or type(item) is slice:
            used += 1
        elif item is Ellipsis:
            ellipses += 1
        elif item is not None:
            items[number] = _classified(item)
            numbers[number] = unwrapped(item) if type(item) is Symbolic else None
            used += _axes_used(items[number])
    if ellipses > 1:
        raise index_error("an index can only have a single ellipsis ('...')")
    if used > len(sizes):
        raise index_error(f"too many indices for array: array is {len(sizes)}-dimensional, but {used} were indexed")

    cuts: list[tuple[Size, Size, Size]] = []  # for each axis of the tensor
    shape: list[Size] = []  # of the view
    picks: list[Value] = []
    picked: list[int] = []  # the view's axes that they index
    advanced: list[int] = []  # the items that NumPy places together: arrays, and integers too
    place, is_view = 0, True
    for number, item in enumerate(items):
        axis = len(cuts)
        if type(item) is slice:
            cuts.append(_sliced(item, sizes[axis]))
            shape.append(cuts[-1][2])
            continue
        if item is None:
            shape.append(1)
            continue
        if item is Ellipsis:
            covered = sizes[axis : axis + len(sizes) - used]
        else:
            place = place if advanced else len(shape)
            advanced.append(number)
            if is_tensor(item):
                covered = sizes[axis : axis + _axes_used(item)]
                is_mask = item._dtype.kind == "b"
                if is_mask:
                    picks.append(_mask(item, covered, axis))
                elif (held := numbers.get(number)) and (position := _proven_position(held, sizes[axis])):
                    picks.append(position)
                elif item.ndim and _has_other_empty_index(items, item):  # NumPy checks only the indices that it uses
                    picks.append(ew.cast(read(item), INDEX))
                else:
                    picks.append(
                        checked(read(item), sizes[axis], axis, wraps=state.follows_cupy and not item._is_scalar)
                    )
                is_view = is_view and item._is_scalar and not is_mask
            elif is_counter(item) and _is_worth_gathering(sizes, axis, items):
                covered = sizes[axis : axis + 1]
                picks.append(scalar_value(Symbolic(_position(item, sizes[axis], axis)), INDEX))  # type: ignore[arg-type]
            else:
                cuts.append((_position(item, sizes[axis], axis), 1, 1))
                continue
            picked += range(len(shape), len(shape) + (len(covered) or 1))
            if not covered:
                shape.append(1)  # a 0-d mask adds an axis, and selects it or not
        cuts += [(0, 1, size) for size in covered]
        shape += covered
    for size in sizes[len(cuts) :]:
        cuts.append((0, 1, size))
        shape.append(size)

    target = _basic_view(tensor, cuts, tuple(shape))
    is_scalar = not (ellipses or state.follows_cupy)  # if it is one element
    if not picks:
        return Selection(target, picks, 0, is_scalar and not shape, True)
    if picked != list(range(len(picked))):
        target = view(target, TRANSPOSE, (*picked, *[axis for axis in range(len(shape)) if axis not in picked]))
    is_element = is_scalar and len(picked) == len(shape) and not any(pick.shape for pick in picks)
    place = place if advanced[-1] - advanced[0] < len(advanced) else 0
    index_arrays = [item for item in items if is_tensor(item) and item._dtype.kind != "b"]
    return Selection(target, picks, place, is_element, is_view, index_arrays)


def _has_other_empty_index(items: Sequence[Any], own: Tensor) -> bool:
    counts = [product(i._layout.shape) for i in items if i is not own and is_tensor(i) and i._dtype.kind != "b"]
    return any(not is_late(count) and holds(count, operator.eq, 0) for count in counts)


def _mask(mask: Tensor, covered: Shape, first_axis: int) -> Value:
    for axis, (size, own) in enumerate(zip(covered, mask._layout.shape, strict=True), first_axis):
        if size != own and not holds(size, operator.eq, own):
            raise index_error(
                f"boolean index did not match indexed array along axis {axis}; "
                f"size of axis is {hint(size)} but size of corresponding boolean axis is {hint(own)}"
            )
    return reshape(read(mask), covered or (1,))


def _basic_view(tensor: Tensor, cuts: list[tuple[Size, Size, Size]], shape: Shape) -> Tensor:
    """The slice that `cuts` describe, with axes of size 1 added and dropped to give it `shape`."""
    if tensor._is_scalar:
        tensor = wrap(read(tensor))
    layout, path = tensor._layout, tensor._path
    if cuts:
        starts, steps, counts = zip(*cuts, strict=True)
        if counts != layout.shape or any(starts) or steps.count(1) < len(steps):
            layout, path = layout.sliced(starts, steps, counts), (*path, (SLICE, (starts, steps, counts)))
    if shape != layout.shape:
        strides = iter([stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1])
        layout = Layout(shape, tuple([0 if size == 1 else next(strides) for size in shape]), layout.offset)
        path = (*path, (RESHAPE, (shape,)))
    return handle(tensor._storage, path, layout, writeable=tensor._writeable)
