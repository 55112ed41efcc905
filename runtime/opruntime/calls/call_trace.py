"""The trace of one call: its inputs are the arrays and scalars that the walk finds."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from opruntime._allocations import Allocations
from opruntime._guard import Call, Equals, Extent, HasType, Is, IsDeviceArray, IsHostArray, ReadTensor, Rule
from opruntime.backends import device_of, get_device, is_cuda_array
from opruntime.backends.base import Array
from opruntime.calls.history import History
from opruntime.calls.overlaps import Setting, TraceAgain, cover, offset_in, region_of
from opruntime.calls.pinning import Pins
from opruntime.calls.recipe import Place, Recipe
from opruntime.calls.symbols import Symbols
from opruntime.errors import DeviceError, TraceError, trace_error
from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Expr, Size, expressions_in
from opruntime.pipeline import run_constants
from opruntime.primitives.views import STRIDED
from opruntime.tracing.eager import array_of, is_eager, memory_of
from opruntime.tracing.eager_values import laid_out
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Storage, Tensor, check_array, check_dtype, handle
from opruntime.tracing.trace import Trace


@dataclass
class Source:
    """Where each call finds a graph input. A NumPy scalar has no `extent`."""

    place: Place
    storage: Storage
    extent: Extent | None = None
    members: list[Place] = field(default_factory=list)  # the arrays that a flat input covers

    @property
    def is_written(self) -> bool:
        return self.storage.value is not self.storage.origin


class Refused:
    """Stands in for hidden state that cannot be traced, which is an error only if the step uses it."""

    def __init__(self, message: str) -> None:
        self.__message = message

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise trace_error("The step uses an array that cannot be traced", self.__message)

    __getattr__ = __getitem__ = __setitem__ = __len__ = __array__ = __array_ufunc__ = __array_function__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = __neg__ = __lt__ = __gt__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse


class CallTrace(Trace):
    def __init__(
        self, recipe: Recipe, history: History, device: str | None, setting: Setting, static: set[Hashable]
    ) -> None:
        super().__init__(setting.device or get_device("cpu" if device in (None, "cuda") else device))
        self.recipe = recipe
        self.symbols = Symbols(recipe, history, static)
        self.library_shapes_vary = history.library_shapes_vary
        self.setting = setting
        self.allocations = Allocations()
        self.sources: dict[Value, Source] = {}
        self.places: dict[int, Place] = {}  # the walk's
        self.real_state: Callable[[], AbstractContextManager[None]] = nullcontext  # the walk's
        self.pins = Pins(recipe)
        self.takes_tensors = False
        self.is_running = False  # the user's function has been called
        self._wanted_device = device
        self._met_host_array = self._met_device_array = False
        self._tensors: dict[int, Tensor] = {}  # by the id of the real array
        self._adopted: dict[Storage, Storage] = {}
        self._flat: dict[int, Source] = {}
        self._kept_constants: dict[Storage, Array] = {}
        self._thread = threading.get_ident()

    @property
    def xp(self) -> ModuleType:
        """The module whose arrays the step would have made."""
        return np if self._met_host_array and not self._met_device_array else self.device.xp

    def start(self) -> None:
        if self._wanted_device == "cuda" and self.device.name == "cpu":
            self.device = get_device("cuda")
        self.is_running = True

    def close(self) -> None:
        """Let go of the call's arrays, since a traced value that the user kept holds on to this trace."""
        self.is_running = False
        for table in (self.arrays, self.sources, self._tensors, self._adopted, self._flat, self.places, self.recorded):
            table.clear()
        del self.recipe, self.symbols, self.setting, self.pins, self.real_state

    def number(self, place: Place) -> Any:
        number = self.symbols.number(place, self.recipe.guard)
        self.has_symbols |= isinstance(number, Expr)
        return wrapped(number)

    def numpy_scalar(self, place: Place) -> Any:
        try:
            check_dtype(place.value.dtype)
        except TraceError:
            self.recipe.guard.check(Equals(place.register, place.value), place)
            return place.value
        self.recipe.guard.check(HasType(place.register, type(place.value)), place)
        tensor = self._add(Source(place, self.add_input(np.array(place.value), place.name)._storage))
        tensor._is_scalar, tensor._writeable = True, False
        return tensor

    def array(self, place: Place) -> Any:
        try:
            _check_addressable(place)
        except TraceError as error:
            if place.is_argument:
                raise
            self.recipe.guard.check(Is(place.register, place.value), place)
            return Refused(f"{place.name}: {error}") if place.value.dtype.kind in "biufc" else place.value
        self._note_device(place)
        layout, extent = self.symbols.layout(place)
        flat = region_of(place.value, self.setting.regions)
        if flat is None:
            tensor = self._add(Source(place, self.add_input(place.value, place.name, layout)._storage, extent))
        else:
            tensor = self._view_of_flat(place, layout, flat)
        self.has_symbols |= bool(self.symbols.registers)
        self._tensors[id(place.value)] = tensor
        return tensor

    def tensor(self, place: Place) -> Any:
        """An eager tensor stays in place if it can, and is adopted when an op meets it."""
        eager = place.value
        if not is_eager(eager):
            self.recipe.guard.check(Is(place.register, eager), place)
            return eager
        self.takes_tensors |= place.is_argument
        memory = self.recipe.child(place, "memory", place.name, array_of(eager), is_item=True)
        self.recipe.guard.check(ReadTensor(place.register, eager, array_of, memory.register), place)
        tensor = self.array(memory)
        tensor._is_scalar = eager._is_scalar
        is_whole = not eager._path and not tensor._path and eager._writeable
        if is_whole and self._adopted.setdefault(eager._storage, tensor._storage) is tensor._storage:
            return tensor if expressions_in(tensor._layout[:2]) else eager
        return tensor

    def adopt(self, storage: Storage) -> Storage:
        if storage not in self._adopted:
            array = memory_of(storage) if is_eager(handle(storage)) else storage.owner.escaped(storage)
            tensor = self.capture(array)
            self._adopted[storage] = _whole_storage(tensor)
        return self._adopted[storage]

    def capture(self, array: Array) -> Tensor:
        """An array that the step made is a constant. Any other is read, and written, where it lies on every call."""
        if id(array) in self._tensors:
            return self._tensors[id(array)]
        if array in self.allocations:
            return super().capture(array)
        place = self.recipe.constant(array, f"an array of shape {array.shape}")
        _check_addressable(place)
        tensor: Tensor = self.array(place)
        return tensor

    def id_of(self, item: Any) -> int:
        """`id` for the step: that of the real object, for which the graph is then kept."""
        if id(item) not in self.places:
            return id(item)
        place = self.places[id(item)]
        address = self.recipe.derived(place, id, f"id({place.name})")
        self.recipe.guard.check(Equals(address.register, address.value), address)
        return id(place.value)

    def escaped(self, storage: Storage) -> Array:
        source = self.sources.get(storage.origin) if storage.origin else None
        if source is not None and threading.get_ident() != self._thread:
            return self.arrays[storage.origin]
        if not storage.value.constant:
            return super().escaped(storage)
        if storage not in self._kept_constants:  # such as a table that a memoised helper made during the trace
            self._kept_constants[storage] = laid_out(run_constants([storage.value])[0], storage.layout.axis_order())
        return self._kept_constants[storage]

    def apparent_type(self, tensor: Tensor) -> type:
        kind: type = tensor._dtype.type if tensor._is_scalar and self.xp is np else self.xp.ndarray
        return kind

    def size_from(self, value: Value, *, nonnegative: bool = True) -> Size:
        source = self.sources.get(value)
        if source is None or source.extent is not None:
            return super().size_from(value, nonnegative=nonnegative)
        size: Size = self.symbols.number(self.recipe.derived(source.place, int), self.recipe.guard)
        self.has_symbols |= isinstance(size, Expr)
        return size

    def contents_for_python(self, value: Value) -> np.ndarray[Any, Any] | None:
        if value.constant:
            return self.contents(value)
        places = {origin: source.place for origin, source in self.sources.items()}
        if not self.pins.pin(value, places, {scalar: expression for (expression, _), scalar in self.scalars.items()}):
            return None
        (array,) = self.evaluate([value])
        return np.array(device_of(array).download(array))

    def evaluate(self, values: Sequence[Value]) -> list[Array]:
        with self.real_state():  # for the user's own kernels, and the functions that it hands to libraries
            return super().evaluate(values)

    def is_adopted(self, tensor: Tensor) -> bool:
        return tensor._storage in self._adopted

    def _add(self, source: Source) -> Tensor:
        assert source.storage.origin is not None
        self.sources[source.storage.origin] = source
        return handle(source.storage, writeable=getattr(self.arrays[source.storage.origin].flags, "writeable", True))

    def _note_device(self, place: Place) -> None:
        if not is_cuda_array(place.value):
            self._met_host_array = True
            return
        self._met_device_array = True
        device = device_of(place.value)
        if device is self.device:
            return
        if self.device.name != "cpu" or self._wanted_device == "cpu":
            problem = f"{place.name} is on {device.name}, but the step runs on {self.device.name}"
            raise DeviceError(f"{problem}; move the array there first")
        if self.is_running:
            raise TraceAgain(self.setting._replace(device=device))
        self.device = device

    def _view_of_flat(self, place: Place, layout: Layout, flat: Array) -> Tensor:
        recipe, prepare = self.recipe, self.recipe.prepare
        if id(flat) not in self._flat:
            home = recipe.child(place, "memory", f"the memory around {place.name}", flat)
            length = recipe.child(home, len, f"the length of {home.name}", len(flat))
            is_array = IsDeviceArray if is_cuda_array(flat) else IsHostArray
            extent = is_array(home.register, flat, [(Rule.ANY, 0, Rule.ANY, 0)])
            prepare.steps += [extent, Call(len, [home.register], length.register)]
            whole = Layout((self.symbols.number(length, prepare, size=True),), (1,))
            self._flat[id(flat)] = Source(home, self.add_input(flat, home.name, whole)._storage, extent)
            self._add(self._flat[id(flat)])
        source = self._flat[id(flat)]
        source.members.append(place)
        start = recipe.child(place, offset_in, f"the offset of {place.name}", offset_in(flat, place.value))
        prepare.steps.append(Call(offset_in, [source.place.register, place.register], start.register))
        layout = layout._replace(offset=self.symbols.number(start, prepare, size=True))
        path = ((STRIDED, (layout.strides, layout.offset, layout.shape)),)
        return handle(source.storage, path, layout, writeable=getattr(place.value.flags, "writeable", True))

    def cover_flat_inputs(self) -> None:
        """Once all their members are known, have each call begin by making its flat inputs."""
        for source in self._flat.values():
            step = Call(cover, [member.register for member in source.members], source.place.register, (LookupError,))
            self.recipe.prepare.expect(step, f"{source.members[0].name} no longer overlaps another array", first=True)


def _check_addressable(place: Place) -> None:
    array = place.value
    check_array(array)
    address = array.data.ptr if is_cuda_array(array) else 0
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    if not getattr(array.flags, "aligned", True) or any(step % array.itemsize for step in [address, *strides]):
        problem = f"The elements of {place.name} are not aligned, as in a field of a packed record"
        raise trace_error(problem, "Pass a copy of it.")


def _whole_storage(tensor: Tensor) -> Storage:
    if tensor._path:
        problem = "A Tensor that the step reaches by no name shares memory with another array that it uses"
        raise trace_error(problem, "Pass the Tensor as an argument.")
    return tensor._storage
