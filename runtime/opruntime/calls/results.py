"""The steps that build, on each call, the objects that the traced call returned or stored."""

import array
import builtins
import copy
import enum
import gc
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opruntime.backends import device_of
from opruntime.backends.base import Array
from opruntime.calls.call_trace import CallTrace
from opruntime.calls.interception.modules import original_of
from opruntime.calls.state.bindings import ATTRIBUTE
from opruntime.calls.state.containers import refill
from opruntime.calls.state.variables import slots_of
from opruntime.calls.state.walk import DICT_VIEWS, Walk, viewed_dict
from opruntime.errors import TraceError, trace_error
from opruntime.ir.graph import Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import Expr
from opruntime.jit._guard import ABSENT, Call, Gather, Step, ToScalar
from opruntime.ops.host.draws import TracedGenerator
from opruntime.ops.host.draws_streams import Stream, stream_for
from opruntime.ops.selection.indexing import Row
from opruntime.primitives.views import transpose
from opruntime.tracing.eager import is_eager, tensor_over, tensor_owning
from opruntime.tracing.scalars import Symbolic, scalar_value
from opruntime.tracing.tensor import Storage, Tensor, as_tensor, confirm_copies, is_array, is_tensor, read, storage_of
from opruntime.trees import MAX_DEPTH, rebuilt_tuple


class Results:
    """Used inside the trace. `numbers` has a register for each expression that the steps need the value of."""

    def __init__(self, trace: CallTrace, walk: Walk) -> None:
        self.outputs: dict[int, Value] = {}  # by register
        self.numbers: dict[Expr, int] = {}
        self.steps: list[Step] = []
        self._trace = trace
        self._walk = walk
        self._recipe = trace.recipe
        self._built: dict[int, int] = {}  # a register by the id of an object
        self._arrays: dict[Storage, list[tuple[Tensor, int, bool]]] = {}
        self._memories: dict[Storage, int] = {}
        self._depth = 0

    def call(self, function: Callable[..., Any], operands: list[int], target: int | None = None) -> int:
        target = self._recipe.register() if target is None else target
        self.steps.append(Call(function, operands, target))
        return target

    def number(self, size: Any) -> int:
        if not isinstance(size, Expr):
            return self._recipe.constant(size).register
        self._trace.clock.note_use(size)
        if size.late:
            found = self._output(scalar_value(Symbolic(size), np.dtype(size.kind)))
            return self.call(operator.methodcaller("item"), [found])
        for symbol in size.symbols - self._trace.symbols.registers.keys():  # a memo has kept it from an earlier trace
            self._trace.symbols.registers[symbol] = self._recipe.constant(symbol.example).register
        if size in self._trace.symbols.registers:
            return self._trace.symbols.registers[size]
        if size not in self.numbers:
            self.numbers[size] = self._recipe.register()
        return self.numbers[size]

    def register_for(self, item: Any, *, tensors: bool) -> int:
        """The register that will hold this call's `item`. New arrays are eager tensors if `tensors`."""
        if id(item) not in self._walk.places and type(item) is not TracedGenerator:
            item = original_of(item)
        if id(item) in self._walk.places:
            return self._walk.places[id(item)].register
        if id(item) not in self._built:
            if self._depth > MAX_DEPTH:
                raise ValueError(f"the step returns or stores objects that are nested more than {MAX_DEPTH} deep")
            self._recipe.register(item)  # keeps its id from being reused
            self._depth += 1
            self._built[id(item)] = self._build(item, tensors)
            self._depth -= 1
        return self._built[id(item)]

    def _build(self, item: Any, tensors: bool) -> int:
        kind = type(item)
        if kind is Symbolic:
            return self.number(item.expr)
        if is_array(item) and item in self._trace.allocations:
            try:
                item = as_tensor(item)
            except TraceError:  # text, say
                return self.call(item.copy, [])
        if is_tensor(item) and (not is_eager(item) or self._trace.is_adopted(item)):
            register = self._recipe.register()
            self._arrays.setdefault(storage_of(item), []).append((item, register, tensors))
            return register
        if issubclass(kind, tuple):
            register = self.tuple_of([self.register_for(part, tensors=tensors) for part in item])
            return register if kind is tuple else self.call(partial(rebuilt_tuple, kind), [register])
        if kind is TracedGenerator:  # the step made it, and each run starts the same one afresh
            return self.call(partial(_generator_after_run, stream_for(item.original)), [])
        if kind in (bytearray, array.array):
            return self.call(partial(copy.copy, item), [])
        if kind in DICT_VIEWS:
            return self.call(
                operator.methodcaller(DICT_VIEWS[kind]), [self.register_for(viewed_dict(item), tensors=tensors)]
            )
        if kind is frozenset:
            return self.call(kind, [self.register_for(tuple(item), tensors=tensors)])
        if kind is slice:
            return self.call(slice, [self.register_for(p, tensors=tensors) for p in (item.start, item.stop, item.step)])
        if kind is MethodType:
            return self.call(kind, [self.register_for(p, tensors=tensors) for p in (item.__func__, item.__self__)])
        if kind is FunctionType and item.__globals__.get("__name__") in self._walk.variables.user_code:
            return self._function(item, tensors)
        if kind is CellType:
            return self._cell(item, tensors)
        if kind is partial:
            parts = [self.register_for(part, tensors=tensors) for part in (item.func, item.args, item.keywords)]
            return self.call(lambda function, arguments, keywords: partial(function, *arguments, **keywords), parts)
        if issubclass(kind, dict | list | deque | set):
            return self._container(item, tensors)
        if self._is_record(item):
            register = self._built[id(item)] = self.call(partial(_blank, kind), [])
            return self._with_attributes(item, register, tensors)
        if issubclass(kind, Iterator):
            problem = f"The step returns or stores a {kind.__name__}, which could be gone through only once"
            raise trace_error(problem, "Make a list of it.")
        self._refuse_held_numbers(item)
        return self._recipe.constant(item).register

    def _refuse_held_numbers(self, item: Any) -> None:
        """For an object that later calls get as it is."""
        if any(not number.expr.symbols.isdisjoint(self._trace.symbols.registers) for number in _numbers_held(item)):
            problem = f"The step returns or stores a {type(item).__name__} that holds a number which changes"
            raise trace_error(problem, "Make it outside the step.")  # the next attempt keeps that number static

    def tuple_of(self, registers: list[int]) -> int:
        self.steps.append(Gather(registers, target := self._recipe.register()))
        return target

    def _function(self, function: FunctionType, tensors: bool) -> int:
        """One that the step made, such as a backward pass that holds the forward pass's values."""
        make = partial(FunctionType, function.__code__, function.__globals__, function.__name__)
        parts = [self.register_for(part, tensors=tensors) for part in (function.__defaults__, function.__closure__)]
        register = self._built[id(function)] = self.call(make, parts)
        for name in ("__kwdefaults__", "__dict__"):
            part = self.register_for(getattr(function, name), tensors=tensors)
            self.call(setattr, [register, self._recipe.constant(name).register, part])
        return register

    def _cell(self, cell: CellType, tensors: bool) -> int:
        if id(cell) in self._walk.variables.cells:
            return self._walk.variables.cells[id(cell)].owner.register
        register = self._built[id(cell)] = self.call(CellType, [])
        if (contents := ATTRIBUTE.get(cell, "cell_contents")) is not ABSENT:
            name = self._recipe.constant("cell_contents").register
            self.call(setattr, [register, name, self.register_for(contents, tensors=tensors)])
        return register

    def _container(self, item: Any, tensors: bool) -> int:
        """It is made empty and then filled, so that it can hold itself."""
        empty = copy.copy(item)
        empty.clear()
        if isinstance(empty, defaultdict):
            self._refuse_held_numbers(empty.default_factory)
        is_plain = type(item) in (dict, list)
        register = self._built[id(item)] = self.call(type(item) if is_plain else partial(copy.copy, empty), [])
        if isinstance(item, dict):
            for key, part in item.items():
                operands = [self.register_for(each, tensors=tensors) for each in (key, part)]
                self.call(operator.setitem, [register, *operands])
        elif item:
            parts = self.tuple_of([self.register_for(part, tensors=tensors) for part in item])
            self.call(set.update if isinstance(item, set) else list.extend if is_plain else refill, [register, parts])
        return register if is_plain else self._with_attributes(item, register, tensors)

    def _is_record(self, item: Any) -> bool:
        if isinstance(item, type | enum.Enum | int | float | str | bytes) or type(item).__flags__ & _IMMUTABLE_TYPE:
            return type(item).__name__ == "SimpleNamespace"
        module = type(item).__module__
        if module in self._walk.variables.user_code or module in ("collections", "argparse"):
            return True
        return any(is_tensor(part) or type(part) is Symbolic for part in _attributes(item).values())

    def _with_attributes(self, item: Any, register: int, tensors: bool) -> int:
        for name, part in _attributes(item).items():
            operands = [self._recipe.constant(name).register, self.register_for(part, tensors=tensors)]
            self.call(object.__setattr__, [register, *operands])
        return register

    def tensors(self) -> list[tuple[Tensor, int]]:
        """The traced tensors that each call builds, with their registers."""
        return [(tensor, register) for wanted in self._arrays.values() for tensor, register, _ in wanted]

    def finish(self) -> list[Step]:
        """All the steps. Those for arrays come first, now that it is known which of them share memory."""
        later, self.steps = self.steps, []
        seen = {*self._arrays, *(source.storage for source in self._trace.sources.values())}
        doubts = Counter(size for storage in seen for size in set(storage.unless_written) if not size.late)
        confirm_copies(size for size, count in doubts.items() if count > 1)  # the caller could write to either
        sharers = Counter(_table_of(storage) for storage, wanted in self._arrays.items() for _ in wanted)
        for storage, wanted in self._arrays.items():
            table = _table_of(storage)
            # To find a row of the caller's array on a GPU, the host would have to wait for its index.
            is_callers = table.origin is not None and (table is storage or self._trace.device.name == "cpu")
            if not is_callers and (sharers[table] == 1 or (table.origin is not None and len(wanted) == 1)):
                self._separate_array(*wanted[0])
                continue
            base = self._memory_of(storage, wanted[0][2])
            for tensor, register, tensors in wanted:
                self._view(tensor, base, register, tensors)
        return self.steps + later

    def _memory_of(self, storage: Storage, tensors: bool) -> int:
        """The register of an array that is laid out as `storage` is: the caller's, a new one, or a row of either."""
        if storage.origin is not None:
            return self._trace.sources[storage.origin].place.register
        if type(storage) is Row:
            base = self._memory_of(storage_of(storage.table), tensors)
            self._view(storage.table, base, table := self._recipe.register(), tensors=False)
            return self.call(_row_of, [table, *map(self._output, storage.indices)])
        if storage not in self._memories:
            self._memories[storage] = self._in_memory_order(storage.value, storage.layout.axis_order(), tensors)
        return self._memories[storage]

    def _output(self, value: Value, register: int | None = None) -> int:
        register = self._recipe.register() if register is None else register
        self.outputs[register] = value
        return register

    def _in_memory_order(self, value: Value, order: tuple[int, ...], tensors: bool) -> int:
        register = self._output(transpose(value, order))
        device = self._trace.device
        return register if tensors or self._trace.xp is device.xp else self.call(device.download, [register])

    def _separate_array(self, tensor: Tensor, target: int, tensors: bool) -> None:
        layout, trace = tensor._layout, self._trace
        axes = tuple(range(tensor.ndim))
        order = layout.order_of_copy() or axes
        conversions: list[Callable[[int, int], Step]] = []
        if not tensors and trace.xp is not trace.device.xp:
            conversions.append(lambda source, to: Call(trace.device.download, [source], to))
        if order != axes:
            turn = operator.methodcaller("transpose", inverse_permutation(order))
            conversions.append(lambda source, to: Call(turn, [source], to))
        if tensors:
            conversions.append(lambda source, to: Call(partial(tensor_owning, scalar=tensor._is_scalar), [source], to))
        elif tensor._is_scalar and trace.xp is np:
            conversions.append(lambda source, to: ToScalar(source, None, to))
        self._output(transpose(read(tensor), order), target)
        self.steps += [convert(target, target) for convert in conversions]

    def _view(self, tensor: Tensor, base: int, target: int, tensors: bool) -> None:
        layout = tensor._layout
        numbers = [self.tuple_of([self.number(size) for size in part]) for part in (layout.shape, layout.strides)]
        self.call(partial(_view_of, writeable=tensor._writeable), [base, *numbers, self.number(layout.offset)], target)
        if tensors:
            self.call(tensor_over, [target], target)
        elif tensor._is_scalar and self._trace.xp is np:
            self.steps.append(ToScalar(target, None, target))


_MOST_OBJECTS_SEARCHED = 200
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`: functions, modules and most other objects written in C


def _numbers_held(root: Any) -> Iterator[Symbolic]:
    """The run-time numbers among the nearest objects that `root` refers to, other than by way of a module."""
    found, seen = [root], {id(root), id(vars(builtins))}
    for item in islice(found, _MOST_OBJECTS_SEARCHED):
        if type(item) is Symbolic:
            yield item
        elif not (issubclass(type(item), ModuleType | Tensor) or (type(item) is dict and "__builtins__" in item)):
            found += (parts := [part for part in gc.get_referents(item) if id(part) not in seen])
            seen.update(map(id, parts))


def _view_of(base: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int, *, writeable: bool) -> Array:
    device, itemsize = device_of(base), base.itemsize
    address = device.address(base) + offset * itemsize
    view = device.view(base, address, base.dtype, shape, tuple([stride * itemsize for stride in strides]))
    if not writeable and isinstance(view, np.ndarray):
        view.flags.writeable = False
    return view


def _generator_after_run(stream: Stream) -> Any:
    return copy.deepcopy(stream.generator) if stream.is_readable else stream.generator


def _table_of(storage: Storage) -> Storage:
    """The storage whose memory this one lies in."""
    return _table_of(storage_of(storage.table)) if type(storage) is Row else storage


def _row_of(table: Array, *indices: Array) -> Array:
    return table[(*map(int, indices), ...)]


def _blank(kind: Any) -> Any:
    """An object of this class on which none of the user's code has run."""
    return next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE).__new__(kind)


def _attributes(item: Any) -> dict[str, Any]:
    found = slots_of(item)
    variables = ATTRIBUTE.get(item, "__dict__")
    if type(variables) is dict:
        found |= variables
    return {name: part for name, part in found.items() if part is not ABSENT}
