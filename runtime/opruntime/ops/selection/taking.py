"""`take`, `put` and the other functions that read or write at indices or under a mask."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape, Size, product
from opruntime.ops.arrangement.joining import along
from opruntime.ops.arrangement.shaping import at_least, flatten, ravel, reshaped
from opruntime.ops.conversion import asarray, assigned, converted
from opruntime.ops.operands import WEAK, as_mask, delivered, require
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.selection.indexing import getitem, setitem, with_rank
from opruntime.ops.selection.keys import checked, index_error, index_tensor, open_grid, progression, smaller
from opruntime.ops.selection.masks import flat, true_positions, truth, unravelled
from opruntime.ops.shape_arguments import check_cast, one_axis, replaced
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shape_error, shown, state
from opruntime.primitives.indexing import gather
from opruntime.primitives.reductions import reduce, scan
from opruntime.primitives.views import INDEX, broadcast_to, iota, reshape, size_value, transpose
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read, wrap, write, write_at


def integers(item: Any) -> Value:
    """An argument that holds indices or counts, as int64."""
    tensor = index_tensor(item)
    check_cast(tensor._dtype, INDEX, "same_kind")
    return ew.cast(read(tensor), INDEX)


def in_range(index: Value, size: Size, mode: Any, axis: int = 0) -> Value:
    """`index` brought into [0, size) as `mode` says."""
    if mode in ("raise", "wrap", None) or holds(size, operator.eq, 0):
        return checked(index, size, axis, wraps=mode == "wrap" or (mode is None and state.follows_cupy))
    if mode == "clip":
        return ew.minimum(ew.maximum(index, 0), size_value(size - 1))
    raise ValueError(f"mode must be 'clip', 'raise' or 'wrap', not {mode!r}")


def taken(x: Value, index: Value, axis: int) -> Value:
    """`np.take`, for an index that is in range."""
    result = gather(transpose(x, (axis, *range(axis), *range(axis + 1, x.ndim))), [index])
    end = index.ndim + axis
    return transpose(result, (*range(index.ndim, end), *range(index.ndim), *range(end, result.ndim)))


def with_axis(a: Any, axis: Any) -> tuple[Value, int]:
    """The operand and axis of a function for which no axis means the flattened array."""
    x = read(as_tensor(a))
    if axis is None or not x.ndim:
        x, axis = flat(x), axis or 0
    return x, one_axis(axis, x.ndim)


def cycled(values: Value, count: Size) -> Value:
    """The elements of `values`, repeated or cut to `count`."""
    values = flat(values)
    if values.shape[0] in (1, count):
        return broadcast_to(values, (count,))
    return gather(values, [in_range(iota(count), values.shape[0], "wrap")])


def _destination(item: Any, function: str) -> Tensor:
    if not (is_tensor(item) or is_array(item)) or as_tensor(item)._is_scalar:
        raise TypeError(f"{function}: the destination must be an array, not {item.__class__.__name__}")
    return as_tensor(item)


@implements(np.take, method="take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = None) -> Tensor:
    x, axis = with_axis(a, axis)
    return delivered(wrap(taken(x, in_range(integers(indices), x.shape[axis], mode, axis), axis), scalar=True), out)


def _key_along(tensor: Tensor, indices: Any, axis: Any) -> tuple[Tensor, ...]:
    index, axis = as_tensor(indices), one_axis(axis, tensor.ndim)
    if index._dtype.kind not in "iu":
        raise index_error("`indices` must be an integer array")
    if index.ndim != tensor.ndim:
        raise shape_error("`indices` and `arr` must have the same number of dimensions")
    return tuple([index if n == axis else wrap(line) for n, line in enumerate(open_grid(tensor._layout.shape))])


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Tensor:
    tensor = ravel(arr) if axis is None else as_tensor(arr)
    return getitem(tensor, _key_along(tensor, indices, axis or 0))


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    tensor = ravel(arr) if axis is None else as_tensor(arr)
    setitem(tensor, _key_along(tensor, indices, axis or 0), values)
    if axis is None:
        _write_back(tensor, as_tensor(arr))


def _write_back(line: Tensor, source: Tensor) -> None:
    """Carry a write to `ravel(source)` over to the source, if that was a copy."""
    if line._storage is not source._storage:
        write(source, reshape(read(line), source._layout.shape))


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: Any = None) -> None:
    target = _destination(a, "put")
    shape, values = target._layout.shape, converted(v, target._dtype)
    index = flat(in_range(integers(ind), product(shape), mode))
    if holds(product(values.shape), operator.gt, 0):
        write_at(at_least(target, 1), unravelled(index, shape), cycled(values, index.shape[0]))


@implements(method="put")
def _put_method(tensor: Tensor, indices: Any, values: Any, mode: Any = None) -> None:
    put(tensor, indices, values, mode)


def _mask_for(target: Tensor, mask: Any) -> Value:
    return reshape(truth(mask), target._layout.shape)


def _values_for(target: Tensor, values: Any) -> Value:
    """An array must be safe to cast, unlike a scalar or a list."""
    if is_array(values) or (is_tensor(values) and not values._is_scalar):
        check_cast(values.dtype, target._dtype, "safe")
    return converted(values, target._dtype)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    target = _destination(a, "putmask")
    x, chosen, source = read(target), _mask_for(target, mask), _values_for(target, values)
    if holds(product(source.shape), operator.gt, 0):
        write(target, ew.where(chosen, reshape(cycled(source, product(x.shape)), x.shape), x))


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    target = _destination(arr, "place")
    chosen, source = _mask_for(target, mask), flat(_values_for(target, vals))
    if holds(source.shape[0], operator.eq, 0):
        require(ew.logical_not(chosen), "Cannot insert from an empty array!")
        return
    ordinal = in_range(ew.subtract(scan("add", ew.cast(flat(chosen), INDEX)), 1), source.shape[0], "wrap")
    write(target, ew.where(chosen, gather(source, [reshape(ordinal, chosen.shape)]), read(target)))


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = _destination(dst, "copyto")
    is_weak = type(src) in WEAK
    check_cast(
        np.result_type(target._dtype, src.__class__()) if is_weak else asarray(src)._dtype, target._dtype, casting
    )
    values = with_rank(converted(src, target._dtype), target.ndim)
    if where is not True:
        values = ew.where(as_mask(where), values, read(target))
    write(target, values)


@implements(method="fill")
def fill(tensor: Tensor, value: Any) -> None:
    number = assigned(value, tensor._dtype)
    if number.ndim:
        raise shape_error(f"fill: the value must be a scalar, not of shape {shown(number.shape)}")
    write(tensor, number)


@implements(np.choose, method="choose")
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Tensor:
    options = list(choices)
    if not options:
        raise ValueError("choose: 0-length sequence.")
    dtype = np.result_type(*[item.__class__() if type(item) in WEAK else asarray(item) for item in options])
    index = integers(a)
    if mode == "raise":
        require(is_within(index, len(options)), "invalid entry in choice array")
    else:
        index = in_range(index, len(options), mode)
    result = converted(options[0], dtype)
    for number, option in enumerate(options):
        result = ew.where(ew.equal(index, number), converted(option, dtype), result)
    return delivered(wrap(result, scalar=True), out, "unsafe")


def is_within(index: Value, size: Size) -> Value:
    return ew.logical_and(ew.greater_equal(index, 0), ew.less(index, size_value(size)))


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Tensor:
    (x, axis), chosen = with_axis(a, axis), wrap(truth(condition))
    if chosen.ndim != 1:
        raise shape_error("compress: condition must be a 1-d array")
    length = smaller(chosen._layout.shape[0], x.shape[axis])
    if length != chosen._layout.shape[0]:
        require(ew.logical_not(read(along(chosen, 0, length, None))), "compress: index out of bounds", IndexError)
    key = (*[slice(None)] * axis, along(chosen, 0, None, length))
    return delivered(wrap(read(getitem(along(wrap(x), axis, None, length), key))), out)


@implements(method="compress")
def _compress_method(tensor: Tensor, condition: Any, axis: Any = None, out: Any = None) -> Tensor:
    return compress(condition, tensor, axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Tensor:
    return compress(ravel(condition), arr)


@implements(np.ix_)
def ix(*sequences: Any) -> tuple[Tensor, ...]:
    lines = [index_tensor(sequence) for sequence in sequences]
    if any(line.ndim != 1 for line in lines):
        raise shape_error("Cross index must be 1 dimensional")
    lines = [wrap(true_positions(read(line))) if line._dtype.kind == "b" else line for line in lines]
    ones: Shape = (1,) * len(lines)
    return tuple([reshaped(line, replaced(ones, axis, *line._layout.shape)) for axis, line in enumerate(lines)])


@implements(np.trim_zeros)
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Tensor:
    tensor, sides = as_tensor(filt), trim.lower()
    if tensor.ndim != 1 or sides not in ("fb", "bf", "f", "b") or axis not in (None, 0, -1):
        raise NoNativeRule
    kept, (size,) = truth(tensor), tensor._layout.shape

    def zeros_before(distance: Value) -> Size:
        nearest = reduce("minimum", ew.where(kept, distance, size_value(size)), [0])
        return state.context.size_from(reshape(ew.minimum(nearest, size_value(size)), ()))

    start = zeros_before(iota(size)) if "f" in sides else 0
    stop = size - zeros_before(progression(size - 1, -1, size)) if "b" in sides else size
    return along(tensor, 0, start, stop)


class Flat(Overrides):
    """`x.flat`: the elements in row-major order, whatever the strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.base = tensor

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(ravel(self.base))

    def copy(self) -> Tensor:
        return flatten(self.base)

    _as_tensor = copy

    def __getitem__(self, key: Any) -> Tensor:
        return getitem(flatten(self.base), key).copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        line, values = ravel(self.base), converted(value, self.base._dtype)
        if values.ndim:
            shape = getitem(line, key)._layout.shape
            values = reshape(cycled(values, product(shape)), shape)
        setitem(line, key, wrap(values))
        _write_back(line, self.base)


def _flat_comparison(name: str) -> Any:
    return lambda self, other: getattr(operator, name)(self.copy(), other.copy() if type(other) is Flat else other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Flat, f"__{_name}__", _flat_comparison(_name))

Tensor.flat = property(Flat, lambda tensor, value: Flat(tensor).__setitem__(..., value))  # type: ignore[attr-defined]
