"""Eager mode: the context in which tensors execute each primitive at once.

Where immutable values meet mutable memory
------------------------------------------
A storage starts out *private*: its value is an array that nobody can change, which other storages and
gradient tapes may share. Once somebody writes part of it or asks for its address, it is *pinned*: it
gets memory of its own (a copy only if the array was shared), which never moves again. A pinned storage's
values are `borrowed`, so a tape that needs one later, or a new tensor made from one, takes a copy.
That covers writes that we cannot see, such as those through a NumPy view.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device, is_cuda_array, may_share_memory
from opruntime.backends.base import Array, Device
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr
from opruntime.primitives.dispatch import is_tracked, note, set_default_context, state, using
from opruntime.primitives.elementwise import cast
from opruntime.primitives.indexing import SCATTER
from opruntime.primitives.views import UPDATE, Path, follow
from opruntime.tracing._eager import HostDispatch, layout_of
from opruntime.tracing.context import TensorContext
from opruntime.tracing.eager_values import (
    array_in,
    common_device,
    copied,
    example_of,
    execute,
    held,
    laid_out,
    store,
    view_at,
)
from opruntime.tracing.gpu_checks import raise_failed_check
from opruntime.tracing.importing import imported
from opruntime.tracing.op_cache import cache
from opruntime.tracing.tensor import Storage, Tensor, as_tensor, check_array, is_tensor, read


class Eager(HostDispatch, TensorContext):
    apply_general = staticmethod(execute)
    is_for_one_call = True
    has_symbols = False

    def adopt(self, storage: Storage) -> Storage:
        return tensor_over(storage.owner.escaped(storage))._storage

    def capture(self, array: Array) -> Tensor:
        if _is_addressable(array):
            return self.tensor_of(array, exposed=True, plain=True)
        tensor = self.tensor_of(copy := array.copy(), exposed=True, plain=True)
        tensor._writeable = getattr(array.flags, "writeable", True)
        tensor._storage.on_write = lambda storage: array.__setitem__(..., copy)
        return tensor

    def contents(self, value: Value) -> np.ndarray[Any, Any]:
        array = array_in(value)
        _before_reading(array)
        contents = device_of(array).download(array).view()
        contents.flags.writeable = False
        return contents

    def scalar(self, expression: Expr, dtype: np.dtype[Any]) -> Value:
        return cast(held(np.array(example_of(expression)), constant=True), dtype)

    def size_from(self, value: Value, *, nonnegative: bool = True) -> int:
        return int(self.contents(value))

    def apparent_type(self, tensor: Tensor) -> type:
        """A function that is being differentiated sees the same types as under `jit`."""
        if not state.tapes:
            return Tensor
        kind: type = tensor._dtype.type if tensor._is_scalar else home_of(tensor).xp.ndarray
        return kind

    def device_for(self, name: str, *operands: Value) -> Device:
        return common_device(name, operands)

    def settle(self, result: Any, source: Tensor) -> None:
        if type(result) is Tensor and not result._storage.is_exposed and not source._storage.value.constant:
            place_with(result._storage, source._storage)

    def from_cupy(self, tensor: Tensor) -> Tensor:
        if tensor._storage.is_plain and home_of(tensor).name == "cpu":
            tensor = tensor.__copy__()
        if not tensor._storage.is_exposed:
            place(tensor._storage, get_device("cuda"))
        return tensor

    def shared(self, tensor: Tensor, kind: str) -> Array | None:
        return array_of(tensor) if home_of(tensor).name.startswith(kind) else None

    def describe(self, tensor: Tensor) -> str:
        device = home_of(tensor)
        with using(self):
            contents = self.contents(read(tensor))
        where = "" if device.name == "cpu" else f", device={device.name!r}"
        return f"Tensor({np.array2string(contents, separator=', ', prefix='Tensor(')}, dtype={tensor.dtype}{where})"

    def write_in_place(self, storage: Storage, path: Path, value: Value) -> bool:
        if not (path or storage.value.borrowed):
            device = common_device("assignment", [storage.value, value])
            if storage.value.constant or not value.constant or device.name == "cpu":
                return False
        memory = _memory_to_write("assignment", storage, [value])
        store(view_at(memory, path), _apart(value, memory))
        note_write(storage, path, value)
        return True

    def scatter_in_place(
        self, storage: Storage, path: Path, indices: Sequence[Value], values: Value, combine: str | None
    ) -> bool:
        raise_failed_check()  # or it would write at the index that stands in for a bad one
        if state.tapes and combine is not None:  # a tape may need what was there before
            return False
        memory = _memory_to_write("scatter", storage, [values, *indices])
        target = view_at(memory, path)
        arrays = [target, *[_apart(operand, memory) for operand in (values, *indices)]]
        cache.run(SCATTER, (combine,), device_of(memory), arrays, in_place=True)
        result = held(target, constant=storage.value.constant, borrowed=True)
        note(SCATTER, (follow(storage.value, path), values, *indices), (combine,), (result,))
        note_write(storage, path, result)
        return True


eager = Eager(cache)
set_default_context(eager)


def is_eager(tensor: Tensor) -> bool:
    return tensor._storage.owner is eager


def home_of(tensor: Tensor) -> Device:
    return device_of(tensor._storage.value.array)


def _before_reading(array: Array) -> None:
    if type(array) is not np.ndarray:
        raise_failed_check()


def _is_addressable(array: Array) -> bool:
    """Whether every element is aligned, as kernels need. A field of a packed record is not."""
    flags = array.flags
    return getattr(flags, "aligned", True) and (
        flags.c_contiguous or not any(s % array.itemsize for s in array.strides)
    )


def _memory_to_write(name: str, storage: Storage, operands: Sequence[Value]) -> Array:
    if storage.is_plain and any(map(is_tracked, operands)):
        problem = "An array that is being differentiated is written into a plain array, which cannot carry its gradient"
        rewrite = "Make that array inside the function or with rt.asarray, or write rt.stop_gradient(x)."
        raise trace_error(problem, rewrite)
    if not all(operand.constant for operand in operands):
        if storage.is_exposed:  # it cannot move
            storage.value.constant = False
        place(storage, common_device(name, [storage.value, *operands]))
    return _pinned(storage)


def _apart(value: Value, memory: Array) -> Array:
    array = array_in(value)
    return copied(array) if value.borrowed and may_share_memory(array, memory) else array


def note_write(storage: Storage, path: Path, part: Value) -> None:
    """Tell the tapes of a write that has been done in place."""
    before = storage.value
    storage.value = held(before.array, constant=before.constant, borrowed=True)
    note(UPDATE, (before, part), (path,), (storage.value,))


def place(storage: Storage, device: Device) -> None:
    """Give a storage that belongs to no device yet to `device`."""
    if storage.value.constant:
        array = array_in(storage.value)
        moves = device_of(array) is not device
        placed = storage.value.holding(laid_out(array, storage.layout.axis_order(), device) if moves else array)
        placed.constant, placed.borrowed = False, storage.value.borrowed
        storage.value = placed


def place_with(storage: Storage, other: Storage) -> None:
    """In eager mode, give a storage that belongs to no device yet to the device where `other` lies."""
    if storage.value.constant and storage.owner is eager:
        place(storage, device_of(other.value.array))


def placed_like(tensor: Tensor, values: Sequence[Value]) -> Tensor:
    """`tensor`, which in eager mode now lies where `values` do, if it belonged to no device."""
    if is_eager(tensor):
        place(tensor._storage, common_device("cotangent", values))
    return tensor


_ONLY_REFERENCE = sys.getrefcount(object()) + 1


def _is_unshared(storage: Storage) -> bool:
    """Whether the storage alone holds its value, and that alone the whole of its memory."""
    if sys.getrefcount(storage.value) > _ONLY_REFERENCE or sys.getrefcount(storage.value.array) > _ONLY_REFERENCE:
        return False
    array = storage.value.array
    if type(array) is np.ndarray:
        return array.base is None
    # On a GPU our own views have no `base`, and share the allocation alone.
    return is_cuda_array(array) and array.base is None and sys.getrefcount(array.data.mem) <= _ONLY_REFERENCE


def _pinned(storage: Storage) -> Array:
    if not storage.value.borrowed:
        fits = _is_unshared(storage) and layout_of(storage.value.array) == storage.layout
        array = storage.value.array if fits else laid_out(array_in(storage.value), storage.layout.axis_order())
        storage.value = storage.value.holding(array)
        storage.value.borrowed = True
    return storage.value.array


def memory_of(storage: Storage) -> Array:
    """The real array behind an eager storage. Its address holds from now on, and writes to it are the tensor's."""
    _before_reading(storage.value.array)
    storage.is_exposed = True
    return _pinned(storage)


def array_of(tensor: Tensor) -> Array:
    """The real array behind an eager tensor: a view of `memory_of` its storage."""
    storage = tensor._storage if is_eager(tensor) else eager.adopt(tensor._storage)
    array: Any = view_at(memory_of(storage), tensor._path) if tensor._path else memory_of(storage)
    if isinstance(array, np.ndarray) and array.flags.writeable != tensor._writeable:
        array = array.view()
        array.flags.writeable = tensor._writeable
    return array


def plain(item: Any) -> Any:
    """An eager tensor as the array or scalar that NumPy or CuPy would give."""
    if type(item) is not Tensor:
        return item
    array = array_of(item)
    return array[()] if item._is_scalar and isinstance(array, np.ndarray) else array


def tensor_over(array: Array) -> Tensor:
    """An eager tensor that shares the memory of an array that others can reach."""
    return eager.tensor_of(array, exposed=True)


def tensor_owning(array: Array, *, scalar: bool = False) -> Tensor:
    """An eager tensor for a new array that nobody else will touch. A 0-d one is a NumPy scalar if `scalar`."""
    tensor = eager.tensor_of(array)
    if scalar and not array.shape:
        tensor._is_scalar, tensor._writeable = True, False
    return tensor


def asarray(x: Any, device: str | None = None) -> Tensor:
    """`x` as a `Tensor`, on `device` or where it is. It shares x's memory unless it has to move.

    `x` is anything that NumPy converts, a CuPy array, or an array that supports DLPack.
    """
    target = None if device is None else get_device(device)
    if state.context is not eager:
        return as_tensor(x)
    if not is_tensor(x):
        if isinstance(x, list | tuple):
            x = as_tensor(x)
        else:
            array = imported(x)
            check_array(array)
            x = tensor_over(array if _is_addressable(array) else array.copy())
    tensor: Tensor = x
    source = device_of(read(tensor).array)
    if target in (None, source):
        place(tensor._storage, source)
        return tensor
    tensor._require_untracked("Moving it to another device")
    return tensor_owning(target.upload(np.array(eager.contents(read(tensor)), order="C")), scalar=tensor._is_scalar)


def untraced() -> using:
    """A context manager for code that works on real arrays, and may run in the middle of a trace."""
    return using(eager)
