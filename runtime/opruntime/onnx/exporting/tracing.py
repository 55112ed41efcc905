"""The trace that a model is made from. Arguments have symbolic sizes; hidden arrays and Python numbers are fixed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import CellType
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.backends import clusters, device_of
from opruntime.errors import at_line, is_from_signal, trace_error
from opruntime.ir.graph import Graph, Value
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Expr, symbols_of
from opruntime.jit._steps import ABSENT, item_of
from opruntime.jit.block_trace import BlockTrace, OnAnotherDevice
from opruntime.jit.blocks import parameter_names, while_tracing
from opruntime.jit.calls import CallTracer
from opruntime.jit.function import Jitted
from opruntime.jit.packages import package_of
from opruntime.jit.places import Obstacle, Place
from opruntime.jit.points import first_point
from opruntime.jit.symbols import History
from opruntime.onnx.exporting.dimensions import Dimensions
from opruntime.onnx.exporting.sizes import beyond_onnx
from opruntime.onnx.model import Model
from opruntime.passes.simplify import drop_dead_work
from opruntime.primitives.dispatch import state
from opruntime.tracing.eager import array_of, eager
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, as_tensor, check_array, is_array, is_tensor, read
from opruntime.tracing.trace import SizeMustBeStatic


@dataclass
class Traced:
    """Each input of `graph` is one of `inputs`, `weights` or `scalars`."""

    name: str
    graph: Graph
    output_names: list[str]
    inputs: dict[Value, str]
    scalars: dict[Value, Expr]
    weights: dict[Value, tuple[str, np.ndarray[Any, Any]]] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)


def trace_for_export(function: Callable[..., Any], args: Any) -> Traced:
    if state.context is not eager or state.tapes:
        raise trace_error("export was called in a traced or differentiated function", "Call it outside.")
    call = _Call(function, args)
    dimensions = Dimensions({name: array.shape for name, array in call.arrays.items()})
    jitted = getattr(function, "func", getattr(function, "__func__", function))
    if isinstance(jitted, Jitted) and jitted._dynamic is False:
        dimensions.fix(dimensions.free())
    return _narrowest_trace(call, dimensions)


def _narrowest_trace(call: "_Call", dimensions: Dimensions) -> Traced:
    """Trace until the inputs' shapes say all that shapes can of the guards. Each retrace has fewer free axes."""
    devices = (device_of(array) for array in call.arrays.values())
    device = next((device for device in devices if device.name != "cpu"), None)
    while True:
        trace = BlockTrace(History(dynamic=False), None, device, set())
        t = CallTracer(trace, package_of(call.function), splits=False, is_single=True, stop_at=None)
        try:
            traced = _attempt(call, dimensions, t)
        except OnAnotherDevice as signal:
            device = signal.args[0]
        except SizeMustBeStatic as signal:
            if not dimensions.fix(signal.args[0].symbols):
                raise trace_error("Whether a reshape is a view depends on a run-time size", "Copy it.") from None
        except (Exception, Obstacle) as error:  # perhaps from a symbolic size; the batch axes are the last to go
            cause = error.as_error(f"{call.name} cannot be exported") if isinstance(error, Obstacle) else error
            if is_from_signal(cause) or not any(dimensions.fix(dimensions.free(first_axis=axis)) for axis in (1, 0)):
                raise cause from None
        else:
            unwritable = symbols_of(filter(beyond_onnx, [*traced.graph.guards, *traced.scalars.values()]))
            if not (dimensions.narrow(traced.graph.guards) or dimensions.fix(unwritable)):
                return traced
        finally:
            t.close()


def _joined(stem: str, path: tuple[Any, ...]) -> str:
    return ".".join([stem, *map(str, path)])


class _Call:
    """`arguments` holds the positional and the keyword ones by name, and `arrays` the arrays in them."""

    def __init__(self, function: Callable[..., Any], args: Any) -> None:
        self.function = function.infer if isinstance(function, Model) else function
        self.output_names: tuple[str, ...] = getattr(function, "output_names", ())
        self.name = getattr(function, "__name__", type(function).__name__)
        self.is_by_keyword = isinstance(args, dict)
        if not self.is_by_keyword:
            given = args if type(args) in (tuple, list) else (args,)
            names = [*getattr(function, "input_names", ()), *parameter_names(function, len(given), "{}.{}")]
            args = dict(zip(names, given, strict=False))
        self.arguments: dict[str, Any] = dict(args)
        self.arrays: dict[str, Any] = {}
        self.names: dict[tuple[Any, ...], str] = {}
        for path, leaf in trees.leaves_by_path(self.arguments).items():
            if is_array(leaf) or is_tensor(leaf) or isinstance(leaf, np.number | np.bool_):
                array = array_of(leaf) if is_tensor(leaf) else leaf if is_array(leaf) else np.array(leaf)
                check_array(array)
                name = _joined(path[0], path[1:])
                while name in self.arrays:
                    name += "_"
                self.names[path] = name
                self.arrays[name] = array if array.flags.c_contiguous else array.copy(order="C")

    def with_inputs(self, tensors: dict[str, Tensor], trace: BlockTrace) -> dict[str, Any]:
        def replaced(path: tuple[Any, ...], leaf: Any) -> Any:
            if path not in self.names:
                return trace.script.constant(leaf, _joined(path[0], path[1:]))
            tensor = tensors[self.names[path]]
            if issubclass(type(leaf), np.generic):
                tensor._is_scalar, tensor._writeable = True, False
            return tensor

        arguments: dict[str, Any] = trees.map_with_paths(replaced, self.arguments)
        return arguments


def _attempt(call: _Call, dimensions: Dimensions, t: CallTracer) -> Traced:
    trace, t.skips_reports = t.trace, True
    trace.has_symbols = bool(dimensions.free())

    def run() -> tuple[Any, ...]:
        tensors = {
            name: trace.add_input(array, name, row_major(dimensions.shapes[name]))
            for name, array in call.arrays.items()
        }
        inputs = {read(tensor): name for name, tensor in tensors.items()}
        given = call.with_inputs(tensors, trace)
        arguments, keywords = ((), given) if call.is_by_keyword else (tuple(given.values()), {})
        t.frames += first_point().frames.frames([trace.script.constant(call.function, call.name), arguments, keywords])
        outputs, refusals = _outputs(t.opened(t.resume()))
        kept = {id(leaf) for leaf in trees.leaves(given)}
        return tensors, inputs, outputs, refusals, kept, trace.finish([value for _, value in outputs])

    tensors, inputs, outputs, refusals, kept, graph = while_tracing(t, run)
    scalars = {value: expression for (expression, _), value in trace.scalars.items()}
    pure = drop_dead_work(replace(graph, writes={}))
    names = call.output_names if len(call.output_names) == len(outputs) else [name for name, _ in outputs]
    traced = Traced(call.name, pure, list(names), inputs, scalars, refusals=refusals)
    for value, name in inputs.items():
        if value in graph.writes or id(tensors[name]) not in kept:
            traced.refusals.append(f"it changes its argument {name}; return the new value instead")
    replaced = [_replaced(*operands) for _, operands in t.heap.effects]
    _add_weights(traced, trace, set(map(id, replaced)))
    if any(type(before) in (int, float) for before in replaced):
        traced.refusals.append("it changes a Python number on each call; pass that in and return the new value instead")
    for name in _changed_settings(t):
        remedy = "pass that in and return the new value instead, or fill a cache by one call before the export"
        traced.refusals.append(f"it reads and changes {name}; {remedy}")
    for line in dict.fromkeys(trace.lines_that_read):
        traced.refusals.append(at_line("Python reads a value that it computes; write np.where or rt.cond", line))
    if t.generators:
        traced.refusals.append("it draws from NumPy's or Python's random numbers; pass those in instead")
    return traced


def _outputs(returned: Any) -> tuple[list[tuple[str, Value]], list[str]]:
    """The named values of a result, and the objections to the rest of it."""
    outputs, refusals = [], []
    for path, leaf in trees.leaves_by_path(returned).items():
        name = _joined(path[0], path[1:]) if path and isinstance(path[0], str) else _joined("output", path)
        if is_tensor(leaf) or is_array(leaf) or issubclass(type(leaf), Symbolic | int | float | np.number | np.bool_):
            outputs.append((name, read(as_tensor(leaf))))
        elif leaf is not None:
            refusals.append(f"its result {name} is a {type(leaf).__name__}, not an array or a number")
    return outputs, refusals if outputs or refusals else ["it returns no array"]


def _add_weights(traced: Traced, trace: BlockTrace, replaced: set[int]) -> None:
    """State that the results do not depend on may change, as when a layer keeps its input for the backward pass."""
    used = {*traced.graph.outputs, *(operand for node in traced.graph.nodes for operand in node.operands)}
    changed = _changed_memory(trace)
    for value, source in trace.sources.items():
        if value in used:
            array, name = trace.arrays[value], source.place.name
            traced.weights[value] = _weight_name(source.place), np.asarray(device_of(array).download(array))
            if value in changed or any(id(place.value) in replaced for place in _route(source.place)):
                traced.refusals.append(f"it reads and changes {name}; pass that in and return the new value instead")


def _changed_settings(t: CallTracer) -> list[str]:
    """The state other than arrays that the function reads and then changes."""
    if any(type(item) is Place and models.is_object(item.value) for _, item in t.originals.values()):
        return []  # a transform reads all that an object holds, whether or not a result depends on it
    return [name for name, before in t.heap.changed_reads() if not (is_array(before) or is_tensor(before))]


def _changed_memory(trace: BlockTrace) -> set[Value]:
    """The hidden arrays that are written, and those that share memory with one, whose readers would miss the write."""
    values = list(trace.sources)
    changed = {value for value in values if trace.sources[value].is_written}
    for group in clusters([trace.arrays[value] for value in values]):
        if not changed.isdisjoint(members := [values[position] for position in group]):
            changed.update(members)
    return changed


def _weight_name(place: Place) -> str:
    """As the function spells it. But the entries of a model's `parameters` and `buffers` keep their own names."""
    for entry, holder in pairwise(_route(place)):
        if isinstance(holder.value, dict) and holder.name.endswith(("parameters", "buffers")):
            return next((str(key) for key, item in holder.value.items() if item is entry.value), place.name)
    return place.name


def _route(place: Place | None) -> Iterator[Place]:
    while place is not None:
        yield place
        place = place.parent


def _replaced(owner: Any, *operands: Any) -> Any:
    """What a store overwrites, or else the object that it changes."""
    owner = owner.value if type(owner) is Place else owner
    if type(owner) is CellType:
        return owner.cell_contents if owner != CellType() else ABSENT
    if len(operands) < 2 or type(operands[0]) is slice:
        return owner
    return vars(owner).get(operands[0], ABSENT) if isinstance(owner, type) else item_of(owner, operands[0])
