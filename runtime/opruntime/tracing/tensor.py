"""`Tensor`: a mutable handle to an immutable value, with NumPy's views and in-place writes.

Tensors that share memory in NumPy share a `Storage` here. Reading one follows its path of views
from the storage's current value; writing one gives the storage a new value.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opruntime.backends import is_cuda_array
from opruntime.errors import at_line, trace_error, user_line
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Expr, Size, expressions_in, product
from opruntime.primitives.dispatch import apply, decide, holds, literal, state
from opruntime.primitives.elementwise import cast
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import COMMIT, RESHAPE, View, broadcast_to, may_overlap, repeats_elements, update
from opruntime.tracing._tensor import Storage as Storage
from opruntime.tracing._tensor import handle as handle
from opruntime.tracing._tensor import read as read
from opruntime.tracing._tensor import set_tensor_type
from opruntime.tracing._tensor import storage_of as storage_of
from opruntime.tracing._tensor import wrap as wrap
from opruntime.tracing.contents import Contents
from opruntime.tracing.protocols import Overrides, handlers
from opruntime.tracing.scalars import Symbolic, scalar_value, wrapped


class _HiddenFromCupy:
    """An `__array_ufunc__` that is None on a tensor on a GPU, so that CuPy's operators leave the work to ours.

    NumPy asks the type, and CuPy the instance. CuPy's `@` would accept the tensor for its array interface, and fail.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, tensor: Any, kind: type) -> Any:
        if tensor is not None and type(tensor._storage) is Storage and is_cuda_array(tensor._storage.value.array):
            return None
        return self._method.__get__(tensor, kind)


class Tensor(Contents, Overrides):
    """The array that a step sees while it is traced, and the array of eager mode."""

    __slots__ = ()
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Tensor":
        raise TypeError("make a Tensor with opruntime.asarray")

    def __init_subclass__(cls) -> None:
        raise TypeError("Tensor cannot be subclassed, since ops return plain Tensors; hold one in an attribute")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """While tracing, `isinstance` sees the NumPy array or scalar that the tensor stands for.

        CuPy would take a tensor that claimed its type for one of its own. The interpreters tell the step alone.
        """
        kind = self._apparent_type()
        return kind if issubclass(kind, np.ndarray | np.generic) else Tensor

    def _apparent_type(self) -> type:
        kind: type = self._storage.owner.apparent_type(self)
        return kind

    @property
    def shape(self) -> tuple[int, ...]:
        shape: Any = self._layout.shape
        return tuple(map(wrapped, shape)) if state.context.has_symbols else shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def device(self) -> str:
        name: str = self._storage.owner.device_for("device", self._storage.value).name
        return name

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return wrapped(product(self._layout.shape))

    @property
    def itemsize(self) -> int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple([wrapped(stride * self._dtype.itemsize) for stride in self._layout.strides])

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("len() of unsized object")
        return int(decide(self._layout.shape[0]))

    def __iter__(self) -> Iterator["Tensor"]:
        if not self._layout.shape:
            raise TypeError("iteration over a 0-d array")
        return (self[index] for index in range(len(self)))

    @_HiddenFromCupy
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        result = handlers.ufunc(ufunc, method, inputs, keywords)
        if "out" in keywords and is_tensor(result) and result._storage.is_plain:
            return keywords["out"][0]  # `array += tensor` leaves an array
        return result

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        result = handlers.function(function, arguments, keywords)
        state.context.settle(result, self)  # `zeros_like` reads nothing that would tell it the device
        return result

    def _as_size(self) -> Size:
        """An integer scalar as a size. If it is not constant, it is brought to the host on each run."""
        if self._layout.shape or self._dtype.kind not in "iu":
            raise TypeError(f"a size must be an integer scalar, not {self._dtype} of shape {self.shape}")
        size: Size = state.context.size_from(read(self), nonnegative=self._dtype.kind == "u")
        return size

    def __copy__(self) -> "Tensor":
        return wrap(read(self), scalar=self._is_scalar, order=self._layout.axis_order())

    def __deepcopy__(self, memo: Any) -> "Tensor":
        return self.__copy__()

    def __repr__(self) -> str:
        text: str = self._storage.owner.describe(self)
        return text

    def __format__(self, spec: str) -> str:
        contents = state.context.contents(read(self)) if spec else None
        return str(self) if contents is None else format(contents, spec)

    def __str__(self) -> str:
        contents = state.context.contents(read(self)) if self._storage.owner is state.context else None
        return repr(self) if contents is None else str(contents)

    if TYPE_CHECKING:  # the `ops` package attaches NumPy's methods and operators

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __neg__(self) -> Any: ...
        def __add__(self, other: Any) -> Any: ...

        __invert__ = __abs__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __lshift__ = __rshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __add__


set_tensor_type(Tensor)


def storage_to_write(tensor: Tensor) -> Storage:
    if not tensor._writeable:
        raise ValueError(at_line("assignment destination is read-only", user_line()))
    storage = storage_of(tensor)
    confirm_copies(storage.unless_written)
    return storage


def with_sources(storages: Iterable[Storage]) -> list[Storage]:
    """These, and all in whose memory they may lie."""
    found = list(seen := dict.fromkeys(storages))
    for storage in found:
        new = dict.fromkeys([source._storage for source in storage.sources if source._storage not in seen])
        seen |= new
        found += new
    return found


def doubt_copy(copy: Tensor, source: Tensor, sizes: tuple[Expr, ...]) -> None:
    """Note on both that `copy` is a view in NumPy if one of `sizes` is 1. See `Storage.unless_written`."""
    storages = with_sources([storage_of(source)])
    for storage in storages:
        storage.unless_written += tuple([size for size in sizes if size not in storage.unless_written])
    # Through its source, it may also share memory with another doubtful copy.
    shared = [size for storage in storages for size in storage.unless_written if size in sizes or not size.late]
    copy._storage.unless_written = tuple(dict.fromkeys([*copy._storage.unless_written, *shared]))


def confirm_copies(doubts: Iterable[Expr]) -> None:
    """Guard that reshapes which were traced as copies are copies in NumPy too. See `Storage.unless_written`."""
    for size in doubts:
        if holds(size, operator.eq, 1):
            state.context.needs_static(size)


def write(tensor: Tensor, value: Value) -> None:
    """`tensor[...] = value`, cast and broadcast."""
    storage = storage_to_write(tensor)
    if tensor._path and may_overlap(tensor._path) and repeats_elements(tensor._layout):
        raise trace_error("The elements of this view overlap", "Write one tap at a time, or use np.add.at.")
    value = broadcast_to(cast(value, tensor._dtype), tensor._layout.shape)
    if not state.context.write_in_place(storage, tensor._path, value):
        value = update(storage.value, tensor._path, state.context.detached(value) if value.borrowed else value)
        storage.value = value if storage.origin is None else apply(COMMIT, (value,), storage.origin)
    if storage.on_write is not None:
        storage.on_write(storage)


def write_at(tensor: Tensor, indices: Sequence[Value], values: Value, combine: str | None = None) -> None:
    """Write the result of `scatter` into the tensor, without copying the rest of it."""
    storage = storage_to_write(tensor)
    if not state.context.scatter_in_place(storage, tensor._path, indices, values, combine):
        write(tensor, scatter(read(tensor), indices, values, combine))
    elif storage.on_write is not None:
        storage.on_write(storage)


def view(tensor: Tensor, primitive: View, *attributes: Any, writeable: bool = True) -> Tensor:
    """A view that shares the tensor's memory; but a reshape copies where NumPy's would."""
    layout = None if tensor._is_scalar else primitive.layout(tensor._layout, *attributes)
    if layout is not None:
        path = (*tensor._path, (primitive, attributes))
        return handle(tensor._storage, path, layout, writeable=writeable and tensor._writeable)
    copy = wrap(apply(primitive, (read(tensor),), *attributes))
    copy._writeable = writeable
    if primitive is RESHAPE and state.context.has_symbols:
        doubt_copy(copy, tensor, tuple(expressions_in(tensor._layout.shape)))
    return copy


def is_tensor(item: Any) -> bool:
    return type(item) is Tensor


def is_array(item: Any) -> bool:
    """Whether it is a real NumPy or CuPy array. `isinstance` would also say yes to a traced tensor."""
    return issubclass(type(item), np.ndarray) or is_cuda_array(item)


def holds_numbers(item: Any) -> bool:
    """Whether it is a tensor, or an array of anything but objects and text."""
    return is_tensor(item) or (is_array(item) and item.dtype.kind not in "OSUT")


_DEFAULT_DTYPES = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}


def as_tensor(item: Any) -> Tensor:
    """A tensor for a tensor, an array, a scalar, or nested sequences of those."""
    kind = type(item)
    if kind is Tensor:
        return item
    if kind is Symbolic or kind in (bool, float, complex) or (kind is int and -(2**63) <= item < 2**63):
        return wrap(scalar_value(item, _DEFAULT_DTYPES[item.__class__]), scalar=True)
    if issubclass(kind, np.generic):
        check_dtype(item.dtype)
        return wrap(literal(item, item.dtype), scalar=True)
    if issubclass(kind, list | tuple) and holds_traced(item):
        return wrap(read(np.stack([as_tensor(part) for part in item])))  # type: ignore[arg-type]  # row-major
    if issubclass(kind, Overrides) and hasattr(kind, "_as_tensor"):  # `x.flat`
        return as_tensor(item._as_tensor())
    array = item if is_array(item) else np.asarray(item)
    check_array(array)
    tensor: Tensor = state.context.capture(array)
    return tensor


def holds_traced(items: Any) -> bool:
    return any(isinstance(i, Overrides) or (isinstance(i, list | tuple) and holds_traced(i)) for i in items)


def check_dtype(dtype: np.dtype[Any]) -> None:
    is_number = dtype.kind in "biufc" and dtype.char not in "gG"
    if not (is_number or dtype.name == "bfloat16"):
        raise trace_error(f"Arrays of dtype {dtype} cannot be traced", "Convert the array to a numeric dtype first.")
    if not dtype.isnative:
        raise trace_error(f"The byte-swapped dtype {dtype} cannot be traced", "Convert it with x.astype(x.dtype.type).")


def check_array(array: Any) -> None:
    if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
        problem = f"A {type(array).__name__} would lose its meaning in a graph"
        raise trace_error(problem, "Pass plain arrays: np.asarray(x), and a mask as an array of its own.")
    check_dtype(array.dtype)


def on_host(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy array for an array or scalar of any device."""
    return np.asarray(array.get() if is_array(array) and not isinstance(array, np.ndarray) else array)
