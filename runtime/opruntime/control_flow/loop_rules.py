"""Recording a `Loop`, and its gradient, tangent and batching rules, each of which is another loop.

Note [Residuals]. A loop that a gradient may go through also stacks, for each iteration, what it carried in and what was
costly to compute. The backward loop reads those rows and repeats only the elementwise work. They are outputs like any
other, so gradients of any order flow through them, and `passes/idle_results.py` drops the ones that nobody reads.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opruntime.control_flow import batching
from opruntime.control_flow.branch_rules import branch
from opruntime.control_flow.derivatives import Taped, is_small_slice, refuse_second_run, with_tangents
from opruntime.control_flow.marks import BEGIN_RECOMPUTE, END_RECOMPUTE
from opruntime.control_flow.programs import Program
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged_values
from opruntime.ir.bounds import upper_bound
from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import Size, Symbol, symbols_of
from opruntime.passes.simplify import has_effect
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import Loop, defined_symbols, is_sized_by
from opruntime.primitives.dispatch import apply, is_tracing, literal, state
from opruntime.primitives.indexing import GATHER, gather
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.views import CARRIED, SLICE, View, full, mapped, moved, or_zeros, size_value

Values = Sequence[Value]
Totals = dict[int, Value | None]  # the cotangents of some inputs, by place

_FLOAT32 = np.dtype(np.float32)


def always() -> Value:
    return literal(True, np.dtype(bool))


def loop(
    name: str,
    nodes: Sequence[Node],
    going: Value,
    starts: Values,
    goes_on: Value,
    ends: Values,
    rows: Values = (),
    length: Size | None = None,
    late_length: Size | None = None,
) -> tuple[Value, ...]:
    """Record a `Loop` whose body, `nodes`, makes `goes_on`, `ends` and `rows` from `starts`: distinct non-constants.

    `late_length` is the number of iterations that the conditions will lead to, if a late size gives it.
    """
    body = Program.of(nodes, [goes_on, *ends, *rows], starts)
    tapes = [tape for tape in state.tapes if tape.is_reverse or any(node.primitive.effect for node in body.nodes)]
    saves = any(value.serial in tape.tracked for tape in tapes for value in body.inputs)
    most = None if late_length is None else upper_bound(late_length, _late_symbols(late_length))
    if saves and most is not None and not rows:
        return _padded(name, nodes, [going, *starts], [goes_on, *ends], most)
    node = _recorded(name, body, len(starts), length, [going, *body.inputs], saves=saves)
    return node.outputs[: len(starts) + len(rows)]


def _late_symbols(size: Size) -> set[Symbol]:
    return {symbol for symbol in symbols_of([size]) if symbol.is_late}


def _padded(name: str, nodes: Sequence[Node], starts: Values, ends: Values, length: Size) -> tuple[Value, ...]:
    """A loop of fixed length whose last iterations do nothing, so that a loop around it can stack its residuals.

    Otherwise that one would keep all that this one starts from. Both lists begin with the condition.
    """
    starts = [apply(CARRIED, (starts[0],)), *starts[1:]]
    region = Region(starts)
    found = region.run(lambda: branch(starts[0], [nodes, []], [ends, starts]))
    return loop(name, region.nodes, always(), starts, always(), found, (), length)[1:]


def _recorded(name: str, body: Program, width: int, length: Size | None, operands: Values, *, saves: bool) -> Node:
    if saves:
        stacked = set(body.outputs[1 + width :])
        residuals = [value for value in _residuals(body, width) if value not in stacked]
        body = Program(body.nodes, body.inputs, body.outputs + residuals + body.outputs[: length is None])
    rows = body.outputs[1 + width :]
    found = [Symbol("iterations", None, late=True)] if rows and length is None else []
    types = [(value.shape, value.dtype) for value in body.inputs[:width]]
    types += [((found[0] if length is None else length, *row.shape), row.dtype) for row in rows]
    primitive = _Loop(name, (body.graph(),), types, width, length, found, body, saves)
    return Node(primitive, tuple(operands), (), state.line, primitive(operands, [] if length is None else [length]))


def _residuals(body: Program, width: int) -> list[Value]:
    found = body.inputs[:width]
    varying = body.dependents([*found, *(x for node in body.nodes if node.primitive.effect for x in node.outputs)])
    late, recomputed = defined_symbols(body.nodes), 0
    users = defaultdict(list)
    for node in body.nodes:
        for operand in node.operands:
            users[operand].append(node)
    for node in body.nodes:
        primitive = node.primitive
        recomputed += (primitive is BEGIN_RECOMPUTE) - (primitive is END_RECOMPUTE)
        if isinstance(primitive, View | ew.Elementwise) and not is_small_slice(node):
            continue
        if (primitive is GATHER or primitive is SLICE) and node.operands[0] not in varying:
            continue
        is_worth_keeping = (not recomputed and not varying.isdisjoint(node.outputs)) or has_effect(node)
        if is_worth_keeping and not (primitive.defines or is_sized_by(node.outputs, late)):
            found += [_last_sum(node.outputs[0], users)] if primitive is MATMUL else node.outputs
    return list(dict.fromkeys(found))


def _last_sum(term: Value, users: dict[Value, list[Node]]) -> Value:
    """The gradient of a sum needs no term, so one row can stand for several products and their bias."""
    while len(found := users[term]) == 1 and found[0].primitive is ew.add and found[0].outputs[0].shape == term.shape:
        term = found[0].outputs[0]
    return term


def iterate(
    name: str, going: Value, firsts: Values, step: Callable[[Values], Values], length: Size | None
) -> tuple[Value, ...]:
    """Record a loop whose body is `step`. That takes the carried values, and gives a `Loop`'s body's outputs."""
    starts = [apply(CARRIED, (value,)) for value in firsts]
    region = Region(starts)
    goes_on, *results = region.derive(lambda: step(starts))
    return loop(name, region.nodes, going, starts, goes_on, results[: len(starts)], results[len(starts) :], length)


def for_each(size: Size, function: Callable[[Value], Values]) -> Values:
    """The results of `function` for each index below `size`, stacked."""

    def step(carried: Values) -> Values:
        return [always(), ew.add(carried[0], 1), *function(carried[0])]

    return iterate("rt.vmap", always(), [size_value(0)], step, size)[1:]


@dataclass(eq=False, repr=False)
class _Loop(Loop):
    body: Any = None  # the `Program` of the subgraph
    has_residuals: bool = False
    accumulates = True

    def _reached(self, places: Iterable[int], *, differentiable: bool) -> set[Value]:
        """The body's values that depend, in any iteration, on its inputs at `places`."""
        inputs, ends = self.body.inputs, self.body.outputs[1 : 1 + self.width]
        sources = {inputs[place] for place in places}
        while True:
            found: set[Value] = self.body.dependents(sources, differentiable=differentiable)
            carried = {start for start, end in zip(inputs, ends, strict=False) if end in found}
            if carried <= sources:
                return found
            sources |= carried

    def _count(self) -> Size | None:
        return self.defines[0] if self.defines else self.length

    def batch(self, operands: Values, node: Node, size: Size) -> Values | None:
        (going, *given), width = operands, self.width
        places = [place for place, x in enumerate(given) if x.ndim > self.body.inputs[place].ndim]
        varying = self._reached(places, differentiable=False)
        if going.ndim or self.body.outputs[0] in varying:  # each example stops at another iteration
            return None

        def as_carried(values: Values) -> list[Value]:
            pairs = zip(values, self.body.inputs[:width], strict=False)
            return [mapped(x, start, size) if start in varying else x for x, start in pairs]

        def step(carried: Values) -> Values:
            goes_on, *results = batching.batched(self.body, [*carried, *given[width:]], size)
            return [goes_on, *as_carried(results), *results[width:]]

        found = iterate(self.name, going, as_carried(given), step, self.length)
        stacks = zip(found[width:], node.outputs[width:], strict=True)
        return [*found[:width], *[moved(x, 1, 0) if x.ndim > own.ndim else x for x, own in stacks]]

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        if self.effect or self.defines or not is_tracing():  # a second run would not do, or would count anew
            return None
        (going, *given), tangents, width = node.operands, tangents[1:], self.width
        active = self._reached([place for place, tangent in enumerate(tangents) if tangent], differentiable=True)
        moving = [place for place in range(width) if self.body.inputs[place] in active]
        rows = [place for place in range(width, len(node.outputs)) if self.body.outputs[place + 1] in active]

        def step(carried: Values) -> Values:
            seeds = dict(zip(moving, carried[width:], strict=True))
            now = [*map(seeds.get, range(width)), *tangents[width:]]
            wanted = [place + 1 for place in moving + rows]
            outputs, found = with_tangents(self.body, [*carried[:width], *given[width:]], now, set(wanted))
            return [*outputs[: 1 + width], *[or_zeros(found[place], outputs[place]) for place in wanted]]

        firsts = [*given[:width], *[or_zeros(tangents[place], given[place]) for place in moving]]
        results = dict(zip(moving + rows, iterate(self.name, going, firsts, step, self.length)[width:], strict=True))
        return [results.get(place) for place in range(len(node.outputs))]

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        count = len(node.outputs)
        so_far = {position - 1: total for position, total in zip(positions, cotangents[count:], strict=True)}
        return staged_values(lambda: self._backward(cotangents[:count], so_far, node))

    def _backward(self, cotangents: Sequence[Value | None], so_far: Totals, node: Node) -> list[Value | None]:
        if not self.has_residuals:
            refuse_second_run(self.name, self.body.nodes, self.body)
            again = _recorded(self.name, self.body, self.width, self.length, node.operands, saves=True)
            twin: Any = again.primitive
            return _Loop._backward(twin, [*cotangents, *[None] * (len(again.outputs) - len(cotangents))], so_far, again)
        active = self._reached(so_far, differentiable=True)
        moving = [place for place in range(self.width) if self.body.inputs[place] in active]
        backward = _Backward(self.body, node, cotangents, moving, [place for place in so_far if place >= self.width])
        found = backward.record(self.name, self._count(), so_far)
        for place, total in so_far.items():
            if total and place < self.width and place in found:
                found[place] = ew.add(total, found[place])
        return [found.get(place, total) for place, total in so_far.items()]


class _Backward:
    """The loop from the last iteration to the first. It carries cotangents for the `moving` inputs that get any, and
    a running sum for each `fixed` one.
    """

    def __init__(
        self, body: Program, node: Node, cotangents: Sequence[Value | None], moving: list[int], fixed: list[int]
    ) -> None:
        forward: Any = node.primitive
        self._body, self._width, self._given = body, forward.width, node.operands[1:]
        self._cotangents, self._moving, self._fixed = cotangents, moving, fixed
        residuals = set(_residuals(body, self._width))
        stacks = zip(body.outputs[1 + self._width :], node.outputs[self._width :], strict=True)
        self._stacks = {row: stack for row, stack in stacks if row in residuals}

    def record(self, name: str, count: Any, so_far: Totals) -> dict[int, Value]:
        given, live = self._given, [place for place in self._moving if self._cotangents[place]]
        while True:  # a cotangent of zero is left out, as its product with an infinite derivative would be NaN
            firsts = [ew.subtract(size_value(count), 1), *[or_zeros(self._cotangents[p], given[p]) for p in live]]
            firsts += [so_far[p] or full(given[p].shape, 0, _summed_as(given[p].dtype)) for p in self._fixed]
            starts = [apply(CARRIED, (value,)) for value in firsts]
            region, sums = Region(starts), dict(zip(live + self._fixed, starts[1:], strict=True))
            ends = region.derive(lambda: self._iteration(starts[0], sums))  # noqa: B023 - it runs at once
            reached = [place for place in self._moving if place in ends]
            if reached == live:
                break
            live = reached
        refuse_second_run(name, Program.of(region.nodes, list(ends.values())).nodes, self._body)
        results = loop(name, region.nodes, always(), starts, always(), [ends[p] for p in (-1, *sums)], (), count)
        found = dict(zip(sums, results[1:], strict=True))
        return {p: ew.cast(total, given[p].dtype) for p, total in found.items() if p in live or ends[p] is not sums[p]}

    def _iteration(self, index: Value, sums: dict[int, Value]) -> dict[int, Value]:
        """What the next iteration gets, by the place of the input. The index is at -1."""
        width, given = self._width, self._given
        known = {row: gather(stack, [index]) for row, stack in self._stacks.items()}
        inputs = [*[known[start] for start in self._body.inputs[:width]], *given[width:]]
        seeds = [None, *map(sums.get, range(width)), *[x and gather(x, [index]) for x in self._cotangents[width:]]]
        in_place = {place: sums[place] for place in self._fixed if sums[place].dtype == given[place].dtype}
        found = Taped(self._body, known).gradients(inputs, self._moving + self._fixed, seeds, in_place)
        ends = {-1: ew.subtract(index, 1)}
        for place, term in found.items():
            if place >= width and place not in in_place:
                ends[place] = ew.add(sums[place], ew.cast(term, _FLOAT32)) if term else sums[place]
            elif term or place in sums:
                ends[place] = or_zeros(term, given[place])
        return ends


def _summed_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT32 if dtype.itemsize == 2 else dtype
