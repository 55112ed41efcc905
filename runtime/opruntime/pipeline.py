"""The stages from a traced graph to its executor, in order."""

from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device
from opruntime.backends.base import Device
from opruntime.executor import Executor
from opruntime.ir.graph import Graph, Node, Value, concrete
from opruntime.kernels.arena import Arena
from opruntime.kernels.graph import KernelGraph
from opruntime.passes.simplify import drop_dead_work, fold_constants, merge_common_work
from opruntime.primitives.control import with_subgraphs


def build(
    graph: Graph,
    device: Device,
    *,
    arena: Arena | None = None,
    replay: bool = True,
    simplify: bool = True,
    defer_faults: bool = False,
) -> Executor:
    """`arena` is shared with other graphs, whose runs must then not overlap with this one's."""
    kernels = KernelGraph(simplified(graph) if simplify else graph, arena or Arena(device))
    return Executor(kernels, replay=replay, defer_faults=defer_faults)


def simplified(graph: Graph) -> Graph:
    graph = drop_dead_work(graph)
    graph = drop_dead_work(merge_common_work(graph, fold_constants(graph, run_constants)))
    graph.nodes = [with_subgraphs(node, simplified) if node.primitive.subgraphs else node for node in graph.nodes]
    return graph


def run_constants(values: list[Value]) -> list[np.ndarray[Any, Any]]:
    """The contents of constant values, computed on the CPU."""
    if not values:
        return []
    nodes: dict[Node, None] = {}
    on_host: dict[Value, Value] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.array is not None:
            if not isinstance(value.array, np.ndarray | np.generic):
                on_host[value] = concrete(device_of(value.array).download(value.array))
        elif value.node is not None and value.node not in nodes:
            nodes[value.node] = None
            pending += value.node.operands
    graph = Graph(nodes=sorted(nodes, key=lambda node: node.outputs[0].serial), outputs=values)
    graph = merge_common_work(graph, on_host)
    return build(graph, get_device("cpu"), replay=False, simplify=False).call([], ())
