"""Spells out the composite primitives that the target has no kernel for."""

from collections.abc import Callable

from opruntime.ir.graph import Composite, Graph, Node
from opruntime.passes.rewriting import node_for
from opruntime.passes.simplify import with_live_nodes
from opruntime.primitives.dispatch import Recorder, state, using
from opruntime.primitives.views import IDENTITY


def spell_out(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    wanted = {node for node in graph.nodes if isinstance(node.primitive, Composite) and not has_kernel(node)}
    if not wanted:
        return graph
    recorder, outer_line = Recorder(), state.line
    recorder.has_symbols = True
    nodes = recorder.graph.nodes
    try:
        with using(recorder):
            for node in graph.nodes:
                if node in wanted and isinstance(node.primitive, Composite):
                    state.line = node.line
                    pairs = zip(node.outputs, node.primitive.formula(node), strict=True)
                    nodes += [node_for(output, IDENTITY, (value,), (), node) for output, value in pairs]
                else:
                    nodes.append(node)
    finally:
        state.line = outer_line
    return with_live_nodes(graph, nodes)
