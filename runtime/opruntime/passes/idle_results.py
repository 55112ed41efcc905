"""Narrows each loop and branch to the results that are used.

A loop that may be differentiated stacks all that a backward pass could want. This is what makes that free.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opruntime.ir.graph import Graph, Node, Value
from opruntime.ir.symbolic import Expr, symbols_of
from opruntime.passes._walks import primitives_of
from opruntime.passes.simplify import has_effect, sizes_used, with_live_nodes
from opruntime.primitives.control import Control, Loop


def drop_idle_results(graph: Graph, *, keep_sizes: bool = False) -> Graph:
    """With `keep_sizes` a loop goes on counting its iterations even if the graph has no use for their number."""
    primitives = primitives_of(graph)
    if not any(primitive.subgraphs for primitive in primitives):
        return graph
    wanted = {*graph.outputs, *graph.writes.values()}
    sizes: set[Expr] = set()
    is_counting = any(primitive.defines for primitive in primitives)
    nodes = []
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs) and not has_effect(node):
            continue
        used = [place for place, output in enumerate(node.outputs) if output in wanted]
        if isinstance(node.primitive, Loop):
            node = _narrowed_loop(node, used, keep_sizes or not sizes.isdisjoint(node.primitive.defines))
        elif isinstance(node.primitive, Control):
            node = _narrowed(node, used, [_giving(arm, used) for arm in node.primitive.subgraphs])
        nodes.append(node)
        wanted.update(node.operands)
        if is_counting:
            sizes |= symbols_of(sizes_used(node))
    return replace(graph, nodes=nodes[::-1])


def _giving(graph: Graph, places: Sequence[int]) -> Graph:
    graph = drop_idle_results(replace(graph, outputs=[graph.outputs[place] for place in places]))
    return with_live_nodes(graph, graph.nodes)


def _inputs_read(graphs: Sequence[Graph]) -> set[int]:
    read: set[Value] = {x for graph in graphs for node in graph.nodes for x in node.operands}
    read.update(*[graph.outputs for graph in graphs])
    return {place for place, given in enumerate(graphs[0].inputs) if given.value in read}


def _narrowed_loop(node: Node, used: list[int], is_counted: bool) -> Node:
    loop: Any = node.primitive
    carried, rows = {place for place in used if place < loop.width}, [place for place in used if place >= loop.width]
    if loop.defines and is_counted and not rows:  # the count is the length of a stack
        rows = [min(range(loop.width, len(node.outputs)), key=lambda place: node.outputs[place].ndim)]
    while True:
        kept = [*sorted(carried), *rows]
        body = _giving(loop.subgraphs[0], [0, *[place + 1 for place in kept]])
        read = {place for place in _inputs_read([body]) if place < loop.width}
        if read <= carried:
            return _narrowed(node, kept, [body], carried, width=len(carried), defines=loop.defines if rows else ())
        carried |= read


def _narrowed(node: Node, kept: list[int], graphs: list[Graph], carried: Any = (), **changes: Any) -> Node:
    control: Any = node.primitive
    places = sorted(_inputs_read(graphs).union(carried))
    subgraphs = tuple([replace(graph, inputs=[graph.inputs[place] for place in places]) for graph in graphs])
    primitive = replace(control, subgraphs=subgraphs, types=[control.types[place] for place in kept], **changes)
    operands = (node.operands[0], *[node.operands[place + 1] for place in places])
    return Node(primitive, operands, node.attributes, node.line, tuple([node.outputs[place] for place in kept]))
