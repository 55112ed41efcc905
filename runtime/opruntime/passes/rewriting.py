"""What the passes that rewrite a pure graph have in common."""

from collections import Counter
from typing import Any

import numpy as np

from opruntime.ir.graph import Graph, Node, Primitive, Value
from opruntime.passes._walks import operands_of


def use_counts(graph: Graph) -> Counter[Value]:
    return Counter([*operands_of(graph), *graph.outputs, *graph.writes.values()])


def node_for(
    out: Value, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], like: Node
) -> Node:
    """A node that computes `out`, with the source line of `like`."""
    return Node(primitive, operands, attributes, like.line, (out,))


def is_plus_zero(value: Value) -> bool:
    return isinstance(value.array, np.generic) and value.array == 0 and not np.signbit(value.array)
