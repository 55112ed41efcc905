"""Finds `softmax(scale and mask(q @ k.mT)) @ v` and its gradient, and gives them kernels that store no scores.

It runs after differentiation, so gradients of any order and the exporter only ever see plain primitives. The backward
pass is recognised by algebra rather than by its form, so one that was written by hand is found too. Whatever else reads
the scores or the weights needs them in memory, and then nothing changes.
"""

from collections import defaultdict
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.attention import MOST_BATCH_AXES, MOST_FEATURES, MOST_STEPS, Kind, Step
from opruntime.ir.graph import Graph, Node, Primitive, Value, concrete
from opruntime.ir.symbolic import Size
from opruntime.passes import softmax_algebra as algebra
from opruntime.passes.rewriting import node_for
from opruntime.passes.simplify import with_live_nodes
from opruntime.passes.softmax_algebra import Role, is_literal
from opruntime.primitives import elementwise as ew
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.reductions import REDUCTIONS
from opruntime.primitives.views import BROADCAST, RESHAPE, TRANSPOSE


class _Kernel(Primitive):
    """See `ir/attention.py`."""

    strided_operands = tuple(range(6 + 2 * MOST_STEPS))

    def __init__(self, name: str, laid_out_like: tuple[int, ...]) -> None:
        self.name, self.laid_out_like = name, laid_out_like


ATTENTION, ATTENTION_GRADIENT = _Kernel("attention", (0,)), _Kernel("attention_gradient", (0, 1, 2))


def fuse_attention(graph: Graph, shortest: int) -> Graph:
    """Where there are, or may come to be, at least `shortest` queries and as many keys."""
    index = _Index(graph)
    replaced: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.primitive is REDUCTIONS["maximum"]:
            try:
                found = _Match(index, node, shortest).replacements()
            except _NoMatchError:
                continue
            if replaced.keys().isdisjoint(found):
                replaced |= found
    if not replaced:
        return graph
    return with_live_nodes(graph, [new for node in graph.nodes for new in replaced.get(node, (node,))])


class _NoMatchError(Exception):
    pass


def _require(condition: Any) -> None:
    if not condition:
        raise _NoMatchError


class _Index:
    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.positions = {out: position for position, node in enumerate(graph.nodes) for out in node.outputs}
        self.results = {*graph.outputs, *graph.writes.values()}
        self.users: dict[Value, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for x in node.operands:
                self.users[x].append(position)

    def maker(self, value: Value, primitive: Primitive | None = None) -> Node | None:
        node = self.nodes[self.positions[value]] if value in self.positions else None
        return node if node and primitive in (None, node.primitive) else None

    def unstretched(self, value: Value) -> Value:
        node = self.maker(value, BROADCAST)
        return self.unstretched(node.operands[0]) if node else value


class _Matrices(NamedTuple):
    """A transpose of a value that is itself none, so that equal ones compare equal."""

    base: Value
    axes: tuple[int, ...]

    @classmethod
    def of(cls, index: _Index, value: Value) -> "_Matrices":
        if node := index.maker(value, TRANSPOSE):
            base, axes = cls.of(index, node.operands[0])
            return cls(base, tuple([axes[axis] for axis in node.attributes[0]]))
        return cls(value, tuple(range(value.ndim)))

    def turned(self, wanted: bool = True) -> "_Matrices":
        return _Matrices(self.base, (*self.axes[:-2], self.axes[-1], self.axes[-2])) if wanted else self

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple([self.base.shape[axis] for axis in self.axes])


class _Change(NamedTuple):
    kind: Kind
    number: Value | None
    mask: Value | None

    def is_undone_by(self, other: "_Change") -> bool:
        """Whether `other` is this step's gradient."""
        if self.kind is not other.kind or self.mask is not other.mask or not (self.number and other.number):
            return False
        if self.kind not in (Kind.MULTIPLY, Kind.DIVIDE):
            return is_literal(other.number, 0)
        return other.number is self.number or is_literal(other.number, self.number.array)


class _Known(NamedTuple):
    role: Role
    is_turned: bool = False
    undone: frozenset[int] = frozenset()  # the steps that the scores' cotangent has gone back through


class _Match:
    """Follows every use of the scores of which `maximum` is taken, until each has ended in a product."""

    def __init__(self, index: _Index, maximum: Node, shortest: int) -> None:
        self.index = index
        (self.scores,) = scores = maximum.operands
        self.shape, self.dtype = scores[0].shape, scores[0].dtype
        _require(2 <= len(self.shape) <= 2 + MOST_BATCH_AXES and maximum.attributes[0] == (len(self.shape) - 1,))
        _require(all(not isinstance(size, int) or size >= shortest for size in self.shape[-2:]))
        found = self._way_to(self.scores, MOST_STEPS)
        if found is None:
            raise _NoMatchError
        product, self.changes = found
        self.q, self.k = self._matrices(product.operands[0]), self._matrices(product.operands[1]).turned()
        self.given: dict[str, Any] = {}  # v, the cotangent and the undone steps, on which all uses must agree
        self.ends: list[tuple[Node, str, bool]] = []  # a product, which array it is, and whether it is that one turned
        self.known: dict[Value, _Known] = {}
        self.pending: list[int] = []
        self._learn(self.scores, _Known(algebra.SCORES))
        while self.pending:
            node = index.nodes[heappop(self.pending)]
            if node.primitive is MATMUL:
                self._end(node)
            else:
                _require(len(node.outputs) == 1)
                self._learn(node.outputs[0], self._follow(node))

    def _matrices(self, value: Value) -> _Matrices:
        return _Matrices.of(self.index, value)

    def _way_to(self, value: Value, most_steps: int) -> tuple[Node, list[_Change]] | None:
        """The product that `value` comes from, and the steps from there."""
        node = self.index.maker(value)
        if node is None or value.shape != self.shape or value in self.index.results:
            return None
        if value is not self.scores and len(self.index.users[value]) != 1:
            return None
        if node.primitive is MATMUL:
            return (node, []) if node.operands[0].dtype.itemsize > 2 else None
        if node.primitive is ew.CAST:  # a NumPy float64 for the scale widens float32 scores
            return self._way_to(node.operands[0], 0) if value.dtype == np.float64 else None
        for x in node.operands if most_steps else ():
            if (change := self._change(node, x)) and (found := self._way_to(x, most_steps - 1)):
                return found[0], [*found[1], change]
        return None

    def _change(self, node: Node, x: Value) -> _Change | None:
        """What `node` does to `x`, if that is a step."""
        primitive, operands = node.primitive, node.operands
        others = [self.index.unstretched(other) for other in operands if other is not x]
        if len(others) != len(operands) - 1 or x.dtype.kind != "f" or not others:
            return None
        if primitive is ew.add:
            return _Change(Kind.ADD, None, others[0])
        if others[-1].shape:
            return None
        if primitive is ew.multiply or (primitive is ew.divide and operands[0] is x):
            return _Change(Kind.MULTIPLY if primitive is ew.multiply else Kind.DIVIDE, others[0], None)
        if primitive is not ew.where:
            return None
        if operands[1] is x and self.index.maker(others[0], ew.causal):
            return _Change(Kind.CAUSAL, others[1], None)
        return _Change(Kind.KEEP if operands[1] is x else Kind.HIDE, others[1], others[0])

    def _learn(self, value: Value, known: _Known) -> None:
        _require(value not in self.index.results)
        self.known[value] = known
        for position in self.index.users[value]:
            if position not in self.pending:
                heappush(self.pending, position)

    def _agree(self, name: str, value: Any) -> None:
        _require(self.given.setdefault(name, value) == value)

    def _follow(self, node: Node) -> _Known:
        primitive, (out,) = node.primitive, node.outputs
        x = next(operand for operand in node.operands if operand in self.known)
        known, rows = self.known[x], (*self.shape[:-1], 1)
        if primitive is TRANSPOSE:
            _require(self._matrices(out) == self._matrices(x).turned() and not algebra.is_per_query(known.role))
            return known._replace(is_turned=not known.is_turned)
        _require(not known.is_turned)
        if known.role == algebra.SLOPES:
            return self._undo(node, x)
        if primitive is RESHAPE or primitive is BROADCAST:
            is_whole = primitive is RESHAPE or (x.shape, out.shape) == (rows, self.shape)
            _require(is_whole and algebra.is_per_query(known.role))
            return known
        _require(out.shape in (rows, self.shape))
        role = algebra.role_of(node, [self._role(operand) for operand in node.operands], self.shape)
        if role is None:
            raise _NoMatchError
        return _Known(role)

    def _role(self, x: Value) -> Role | None:
        """That of an operand. The weights' cotangent is first known by its meeting with them."""
        if x not in self.known and x.shape == self.shape and (product := self.index.maker(x, MATMUL)):
            self._agree("cotangent", self._matrices(product.operands[0]))
            self._agree("v", self._matrices(product.operands[1]).turned())
            self._learn(x, _Known(algebra.COTANGENT))
        if x not in self.known:
            return None
        _require(not self.known[x].is_turned and not self.known[x].undone)
        _require(x.shape in (self.shape, (*self.shape[:-1], 1)))
        return self.known[x].role

    def _undo(self, node: Node, x: Value) -> _Known:
        known = self.known[x]
        if node.primitive is ew.CAST and node.outputs[0].dtype == self.q.base.dtype:
            return known
        gradient = self._change(node, x)
        for position, change in enumerate(self.changes):
            if gradient and position not in known.undone and change.is_undone_by(gradient):
                return known._replace(undone=known.undone | {position})
        raise _NoMatchError

    def _end(self, product: Node) -> None:
        """`other @ x` is seen as the transpose of `x.mT @ other.mT`."""
        is_turned = product.operands[1] in self.known
        x, operand = product.operands[::-1] if is_turned else product.operands
        _require(operand not in self.known and x.shape[:-2] == self.shape[:-2])
        known, other = self.known[x], self._matrices(operand).turned(is_turned)
        sums_queries = known.is_turned != is_turned
        if known.role == algebra.SLOPES:
            _require(other == (self.q if sums_queries else self.k))
            self._agree("undone", known.undone)
            name = "dk" if sums_queries else "dq"
        else:
            _require(known.role == algebra.WEIGHTS)
            self._agree("cotangent" if sums_queries else "v", other)
            name = "dv" if sums_queries else "out"
        self.ends.append((product, name, is_turned))

    def replacements(self) -> dict[Node, list[Node]]:
        """The nodes that take the place of each product. A kernel goes where its first result is wanted."""
        _require(self.ends and "v" in self.given)
        q, k, v = self.q, self.k, self.given["v"]
        _require(all(isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= MOST_FEATURES for x in (q, v)))
        _require(self.index.positions.get(v.base, -1) < self.index.positions[self.ends[0][0].outputs[0]])
        undone = self.given.get("undone", ())
        steps = tuple([Step(change.kind, position in undone) for position, change in enumerate(self.changes)])
        attributes = (steps, any(self.index.maker(x, ew.nonzero_total) for x in self.known))
        extras = [_in_memory(x) for change in self.changes for x in change[1:] if x is not None]
        replaced: dict[Node, list[Node]] = {}
        made: dict[str, Value] = {}

        def launch(kernel: Primitive, operands: Sequence[Value], like: Node, **shapes: tuple[Size, ...]) -> Node:
            made.update({name: Value(shape, self.dtype) for name, shape in shapes.items()})
            return Node(kernel, (*operands, *extras), attributes, like.line, tuple([made[name] for name in shapes]))

        for product, name, is_turned in self.ends:
            nodes = replaced[product] = []
            if not made:
                qkv = [_converted(x, self.dtype, nodes, product) for x in (q, k, v)]
                rows = self.shape[:-1]
                nodes.append(launch(ATTENTION, qkv, product, out=(*rows, v.shape[-1]), statistics=(*rows, 2)))
            if name not in made:
                cotangent = _converted(self.given["cotangent"], self.dtype, nodes, product)
                operands = (*qkv, made["out"], made["statistics"], cotangent)
                nodes.append(launch(ATTENTION_GRADIENT, operands, product, dq=q.shape, dk=k.shape, dv=v.shape))
            (out,), axes = product.outputs, self._matrices(made[name]).turned(is_turned).axes
            result = _converted(self._matrices(made[name]), out.dtype, nodes, product)
            nodes.append(node_for(out, TRANSPOSE, (result,), (axes,), product))
        return replaced


def _converted(matrices: _Matrices, dtype: np.dtype[Any], nodes: list[Node], like: Node) -> Value:
    nodes.append(node_for(Value(matrices.shape, matrices.base.dtype), TRANSPOSE, matrices[:1], matrices[1:], like))
    if matrices.base.dtype != dtype:
        nodes.append(node_for(Value(matrices.shape, dtype), ew.CAST, nodes[-1].outputs, (dtype,), like))
    return nodes[-1].outputs[0]


def _in_memory(x: Value) -> Value:
    """A literal would be stored anew in each run."""
    return concrete(np.array(x.array)) if isinstance(x.array, np.generic) else x
