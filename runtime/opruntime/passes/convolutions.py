"""Moves a bias, a residual, a rectifier or a scale of each channel into the convolution before it."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opruntime.ir.graph import Graph, Node, Value, concrete
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import expressions_in, hint, product
from opruntime.passes.rewriting import is_plus_zero, node_for, use_counts
from opruntime.passes.simplify import with_live_nodes
from opruntime.primitives.convolution import CONV, CONV_TRANSPOSE
from opruntime.primitives.elementwise import Ufunc, add, multiply
from opruntime.primitives.views import RESHAPE, View


def fuse_into_convolutions(graph: Graph) -> Graph:
    return with_live_nodes(graph, _Fuser(graph).run())


class _Fuser:
    """A convolution that takes in its only consumer is repeated at that one's place. The first is then dead."""

    def __init__(self, graph: Graph) -> None:
        self.source = graph.nodes
        self.uses = use_counts(graph)
        self.nodes: list[Node] = []
        self.unfinished: dict[Value, Node] = {}  # convolutions with one consumer and no rectifier yet
        self.views: dict[Value, Node] = {}

    def run(self) -> list[Node]:
        for node in self.source:
            self._keep(self._fused(node) or node)
        return self.nodes

    def _keep(self, node: Node) -> None:
        self.nodes.append(node)
        if isinstance(node.primitive, View):
            self.views[node.outputs[0]] = node
        elif node.primitive in (CONV, CONV_TRANSPOSE) and not node.attributes[2] and self.uses[node.outputs[0]] == 1:
            self.unfinished[node.outputs[0]] = node

    def _fused(self, node: Node) -> Node | None:
        primitive = node.primitive
        if not isinstance(primitive, Ufunc) or len(node.operands) != 2:
            return None
        (out,) = node.outputs
        for y, other in (node.operands, node.operands[::-1]):
            conv = self.unfinished.get(y)
            if conv is None or y.shape != out.shape:
                continue
            slides, groups, _, *rest = conv.attributes
            if primitive.ufunc is np.maximum and is_plus_zero(node.operands[1]):
                return node_for(out, conv.primitive, conv.operands, (slides, groups, True, *rest), conv)
            absorb = {add: self._adding, multiply: self._scaling}.get(primitive)
            if absorb and (operands := absorb(conv, other)):
                return node_for(out, conv.primitive, operands, conv.attributes, conv)
        return None

    def _adding(self, conv: Node, addend: Value) -> tuple[Value, ...] | None:
        """The operands of a convolution that adds `addend` too."""
        (y,), (x, weight, *addends) = conv.outputs, conv.operands
        if addend.shape == y.shape:
            return None if addends and addends[-1].ndim > 1 else (*conv.operands, addend)
        if not _is_per_channel(addend, y):
            return None
        if not addends or addends[0].ndim > 1:
            self._keep(node_for(bias := Value(y.shape[1:2], y.dtype), RESHAPE, (addend,), (y.shape[1:2],), conv))
            return (x, weight, bias, *addends)
        return (x, weight, self._combined(add, addends[0], addend, conv), *addends[1:])

    def _scaling(self, conv: Node, factor: Value) -> tuple[Value, ...] | None:
        """The operands of a convolution that is scaled, as by a batch norm at inference."""
        (y,), (x, *parameters) = conv.outputs, conv.operands
        if conv.primitive is not CONV or x.dtype != y.dtype or not _is_per_channel(factor, y):
            return None
        if any(addend.ndim > 1 for addend in parameters[1:]):
            return None
        is_constant = self._constant(factor) is not None and self._constant(parameters[0]) is not None
        if not is_constant and hint(product(parameters[0].shape)) > hint(product(y.shape)):
            return None
        scaled = [self._combined(multiply, parameter, factor, conv) for parameter in parameters]
        return (x, *scaled) if all(new.array is None or np.isfinite(new.array).all() for new in scaled) else None

    def _combined(self, primitive: Ufunc, parameter: Value, per_channel: Value, conv: Node) -> Value:
        """Of weights or a bias, and a number for each output channel. Constants are combined now."""
        shape = (parameter.shape[0], *[1] * (parameter.ndim - 1))
        first, second = self._constant(parameter), self._constant(per_channel)
        if first is not None and second is not None:
            with np.errstate(all="ignore"):
                return concrete(primitive.ufunc(first, second.reshape(-1, *[1] * (first.ndim - 1))))
        column, result = Value(shape, parameter.dtype), Value(parameter.shape, parameter.dtype)
        self._keep(node_for(column, RESHAPE, (per_channel,), (shape,), conv))
        self._keep(node_for(result, primitive, (parameter, column), (), conv))
        return result

    def _constant(self, value: Value) -> np.ndarray[Any, Any] | None:
        """The contents of a constant array, or of a view of one."""
        node: Any = self.views.get(value)
        if node is None:
            return value.array if isinstance(value.array, np.ndarray) else None
        base = self._constant(node.operands[0])
        if base is None or expressions_in(node.attributes):
            return None
        shape, strides, offset = node.primitive.layout(row_major(base.shape), *node.attributes)
        return as_strided(base.ravel()[offset:], shape, [stride * base.itemsize for stride in strides])


def _is_per_channel(value: Value, images: Value) -> bool:
    shape = (images.shape[1],) + (1,) * (images.ndim - 2)
    return value.shape in (shape, (1, *shape))
