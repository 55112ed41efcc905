# cython: auto_pickle=False
"""Recomputes cheap elementwise values where a later kernel needs them, as a backward pass does.

An addition costs a tenth of storing its result and loading it again.
"""

from math import prod

cimport cython

from opruntime.ir._values cimport Node, Value

from opruntime.ir.symbolic import hint
from opruntime.passes._walks import primitives_of, with_operands
from opruntime.passes.rewriting import node_for
from opruntime.passes.simplify import with_live_nodes
from opruntime.primitives.elementwise import Elementwise
from opruntime.primitives.reductions import Reduce
from opruntime.primitives.views import BARRIER, COMMIT, UPDATE, View

cdef set CHEAP = {"add", "subtract", "multiply", "negative", "square", "maximum", "minimum", "cast"}
CHEAP |= {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}

cdef enum:
    MOST_OPS = 4
    FEWEST_ELEMENTS = 512  # below this, the extra instructions cost more than the memory


def recompute_cheap_values(graph):
    if all([isinstance(primitive, (Elementwise, View)) for primitive in primitives_of(graph)]):
        return graph  # it is all one stretch
    return Recomputer(graph).run()


cdef _elements(Value value):
    return hint(prod(value.shape))


@cython.final
cdef class Recomputer:
    """A stretch is the nodes between two points that no loop can cross.

    One is a kernel. Another is where sums over the first axis meet their array again, as in a batch norm.
    """

    cdef object graph
    cdef list stretches, nodes
    cdef dict made_in, cheap, viewed, clones
    cdef dict last_stretch  # in which each value is used
    cdef set in_memory, overwritten

    def __cinit__(self, graph):
        self.graph = graph
        self.stretches, self.nodes = [], []
        self.made_in, self.cheap, self.viewed, self.clones, self.last_stretch = {}, {}, {}, {}, {}
        self.in_memory, self.overwritten = {*graph.outputs, *graph.writes.values()}, set(graph.writes)
        cdef dict column_sums = {}  # and what follows from them, with the number of sums
        cdef Node node
        cdef Value out
        cdef bint is_elementwise, is_reduction
        stretch = 0
        for node in graph.nodes:
            primitive, out = node.primitive, node.outputs[0] if node.outputs else None
            is_elementwise = isinstance(primitive, Elementwise)
            is_reduction = not is_elementwise and isinstance(primitive, Reduce)
            if is_reduction and node.attributes[0][0] == 0:
                if _elements(out) > 1:
                    column_sums[out] = _elements(out)
            elif column_sums and (width := max([column_sums.get(x, 0) for x in node.operands], default=0)):
                if is_elementwise and _elements(out) > width:
                    stretch, column_sums = stretch + 1, {}
                elif is_elementwise or isinstance(primitive, View):
                    column_sums[out] = width
            if is_elementwise:
                self.made_in[out] = stretch
                if primitive.op in CHEAP or (primitive.op == "divide" and node.operands[1].shape != out.shape):
                    self.cheap[out] = node
            elif not is_reduction:
                self.in_memory.update(node.operands)
                if primitive is COMMIT or primitive is BARRIER:
                    self.overwritten.add(out)
                elif isinstance(primitive, View):
                    self.viewed[out] = self.viewed.get(node.operands[0], node.operands[0])
                elif primitive is UPDATE or primitive.overwrites_first:
                    self.overwritten.add(self.viewed.get(node.operands[0], node.operands[0]))
                stretch += not isinstance(primitive, View) and primitive is not UPDATE
            self.stretches.append(stretch)
            for x in node.operands:
                self.last_stretch[x] = stretch

    cdef run(self):
        cdef set late = {x for x in self.cheap if self.last_stretch.get(x, 0) > self.made_in[x] and self.pays(x)}
        cdef Node node
        if not late:
            return self.graph
        for node, stretch in zip(self.graph.nodes, self.stretches):
            if not late.isdisjoint(node.operands):
                operands = [
                    self.cloned(x, stretch) if x in late and stretch > self.made_in[x] else x for x in node.operands
                ]
                node = with_operands(node, tuple(operands))
            self.nodes.append(node)
        return with_live_nodes(self.graph, self.nodes)

    cdef Value cloned(self, Value x, stretch):
        cdef Node source = self.cheap[x]
        if (x, stretch) not in self.clones:
            operands = [self.cloned(y, stretch) if self.is_inlined(y, x) else y for y in source.operands]
            clone = self.clones[x, stretch] = Value(x.shape, x.dtype)
            self.nodes.append(node_for(clone, source.primitive, tuple(operands), source.attributes, source))
        return self.clones[x, stretch]

    cdef bint pays(self, Value x) except -1:
        cdef set sources = set()
        cdef Value y
        if x in self.in_memory or _elements(x) < FEWEST_ELEMENTS or self.recipe(x, MOST_OPS, sources) > MOST_OPS:
            return False
        revived = [y for y in sources if self.last_stretch[y] < self.last_stretch[x]]
        if any([self.viewed.get(y, y) in self.overwritten for y in revived]):
            return False
        # One array that is in memory anyway may stay alive in place of `x`.
        revived = [y for y in revived if y.shape == x.shape]
        return len(revived) <= 1 and all([y not in self.made_in or y in self.in_memory for y in revived])

    cdef bint is_inlined(self, Value operand, Value x) except -1:
        return operand in self.cheap and operand.shape == x.shape and operand not in self.in_memory

    cdef int recipe(self, Value x, int budget, set sources) except -1:
        """How many ops make `x`, counted to just past `budget`. The values that they take join `sources`."""
        cdef int ops = 1
        for y in dict.fromkeys((<Node>self.cheap[x]).operands):
            if not self.is_inlined(y, x):
                sources.add(y)
            elif ops >= budget:
                return budget + 1
            else:
                ops += self.recipe(y, budget - ops, sources)
        return ops
