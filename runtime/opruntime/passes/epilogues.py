"""Moves additions and rectifiers into the matrix product that feeds them."""

from dataclasses import replace

import numpy as np

from opruntime.ir.graph import Graph, Node, Primitive, Value
from opruntime.ir.symbolic import Shape
from opruntime.passes._walks import primitives_of
from opruntime.passes.rewriting import is_plus_zero, node_for, use_counts
from opruntime.primitives.elementwise import Ufunc, add
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.views import RESHAPE


class _Gemm(Primitive):
    """`a @ b`, plus a third operand if there is one, then rectified if its first attribute says so.

    The product's own attributes follow.
    """

    name = "matmul"


GEMM = _Gemm()


def fuse_epilogues(graph: Graph, everything: bool) -> Graph:
    """Unless `everything`, only addends of the product's own shape."""
    if MATMUL not in primitives_of(graph):
        return graph
    return replace(graph, nodes=_Fuser(graph, everything).run())


class _Fuser:
    def __init__(self, graph: Graph, everything: bool) -> None:
        self.everything = everything
        self.source = graph.nodes
        self.uses = use_counts(graph)
        self.nodes: dict[Node, None] = {}  # in order; a product that moves to its consumer is taken out
        # For a product, or a reshape of its rows, that has one consumer: the product, then the reshape.
        self.products: dict[Value, list[Node]] = {}

    def run(self) -> list[Node]:
        for node in self.source:
            primitive = node.primitive
            if primitive is MATMUL:
                self._emit(GEMM, node.operands, (False, *node.attributes), node, node.outputs[0])
            elif not (isinstance(primitive, Ufunc) and self._absorbed(node, primitive)):
                self._keep(node)
        return list(self.nodes)

    def _keep(self, node: Node) -> None:
        self.nodes[node] = None
        if node.primitive is GEMM and self.uses[node.outputs[0]] <= 1:
            self.products[node.outputs[0]] = [node]
        elif node.primitive is RESHAPE and node.operands[0] in self.products:
            (x,), (out,) = node.operands, node.outputs
            if self.uses[out] <= 1 and x.shape[-1:] == out.shape[-1:]:
                self.products[out] = [*self.products[x], node]

    def _emit(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple, like: Node, out: Value
    ) -> Value:
        self._keep(node_for(out, primitive, operands, attributes, like))
        return out

    def _absorbed(self, node: Node, primitive: Ufunc) -> bool:
        (out,) = node.outputs
        if self.products.keys().isdisjoint(node.operands):
            return False
        for x, other in (node.operands[::-1], node.operands) if len(node.operands) == 2 else ():
            chain = self.products.get(x)
            if chain is None or x.shape != out.shape or chain[0].attributes[0]:
                continue
            if not self.everything and other.shape != out.shape:
                continue
            if primitive is add and self._takes_addend(chain[0], other, out.shape):
                self._rebuild(chain, out, self._with_addend(chain[0], other, out.shape), False)
                return True
            if primitive.ufunc is np.maximum and other is node.operands[1] and is_plus_zero(other):
                self._rebuild(chain, out, chain[0].operands, True)
                return True
        return False

    def _takes_addend(self, product: Node, addend: Value, shape: Shape) -> bool:
        fits = product.outputs[0].shape == shape or addend.shape in (shape, shape[-1:])
        return fits and (len(product.operands) == 2 or self._inner_product(product) is not None)

    def _inner_product(self, product: Node) -> Node | None:
        """In `a @ b + c @ d`, the product that can still take an addend."""
        chain = self.products.get(product.operands[2], [])
        if len(chain) == 1 and len(chain[0].operands) == 2 and not chain[0].attributes[0]:
            return chain[0] if chain[0].outputs[0].shape == product.outputs[0].shape else None
        return None

    def _with_addend(self, product: Node, addend: Value, sum_shape: Shape) -> tuple[Value, ...]:
        shape, dtype = product.outputs[0].shape, addend.dtype
        if sum_shape != shape and addend.shape not in (shape, shape[-1:]):
            addend = self._emit(RESHAPE, (addend,), (shape,), product, Value(shape, dtype))
        if len(product.operands) == 3 and (inner := self._inner_product(product)) is not None:
            del self.nodes[inner]
            addend = self._emit(GEMM, (*inner.operands, addend), inner.attributes, inner, Value(shape, dtype))
        return (*product.operands[:2], addend)

    def _rebuild(self, chain: list[Node], out: Value, operands: tuple[Value, ...], relu: bool) -> None:
        for node in chain:
            del self.nodes[node]
        shape = chain[0].outputs[0].shape
        attributes = (relu, *chain[0].attributes[1:])
        result = self._emit(
            GEMM, operands, attributes, chain[0], out if shape == out.shape else Value(shape, out.dtype)
        )
        if result is not out:
            self._emit(RESHAPE, (result,), (out.shape,), chain[0], out)
