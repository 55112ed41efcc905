"""Changing the dtype, and the parts of complex numbers."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ops.conversion import asarray
from opruntime.ops.elementwise.ufuncs import call
from opruntime.ops.operands import real_dtype, result_order, value_of
from opruntime.ops.registry import NoNativeRule, implements
from opruntime.ops.shape_arguments import check_cast, memory_order
from opruntime.primitives import elementwise as ew
from opruntime.primitives.composites import REINTERPRET
from opruntime.primitives.dispatch import apply, holds, shape_error, shown, state
from opruntime.primitives.host import LibraryCall
from opruntime.primitives.views import broadcast_to, full, reshape, take_slice
from opruntime.tracing.eager import array_of, eager
from opruntime.tracing.following import following
from opruntime.tracing.tensor import Tensor, as_tensor, check_dtype, read, wrap, write


@implements(method="astype")
def astype(
    x: Tensor, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Tensor:
    dtype = np.dtype(dtype)
    check_dtype(dtype)
    if casting != "unsafe":
        check_cast(x._dtype, dtype, casting)
    layout, order = x._layout, order or "K"
    axes = memory_order(order, x.ndim, layout)
    is_in_order = order == "K" or (layout if axes is None else layout.transposed(axes)).is_row_major()
    if not copy and dtype == x._dtype and is_in_order:
        return x
    return wrap(ew.cast(read(x), dtype), scalar=x._is_scalar, order=axes)


@implements(np.astype)
def _astype_function(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    return astype(as_tensor(x), dtype, copy=copy)


def _part(tensor: Tensor, of_value: Callable[[Value], Value], of_array: Callable[[Any], Any]) -> Tensor:
    """A view of another dtype. A trace makes it a copy, so it is read-only, and no write is lost in it."""
    value = of_value(read(tensor))
    part = wrap(value, scalar=tensor._is_scalar, order=result_order(value.shape, [tensor]))
    if state.context is not eager:
        part = following(part, [tensor], lambda _: of_value(read(tensor)))
    elif not (tensor._is_scalar or part._is_tracked()):
        part = eager.tensor_of(of_array(array_of(tensor)), exposed=True, plain=value.constant)
    part._writeable = False
    return part


@implements(method="view")
def reinterpreted(x: Tensor, dtype: Any = None, type: Any = None) -> Tensor:
    if type not in (None, np.ndarray):
        raise trace_error(f"A Tensor cannot be viewed as {type!r}", "Take that view outside the step.")
    if dtype is None or dtype is np.ndarray or np.dtype(dtype) == x._dtype:
        return x if x._is_scalar else x[...]
    dtype, shape = np.dtype(dtype), x._layout.shape
    check_dtype(dtype)
    if dtype.itemsize == x.itemsize and x._dtype.kind in "biu" and dtype.kind in "iu":
        return _part(x, lambda value: ew.cast(value, dtype), lambda array: array.view(dtype))
    if dtype.itemsize != x.itemsize:
        if not shape or holds(shape[-1] * x.itemsize % dtype.itemsize, operator.ne, 0):
            raise shape_error(f"view: the last axis of {x._dtype}{list(shown(shape))} does not divide into {dtype}")
        shape = (*shape[:-1], shape[-1] * x.itemsize // dtype.itemsize)

    def reinterpret(value: Value) -> Value:
        x._require_untracked(f"A view as {dtype}")
        return apply(REINTERPRET, (value,), shape, dtype)

    return _part(x, reinterpret, lambda array: array.view(dtype))


@implements(np.real)
def real(val: Any) -> Tensor:
    x = as_tensor(val)
    return _part(x, lambda z: ew.cast(z, real_dtype(z.dtype)), lambda z: z.real) if x._dtype.kind == "c" else x


@implements(np.imag)
def imag(val: Any) -> Tensor:
    x = as_tensor(val)
    if x._dtype.kind != "c":
        zeros = wrap(
            full(x._layout.shape, 0, x._dtype), scalar=x._is_scalar, order=memory_order("A", x.ndim, x._layout)
        )
        zeros._writeable = False
        return zeros
    return _part(x, _imaginary_part, lambda z: z.imag)


def _imaginary_part(z: Value) -> Value:
    """No arithmetic will do: multiplying by -1j turns an infinite real part into NaN."""
    pairs = apply(REINTERPRET, (z,), (*z.shape, 2), real_dtype(z.dtype))
    return reshape(take_slice(pairs, (*[0] * z.ndim, 1), (1,) * pairs.ndim, (*z.shape, 1)), z.shape)


def _set_part(name: str) -> Any:
    def replaced(z: Any, part: Any) -> list[Any]:
        z = z.copy()
        setattr(z, name, part)
        return [z]

    def setter(x: Tensor, part: Any) -> None:
        shape = x._layout.shape
        if x._dtype.kind == "c":
            write(
                x, LibraryCall(name, replaced, [(shape, x._dtype)])([read(x), broadcast_to(value_of(part), shape)])[0]
            )
        elif name == "real":
            write(x, value_of(part))
        else:
            raise TypeError("array does not have imaginary part to set")

    return setter


for _name, _getter in (("real", real), ("imag", imag)):
    setattr(Tensor, _name, property(_getter, _set_part(_name)))


@implements(method="conj")
@implements(method="conjugate")
def conjugate(x: Tensor) -> Tensor:
    return call(np.conjugate, x) if x._dtype.kind == "c" else x


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Tensor:
    z = as_tensor(z)
    radians = call(np.arctan2, imag(z) if z._dtype.kind == "c" else 0, real(z))
    return radians * (180 / math.pi) if deg else radians


@implements(np.iscomplex)
def iscomplex(x: Any) -> Tensor:
    return imag(x) != 0 if as_tensor(x)._dtype.kind == "c" else (imag(x) != 0).copy()  # NumPy's is then row-major


@implements(np.isreal)
def isreal(x: Any) -> Tensor:
    return imag(x) == 0


@implements(np.real_if_close)
def real_if_close(a: Any, tol: Any = 100) -> Tensor:
    x = as_tensor(a)
    if x._dtype.kind == "c":
        raise NoNativeRule
    return asarray(x)
