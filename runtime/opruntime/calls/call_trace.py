"""The trace of one call: its inputs are the arrays and scalars that the walk finds."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device, is_cuda_array
from opruntime.backends.base import Array
from opruntime.calls.guards.clock import Clock
from opruntime.calls.guards.history import History
from opruntime.calls.guards.overlaps import Setting, TraceAgain, cover, offset_in, region_of
from opruntime.calls.guards.pinning import Pins
from opruntime.calls.guards.recipe import Place, Recipe
from opruntime.calls.guards.symbols import Symbols
from opruntime.calls.guards.untraceable import check_addressable, untraceable
from opruntime.errors import DeviceError, Line, TraceError, note_unsteady, trace_error, user_line
from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Expr, Size, expressions_in
from opruntime.jit._allocations import Allocations
from opruntime.jit._guard import Call, Equals, Extent, HasType, Is, IsDeviceArray, IsHostArray, ReadTensor, Rule
from opruntime.ops.host.draws import TracedGenerator
from opruntime.ops.host.draws_streams import state_of, stream_for
from opruntime.pipeline import run_constants
from opruntime.primitives.dispatch import Context
from opruntime.primitives.views import STRIDED
from opruntime.tracing import random_state
from opruntime.tracing.eager import array_of, is_eager, memory_of, untraced
from opruntime.tracing.eager_values import laid_out
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Storage, Tensor, check_dtype, handle
from opruntime.tracing.trace import Trace


@dataclass(eq=False, repr=False)
class Source:
    """Where each call finds a graph input. A NumPy scalar has no `extent`."""

    place: Place
    storage: Storage
    extent: Extent | None = None
    members: list[Place] = field(default_factory=list)  # the arrays that a flat input covers

    @property
    def is_written(self) -> bool:
        return self.storage.value is not self.storage.origin


class CallTrace(Trace):
    def __init__(
        self, recipe: Recipe, history: History, device: str | None, setting: Setting, static: set[Hashable]
    ) -> None:
        super().__init__(setting.device or get_device("cpu" if device in (None, "cuda") else device))
        self.recipe = recipe
        self.symbols = Symbols(recipe, history, static)
        self.clock = Clock(self.symbols)
        self.library_shapes_vary = history.library_shapes_vary
        self.setting = setting
        self.allocations = Allocations()
        self.sources: dict[Value, Source] = {}
        self.places: dict[int, Place] = {}  # the walk's
        self.real_state: Callable[[], AbstractContextManager[None]] = nullcontext  # the walk's
        self.check_kernel: Callable[[str, Any], None] = lambda name, kernel: None  # the walk's
        self.pins = Pins(recipe)
        self.read_at: dict[Expr, Line | None] = {}  # where the graph came to be kept for one value of each
        self.takes_tensors = False
        self.is_running = False  # the user's function has been called
        self._wanted_device = device
        self._met_host_array = self._met_device_array = False
        self._tensors: dict[int, Tensor] = {}  # by the id of the real array
        self._adopted: dict[Storage, Storage] = {}
        self._flat: dict[int, Source] = {}
        self._kept_constants: dict[Storage, Array] = {}
        self._is_read_elsewhere = False  # another thread has computed with one of the stand-ins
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
        del self.recipe, self.symbols, self.setting, self.pins, self.real_state, self.call_region
        del self.clock, self.check_kernel

    @contextmanager
    def outside(self) -> Iterator[None]:
        """For code whose work outlives the trace: it gets no stand-ins, and its arrays are state like any other."""
        with untraced(), self.real_state(), self.allocations.paused():
            yield

    def number(self, place: Place) -> Any:
        number = self.symbols.number(place, self.recipe.guard)
        self.has_symbols |= isinstance(number, Expr)
        return wrapped(number)

    def clock_reading(self, name: str, number: float) -> Any:
        self.has_symbols = True
        return self.clock.reading(name, number)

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
            check_addressable(place)
        except TraceError as error:
            if place.is_argument:
                raise
            return untraceable(self.recipe, place, error)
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

    def generator(self, place: Place) -> Any:
        """Once a place is seen to hold another generator, each call draws from the one that it finds there."""
        real, recipe = place.value, self.recipe
        if state_of(real) is None or not self.symbols.varies((place.key, "generator"), id(real)):
            recipe.guard.check(Is(place.register, real), place)
            return TracedGenerator(real)
        recipe.guard.check(HasType(place.register, type(real)), place)
        twin = copy.deepcopy(real)  # so that draws which reach the real one by another route stay with it
        use = partial(setattr, stream_for(twin), "generator")
        recipe.prepare.steps.append(Call(use, [place.register], recipe.register()))
        return TracedGenerator(twin)

    def adopt(self, storage: Storage) -> Storage:
        if storage not in self._adopted:
            if is_eager(handle(storage)):  # it is no constant, even if its memory is allocated only now
                if self._is_read_elsewhere:
                    raise trace_error("Another thread's work on traced arrays is not recorded", "Do it in this thread.")
                tensor = self._unnamed(memory_of(storage))
            else:
                tensor = self.capture(storage.owner.escaped(storage))
            self._adopted[storage] = _whole_storage(tensor)
        return self._adopted[storage]

    def capture(self, array: Array) -> Tensor:
        """An array that the step made is a constant. Any other is read, and written, where it lies on every call."""
        is_constant = id(array) not in self._tensors and array in self.allocations
        return super().capture(array) if is_constant else self._unnamed(array)

    def _unnamed(self, array: Array) -> Tensor:
        if id(array) in self._tensors:
            return self._tensors[id(array)]
        place = self.recipe.constant(array, f"an array of shape {array.shape}")
        check_addressable(place)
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
        if storage.origin is not None and storage.origin in self.sources and threading.get_ident() != self._thread:
            self._is_read_elsewhere = True
            return self.arrays[storage.origin]
        if not storage.value.constant:
            return super().escaped(storage)
        if storage not in self._kept_constants:  # such as a table that a memoised helper made during the trace
            self._kept_constants[storage] = laid_out(run_constants([storage.value])[0], storage.layout.axis_order())
        return self._kept_constants[storage]

    def decide(self, expression: Expr) -> Any:
        if self.clock.readings and not expression.late and self.clock.is_only_shown(expression):
            return Context().decide(expression)
        if expression.kind is not bool and expression not in self.read_at:
            self.read_at[expression] = user_line()
        return super().decide(expression)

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
            try:
                return super().evaluate(values)
            except Exception as error:
                note_unsteady(error)
                raise

    def from_cupy(self, tensor: Tensor) -> Tensor:
        if self._wanted_device is not None:
            return tensor
        self._met_device_array = True
        if self.device.name == "cpu":
            raise TraceAgain(self.setting._replace(device=get_device("cuda")))
        source = tensor._storage.origin and self.sources.get(tensor._storage.origin)
        return tensor.__copy__() if source and isinstance(source.place.value, np.ndarray) else tensor

    def is_adopted(self, tensor: Tensor) -> bool:
        return tensor._storage in self._adopted

    def _add(self, source: Source) -> Tensor:
        assert source.storage.origin is not None
        self.sources[source.storage.origin] = source
        return handle(source.storage, writeable=getattr(self.arrays[source.storage.origin].flags, "writeable", True))

    def _note_device(self, place: Place) -> None:
        if random_state.is_state(place.value):  # it says nothing about which arrays the user works with
            return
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


def _whole_storage(tensor: Tensor) -> Storage:
    if tensor._path:
        problem = "A Tensor that the step reaches by no name shares memory with another array that it uses"
        raise trace_error(problem, "Pass the Tensor as an argument.")
    return tensor._storage
