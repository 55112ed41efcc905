"""The graph of one block. Its inputs are the arrays and scalars that the interpreter meets."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device, is_cuda_array
from opruntime.backends.base import Array, Device
from opruntime.errors import DeviceError, Line, TraceError
from opruntime.ir.graph import Graph, Value
from opruntime.ir.symbolic import Expr, Size, hint, product
from opruntime.jit._steps import Equals, Extent, HasType, Is, ReadTensor
from opruntime.jit.cupy_rules import call_following, operands_of, without_scalars
from opruntime.jit.places import Place, ScriptWriter, Stop
from opruntime.jit.stand_ins import Bound
from opruntime.jit.symbols import History, Symbols
from opruntime.ops.host.library_arguments import nested_leaves
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import guard
from opruntime.primitives.dispatch import literal, state
from opruntime.primitives.views import Path, reshape
from opruntime.tracing import random_state
from opruntime.tracing.eager import array_of, is_eager, memory_of
from opruntime.tracing.held_numbers import value_of
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Storage, Tensor, check_array, check_dtype, handle, is_tensor, read, wrap
from opruntime.tracing.trace import Trace

_SMALL_ARRAY = 4096  # elements; copying so few costs less than ending a block


@dataclass(eq=False, repr=False)
class Source:
    """Where each call finds a graph input. A NumPy scalar has no `extent`."""

    place: Place
    storage: Storage
    extent: Extent | None = None
    exclusive_at: int | None = None  # the first operation for which it may share no memory, as one that writes it
    is_read_early: bool = False  # by a check

    @property
    def is_written(self) -> bool:
        return self.storage.value is not self.storage.origin


class OnAnotherDevice(BaseException):
    """The block has to be traced for the device in `args[0]`."""


class DrawEarlier(BaseException):
    """The block has to be traced with this class among its static keys. Checks then make all draws that they can."""


def is_traceable(array: Array) -> bool:
    try:
        check_array(array)
    except TraceError:
        return False
    if type(array) is np.ndarray and (flags := array.flags).c_contiguous:
        return flags.aligned
    address = array.data.ptr if is_cuda_array(array) else 0
    strides = [stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1]
    return getattr(array.flags, "aligned", True) and not any(step % array.itemsize for step in [address, *strides])


class BlockTrace(Trace):
    tracer: Any

    def __init__(self, history: History, wanted: str | None, device: Device | None, static: set[Hashable]) -> None:
        super().__init__(device or get_device(wanted or "cpu"))
        self.script = ScriptWriter()
        self.symbols = Symbols(self.script, history, static)
        self.history, self.library_shapes_vary = history, history.has_failed
        self.sources: dict[Any, Source] = {}
        self.places: dict[int, tuple[Any, Place]] = {}  # by the id of the tensor or matrix that stands for each
        self.takes_tensors = False
        self.starts_call = True  # or else its arguments are what the frames hold after a host node
        self.writes = 0
        self._lines: dict[Expr, Line | None] = {}  # that computed each number, which the graph may need much later
        self.lines_that_read: list[Line | None] = []  # a computed value in Python, for which the graph is then kept
        self.has_large_partial_write = False
        self.has_python_kernel = False  # which may draw, and so must not find a generator locked
        self.draws_early, self.early_draw_bytes = DrawEarlier in static, 0
        self.generator_locks: dict[Place, int] = {}  # the register for each bit generator that the graph draws from
        self.has_drawn_scalar = False  # in the graph, and outside its branches and loops
        self._drawn: set[Value] = set()  # likewise
        self._wanted_device = wanted
        self._met_device_array = self.has_operated = False
        self._is_cupys: dict[Storage, bool] = {}  # what is missing was made by opruntime's own functions
        self._from_tensors: set[Value] = set()
        self._nodes_followed = 0
        self._whole_tensors: dict[Storage, tuple[Tensor, Place]] = {}
        self._adopted: dict[Any, Tensor] = {}

    def is_cupys(self, tensor: Tensor) -> bool:
        """Whether plain Python would have a CuPy array for it."""
        return self._met_device_array and self._is_cupys.get(tensor._storage, True)

    def placed(self, tensor: Tensor, is_cupys: bool) -> Tensor:
        self._is_cupys[tensor._storage] = is_cupys
        return tensor

    def operation_on_gpu(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], *, is_composite: bool
    ) -> Any:
        """One of the step's operations on arrays. A composite one is opruntime's own, and takes them in any tree."""
        if is_composite:
            result = call_following(False, function, *arguments, **keywords)
            return without_scalars(result) if self._met_device_array and not self.takes_tensors else result
        tensors = filter(is_tensor, operands_of(function, arguments, keywords))
        on_cupy = any(self.is_cupys(x) and not (self.comes_from_tensor(x) and not state.tapes) for x in tensors)
        result = call_following(on_cupy, function, *arguments, **keywords)
        for tensor in filter(is_tensor, nested_leaves(result)):
            if tensor._storage not in self._is_cupys or (on_cupy and tensor._storage.origin is None):
                self._is_cupys[tensor._storage] = on_cupy
        return result

    def close(self) -> None:
        """Let go of the call's objects and the graph at once, though storages refer back to the trace."""
        for name in ("arrays", "sources", "places", "script", "symbols", "tracer", "_adopted", "_whole_tensors"):
            vars(self).pop(name, None)
        self.graph, self.recorded, self._input_storages, self._is_cupys = Graph(), {}, [], {}

    def number(self, place: Place, *, size: bool = False) -> Any:
        number = self.symbols.number(place, size=size)
        self.has_symbols |= isinstance(number, Expr)
        return wrapped(number)

    def numpy_scalar(self, place: Place) -> Tensor | None:
        try:
            check_dtype(place.value.dtype)
        except TraceError:
            return None
        self.script.guard(HasType(place.register, type(place.value)), place)
        tensor = self._add(place, self.add_input(np.array(place.value), place.name), None)
        tensor._is_scalar, tensor._writeable = True, False
        return tensor

    def array(self, place: Place) -> Tensor:
        if type(place.value) is not np.ndarray:
            self._note_device(place)
        layout, extent = self.symbols.layout(place)
        self.has_symbols = self.has_symbols or bool(self.symbols)
        return self._add(place, self.add_input(place.value, place.name, layout), extent)

    def tensor(self, place: Place) -> Tensor:
        """For an eager tensor."""
        eager = place.value
        if not is_eager(eager):
            raise Stop("a Tensor of another trace")
        self.takes_tensors |= place.is_argument and self.starts_call
        memory = self.script.child(place, "memory", place.name, array_of(eager), is_item=True)
        self.script.guard(ReadTensor(place.register, eager, array_of, memory.register), place)
        tensor = self.array(memory)
        tensor._is_scalar = eager._is_scalar
        self._from_tensors.add(tensor._storage.value)
        if not eager._path:
            self._whole_tensors[eager._storage] = tensor, place
        self.places[id(tensor)] = tensor, place
        return tensor

    def _add(self, place: Place, tensor: Tensor, extent: Extent | None) -> Tensor:
        self.sources[tensor._storage.origin] = Source(place, tensor._storage, extent)
        self.places[id(tensor)] = tensor, place
        self._is_cupys[tensor._storage] = is_cuda_array(place.value)
        return tensor

    def early(self, tensor: Tensor) -> Place | None:
        """Where a check can read the tensor, if it is an input as the block found it."""
        if self._drawn and tensor._storage.value in self._drawn and not tensor._path:
            self.prefer_early_draws()
        source = self.sources.get(tensor._storage.value) if id(tensor) in self.places else None
        if source is None or tensor._is_tracked() or is_cuda_array(source.place.value):
            return None
        source.is_read_early = True
        return self.places[id(tensor)][1]

    def note_draw(self, tensor: Tensor) -> None:
        if state.context is self:
            self._drawn.add(read(tensor))
            self.has_drawn_scalar |= tensor._is_scalar

    def prefer_early_draws(self) -> None:
        if self.generator_locks and not self.draws_early:
            raise DrawEarlier

    def comes_from_tensor(self, tensor: Tensor) -> bool:
        """Whether plain Python would have an eager tensor for it."""
        if self._from_tensors:
            for node in self.graph.nodes[self._nodes_followed :]:
                if not self._from_tensors.isdisjoint(node.operands):
                    self._from_tensors.update(node.outputs)
            self._nodes_followed = len(self.graph.nodes)
        return bool(self._from_tensors) and tensor._storage.value in self._from_tensors

    def adopt(self, storage: Storage) -> Storage:
        """For a tensor that opruntime's own code holds, such as a model's constant."""
        if storage not in self._adopted:
            if not is_eager(handle(storage)):
                return super().adopt(storage)
            if storage in self._whole_tensors:
                self._adopted[storage], place = self._whole_tensors[storage]
                self.script.guard(Is(place.register, place.value), place)
            else:
                self._adopted[storage] = self.array(self.script.constant(memory_of(storage), "a constant"))
        return self._adopted[storage]._storage

    def capture(self, array: Array) -> Tensor:
        if not random_state.is_state(array):
            return super().capture(array)
        if id(array) not in self._adopted:
            self._adopted[id(array)] = self.array(self.script.constant(array, "the state of rt.random"))
        return self._adopted[id(array)]

    def decide(self, expression: Expr) -> Any:
        if expression.late and self.may_stop:
            raise Stop
        is_new = not expression.late and expression not in self.graph.guards
        value = super().decide(expression)
        if is_new:
            place = Place(self.script.number(expression), value, str(expression), None)
            self.script.guard(Equals(place.register, value), place, line=state.line or ("", 0))
        return value

    def before_guessing(self) -> None:
        if self.is_rolling:
            raise Stop("a loop that needs its counter, or a value that it computes, in Python")

    def attempt(self, expression: Expr) -> None:
        super().attempt(expression)
        self._lines[expression] = state.line
        if expression.late and self.is_rolling:
            value_of(expression)  # with a guard, if it can raise
        if not expression.late:
            self.script.number(expression)

    def scalar(self, expression: Expr, dtype: np.dtype[Any]) -> Value:
        outer, state.line = state.line, self._lines.get(expression) or state.line
        try:
            return super().scalar(expression, dtype)
        finally:
            state.line = outer

    def apparent_type(self, tensor: Tensor) -> type:
        if self.is_cupys(tensor):
            return self.device.xp.ndarray
        return tensor._dtype.type if tensor._is_scalar else np.ndarray

    def size_from(self, value: Value, *, nonnegative: bool = True) -> Size:
        source = self.sources.get(value)
        if source is None or source.extent is not None:
            return super().size_from(value, nonnegative=nonnegative)
        size: Size = self.symbols.number(self._derived(source.place, int))
        self.has_symbols |= isinstance(size, Expr)
        return size

    def _derived(self, place: Place, function: Callable[[Any], Any]) -> Place:
        register = self.script.call(function, [place.register])
        return Place(register, function(place.value), place.name, (place.key, function), is_argument=place.is_argument)

    def contents_for_python(self, value: Value) -> np.ndarray[Any, Any] | None:
        """Where the block cannot end, the graph is kept for the one integer or truth value that Python needs."""
        if value.constant:
            return self.contents(value)
        if self.may_stop:
            raise Stop
        self.before_guessing()
        if product(value.shape) != 1 or value.dtype.kind not in "biu":
            return None
        (array,) = self.evaluate([value])
        found = np.array(device_of(array).download(array))
        self.lines_that_read.append(state.line)
        is_unchanged = ew.equal(reshape(value, ()), literal(found.item(), value.dtype))
        guard(is_unchanged, f"a value that Python reads at line {(state.line or '??')[1]} is no longer {found}", None)
        return found

    def before_library_call(self, *, has_kernel: bool = False) -> None:
        """A kernel's error reaches a handler only through plain Python, which is too slow for an expected one."""
        if self.may_stop and (not has_kernel or any(f.pc - 1 in f.code.handlers for f in self.tracer.frames)):
            raise Stop

    def watching(self, storage: Storage) -> None:
        if source := self.sources.get(storage.origin):
            source.exclusive_at, source.is_read_early = source.exclusive_at or self.tracer.number, True

    def draw(self, generator: Any, name: str, *arguments: Any) -> Any:
        t = self.tracer
        return t.value(t.finished_call(Bound(name, t.value(self.script.constant(generator, "a seed"))), arguments))

    def opened(self, tree: Any) -> Any:
        return self.tracer.opened(tree)

    def give_to_body(self, tree: Any) -> Any:
        if type(tree) in (tuple, list, dict):
            for part in tree.values() if type(tree) is dict else tree:
                self.give_to_body(part)
            self.tracer.made(tree)
        return tree

    def rebind(self, holder: Any, key: Any, value: Any) -> None:
        self.tracer.rebind(holder, key, value)

    def for_host(self, function: Any) -> Any:
        if self.tracer.may_stop:
            self.tracer.runs_users_code = False  # it is a kernel, so a host node is all that it can be
            raise Stop
        places = [source.place for source in self.sources.values() if source.is_written]
        if self.tracer.heap.effects or not all(random_state.is_state(place.value) for place in places):
            raise Stop("a Python kernel after a change that it might read")
        self.has_python_kernel = True
        return function.pinned()

    def write_in_place(self, storage: Storage, path: Path, value: Value) -> bool:
        self._note_write(storage, is_partial=bool(path))
        return False

    def scatter_in_place(
        self, storage: Storage, path: Path, indices: Sequence[Value], values: Value, combine: str | None
    ) -> bool:
        self._note_write(storage, is_partial=True)
        return False

    def _note_write(self, storage: Storage, *, is_partial: bool) -> None:
        self.writes += 1
        if source := self.sources.get(storage.origin):
            source.exclusive_at = source.exclusive_at or self.tracer.number
            if is_partial and not self.device.undoes_writes:
                self.has_large_partial_write |= hint(product(storage.layout.shape)) > _SMALL_ARRAY

    def from_cupy(self, tensor: Tensor) -> Tensor:
        if self._wanted_device == "cpu":
            return tensor
        self._met_device_array = True
        self._move_to(self.device if self.device.name != "cpu" else get_device("cuda"))
        if tensor._is_scalar or not self.is_cupys(tensor):
            tensor = wrap(read(tensor), order=tensor._layout.axis_order())
        self._is_cupys[tensor._storage] = True
        return tensor

    def _note_device(self, place: Place) -> None:
        if not is_cuda_array(place.value) or random_state.is_state(place.value):
            return
        device, is_chosen = device_of(place.value), self._met_device_array or self._wanted_device not in (None, "cuda")
        if device is not self.device and is_chosen:
            problem = f"{place.name} is on {device.name}, but the step runs on {self.device.name}"
            raise DeviceError(f"{problem}; move the array there first")
        self._met_device_array = True
        self._move_to(device)

    def _move_to(self, device: Device) -> None:
        if device is not self.device and (self.has_operated or self._adopted):
            raise OnAnotherDevice(device)
        self.device = device
