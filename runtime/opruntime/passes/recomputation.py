"""Recomputes cheap elementwise values where a later kernel needs them, as a backward pass does.

An addition costs a tenth of storing its result and loading it again.
"""

from opruntime.ir.graph import Graph, Node, Value
from opruntime.ir.symbolic import hint, product
from opruntime.passes.rewriting import node_for
from opruntime.passes.simplify import with_live_nodes, with_operands
from opruntime.primitives.elementwise import Elementwise
from opruntime.primitives.reductions import Reduce
from opruntime.primitives.views import BARRIER, COMMIT, UPDATE, View

_CHEAP = {"add", "subtract", "multiply", "negative", "square", "maximum", "minimum", "cast"}
_CHEAP |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_MOST_OPS = 4
_FEWEST_ELEMENTS = 512  # below this, the extra instructions cost more than the memory


def recompute_cheap_values(graph: Graph) -> Graph:
    return _Recomputer(graph).run()


class _Recomputer:
    """A stretch is the nodes between two points that no loop can cross.

    One is a kernel. Another is where sums over the first axis meet their array again, as in a batch norm.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.stretches: list[int] = []
        self.made_in: dict[Value, int] = {}
        self.cheap: dict[Value, Node] = {}
        self.last_stretch: dict[Value, int] = {}  # in which it is used
        self.in_memory = {*graph.outputs, *graph.writes.values()}
        self.overwritten = set(graph.writes)
        self.viewed: dict[Value, Value] = {}
        stretch = 0
        column_sums: dict[Value, int] = {}  # and what follows from them, with the number of sums
        for node in graph.nodes:
            primitive = node.primitive
            if isinstance(primitive, Reduce) and node.attributes[0][0] == 0:
                if (width := hint(product(node.outputs[0].shape))) > 1:
                    column_sums[node.outputs[0]] = width
            elif column_sums and (width := max([column_sums.get(x, 0) for x in node.operands], default=0)):
                if isinstance(primitive, Elementwise) and hint(product(node.outputs[0].shape)) > width:
                    stretch, column_sums = stretch + 1, {}
                elif isinstance(primitive, Elementwise | View):
                    column_sums[node.outputs[0]] = width
            if isinstance(primitive, Elementwise):
                out = node.outputs[0]
                self.made_in[out] = stretch
                if primitive.op in _CHEAP or (primitive.op == "divide" and node.operands[1].shape != out.shape):
                    self.cheap[out] = node
            elif not isinstance(primitive, Reduce):
                self.in_memory.update(node.operands)
                if primitive is COMMIT or primitive is BARRIER:
                    self.overwritten.add(node.outputs[0])
                elif isinstance(primitive, View):
                    self.viewed[node.outputs[0]] = self.viewed.get(node.operands[0], node.operands[0])
                elif primitive is UPDATE or primitive.overwrites_first:
                    self.overwritten.add(self.viewed.get(node.operands[0], node.operands[0]))
                stretch += not isinstance(primitive, View) and primitive is not UPDATE
            self.stretches.append(stretch)
            for x in node.operands:
                self.last_stretch[x] = stretch

    def run(self) -> Graph:
        late = {x for x in self.cheap if self.last_stretch.get(x, 0) > self.made_in[x] and self._pays(x)}
        if not late:
            return self.graph
        nodes: list[Node] = []
        clones: dict[tuple[Value, int], Value] = {}

        def cloned(x: Value, stretch: int) -> Value:
            if (x, stretch) not in clones:
                source = self.cheap[x]
                operands = [cloned(y, stretch) if self._is_inlined(y, x) else y for y in source.operands]
                clone = clones[x, stretch] = Value(x.shape, x.dtype)
                nodes.append(node_for(clone, source.primitive, tuple(operands), source.attributes, source))
            return clones[x, stretch]

        for node, stretch in zip(self.graph.nodes, self.stretches, strict=True):
            if not late.isdisjoint(node.operands):
                operands = [cloned(x, stretch) if x in late and stretch > self.made_in[x] else x for x in node.operands]
                node = with_operands(node, tuple(operands))
            nodes.append(node)
        return with_live_nodes(self.graph, nodes)

    def _pays(self, x: Value) -> bool:
        if x in self.in_memory or hint(product(x.shape)) < _FEWEST_ELEMENTS:
            return False
        ops, sources = self._recipe(x, _MOST_OPS)
        revived = [y for y in sources if self.last_stretch[y] < self.last_stretch[x]]
        if ops > _MOST_OPS or any(self.viewed.get(y, y) in self.overwritten for y in revived):
            return False
        # One array that is in memory anyway may stay alive in place of `x`.
        revived = [y for y in revived if y.shape == x.shape]
        return len(revived) <= 1 and all(y not in self.made_in or y in self.in_memory for y in revived)

    def _is_inlined(self, operand: Value, x: Value) -> bool:
        return operand in self.cheap and operand.shape == x.shape and operand not in self.in_memory

    def _recipe(self, x: Value, budget: int) -> tuple[int, set[Value]]:
        """How many ops make `x`, counted to just past `budget`, and from which values."""
        ops, sources = 1, set()
        for y in dict.fromkeys(self.cheap[x].operands):
            if not self._is_inlined(y, x):
                sources.add(y)
            elif ops >= budget:
                return budget + 1, sources
            else:
                more, found = self._recipe(y, budget - ops)
                ops, sources = ops + more, sources | found
        return ops, sources
