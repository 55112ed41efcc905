"""Recording a `Branch`, and its gradient, tangent and batching rules, each of which is another branch."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opruntime.control_flow.batching import batched
from opruntime.control_flow.derivatives import Taped, is_small_slice, refuse_second_run, with_tangents
from opruntime.control_flow.marks import Mark
from opruntime.control_flow.programs import Program
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged_values
from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import Size
from opruntime.passes.simplify import needed_nodes
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import Branch, defined_symbols, is_sized_by
from opruntime.primitives.dispatch import apply, is_tracing, state
from opruntime.primitives.indexing import GATHER
from opruntime.primitives.views import STOP_GRADIENT, Alias, full, mapped, or_zeros, reshape

Values = Sequence[Value]


def branch(truth: Value, nodes: Sequence[Sequence[Node]], outputs: Sequence[Values]) -> tuple[Value, ...]:
    """The first `outputs`, which the first `nodes` make, if `truth`, and else the second."""
    arms = [Program.of(*arm) for arm in zip(nodes, outputs, strict=True)]
    count, kept = len(outputs[0]), [_residuals(arm) for arm in arms]
    if any(kept):
        blanks = [[full(x.shape, 0, x.dtype) for x in own] for own in kept]
        outputs = [*outputs[0], *kept[0], *blanks[1]], [*outputs[1], *blanks[0], *kept[1]]
        arms = [Program.of(*arm) for arm in zip(nodes, outputs, strict=True)]
    inputs = list(dict.fromkeys(arms[0].inputs + arms[1].inputs))
    arms = [Program(arm.nodes, inputs, arm.outputs) for arm in arms]
    graphs = tuple([arm.graph() for arm in arms])
    graphs[1].inputs = graphs[0].inputs
    types = [(value.shape, value.dtype) for value in outputs[0]]
    return _Cond("cond", graphs, types, arms, {*kept[0], *kept[1]})([truth, *inputs])[:count]


def _residuals(arm: Program) -> list[Value]:
    """The parts that it takes of arrays. Else a loop around it would keep the whole arrays, for every iteration."""
    if not any(tape.is_reverse and x.serial in tape.tracked for tape in state.tapes for x in arm.inputs):
        return []
    late, found = defined_symbols(arm.nodes), []
    for node in arm.nodes:
        takes_part = node.primitive is GATHER or node.primitive.subgraphs or is_small_slice(node)
        if takes_part and not (node.primitive.defines or is_sized_by(node.outputs, late)):
            found += [output for output in node.outputs if not output.constant]
    return found


@dataclass(eq=False, repr=False)
class _Cond(Branch):
    arms: Sequence[Program] = ()
    residuals: Container[Value] = ()  # the arms' outputs that only the backward pass wants
    accumulates = True

    def _transformed(self, truth: Value, transform: Callable[[Program], Values]) -> tuple[Value, ...]:
        regions = Region(), Region()
        outputs = [region.derive(partial(transform, arm)) for region, arm in zip(regions, self.arms, strict=True)]
        return branch(truth, [region.nodes for region in regions], outputs)

    def _reached(self, places: list[int], *, differentiable: bool) -> list[int]:
        """The places of the outputs that depend, on either side, on the inputs at `places`."""
        found = set()
        for arm in self.arms:
            values = arm.dependents([arm.inputs[place] for place in places], differentiable=differentiable)
            found |= {place for place, output in enumerate(arm.outputs) if output in values}
        return sorted(found)

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        """Each side repeats as much of its arm as its gradient needs."""
        (truth, *given), places = node.operands, [position - 1 for position in positions]
        count = len(node.outputs)
        so_far = {place: total for place, total in zip(places, cotangents[count:], strict=True) if total}

        def gradients(arm: Program) -> Values:
            known = {x: output for x, output in zip(arm.outputs, node.outputs, strict=True) if x in self.residuals}
            found = Taped(arm, known or None).gradients(given, places, cotangents[:count], so_far)
            return [or_zeros(found[place], given[place]) for place in places]

        def side(arm: Program) -> tuple[list[Node], Values]:
            region = Region()
            found = region.derive(lambda: gradients(arm))
            nodes = needed_nodes(
                region.nodes, found, lambda x: isinstance(x.primitive, Mark) or bool(x.primitive.defines)
            )
            refuse_second_run("cond", nodes, arm)
            return nodes, found

        return staged_values(lambda: branch(truth, *zip(*map(side, self.arms), strict=True)))

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value | None] | None:
        if self.effect or not is_tracing():
            return None
        (truth, *given), tangents = node.operands, tangents[1:]
        moving = self._reached([place for place, tangent in enumerate(tangents) if tangent], differentiable=True)

        def pushed(arm: Program) -> Values:
            outputs, found = with_tangents(arm, given, tangents, set(moving))
            return [or_zeros(found[place], outputs[place]) for place in moving]

        results = dict(zip(moving, self._transformed(truth, pushed) if moving else (), strict=True))
        return [results.get(place) for place in range(len(node.outputs))]

    def batch(self, operands: Values, node: Node, size: Size) -> Values | None:
        truth, *given = operands
        if truth.ndim:
            return self._selected(truth, given, node, size) if all(map(_is_harmless, self.arms)) else None
        places = [place for place, x in enumerate(given) if x.ndim > node.operands[place + 1].ndim]
        varying = set(self._reached(places, differentiable=False))

        def on_all(arm: Program) -> Values:
            found = enumerate(batched(arm, given, size))
            return [mapped(x, arm.outputs[place], size) if place in varying else x for place, x in found]

        return self._transformed(truth, on_all)

    def _selected(self, truth: Value, given: Values, node: Node, size: Size) -> Values:
        """Both sides run on all examples."""

        def where(condition: Value, x: Value, y: Value, own: Value) -> Value:
            return ew.where(reshape(condition, (size, *[1] * own.ndim)), x, y)

        def shielded(is_taken: Value, x: Value, own: Value) -> Value:
            """Kept from the gradient of the work that is discarded, which may be NaN."""
            if not any(tape.is_reverse and x.serial in tape.tracked for tape in state.tapes):
                return x
            return where(is_taken, x, apply(STOP_GRADIENT, (x,)), own)

        first, second = (
            batched(arm, [shielded(is_taken, *pair) for pair in zip(given, arm.inputs, strict=True)], size)
            for arm, is_taken in zip(self.arms, (truth, ew.logical_not(truth)), strict=True)
        )
        return [where(truth, *choices) for choices in zip(first, second, node.outputs, strict=True)]


def _is_harmless(arm: Program) -> bool:
    """Whether it may run on the examples that do not take it: it ends, cannot fail, and has no effect."""
    return all(
        all(map(_is_harmless, primitive.arms))
        if isinstance(primitive, _Cond)
        else primitive.foldable or isinstance(primitive, Mark | Alias)
        for primitive in (node.primitive for node in arm.nodes)
    )
