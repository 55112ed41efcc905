"""Rewrites a loop that counts its iterations or stacks rows as one that only carries values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opruntime.ir.graph import Graph, Input, Node, Value, with_primitive
from opruntime.ir.symbolic import hint, product
from opruntime.passes.idle_results import drop_idle_results
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import Control, Loop
from opruntime.primitives.dispatch import Recorder, using
from opruntime.primitives.host import LibraryCall, ReadNumber
from opruntime.primitives.indexing import scatter
from opruntime.primitives.views import CARRIED, IDENTITY, INDEX, View, empty, size_value

_MOST_REPEATED = 1 << 14  # elements in an iteration


def carry_rows(graph: Graph, xp: Any) -> Graph:
    nodes, firsts = [], {node.outputs[0]: node.operands[0] for node in graph.nodes if node.primitive is CARRIED}
    for node in graph.nodes:
        loop = node.primitive
        is_plain = not isinstance(loop, Loop) or (loop.length is None and not loop.defines)
        if isinstance(loop, Loop) and loop.defines and (counting := _counting(node, loop)):
            node = with_primitive(node, replace(loop, length=loop.defines[0], defines=()), node.attributes)
            nodes += counting
        nodes += [node] if is_plain else _carrying(node, xp, firsts)
    return replace(graph, nodes=nodes)


def _counting(node: Node, loop: Loop) -> list[Node]:
    """A run of the loop that only finds its length, if that costs less than having the host collect its rows."""
    (body,), index = loop.subgraphs, Value((), INDEX)
    with using(inside := Recorder()):
        outputs = [body.outputs[0], ew.add(index, 1), *body.outputs[1 : 1 + loop.width]]
    body = Graph([Input(index, (), ""), *body.inputs], body.nodes + inside.graph.nodes, outputs)
    with using(outside := Recorder()):
        counter = Loop(loop.name, (body,), [((), INDEX), *loop.types[: loop.width]], 1 + loop.width)
        ReadNumber(loop.defines[0])([counter([node.operands[0], size_value(0), *node.operands[1:]])[0]])
    nodes = drop_idle_results(outside.graph).nodes
    for added in nodes:
        added.line = node.line
    return nodes if not loop.effect and _elements(nodes) <= _MOST_REPEATED else []


def _elements(nodes: Sequence[Node]) -> int:
    inner = [_elements(graph.nodes) for node in nodes for graph in node.primitive.subgraphs]
    made = [x for node in nodes if not isinstance(node.primitive, View | Control) for x in node.outputs]
    return sum(inner) + sum([hint(product(x.shape)) for x in made])


class _GrowingStacks:
    """With no length to allocate for, the host collects the rows."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self._rows: list[list[Any]] = []

    def append(self, index: Any, *rows: Any) -> Sequence[Any]:
        self._rows[int(index) :] = [[row[None].copy() for row in rows]]  # a run that failed may have left some
        return []

    def finish(self, count: Any, *empties: Any) -> Sequence[Any]:
        rows, self._rows = self._rows[: int(count)], []
        return [*map(self._xp.concatenate, zip(empties, *rows, strict=True)), len(rows)]


def _counter_of(body: Graph, firsts: Sequence[Value]) -> int | None:
    """The place of a carried value that counts the iterations already."""
    for place, (first, given, end) in enumerate(zip(firsts, body.inputs, body.outputs[1:], strict=False)):
        if end.node is not None and end.node.primitive is ew.add and (end.shape, end.dtype) == ((), INDEX):
            x, step = end.node.operands
            if x is given.value and step.array == 1 and first.array == 0:
                return place
    return None


def _carrying(node: Node, xp: Any, firsts: dict[Value, Value]) -> list[Node]:
    loop: Any = node.primitive
    (body,), width, growing = loop.subgraphs, loop.width, _GrowingStacks(xp)
    (going, *operands), (goes_on, *results) = node.operands, body.outputs
    rows, stack_types = results[width:], loop.types[width:]
    counter = _counter_of(body, [firsts.get(x, x) for x in operands[:width]])
    index = Value((), INDEX) if counter is None else body.inputs[counter].value
    own = [index] if counter is None else []
    stacks = [] if loop.defines else [Value(*kind) for kind in stack_types]
    with using(inside := Recorder()):
        following = ew.add(index, 1) if counter is None else results[counter]
        ends = [following] * len(own) + [scatter(stack, [index], row) for stack, row in zip(stacks, rows, strict=False)]
        if loop.defines:
            LibraryCall("append_rows", growing.append)([index, *rows])
        else:
            goes_on = ew.less(following, size_value(loop.length))
    inputs = [*[Input(value, (), "") for value in own + stacks], *body.inputs]
    body = Graph(inputs, body.nodes + inside.graph.nodes, [goes_on, *ends, *results[:width]])
    with using(outside := Recorder()):
        starts = [size_value(0)] * len(own) + [empty(stack.shape, stack.dtype) for stack in stacks]
        going = going if loop.defines else ew.less(size_value(0), size_value(loop.length))
        types = [(start.shape, start.dtype) for start in starts] + list(loop.types[:width])
        counting = Loop(loop.name, (body,), types, len(types), iterations=loop.length)
        found = list(counting([going, *starts, *operands]))
        stacks, carried = found[len(own) : len(starts)], found[len(starts) :]
        count = found[0] if counter is None else carried[counter]
        if loop.defines:
            empties = [empty((0, *row.shape), row.dtype) for row in rows]
            stacks = list(LibraryCall("stack_rows", growing.finish, stack_types, loop.defines)([count, *empties]))
        for value, output in zip(carried + stacks, node.outputs, strict=True):
            outside.apply(IDENTITY, (value,), ())
            outside.graph.nodes[-1].outputs = (output,)
    for added in inside.graph.nodes + outside.graph.nodes:
        added.line = node.line
    return outside.graph.nodes
