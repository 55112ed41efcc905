"""`np.array` and its kin: tensors from tensors, scalars and nested sequences of those."""

from itertools import islice
from typing import Any

import numpy as np

from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Shape
from opruntime.ops.operands import FLOAT64, WEAK, refuse
from opruntime.ops.registry import implements
from opruntime.ops.shape_arguments import is_column_major, memory_order, order_letter
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import same_shape, shape_error, shown, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.views import RESHAPE, SLICE, empty, reshape, update
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.scalars import scalar_value
from opruntime.tracing.tensor import Tensor, as_tensor, check_dtype, holds_traced, is_array, is_tensor, read, view, wrap


def new_dtype(dtype: Any) -> np.dtype[Any]:
    result: np.dtype[Any] = np.dtype(dtype)
    check_dtype(result)
    return result


def converted(item: Any, dtype: np.dtype[Any]) -> Value:
    """`item` as an assignment converts it: arrays are cast, and Python's numbers must fit."""
    if type(item) in WEAK:
        return scalar_value(item, dtype)
    if isinstance(item, list | tuple):
        return _from_nested(item, dtype)
    return cast(read(as_tensor(item)), dtype)


def assigned(item: Any, dtype: np.dtype[Any]) -> Value:
    """`converted`, where NumPy makes a Python int of a scalar of its own, which then has to fit a signed integer."""
    is_scalar = item._is_scalar if is_tensor(item) else isinstance(item, np.generic)
    may_overflow = dtype.kind == "i" and is_scalar and item.dtype.kind in "iuf" and not np.can_cast(item.dtype, dtype)
    if may_overflow and not state.follows_cupy:
        _check_fit(read(as_tensor(item)), dtype)
    return converted(item, dtype)


def _check_fit(number: Value, dtype: np.dtype[Any]) -> None:
    bound = 2 ** (8 * dtype.itemsize - 1)
    if number.dtype.kind == "f":
        refuse(ew.not_equal(number, number), "cannot convert float NaN to integer")
        number = ew.primitive_for(np.trunc)(cast(number, FLOAT64))
    is_outside = ew.greater_equal(number, bound)
    if number.dtype.kind != "u":
        is_outside = ew.logical_or(is_outside, ew.less(number, -bound))
    refuse(is_outside, f"a scalar is out of bounds for {dtype}", OverflowError)


def _leaves(item: Any, position: tuple[int, ...], found: dict[tuple[int, ...], Any]) -> Shape:
    """The shape of a nested sequence. Its scalars and arrays are put in `found`, by position."""
    if not isinstance(item, list | tuple | range) or not item:
        found[position] = item if type(item) in WEAK else as_tensor(item)
        return found[position]._layout.shape if is_tensor(found[position]) else ()
    first, *others = [_leaves(part, (*position, index), found) for index, part in enumerate(item)]
    for other in others:
        if not same_shape(first, other):
            raise shape_error(f"array: the sequence is inhomogeneous, with shapes {shown(first)} and {shown(other)}")
    return (len(item), *first)


def _from_nested(items: Any, dtype: np.dtype[Any] | None) -> Value:
    if not holds_traced(items):
        return read(as_tensor(np.array(items, dtype)))
    leaves: dict[tuple[int, ...], Any] = {}
    shape = _leaves(items, (), leaves)
    if dtype is None:
        dtype = np.result_type(*{leaf._dtype if is_tensor(leaf) else leaf.__class__ for leaf in leaves.values()})
    numbers = [position for position, leaf in leaves.items() if not isinstance(leaf, Overrides)]
    if numbers and all(type(size) is int for size in shape):
        background = np.zeros(shown(shape), dtype)
        for position in numbers:
            background[position] = leaves.pop(position)
        result = read(as_tensor(background))
    else:
        result = empty(shape, dtype)
    for position, leaf in leaves.items():
        rest = shape[len(position) :]
        place = (position + (0,) * len(rest), (1,) * len(shape), (1,) * len(position) + rest)
        result = update(result, ((SLICE, place),), reshape(assigned(leaf, dtype), place[2]))
    return result


def _has_order(tensor: Tensor, order: Any) -> bool:
    if order is None or str(order).upper() in ("A", "K"):
        return True
    return tensor._layout.is_row_major() if order_letter(order) == "C" else is_column_major(tensor._layout)


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int = 0,
    like: Any = None,
) -> Tensor:
    dtype = None if dtype is None else new_dtype(dtype)
    if is_tensor(object) or is_array(object):
        result = as_tensor(object)
        dtype = result._dtype if dtype is None else dtype
        is_copied = copy or result._is_scalar or dtype != result._dtype or not _has_order(result, order)
        if is_copied:
            order = "K" if order in ("A", "a") and dtype != result._dtype else order  # NumPy's cast ignores "A"
            result = wrap(cast(read(result), dtype), order=memory_order(order or "K", result.ndim, result._layout))
    else:
        if isinstance(object, list | tuple):
            value = _from_nested(object, dtype)
        else:
            value = read(as_tensor(object)) if dtype is None else converted(object, dtype)
        result, is_copied = wrap(value, order=memory_order("F", value.ndim) if order in ("F", "f") else None), True
    if is_copied and copy is False:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if 0 < ndmax < result.ndim:
        raise shape_error(f"array: {result.ndim} dimensions are more than ndmax={ndmax}")
    missing = ndmin - result.ndim
    return view(result, RESHAPE, (1,) * missing + result._layout.shape) if missing > 0 else result


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None, like: Any = None
) -> Tensor:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.require)
def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> Tensor:
    wanted = {name[0].upper() for name in requirements or ()}
    if wanted >= {"C", "F"}:
        raise ValueError('Cannot specify both "C" and "F" order')
    order = next(iter(wanted & {"C", "F"}), "A")
    result = asarray(a, dtype, order)
    if "O" in wanted and result._storage.origin is not None and not result._path:
        raise trace_error("Whether an argument owns its data can differ from call to call", "Use x.copy().")
    is_enough = ("W" not in wanted or result._writeable) and ("O" not in wanted or not result._path)
    return result if is_enough else array(result, order=order)


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Tensor:
    dtype = new_dtype(dtype)  # before the iterator is used up
    items = list(iter if count < 0 else islice(iter, int(count)))
    if len(items) < count:
        raise ValueError(f"iterator too short: Expected {count} but iterator had only {len(items)} items.")
    return array(items, dtype)


@implements(np.copy)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Tensor:
    return array(a, order=order)


@implements(method="copy")
def _copy_method(tensor: Tensor, order: Any = "C") -> Tensor:
    return wrap(read(tensor), scalar=tensor._is_scalar, order=memory_order(order, tensor.ndim, tensor._layout))
