"""Executes primitives on values that hold real arrays.

A value that is `constant` belongs to no device: a literal, a NumPy array given to an op, or anything
computed from those alone. It lies on the host and goes wherever the op's other operands are.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device
from opruntime.backends.base import Array, Device
from opruntime.errors import at_line, trace_error, user_line
from opruntime.ir.graph import Primitive, Value
from opruntime.ir.layout import Layout, inverse_permutation
from opruntime.ir.symbolic import Expr, evaluate
from opruntime.primitives.dispatch import state, using
from opruntime.primitives.elementwise import CHECK_INDEX
from opruntime.primitives.host import HostPrimitive
from opruntime.primitives.views import EMPTY, IDENTITY, IOTA, SIZE, UPDATE, Path, View
from opruntime.tracing._eager import HostView, layout_of
from opruntime.tracing._eager import held as held
from opruntime.tracing.gpu_checks import launch_check, raise_failed_check
from opruntime.tracing.op_cache import cache


def array_in(value: Value) -> Array:
    array = value.array
    if array is None:
        raise trace_error("A traced value was used after its trace had ended", "Return it from the step.")
    return np.asarray(array) if isinstance(array, np.generic) else array


def common_device(name: str, operands: Sequence[Value]) -> Device:
    devices = list(dict.fromkeys([device_of(operand.array) for operand in operands if not operand.constant]))
    if len(devices) > 1:
        problem = f"{name}: the operands are on two devices, {devices[0].name} and {devices[1].name}"
        raise ValueError(f"{at_line(problem, state.line or user_line())}. Move one with rt.asarray(x, device).")
    return devices[0] if devices else get_device("cpu")


def copied(array: Array, device: Device | None = None) -> Array:
    """A row-major copy, on the array's own device unless another is given."""
    return cache.run(IDENTITY, (), device or device_of(array), [array])[0]


def store(target: Array, source: Array) -> None:
    """`target[...] = source`, for arrays of one shape and dtype that do not overlap."""
    cache.run(IDENTITY, (), device_of(target), [target, source], in_place=True)


def view_of(array: Array, layout: Layout) -> Array:
    if isinstance(array, np.ndarray):
        return HostView(layout, array.itemsize).of(array)
    device, size = device_of(array), array.itemsize
    shape: Any = layout.shape
    strides: Any = tuple([stride * size for stride in layout.strides])
    return device.view(array, device.address(array) + layout.offset * size, array.dtype, shape, strides)


def view_at(array: Array, path: Path) -> Array | None:
    """The array's view at `path`, or None if a reshape on the way would have to copy."""
    layout: Layout | None = layout_of(array)
    for primitive, attributes in path:
        layout = layout and primitive.layout(layout, *attributes)
    return layout and (view_of(array, layout) if path else array)


def laid_out(array: Array, order: Sequence[int], device: Device | None = None) -> Array:
    """A dense copy whose axes lie in memory in `order`, outermost first."""
    if list(order) == sorted(order):
        return copied(array, device)
    return copied(array.transpose(order), device).transpose(inverse_permutation(order))


def execute(primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]) -> tuple[Value, ...]:
    if isinstance(primitive, View):
        return (_view(primitive, operands[0], attributes),)
    if primitive in (EMPTY, IOTA, SIZE):
        return (_source(primitive, *attributes),)
    arrays = [array_in(operand) for operand in operands]
    device = common_device(primitive.name, operands)
    constant = all(operand.constant for operand in operands)
    if primitive is UPDATE:
        return (_update(operands[0], attributes[0], arrays[1], device, constant),)
    if primitive.subgraphs and attributes[0]:  # its subgraphs are written in the symbols of a trace that has ended
        raise NotImplementedError("the pullback of a jitted branch or loop has no gradient rule outside jit")
    if isinstance(primitive, HostPrimitive):
        results = _call_host(primitive, [device.upload(array) for array in arrays], attributes[0], device)
    elif primitive is CHECK_INDEX and device.name != "cpu":
        results = launch_check(attributes[0], attributes[1], device, arrays)
        if not arrays[1]:  # the index 0 that a failed check gives is not safe on an empty axis
            raise_failed_check()
    else:
        results = cache.run(primitive, attributes, device, arrays)
    return tuple([held(result, constant=constant and type(result) is np.ndarray) for result in results])


def _view(primitive: View, operand: Value, attributes: tuple[Any, ...]) -> Value:
    array = array_in(operand)
    result = view_at(array, ((primitive, attributes),))
    if result is None:
        return held(view_at(copied(array), ((primitive, attributes),)), constant=operand.constant)
    return held(result, constant=operand.constant, borrowed=operand.borrowed)


def _source(primitive: Primitive, shape: Any, dtype: np.dtype[Any], size: Any = None) -> Value:
    if primitive is not EMPTY:
        return held(np.arange(*shape) if primitive is IOTA else np.array(example_of(size), dtype), constant=True)
    value = held(np.broadcast_to(np.zeros((), dtype), shape), constant=True, borrowed=True)
    value.unwritten = math.prod(shape)
    return value


def _update(base: Value, path: Path, part: Array, device: Device, constant: bool) -> Value:
    """Nothing reads an `empty` until it is full, so the updates that fill one all go into the same memory."""
    array = array_in(base)
    if base.unwritten and base.unwritten == array.size:
        array = device.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    elif not base.unwritten or device_of(array) is not device:
        array = copied(array, device)
    _store_at(array, path, part)
    unwritten = max(base.unwritten - part.size, 0)
    value = held(array, constant=constant, borrowed=unwritten > 0)
    value.unwritten = unwritten
    return value


def _store_at(array: Array, path: Path, part: Array) -> None:
    target = view_at(array, path)
    if target is not None:
        store(target, part)
        return
    cut = next(length for length in range(len(path)) if view_at(array, path[: length + 1]) is None)
    outer = view_at(array, path[:cut])
    dense = copied(outer)
    _store_at(dense, path[cut:], part)
    store(outer, dense)


def example_of(item: Any) -> Any:
    """`item` with numbers for the sizes that earlier host calls have found."""
    return evaluate(item, lambda part: getattr(part, "example", None)) if isinstance(item, Expr | tuple) else item


def _call_host(call: HostPrimitive, arrays: list[Array], sizes: tuple[Any, ...], device: Device) -> list[Array]:
    """A host call is new each time and launches none of our kernels, so there is nothing to cache."""
    raise_failed_check()
    with using(state.context):
        results = list(call.run(*arrays, *example_of(sizes)))
    for symbol, number in zip(call.defines, results[len(call.types) :], strict=True):
        symbol.example = number
    return [
        device.xp.array(result, dtype, order="C").reshape(example_of(shape))
        for result, (shape, dtype) in zip(results, call.types, strict=False)
    ]
