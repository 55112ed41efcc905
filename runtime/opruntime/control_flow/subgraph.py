"""The nodes of a region as a graph that a host node can run."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from opruntime.backends.base import Array, Device, Fault
from opruntime.executor import Executor
from opruntime.ir.graph import Graph, Input, Node, Value
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Symbol, compile_expressions, expressions_in, symbols_of
from opruntime.passes.simplify import has_effect, needed_nodes
from opruntime.pipeline import build
from opruntime.primitives.dispatch import state
from opruntime.primitives.host import HostCall
from opruntime.primitives.views import COMMIT, IDENTITY
from opruntime.tracing.trace import rehearsed


class Subgraph:
    """`inputs` are the `given` values and then the other outer values that it reads. `symbols` come from outside."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value], given: Sequence[Value] = ()) -> None:
        self.outputs = list(outputs)
        nodes = [_without_commit(node) for node in needed_nodes(nodes, outputs, has_effect)]
        made = {value for node in nodes for value in node.outputs}
        used = dict.fromkeys([*given, *(value for node in nodes for value in node.operands), *outputs])
        self.inputs = [value for value in used if value not in made and not value.constant]
        self.nodes = _producers([value for value in used if value not in made and value.constant]) + nodes
        self.defined = {symbol for node in nodes for symbol in getattr(node.primitive, "defines", ())}
        sizes = (*(node.attributes for node in nodes), *(value.shape for value in [*used, *made]))
        self.symbols = sorted(symbols_of(expressions_in(sizes)) - self.defined, key=lambda symbol: symbol.serial)


def _without_commit(node: Node) -> Node:
    """The step's own graph writes the caller's arrays, from the region's results."""
    if node.primitive is not COMMIT:
        return node
    twin = Node(IDENTITY, node.operands, (), node.line)
    twin.outputs = node.outputs
    return twin


def _producers(constants: list[Value]) -> list[Node]:
    found: dict[Node, None] = {}
    while constants:
        value = constants.pop()
        if value.array is None and value.node is not None and value.node not in found:
            found[value.node] = None
            constants += value.node.operands
    return sorted(found, key=lambda node: node.outputs[0].serial)


class Runner:
    """Runs a subgraph on the arrays of its inputs, and the values of `symbols`. It is built when it first runs."""

    def __init__(self, subgraph: Subgraph, symbols: Sequence[Symbol], device: Device, is_rehearsal: bool) -> None:
        self._subgraph, self._symbols, self._device, self._is_rehearsal = subgraph, symbols, device, is_rehearsal
        self._executor: Executor | None = None
        self._lock = threading.Lock()  # `f.graph()` gives the node to a second executor

    def _build(self, numbers: Sequence[Any]) -> Executor:
        for symbol, number in zip(self._symbols, numbers, strict=True):
            if symbol.example is None:
                symbol.example = number
        subgraph = self._subgraph
        inputs = [Input(value, row_major(value.shape).strides, "") for value in subgraph.inputs]
        nodes = list(map(rehearsed, subgraph.nodes)) if self._is_rehearsal else subgraph.nodes
        executor = build(Graph(inputs, nodes, subgraph.outputs), self._device)
        self._parameters = compile_expressions(self._symbols, executor.graph._parameters)
        return executor

    def __call__(self, arrays: list[Array], numbers: Sequence[Any]) -> list[Array]:
        with self._lock:
            executor = self._executor = self._executor or self._build(numbers)
            parameters = self._parameters(*numbers)
            results = executor._call_quickly(arrays, parameters)
            if executor.graph._faults:
                raise_any_fault(executor)
            return results


def raise_any_fault(executor: Executor) -> None:
    """A GPU reports a bad index late, and by then the step around this graph would have written its results."""
    try:
        executor._binding.wait()
    except Fault as fault:
        raise executor._error_for(fault) from None


def _row_major(array: Array) -> Array:
    return array if array.flags.c_contiguous else array.copy()


def host_node(
    name: str,
    subgraphs: Sequence[Subgraph],
    operands: Sequence[Value],
    outputs: Sequence[Value],
    control: Callable[[list[Runner], Sequence[Array], Sequence[Any]], list[Array]],
    vjp: Any = None,
    *,
    meaning: tuple[Any, ...] = (),
    defines: Sequence[Symbol] = (),
) -> tuple[Value, ...]:
    """Record a node that calls `control(runners, arrays, numbers)`. Its results are shaped like `outputs`.

    After those, `control` returns a number for each late symbol in `defines`.
    """
    device, count = state.context.device, len(operands)
    symbols = list(dict.fromkeys(symbol for subgraph in subgraphs for symbol in subgraph.symbols))
    primitives = [node.primitive for subgraph in subgraphs for node in subgraph.nodes]

    def function(is_rehearsal: bool) -> Callable[..., list[Array]]:
        runners = [Runner(subgraph, symbols, device, is_rehearsal) for subgraph in subgraphs]
        return lambda *given: control(runners, list(map(_row_major, given[:count])), given[count:])

    call = HostCall(
        name,
        function(is_rehearsal=False),
        [(value.shape, value.dtype) for value in outputs],
        defines,
        effect=any(getattr(primitive, "effect", False) for primitive in primitives),
        assumes=any(getattr(primitive, "assumes", False) for primitive in primitives),
        rehearsal=function(is_rehearsal=True),
        vjp=vjp,
        meaning=meaning,
    )
    return call(operands, symbols)
