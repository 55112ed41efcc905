"""Passes over the pure graph: dead work, common work and constants. None alters the graph it is given."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from opruntime.ir.graph import Graph, Node, Primitive, Value, concrete
from opruntime.ir.symbolic import Expr, expressions_in, symbols_of
from opruntime.primitives.elementwise import causal
from opruntime.primitives.views import IDENTITY, STOP_GRADIENT, UPDATE, View


def has_effect(node: Node) -> bool:
    return node.primitive.has_effect(*node.attributes)


def needed_nodes(
    nodes: Sequence[Node], values: Iterable[Value], must_run: Callable[[Node], bool], known: Container[Value] = ()
) -> list[Node]:
    """The nodes that must run or that `values` depend on, short of the `known` values."""
    wanted = set(values)
    needed = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs) or must_run(node):
            needed.append(node)
            wanted.update([x for x in node.operands if x not in known] if known else node.operands)
    return needed[::-1]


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
    nodes = with_live_nodes(graph, graph.nodes).nodes
    if any(map(_only_finds_sizes, nodes)):
        used = symbols_of(size for node in nodes for size in sizes_used(node))
        kept = [node for node in nodes if not _only_finds_sizes(node) or _defines_any(node, used)]
        if len(kept) < len(nodes):
            return drop_dead_work(replace(graph, nodes=kept))
    return replace(graph, nodes=nodes)


def _defines_any(node: Any, symbols: frozenset[Expr]) -> bool:
    return not symbols.isdisjoint(node.primitive.defines)


def _only_finds_sizes(node: Node) -> bool:
    call = node.primitive
    return bool(call.defines) and not (node.outputs or call.effect or call.assumes)


def sizes_used(node: Node) -> list[Expr]:
    return expressions_in((node.attributes, *[output.shape for output in node.outputs]))


def with_operands(node: Node, operands: tuple[Value, ...]) -> Node:
    twin = Node(node.primitive, operands, node.attributes, node.line)
    twin.outputs = node.outputs
    return twin


def merge_common_work(graph: Graph, replacements: dict[Value, Value]) -> Graph:
    """Put `replacements` in place, drop the aliases that only gradients needed, and merge equal nodes."""
    seen: dict[Any, Node] = {}
    nodes = []
    replaced = replacements.keys()
    for node in graph.nodes:
        if not replaced.isdisjoint(node.operands):
            node = with_operands(node, tuple([replacements.get(x, x) for x in node.operands]))
        primitive = node.primitive
        if primitive is IDENTITY or primitive is STOP_GRADIENT:
            replacements.setdefault(node.outputs[0], node.operands[0])
        elif (
            primitive.mergeable and (twin := seen.setdefault((primitive, node.operands, node.attributes), node)) != node
        ):
            replacements.update(zip(node.outputs, [replacements.get(x, x) for x in twin.outputs], strict=True))
        else:
            nodes.append(node)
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
    producers: dict[Value, Node] = {}
    used = dict.fromkeys([*graph.outputs, *graph.writes.values()])
    for node in graph.nodes:
        if node.outputs and node.outputs[0].constant:
            producers.update(dict.fromkeys(node.outputs, node))
        elif producers:
            # The base of an update is rebuilt in place more cheaply than it is copied from a constant.
            used.update(dict.fromkeys(node.operands[node.primitive is UPDATE :]))
    computed: dict[Value, None] = {}
    for value in used.keys() & producers.keys():
        while value in producers and _needs_no_memory(producers[value].primitive):
            value = producers[value].operands[0]
        if value in producers and producers[value].operands:
            computed[value] = None
    arrays = compute(list(computed)) if computed else []
    return {value: concrete(array if array.ndim else array[()]) for value, array in zip(computed, arrays, strict=True)}
