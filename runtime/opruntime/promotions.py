"""Finds the lines at which a narrower float becomes float64 and stays so, for `f.profile()`."""

import numpy as np

from opruntime.errors import Line
from opruntime.ir.graph import Graph, Node, Value
from opruntime.primitives.elementwise import CAST

_FLOAT64 = np.dtype(np.float64)


def promoting_lines(graph: Graph) -> list[Line]:
    """Only the causes: once an activation is float64, each weight that it meets is widened too, and is left out.

    So is work that returns to its dtype within its line, such as `w -= rate * g`, which fuses and costs little.
    """
    origins: dict[Value, int] = {}  # for a float64 array, the position of the earliest cast that it comes from
    lasting: dict[int, None] = {}
    followers: set[int] = set()
    inner: list[Line] = []
    for position, node in enumerate(graph.nodes):
        met = sorted({origins[operand] for operand in node.operands if operand in origins})
        if met:
            followers.update(later for later in met[1:] if later not in lasting)
            if node.line != graph.nodes[met[0]].line or node.primitive.name == "matmul":
                lasting[met[0]] = None
        elif _widens(node):
            met = [position]
        else:
            inner += [line for subgraph in node.primitive.subgraphs for line in promoting_lines(subgraph)]
        if met:
            origins.update({value: met[0] for value in node.outputs if value.dtype == _FLOAT64 and value.shape})
    lasting.update({origins[value]: None for value in graph.outputs if value in origins})
    lines = [graph.nodes[position].line for position in sorted(lasting) if position not in followers]
    return list(dict.fromkeys(line for line in lines + inner if line))


def _widens(node: Node) -> bool:
    return node.primitive is CAST and node.outputs[0].dtype == _FLOAT64 and node.operands[0].dtype.kind in "fV"
