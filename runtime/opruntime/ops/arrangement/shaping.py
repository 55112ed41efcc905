"""Views that rearrange an array's axes, and the reshapes that copy where NumPy's do."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.errors import trace_error
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout, common_axis_order
from opruntime.ir.symbolic import Expr, Shape, exact_quotient, product
from opruntime.ops.conversion import array, asarray
from opruntime.ops.registry import implements
from opruntime.ops.selection.indexing import getitem
from opruntime.ops.selection.masks import flat
from opruntime.ops.shape_arguments import (
    distinct_axes,
    fixed_int,
    is_sequence,
    listed,
    one_axis,
    order_letter,
    replaced,
    sizes_of,
)
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import apply, holds, shape_error, shown, state
from opruntime.primitives.elementwise import where
from opruntime.primitives.views import BROADCAST, RESHAPE, SLICE, TRANSPOSE, stretchable
from opruntime.tracing.following import following
from opruntime.tracing.ranges import is_late
from opruntime.tracing.scalars import as_shape, wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, doubt_copy, handle, read, view, wrap


def _alias(tensor: Tensor) -> Tensor:
    if tensor._is_scalar:
        return tensor
    return handle(tensor._storage, tensor._path, tensor._layout, writeable=tensor._writeable)


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    """For a shape that is known to fit."""
    if shape == tensor._layout.shape:
        return _alias(tensor)
    result = view(tensor, RESHAPE, shape)
    return result if result._storage is tensor._storage else _copied_for_now(result, tensor, reshape_is_view, shape)


def reshape_is_view(ndim: int, *sizes: int) -> int:
    """Of a layout's shape and strides, then the new shape."""
    return int(Layout(sizes[:ndim], sizes[ndim : 2 * ndim]).reshaped(sizes[2 * ndim :]) is not None)


def ravel_is_view(ndim: int, *sizes: int) -> int:
    return int(Layout(sizes[:ndim], sizes[ndim:]).is_row_major())


def _copied_for_now(copy: Tensor, source: Tensor, is_view: Callable[..., int], shape: Shape = ()) -> Tensor:
    """Other sizes may make NumPy's result a view, as `x[:, :k]` is contiguous when k is the width. A write checks."""
    layout = source._layout
    verdict = symbolic.call(is_view, source.ndim, *layout.shape, *layout.strides, *shape, kind=int)
    if isinstance(verdict, Expr) and not source._is_scalar:
        if verdict.late:  # or updating `w` after a use of `w[:, :n].ravel()` would be refused for one `n`
            copy._storage.unless_written += (verdict,)

            def refresh(own: Value) -> Value:
                is_shared = state.context.scalar(verdict, np.dtype(bool))
                return where(is_shared, apply(RESHAPE, (read(source),), own.shape), own)

            return following(copy, [source], refresh)
        doubt_copy(copy, source, (verdict,))
    return copy


def permuted(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return _alias(tensor) if list(axes) == sorted(axes) else view(tensor, TRANSPOSE, tuple(axes))


def _resolved(old: Shape, requested: Shape) -> Shape:
    """The requested shape with its unknown size filled in, checked against the old one."""
    total, shape = product(old), requested
    unknown = [axis for axis, size in enumerate(requested) if holds(size, operator.lt, 0)]
    if len(unknown) > 1:
        raise shape_error("reshape: can only specify one unknown dimension")
    if unknown:
        known = product(replaced(requested, unknown[0]))
        quotient = exact_quotient(total, known)
        if (quotient is not None and is_late(known)) or holds(known, operator.ne, 0):
            shape = replaced(requested, unknown[0], total // known if quotient is None else quotient)
    if (unknown and shape is requested) or not holds(product(shape), operator.eq, total):
        raise shape_error(f"reshape: cannot reshape an array of shape {shown(old)} into shape {shown(requested)}")
    return shape


@implements(np.reshape)
def reshape(a: Any, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: bool | None = None) -> Tensor:
    tensor = as_tensor(a)
    sizes = _resolved(tensor._layout.shape, as_shape(listed(newshape if shape is None else shape)))
    if order in ("K", "k"):
        raise ValueError("order 'K' is not permitted for reshaping")
    if order != "C" and order_letter(order, tensor._layout) == "F":
        return transpose(reshape(transpose(tensor), tuple(map(wrapped, sizes[::-1])), copy=copy))
    if copy is False and tensor._layout.reshaped(sizes) is None:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return reshaped(array(tensor, order="C") if copy else tensor, sizes)


@implements(method="reshape")
def _reshape_method(tensor: Tensor, *shape: Any, order: Any = "C", copy: bool | None = None) -> Tensor:
    if not shape:
        raise TypeError("reshape() takes exactly 1 argument (0 given)")
    return reshape(tensor, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _in_reading_order(tensor: Tensor, order: Any) -> Tensor:
    layout = tensor._layout
    letter = order_letter(order, layout)
    if letter == "K":
        return permuted(tensor, common_axis_order([layout.broadcast(layout.shape)]))
    return tensor if letter == "C" else transpose(tensor)


@implements(np.ravel, method="ravel")
def ravel(a: Any, order: Any = "C") -> Tensor:
    tensor = _in_reading_order(as_tensor(a), order)
    if not tensor._layout.is_row_major():
        return _copied_for_now(flatten(tensor), tensor, ravel_is_view)
    return reshaped(tensor, (product(tensor._layout.shape),))


@implements(method="flatten")
def flatten(tensor: Tensor, order: Any = "C") -> Tensor:
    return wrap(flat(read(_in_reading_order(tensor, order))))


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Tensor:
    tensor = as_tensor(a)
    if axes is None:
        return permuted(tensor, range(tensor.ndim)[::-1])
    if len(listed(axes)) != tensor.ndim:
        raise shape_error(f"transpose: axes {axes} don't match an array of shape {shown(tensor._layout.shape)}")
    return permuted(tensor, distinct_axes(axes, tensor.ndim))


@implements(method="transpose")
def _transpose_method(tensor: Tensor, *axes: Any) -> Tensor:
    return transpose(tensor, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(a: Any, axis1: Any, axis2: Any) -> Tensor:
    tensor = as_tensor(a)
    axes = list(range(tensor.ndim))
    first, second = one_axis(axis1, len(axes)), one_axis(axis2, len(axes))
    axes[first], axes[second] = second, first
    return permuted(tensor, axes)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Any) -> Tensor:
    if as_tensor(x).ndim < 2:
        raise shape_error("matrix transpose with ndim < 2 is undefined")
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Tensor:
    tensor = as_tensor(a)
    sources, destinations = distinct_axes(source, tensor.ndim), distinct_axes(destination, tensor.ndim)
    if len(sources) != len(destinations):
        raise shape_error("moveaxis: `source` and `destination` must have the same number of elements")
    moved = dict(zip(destinations, sources, strict=True))
    staying = (axis for axis in range(tensor.ndim) if axis not in sources)
    return permuted(tensor, [moved[axis] if axis in moved else next(staying) for axis in range(tensor.ndim)])


@implements(np.rollaxis)
def rollaxis(a: Any, axis: Any, start: Any = 0) -> Tensor:
    ndim = as_tensor(a).ndim
    axis, start = one_axis(axis, ndim), ndim if start == ndim else one_axis(start, ndim)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.squeeze, method="squeeze")
def squeeze(a: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(a)
    shape = tensor._layout.shape
    if not shape and axis in (0, -1):
        axis = None
    asked = range(len(shape)) if axis is None else distinct_axes(axis, len(shape))
    dropped = [number for number in asked if holds(shape[number], operator.eq, 1)]
    if axis is not None and len(dropped) < len(asked):
        raise shape_error(f"squeeze: cannot drop axis {axis} of shape {shown(shape)}, whose size is not one")
    if not dropped:
        return tensor
    return getitem(tensor, (*[0 if number in dropped else slice(None) for number in range(len(shape))], ...))


@implements(np.expand_dims)
def expand_dims(a: Any, axis: Any) -> Tensor:
    tensor = asarray(a)
    ndim = tensor.ndim + (len(axis) if is_sequence(axis) else 1)
    added, sizes = distinct_axes(axis, ndim), iter(tensor._layout.shape)
    return reshaped(tensor, tuple([1 if number in added else next(sizes) for number in range(ndim)]))


def at_least(item: Any, ndim: int) -> Tensor:
    tensor = array(item, copy=None, ndmin=min(ndim, 2))
    return expand_dims(tensor, 2) if tensor.ndim < ndim else tensor


def _register_at_least(function: Any, ndim: int) -> None:
    @implements(function)
    def rule(*arrays: Any) -> Any:
        return at_least(arrays[0], ndim) if len(arrays) == 1 else tuple([at_least(item, ndim) for item in arrays])


for _ndim, _function in enumerate((np.atleast_1d, np.atleast_2d, np.atleast_3d), 1):
    _register_at_least(_function, _ndim)


def _stretched(tensor: Tensor, shape: Shape) -> Tensor:
    source = stretchable(tensor._layout.shape, shape)
    if source is None:
        raise shape_error(f"broadcast_to: cannot broadcast shape {shown(tensor._layout.shape)} to {shown(shape)}")
    if source != tensor._layout.shape:  # a symbolic size is 1 in this call
        tensor = view(tensor, SLICE, (0,) * len(source), (1,) * len(source), source)
    return view(tensor, BROADCAST, shape, writeable=False)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    return _stretched(asarray(array), sizes_of(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Tensor, ...]:
    tensors = [asarray(item) for item in arrays]
    ((shape, _),) = ew.where.infer(ew.aligned("broadcast_arrays", [read(tensor) for tensor in tensors]))
    return tuple([tensor if tensor._layout.shape == shape else _stretched(tensor, shape) for tensor in tensors])


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Tensor:
    tensor = as_tensor(m)
    axes = range(tensor.ndim) if axis is None else distinct_axes(axis, tensor.ndim)
    return getitem(tensor, tuple([slice(None, None, -1 if number in axes else None) for number in range(tensor.ndim)]))


@implements(np.flipud)
def flipud(m: Any) -> Tensor:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Any) -> Tensor:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = distinct_axes(axes, as_tensor(m).ndim)
    turns = fixed_int(k % 4)
    flipped = flip(m, [(), second, (first, second), first][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def _set_shape(tensor: Tensor, shape: Any) -> None:
    if tensor._storage.origin is not None and not tensor._path:
        raise trace_error("The shape of the caller's array cannot be changed in a step", "Use x = x.reshape(shape).")
    result = reshape(tensor, shape)
    if result._storage is not tensor._storage:
        raise AttributeError("Incompatible shape for in-place modification. Use `.reshape()` to make a copy.")
    tensor._path, tensor._layout = result._path, result._layout


Tensor.shape = vars(Tensor)["shape"].setter(_set_shape)  # type: ignore[method-assign]
Tensor.T = property(transpose)  # type: ignore[attr-defined]
Tensor.mT = property(matrix_transpose)  # type: ignore[attr-defined]
