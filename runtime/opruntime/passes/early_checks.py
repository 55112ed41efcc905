"""Moves index checks ahead of writes. A write that a check follows has to wait for it, in a copy of the whole array."""

from collections.abc import Callable
from dataclasses import replace

from opruntime.ir.graph import Graph, Node, Value
from opruntime.passes._walks import primitives_of
from opruntime.passes.simplify import sizes_used
from opruntime.primitives.elementwise import CHECK_INDEX, Elementwise
from opruntime.primitives.indexing import GATHER
from opruntime.primitives.views import COMMIT, IOTA, SIZE, View

_MOST_MOVED = 32  # nodes, for one check


def movable_with(check: Node, producer: Callable[[Value], Node | None]) -> set[Node]:
    """The check and all that it depends on, if that is a little arithmetic on the graph's inputs. Otherwise none."""
    found, pending = set[Node](), [check]
    while pending:
        if (node := pending.pop()) in found:
            continue
        primitive = node.primitive
        is_simple = isinstance(primitive, Elementwise | View) or primitive in (GATHER, IOTA, SIZE)
        if not is_simple or primitive is COMMIT or len(found) == _MOST_MOVED or any(x.late for x in sizes_used(node)):
            return set()
        found.add(node)
        pending += filter(None, map(producer, node.operands))
    return found


def check_before_writing(graph: Graph) -> Graph:
    """No check passes a guard, since the program might not have come to it."""
    if not graph.writes or CHECK_INDEX not in primitives_of(graph):
        return graph
    start = max((index + 1 for index, node in enumerate(graph.nodes) if node.primitive.assumes), default=0)
    nodes = graph.nodes[start:]
    first = next((index for index, node in enumerate(nodes) if node.primitive is COMMIT), len(nodes))
    if not any(node.primitive is CHECK_INDEX for node in nodes[first:]):
        return graph
    producers = {output: node for node in nodes for output in node.outputs}
    moved = set[Node]().union(*[movable_with(node, producers.get) for node in nodes if node.primitive is CHECK_INDEX])
    return replace(graph, nodes=graph.nodes[:start] + sorted(nodes, key=lambda node: node not in moved))
