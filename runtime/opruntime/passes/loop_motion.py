"""Moves work out of loops: ahead of them what does not wait for an earlier iteration, and sums of products after them.

A product with a few rows for each iteration, such as a recurrent cell's input or its weight's gradient, then becomes
one large product. That needs stacks of rows. They may take as much memory as those that the loop has already, and a
fixed amount more.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from opruntime.ir.graph import Graph, Input, Node, Value
from opruntime.ir.symbolic import expressions_in, hint, symbols_of
from opruntime.passes._walks import needed_nodes
from opruntime.passes.idle_results import drop_idle_results
from opruntime.passes.rewriting import node_for, use_counts
from opruntime.passes.simplify import has_effect, sizes_used
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import Loop
from opruntime.primitives.dispatch import Recorder, apply, using
from opruntime.primitives.indexing import GATHER
from opruntime.primitives.matmul import MATMUL, matmul, turned
from opruntime.primitives.reductions import REDUCTIONS, Reduce, reduce
from opruntime.primitives.views import (
    BARRIER,
    BROADCAST,
    CARRIED,
    IDENTITY,
    INDEX,
    IOTA,
    RESHAPE,
    SIZE,
    TRANSPOSE,
    View,
    iota,
    reshape,
    size_value,
    sliced,
)

_SPARE_BYTES = 8 << 20
_FEWEST_ITERATIONS = 4
_MOST_ROWS = 64  # a product with more runs at full speed as it is


def move_out_of_loops(graph: Graph) -> Graph:
    numbers: dict[Value, Any] = {}  # of the values whose elements are all one known number
    for node in graph.nodes:
        if node.primitive in (CARRIED, BROADCAST):
            (x,) = node.operands
            numbers[node.outputs[0]] = numbers.get(x) if x.shape or x.array is None else x.array
    nodes = [new for n in graph.nodes for new in (_Mover(n, numbers).run() if isinstance(n.primitive, Loop) else (n,))]
    return graph if nodes == graph.nodes else drop_idle_results(replace(graph, nodes=nodes), keep_sizes=True)


def _bytes(value: Value, first_axis: int = 0) -> int:
    return prod(map(hint, value.shape[first_axis:])) * value.dtype.itemsize


def _is_late(sizes: Any) -> bool:
    return any(symbol.is_late for symbol in symbols_of(expressions_in(sizes)))


def _may_move(node: Node) -> bool:
    primitive = node.primitive
    is_known = isinstance(primitive, View | ew.Elementwise | Reduce) or primitive in (MATMUL, GATHER, IOTA, SIZE)
    is_pure = primitive.mergeable and primitive is not ew.CHECK_INDEX and not has_effect(node)
    return is_known and is_pure and not _is_late(tuple(sizes_used(node)))


class _Mover:
    """A value of the body is `fixed` if no iteration changes it, and `foreseen` if only the loop's counters do."""

    def __init__(self, node: Node, numbers: dict[Value, Any]) -> None:
        self.node, self.numbers = node, numbers
        loop: Any = node.primitive
        self.loop = loop
        self.body: Graph = self.loop.subgraphs[0]
        width, length = loop.width, loop.length
        is_short = length is None or _is_late((length,)) or (type(length) is int and length < _FEWEST_ITERATIONS)
        self.length: Any = None if is_short else length
        inputs = [given.value for given in self.body.inputs]
        self.starts, self.ends = inputs[:width], self.body.outputs[1 : 1 + width]
        self.firsts = dict(zip(self.starts, node.operands[1:], strict=False))
        self.makers = {output: inner for inner in self.body.nodes for output in inner.outputs}
        # The value outside the loop for each that is fixed, and the stack for each that is not.
        self.outside = dict(zip(inputs[width:], node.operands[1 + width :], strict=True))
        self.steps = dict(self._counters()) if self.length is not None else {}
        self.fixed, self.foreseen = set(self.outside), set(self.steps)
        self._classify()
        self.rows = self.body.outputs[1 + width :]
        self.counted = set(self.outside)  # the values whose memory outside the loop is accounted for
        self.spare_bytes = _SPARE_BYTES
        stacks = [x for x in self.outside if x.shape[:1] == (self.length,)]
        self.spare_row_bytes = sum(map(_bytes, self.rows)) + sum(_bytes(x, 1) for x in stacks)

    def _counters(self) -> Iterator[tuple[Value, int]]:
        for start, end in zip(self.starts, self.ends, strict=True):
            node = self.makers.get(end)
            if node and node.primitive in (ew.add, ew.subtract) and (end.shape, end.dtype) == ((), INDEX):
                x, step = node.operands
                if x is start and step.array is not None:
                    yield start, int(step.array) * (1 if node.primitive is ew.add else -1)

    def _classify(self) -> None:
        is_guarded = False
        for node in self.body.nodes:
            is_guarded = is_guarded or has_effect(node)
            varying = [x for x in node.operands if x not in self.fixed and x.array is None]
            # An index is in range only if its iteration gets that far.
            is_risky = node.primitive is GATHER and (is_guarded or not (varying or type(self.length) is int))
            if self.foreseen.issuperset(varying) and not is_risky and _may_move(node):
                (self.foreseen if varying else self.fixed).update(node.outputs)

    def run(self) -> list[Node]:
        if any(node.primitive is BARRIER for node in self.body.nodes):  # `recompute` asks for little memory
            return [self.node]
        sums = list(self._sums()) if self.length is not None else []
        ahead = [value for value in self._worth_hoisting() if self._affords(value)]
        if not (ahead or sums):
            return [self.node]
        with using(recorder := Recorder()):
            self._record(recorder.graph.nodes, ahead, sums)
        for node in recorder.graph.nodes:
            node.line = node.line or self.node.line
        return [self.node] if recorder.graph.guards else recorder.graph.nodes

    def _without_views(self, value: Value, views: Any = View) -> Value:
        while (node := self.makers.get(value)) and isinstance(node.primitive, views):
            value = node.operands[0]
        return value

    def _worth_hoisting(self) -> Iterator[Value]:
        staying = [x for node in self.body.nodes if self.fixed.isdisjoint(node.outputs) for x in node.operands]
        tables = {self._without_views(node.operands[0]) for node in self.body.nodes if node.primitive is GATHER}
        for value in dict.fromkeys(map(self._without_views, [*staying, *self.body.outputs])):
            if not (node := self.makers.get(value)) or not (node.operands or value in tables):  # a range has no memory
                continue
            if value in self.fixed:
                yield value
            elif value in self.foreseen and node.primitive is MATMUL and value.ndim == 2:
                a, b = [x in self.foreseen for x in node.operands]
                if a != b and hint(value.shape[b]) <= _MOST_ROWS:
                    yield value

    def _sums(self) -> Iterator[tuple[int, Node, Value]]:
        """For the terms of running sums that nothing else reads: the sum's place, the addition, and the term."""
        uses, terms = use_counts(self.body), []
        for place, (start, end) in enumerate(zip(self.starts, self.ends, strict=True)):
            for addition in self._additions(start, end, uses):
                terms += [(place, addition, x) for x in addition.operands if uses[x] == 1 and x.shape == end.shape]
        for place, addition, term in terms:
            node = self.makers.get(term)
            if node and node.primitive is MATMUL and term.ndim == 2 and _may_move(node):
                factors = [self._without_views(x, type(TRANSPOSE)) for x in node.operands]
                is_small = hint(node.operands[1].shape[0]) <= _MOST_ROWS and not _is_late(node.operands[1].shape)
                both_vary = not any(x in self.fixed or x.array is not None for x in factors)
                if is_small and both_vary and self._affords(*factors):
                    yield place, addition, term
        for place, addition, term in terms:  # such as a bias's gradient, if its rows are stacked by now
            node = self.makers.get(self._without_views(term, type(RESHAPE)))
            if node and node.primitive is REDUCTIONS["add"] and node.operands[0] in self.counted - self.fixed:
                yield place, addition, term

    def _additions(self, start: Value, end: Value, uses: Any) -> list[Node]:
        """Those that lead from `start` to `end`, if nothing else sees the totals on the way."""
        users = {x: node for node in self.body.nodes if node.primitive is ew.add for x in node.operands}
        found, total = [], start
        while uses[total] == 1 and total is not end and total in users:
            found.append(users[total])
            total = found[-1].outputs[0]
        return found if total is end and uses[end] == 1 and end.dtype.kind == "f" else []

    def _affords(self, *values: Value) -> bool:
        """Whether there is memory for these outside the loop. If so, it is taken."""
        known = [x for x in values if x in self.fixed or x in self.foreseen]
        nodes = needed_nodes(self.body.nodes, known, lambda node: False)
        made = [n.outputs[0] for n in nodes if not isinstance(n.primitive, View) and not self._range_of(n)]
        new = {*made, *[x for x in values if x not in known and x not in self.rows]} - self.counted
        row_bytes = self.spare_row_bytes - sum(_bytes(x) for x in new if x not in self.fixed)
        spare_bytes = self.spare_bytes - sum(_bytes(x) for x in new if x in self.fixed)
        if row_bytes < 0 and type(self.length) is int:
            row_bytes, spare_bytes = 0, spare_bytes + row_bytes * self.length
        if min(row_bytes, spare_bytes) < 0:
            return False
        self.spare_row_bytes, self.spare_bytes = row_bytes, spare_bytes
        self.counted |= {*new, *values}
        return True

    def _range_of(self, node: Node) -> tuple[int, int] | None:
        """The first index and the step, if it takes evenly spaced rows of a fixed array."""
        if node.primitive is not GATHER or len(node.operands) != 2:
            return None
        table, index = node.operands
        first = self.numbers.get(self.firsts[index]) if self.steps.get(index) and table in self.fixed else None
        return None if first is None else (int(first), self.steps[index])

    def _from_outside(self, value: Value) -> Value:
        """A fixed value, or the stack of a foreseen one, computed outside the loop."""
        if value not in self.outside:
            for node in needed_nodes(self.body.nodes, [value], lambda node: False, self.outside):
                self.outside[node.outputs[0]] = self._moved(node)
        return self._operand(value)

    def _operand(self, value: Value) -> Value:
        if value in self.steps and value not in self.outside:
            self.outside[value] = ew.add(ew.multiply(iota(self.length), self.steps[value]), self.firsts[value])
        return self.outside.get(value, value)

    def _moved(self, node: Node) -> Value:
        if found := self._range_of(node):
            return sliced(self._operand(node.operands[0]), 0, found[0], self.length, found[1])
        operands = tuple(map(self._operand, node.operands))
        if node.outputs[0] in self.fixed:
            return apply(node.primitive, operands, *node.attributes)
        return node.primitive.batch(operands, node, self.length)[0]  # type: ignore[index]

    def _record(self, nodes: list[Node], ahead: list[Value], sums: list[tuple[int, Node, Value]]) -> None:
        width, outputs = self.loop.width, self.node.outputs
        sources = [self._without_views(x, type(TRANSPOSE)) for _, _, term in sums for x in self._maker(term).operands]
        added = [x for x in dict.fromkeys(sources) if x not in self.foreseen and x not in self.rows]
        given = {value: self._from_outside(value) for value in ahead}
        body = self._new_body(given, sums, added)
        results = [Value(x.shape, x.dtype) for x in (*outputs[:width], body.inputs[width].value, *outputs[width:])]
        results += [Value((self.length, *x.shape), x.dtype) for x in added]
        primitive = replace(self.loop, subgraphs=(body,), types=[(x.shape, x.dtype) for x in results], width=width + 1)
        operands = (*self.node.operands[: 1 + width], size_value(0), *self.node.operands[1 + width :], *given.values())
        nodes.append(Node(primitive, operands, self.node.attributes, self.node.line, tuple(results)))
        del results[width]
        stacks = zip([*self.rows, *added], results[width:], strict=True)
        self.outside |= {row: stack for row, stack in stacks if row not in self.fixed and row.array is None}
        uses, sunk = use_counts(self.body), {addition for _, addition, _ in sums}
        for place in {place for place, _, _ in sums}:
            if sunk.issuperset(self._additions(self.starts[place], self.ends[place], uses)):
                results[place] = self.firsts[self.starts[place]]  # so the loop need not carry it
        for place, _, term in sums:
            total = self._total(term)
            results[place] = total if self.numbers.get(results[place]) == 0 else ew.add(results[place], total)
        nodes += [node_for(out, IDENTITY, (x,), (), self.node) for out, x in zip(outputs, results, strict=False)]

    def _maker(self, term: Value) -> Node:
        return self.makers[self._without_views(term, type(RESHAPE))]

    def _new_body(self, given: dict[Value, Value], sums: list[tuple[int, Node, Value]], added: list[Value]) -> Graph:
        """It carries one more counter, stacks the `added` values too, and takes those that are `given`."""
        index, following = Value((), INDEX), Value((), INDEX)
        inputs = {value: Value(x.shape, x.dtype) for value, x in given.items()}
        terms = {addition: term for _, addition, term in sums}
        nodes = [node_for(following, ew.add, (index, size_value(1)), (), self.node)]
        for node in self.body.nodes:
            out: Any = node.outputs[0] if node.outputs else None
            if node in terms:
                node = node_for(out, IDENTITY, tuple([x for x in node.operands if x is not terms[node]]), (), node)
            elif out in inputs and out in self.fixed:
                node = node_for(out, IDENTITY, (inputs[out],), (), node)
            elif out in inputs:
                node = node_for(out, GATHER, (inputs[out], index), (1,), node)
            nodes.append(node)
        old, width = self.body, self.loop.width
        index_input, *new = [Input(value, (), "") for value in (index, *inputs.values())]
        outputs = [*old.outputs[: 1 + width], following, *self.rows, *added]
        return Graph([*old.inputs[:width], index_input, *old.inputs[width:], *new], nodes, outputs)

    def _total(self, term: Value) -> Value:
        """Its sum over all iterations."""
        node = self._maker(term)
        if node.primitive is not MATMUL:
            axes = [0, *[axis + 1 for axis in node.attributes[0]]]
            return reshape(reduce("add", self._from_outside(node.operands[0]), axes), term.shape)
        a, b = map(self._from_outside, node.operands)
        a, b = [reshape(x, (self.length * x.shape[1], x.shape[2])) for x in (turned(a), b)]
        return matmul(turned(a), b, *node.attributes)
