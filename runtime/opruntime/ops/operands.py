"""What the arithmetic rules share: weak scalars, promotion, axes, and the memory order and `out=` of results."""

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opruntime.errors import at_line, user_line
from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout, common_axis_order
from opruntime.ir.symbolic import Expr, Shape, Size, hint, product
from opruntime.ops.registry import NoNativeRule
from opruntime.ops.shape_arguments import check_cast, distinct_axes, is_column_major, known_contents
from opruntime.primitives.dispatch import holds, literal, same_shape, shape_error, shown, state
from opruntime.primitives.elementwise import cast, check_index, equal, logical_not
from opruntime.primitives.views import INDEX, size_value
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import Symbolic, is_size_polynomial, scalar_value, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, is_array, is_tensor, read, wrap, write

DType = np.dtype[Any]
Operand = Any  # a Tensor, or a Python scalar, symbolic or not
Order = Sequence[int] | None  # axes from the outermost in memory; None is row-major

BOOL, FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.float16, np.float32, np.float64))
_LARGE = 1 << 14  # elements
WEAK = frozenset([bool, int, float, complex, Symbolic])


def as_operand(item: Any) -> Operand:
    """A tensor for anything but a Python scalar, which stays weak in promotion."""
    kind = type(item)
    return item if kind is Tensor or kind in WEAK else as_tensor(item)


def kind_of(operand: Operand) -> Any:
    """What promotion sees of an operand: its dtype, or the type of a Python scalar."""
    return operand.__class__ if type(operand) in WEAK else operand._dtype


def value_as(operand: Operand, dtype: DType) -> Value:
    if type(operand) in WEAK:
        return scalar_value(operand, dtype)
    value = read(operand)
    return value if value.dtype is dtype else cast(value, dtype)


def value_of(item: Any) -> Value:
    return read(as_tensor(item))


def promoted(*operands: Operand) -> DType:
    """`np.result_type` of operands."""
    return _promoted(*map(kind_of, operands))


@lru_cache(maxsize=512, typed=True)
def _promoted(*kinds: Any) -> DType:
    return np.result_type(*[kind() if type(kind) is type else kind for kind in kinds])


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def widened(dtype: DType) -> DType:
    """The dtype in which many terms of `dtype` are accumulated."""
    return FLOAT32 if is_half(dtype) else dtype


def inexact(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind in "biu" else dtype


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def as_mask(where: Any) -> Value:
    """The `where=` of a ufunc or a reduction."""
    mask = value_of(where)
    if mask.dtype != BOOL and (is_tensor(where) or is_array(where)):
        raise TypeError(f"Cannot cast array data from {mask.dtype!r} to dtype('bool') according to the rule 'safe'")
    return cast(mask, BOOL)


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The non-negative axes that an `axis=` names, in the order given."""
    if axis is None:
        return tuple(range(ndim))
    return (normalize_axis_index(axis, ndim),) if type(axis) is int else tuple(distinct_axes(axis, ndim))


def size_along(shape: Shape, axes: Iterable[int]) -> Size:
    return product([shape[axis] for axis in axes])


def _size_in_graph(size: Size) -> Value:
    if isinstance(size, Expr) and is_size_polynomial(size):
        return scalar_value(wrapped(size), INDEX)  # which needs no host for the count of a mask
    return size_value(size)


def size_as(size: Size, dtype: DType) -> Value:
    return literal(size, dtype) if type(size) is int else cast(_size_in_graph(size), dtype)


def require_elements(size: Size, message: str) -> None:
    """Raise ValueError if `size` is 0. A late size is checked in the run, which saves asking the host."""
    if is_late(size):
        refuse(equal(_size_in_graph(size), 0), message)
    elif holds(size, operator.eq, 0):
        raise shape_error(message)


def leave_large_to_numpy(*values: Value) -> None:
    """For a rule that loses to NumPy's own method: use that where a host node costs next to nothing beside it."""
    is_large = sum([hint(product(value.shape)) for value in values if not value.constant]) >= _LARGE
    if is_large and state.context.device_for("a rule", *values).xp is np and state.context.may_stop:
        raise NoNativeRule


def refuse(condition: Value, message: str, error: type[Exception] = ValueError) -> None:
    """Raise `error` if any element of a bool value is true: now if it is constant, and else on each run."""
    contents = condition.array if isinstance(condition.array, np.generic) else known_contents(condition)
    if contents is None:
        check_index(condition, 1, message, error)
    elif contents.any():
        raise error(at_line(message, user_line()))


def require(condition: Value, message: str, error: type[Exception] = ValueError) -> None:
    refuse(logical_not(condition), message, error)


def result_order(shape: Shape, operands: Iterable[Operand]) -> Order:
    """The memory order of an elementwise result."""
    if len(shape) < 2:
        return None
    return order_like(shape, *[operand._layout for operand in operands if type(operand) not in WEAK])


@lru_cache(maxsize=1024)
def order_like(shape: Shape, *layouts: Layout) -> Order:
    if all(layout.is_row_major() for layout in layouts):
        return None
    order = common_axis_order([layout.broadcast(shape) for layout in layouts])
    return None if order == sorted(order) else tuple(order)


def chosen_order(order: Any, shape: Shape, operands: Sequence[Operand]) -> Order:
    """The memory order that an `order=` argument asks for."""
    letter = "K" if order is None else str(order).upper()
    if letter == "K":
        return result_order(shape, operands)
    if letter not in ("C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "A" and all(is_column_major(operand._layout) for operand in operands if type(operand) not in WEAK):
        letter = "F"
    return range(len(shape))[::-1] if letter == "F" else None


def elementwise_result(value: Value, *operands: Operand) -> Tensor:
    return wrap(value, scalar=True, order=result_order(value.shape, operands))


def as_target(out: Any) -> Tensor:
    """The tensor for an `out=` argument."""
    if type(out) is tuple and len(out) == 1:
        (out,) = out
    if out._is_scalar if is_tensor(out) else not is_array(out):
        raise TypeError("return arrays must be of ArrayType")
    return as_tensor(out)


def deliver(value: Value, out: Any = None, order: Order = None) -> Tensor:
    """A function's result: `out`, which has exactly its shape, or else a new array or NumPy scalar."""
    if out is None:
        return wrap(value, scalar=True, order=order)
    target = as_target(out)
    if not same_shape(target._layout.shape, value.shape):
        raise shape_error(f"out has shape {shown(target._layout.shape)}, but the result has {shown(value.shape)}")
    write(target, value)
    return target


def delivered(result: Tensor, out: Any, casting: Any = "same_kind") -> Tensor:
    """As `deliver`, for a function that has made its result already and casts to `out` by a rule."""
    if out is None:
        return result
    check_cast(result._dtype, as_target(out)._dtype, casting)
    return deliver(read(result), out)
