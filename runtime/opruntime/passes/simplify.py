"""Passes over the pure graph: dead work, common work and constants. None alters the graph it is given."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from opruntime.ir.graph import Graph, Node, Primitive, Value, concrete
from opruntime.ir.symbolic import Expr, expressions_in, hint, product, symbols_of
from opruntime.passes._walks import constant_nodes, merged_nodes, nodes_using, primitives_of
from opruntime.passes._walks import needed_nodes as needed_nodes
from opruntime.primitives.elementwise import causal
from opruntime.primitives.views import UPDATE, View

_SPARE_BYTES = 8 << 20  # for folded constants
_MOST_WIDENING = 8  # of the arrays that they are made from, as when 4-bit weights become floats


def has_effect(node: Node) -> bool:
    return node.primitive.must_run


def producers_of(constants: Iterable[Value]) -> list[Node]:
    """The nodes that compute these from concrete values, in order."""
    found: dict[Node, None] = {}
    pending = list(constants)
    while pending:
        value = pending.pop()
        if value.array is None and value.node is not None and value.node not in found:
            found[value.node] = None
            pending += value.node.operands
    return sorted(found, key=lambda node: node.outputs[0].serial)


def with_live_nodes(graph: Graph, nodes: Sequence[Node]) -> Graph:
    """The graph with those of `nodes` that it needs. One that only finds a size stays, since tracing may want it."""
    return replace(graph, nodes=needed_nodes(nodes, [*graph.outputs, *graph.writes.values()], has_effect))


def drop_dead_work(graph: Graph) -> Graph:
    graph = with_live_nodes(graph, graph.nodes)
    nodes = graph.nodes
    if any(primitive.defines for primitive in primitives_of(graph)) and any(map(_only_finds_sizes, nodes)):
        used = symbols_of(size for node in nodes for size in sizes_used(node))
        kept = [node for node in nodes if not _only_finds_sizes(node) or _defines_any(node, used)]
        if len(kept) < len(nodes):
            return drop_dead_work(replace(graph, nodes=kept))
    return graph


def _defines_any(node: Any, symbols: frozenset[Expr]) -> bool:
    return not symbols.isdisjoint(node.primitive.defines)


def _only_finds_sizes(node: Node) -> bool:
    call = node.primitive
    return bool(call.defines) and not (node.outputs or call.effect or call.assumes)


def sizes_used(node: Node) -> list[Expr]:
    return expressions_in((node.attributes, *[output.shape for output in node.outputs]))


def merge_common_work(graph: Graph, replacements: dict[Value, Value]) -> Graph:
    """Put `replacements` in place, drop the aliases that only gradients needed, and merge equal nodes."""
    nodes = merged_nodes(graph.nodes, replacements)
    outputs = [replacements.get(x, x) for x in graph.outputs]
    return replace(
        graph, nodes=nodes, outputs=outputs, writes={k: replacements.get(v, v) for k, v in graph.writes.items()}
    )


def _needs_no_memory(primitive: Primitive) -> bool:
    return isinstance(primitive, View) or primitive is causal


def fold_constants(graph: Graph, compute: Callable[[list[Value]], list[Any]]) -> dict[Value, Value]:
    """Concrete values for the constants that would otherwise cost a launch on every run.

    A view is never folded itself, nor is a causal mask, so a broadcast or a range stays without memory.
    """
    producers = {output: node for node in constant_nodes(graph.nodes) for output in node.outputs}
    if not producers:
        return {}
    used = dict.fromkeys([*graph.outputs, *graph.writes.values()])
    for node in nodes_using(graph.nodes, producers):
        if not (node.outputs and node.outputs[0].constant):
            # The base of an update is rebuilt in place more cheaply than it is copied from a constant.
            used.update(dict.fromkeys(node.operands[node.primitive is UPDATE :]))
    computed: dict[Value, None] = {}
    for value in used:
        while value in producers and _needs_no_memory(producers[value].primitive):
            value = producers[value].operands[0]
        if value in producers and producers[value].operands:
            computed[value] = None
    sources = {x for node in producers.values() for x in node.operands if x.array is not None}
    folded = _affordable(list(computed), sources)
    arrays = compute(folded) if folded else []
    return {value: concrete(array if array.ndim else array[()]) for value, array in zip(folded, arrays, strict=True)}


def _affordable(values: list[Value], sources: set[Value]) -> list[Value]:
    """The largest, and the smallest of the others. They all stay in memory, where the program has one at a time."""

    def size(value: Value) -> int:
        return hint(product(value.shape)) * value.dtype.itemsize

    values = sorted(values, key=size)
    room = _SPARE_BYTES + _MOST_WIDENING * sum(map(size, sources))
    return values[: bisect_right(list(accumulate(map(size, values[:-1]))), room)] + values[-1:]
