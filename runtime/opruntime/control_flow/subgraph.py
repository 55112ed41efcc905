"""Recorded nodes as the subgraph of a branch or a loop."""

from collections.abc import Sequence

from opruntime.ir.graph import Graph, Input, Node, Value, with_primitive
from opruntime.ir.symbolic import Size, Symbol
from opruntime.passes.simplify import has_effect, needed_nodes, producers_of
from opruntime.primitives.control import Loop
from opruntime.primitives.views import COMMIT, IDENTITY


def subgraph(nodes: Sequence[Node], outputs: Sequence[Value], given: Sequence[Value] = ()) -> Graph:
    """Its inputs are the `given` values, and then the other outer values that it reads.

    It writes nothing: the step's own graph writes the caller's arrays, from the results.
    """
    nodes = [
        with_primitive(node, IDENTITY, ()) if node.primitive is COMMIT else node
        for node in needed_nodes(nodes, outputs, has_effect)
    ]
    made = {value for node in nodes for value in node.outputs}
    used = dict.fromkeys([*given, *(value for node in nodes for value in node.operands), *outputs])
    inputs = [Input(value, (), "") for value in used if value not in made and not value.constant]
    constants = [value for value in used if value not in made and value.constant]
    return Graph(inputs, producers_of(constants) + nodes, list(outputs))


def loop(
    name: str,
    nodes: Sequence[Node],
    going: Value,
    starts: Sequence[Value],
    goes_on: Value,
    ends: Sequence[Value],
    rows: Sequence[Value] = (),
    length: Size | None = None,
) -> tuple[Value, ...]:
    """Record a `Loop` whose body, `nodes`, makes `goes_on`, `ends` and `rows` from `starts`: distinct non-constants."""
    body = subgraph(nodes, [goes_on, *ends, *rows], given=starts)
    found = [Symbol("iterations", None, late=True)] if rows and length is None else []
    types = [(value.shape, value.dtype) for value in starts]
    types += [((found[0] if length is None else length, *row.shape), row.dtype) for row in rows]
    primitive = Loop(name, (body,), types, len(starts), length, found)
    return primitive([going, *(given.value for given in body.inputs)], [] if length is None else [length])
