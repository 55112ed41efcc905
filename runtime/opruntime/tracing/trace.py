"""The context in which a step's tensors record a graph."""

from collections.abc import Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import numpy as np

from opruntime.backends import device_of
from opruntime.backends.base import Array, Device
from opruntime.errors import trace_error
from opruntime.ir.graph import Graph, Input, Node, Value, concrete, with_primitive
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Expr, Size, Symbol
from opruntime.passes.simplify import needed_nodes
from opruntime.pipeline import build, run_constants
from opruntime.primitives.control import with_subgraphs
from opruntime.primitives.dispatch import Context, Recorder, shown, state
from opruntime.primitives.host import LibraryCall, Scalar, SizeGuard
from opruntime.primitives.views import IDENTITY
from opruntime.tracing._eager import layout_of
from opruntime.tracing.context import TensorContext
from opruntime.tracing.held_numbers import NotHeld, held, is_held, value_of
from opruntime.tracing.ranges import settled
from opruntime.tracing.tensor import Storage, Tensor, handle, wrap


class SizeMustBeStatic(Exception):  # noqa: N818 - a signal to trace again, which users never see
    """The step's meaning depends on the symbolic size in `args[0]` being a literal 1."""


class Trace(Recorder, TensorContext):
    """Inside `with trace:` this thread's primitives are recorded into `graph`.

    `arrays` holds what is known of the traced call: the real array of each input, and of each
    value evaluated so far. `scalars` lists the inputs that the host computes from Python scalars.
    Whoever makes a `Symbol` for a trace sets `has_symbols`.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device = device
        self.arrays: dict[Value, Array] = {}
        self.scalars: dict[tuple[Expr, np.dtype[Any]], Value] = {}
        self._input_storages: list[Storage] = []
        self.held: dict[Symbol, Value] = {}  # see `held_numbers.py`
        self.numbers: dict[Any, Value] = {}  # what has been computed from those, by expression
        self.is_rolling = self.guards_numbers = False
        self._late_sizes: dict[Value, Symbol] = {}
        self._late_guards: dict[Expr, Any] = {}

    def __enter__(self) -> Self:
        self._outer = state.context, state.tapes
        state.context, state.tapes = self, ()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        state.context, state.tapes = self._outer

    def _input(self, array: Array, name: str, layout: Layout) -> Value:
        value = Value(layout.shape, array.dtype)
        self.graph.inputs.append(Input(value, layout.strides, name))
        self.arrays[value] = array
        return value

    def add_input(self, array: Array, name: str, layout: Layout | None = None) -> Tensor:
        """A tensor for the caller's `array`. `layout` is the array's own, with symbols for sizes that change."""
        layout = layout or layout_of(array)
        value = self._input(array, name, layout)
        storage = Storage(value, layout, origin=value)
        storage.owner = self
        self._input_storages.append(storage)
        return handle(storage, writeable=getattr(array.flags, "writeable", True))

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """The graph that returns `outputs` and writes every input that the step changed."""
        self.graph.outputs = list(outputs)
        self.graph.writes = {s.origin: s.value for s in self._input_storages if s.origin and s.value is not s.origin}
        return self.graph

    def adopt(self, storage: Storage) -> Storage:
        """This trace's stand-in for the storage of a tensor that was made outside it."""
        raise trace_error("A tensor from outside this trace was used in it", "Pass it as an argument.")

    def capture(self, array: Array) -> Tensor:
        """A tensor for a real array that an op was given: a constant."""
        contents = np.array(device_of(array).download(array), order="K")
        order = None if contents.flags.c_contiguous else layout_of(contents).axis_order()
        tensor = wrap(concrete(contents if contents.ndim else contents[()]), order=order)
        tensor._writeable = False
        return tensor

    def detached(self, value: Value) -> Value:
        return value.holding(value.array.copy())

    def needs_static(self, size: Expr) -> None:
        raise SizeMustBeStatic(size)

    def apparent_type(self, tensor: Tensor) -> type:
        kind: type = tensor._dtype.type if tensor._is_scalar else self.device.xp.ndarray
        return kind

    def describe(self, tensor: Tensor) -> str:
        return f"<traced {tensor._dtype} array of shape {shown(tensor._layout.shape)}>"

    def scalar(self, expression: Expr, dtype: np.dtype[Any]) -> Value:
        """A 0-d value that holds a Python scalar of the call."""
        if expression.late:
            return Scalar(dtype)([], [expression])[0]
        if (expression, dtype) not in self.scalars:
            with np.errstate(all="ignore"):
                array = np.array(Context().decide(expression), dtype)
            self.scalars[expression, dtype] = self._input(array, str(expression), Layout((), ()))
        return self.scalars[expression, dtype]

    def holder_of(self, expression: Expr, dtype: np.dtype[Any]) -> Value | None:
        try:
            return value_of(expression, dtype) if is_held(expression) else None
        except NotHeld:
            return None

    def size_from(self, value: Value, *, nonnegative: bool = True) -> Size:
        """The size that a 0-d integer value holds. It is read on each run, once its kernel has finished."""
        if value.constant:
            return int(self.evaluate([value])[0])
        if value not in self._late_sizes:
            symbol = self._late_sizes[value] = held(value)
            symbol.is_dimension = symbol.nonnegative = nonnegative
            symbol.name = f"size{len(self._late_sizes) - 1}"
        return self._late_sizes[value]

    def decide(self, expression: Expr) -> Any:
        if not expression.late:
            return super().decide(expression)
        if is_held(expression) and (verdict := settled(expression, shortens=self.is_rolling)) is not None:
            return verdict
        if expression not in self._late_guards:
            self.before_guessing()
            self.evaluate([])
            expected = self._late_guards[expression] = Context().decide(expression)
            SizeGuard(expression, expected)([], [expression])
        return self._late_guards[expression]

    def before_guessing(self) -> None:
        """A value of the traced call is about to be taken for that of every run."""

    def contents(self, value: Value) -> np.ndarray[Any, Any] | None:
        """A constant's elements, read-only. None if the value is not constant."""
        if not value.constant:
            return None
        (array,) = self.evaluate([value])
        array = np.asarray(device_of(array).download(array)).view()
        array.flags.writeable = False
        return array

    def evaluate(self, values: Sequence[Value]) -> list[Array]:
        """What `values` hold in the traced call, without writing to its arguments. Late symbols get their examples."""
        missing = list(dict.fromkeys(v for v in values if v.array is None and v not in self.arrays))
        if values and all(value.constant for value in values):
            self.arrays.update(zip(missing, run_constants(missing), strict=True))
        else:
            self._run(missing)
        return [self.arrays.get(value, value.array) for value in values]

    def _run(self, values: list[Value]) -> None:
        def defines_unknown_size(node: Node) -> bool:
            return any(symbol.example is None for symbol in node.primitive.defines)

        nodes = needed_nodes(self.graph.nodes, values, defines_unknown_size, known=self.arrays)
        if not nodes:
            return
        made = {output for node in nodes for output in node.outputs}
        given = {x: self.arrays[x] for node in nodes for x in node.operands if x in self.arrays and x not in made}
        inputs = [Input(value, layout_of(array).strides, "") for value, array in given.items()]
        executor = build(Graph(inputs, [rehearsed(node) for node in nodes], values), self.device, simplify=False)
        self.arrays.update(zip(values, executor.call(list(given.values()), executor.graph.examples), strict=True))
        for symbol, example in executor.graph.late_sizes().items():
            symbol.example = example


def rehearsed(node: Node) -> Node:
    """What stands in for `node` while tracing evaluates a value."""
    call = node.primitive
    if call.exchanges:
        return with_primitive(node, IDENTITY, ())
    if isinstance(call, LibraryCall) and call.rehearsal:
        return with_primitive(node, replace(call, function=call.rehearsal), node.attributes)
    return with_subgraphs(node, lambda graph: replace(graph, nodes=list(map(rehearsed, graph.nodes))))
