"""Makes `x[i]` in a loop a view whose offset is a late size, so that the row is read and written where it lies.

That needs a device that `reads_sizes`, and a loop that never returns to the host.
"""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from opruntime.ir.graph import Graph, Node, Value
from opruntime.ir.symbolic import Size, Symbol, hint, product
from opruntime.passes.rewriting import node_for, use_counts
from opruntime.passes.simplify import with_live_nodes
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import Recorder, using
from opruntime.primitives.host import HostPrimitive, ReadNumber, Scalar, SizeGuard
from opruntime.primitives.indexing import GATHER, SCATTER
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.views import IDENTITY, RESHAPE, SLICE, UPDATE, Path, follow, update

_LONGEST_COPIED = 32  # elements
_ROWS_OF_A_BATCH = 8


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.primitive.subgraphs:
            yield from _all_nodes(inner)


def suits_row_views(body: Graph) -> bool:
    """Threads may share the batch of a loop with matrix products, but only if all its sizes are early."""
    for node in _all_nodes(body):
        primitive = node.primitive
        if isinstance(primitive, HostPrimitive) and not isinstance(primitive, ReadNumber | Scalar | SizeGuard):
            return False
        if (
            primitive is MATMUL
            and hint(node.outputs[0].shape[-2]) >= _ROWS_OF_A_BATCH
            and node.outputs[0].shape[-1] != 1
        ):
            return False
    return True


def _row_and_indices(node: Node) -> tuple[Value, Sequence[Value]] | None:
    if node.primitive is GATHER:
        row, indices = node.outputs[0], node.operands[1:]
    elif node.primitive is SCATTER and (
        node.attributes == (None,) or (node.attributes == ("add",) and node.outputs[0].dtype.char in "fd")
    ):
        row, indices = node.operands[1], node.operands[2:]
    else:
        return None
    return None if indices[0].shape or hint(product(row.shape)) <= _LONGEST_COPIED else (row, indices)


def view_rows(graph: Graph) -> Graph:
    makers = {output: node for node in graph.nodes for output in node.outputs}
    symbols: dict[Value, Symbol] = {}

    def position(index: Value) -> Size:
        """`i - 1` is read as `i`, so that the two rows are seen to lie apart."""
        node = makers.get(index)
        if isinstance(index.array, np.generic):
            return int(index.array)
        if node and node.primitive in (ew.add, ew.subtract) and isinstance(node.operands[1].array, np.generic):
            return position(node.operands[0]) + (1 if node.primitive is ew.add else -1) * position(node.operands[1])
        if index not in symbols:
            symbols[index] = Symbol(f"index{len(symbols)}", None, dimension=False, late=True)
            ReadNumber(symbols[index])([index])
        return symbols[index]

    # A scatter into a view is followed by an update that puts the view back. The two become one update.
    uses = use_counts(graph)
    put_back = {
        node.operands[1]: node for node in graph.nodes if node.primitive is UPDATE and uses[node.operands[1]] == 1
    }
    merged: set[Node] = set()
    with using(recorder := Recorder()):
        nodes = recorder.graph.nodes
        for node, following in zip_longest(graph.nodes, graph.nodes[1:]):
            if (found := _row_and_indices(node)) is None:
                nodes += [node] * (node not in merged)
                continue
            (row, indices), table, output, first = found, node.operands[0], node.outputs[0], len(nodes)
            starts, shape = (*map(position, indices), *[0] * row.ndim), (*[1] * len(indices), *row.shape)
            path: Path = ((SLICE, (starts, (1,) * table.ndim, shape)), (RESHAPE, (row.shape,)))
            if node.primitive is GATHER:
                result = follow(table, path)
            else:
                row = ew.add(follow(table, path), row) if node.attributes[0] else row
                if (writer := put_back.get(output)) and writer is following and _leads_to(table, writer, makers):
                    merged.add(writer)
                    table, path, output = writer.operands[0], writer.attributes[0] + path, writer.outputs[0]
                result = update(table, path, row)
            nodes.append(node_for(output, IDENTITY, (result,), (), node))
            for added in nodes[first:]:
                added.line = node.line
    return with_live_nodes(graph, nodes)


def _leads_to(view: Value, writer: Node, makers: dict[Value, Node]) -> bool:
    """Whether the update's path leads from its base to this view."""
    for step in reversed(writer.attributes[0]):
        if (node := makers.get(view)) is None or (node.primitive, node.attributes) != step:
            return False
        view = node.operands[0]
    return view is writer.operands[0]
