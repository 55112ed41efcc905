"""The nodes of a region as a function of values.

Note [Replays]. The user's function is traced into a region once. Every transform of it then applies those nodes again
to other values: under a gradient tape for the backward pass of a loop or a branch, under a tangent tape for forward
mode, through the batching rules for `vmap`. A replay applies ordinary primitives, so the transforms nest in any order.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from opruntime.autodiff.tape import hidden_from
from opruntime.control_flow.marks import BEGIN_RECOMPUTE, END_RECOMPUTE, Mark, RuleMark, attach_rule, recomputing
from opruntime.ir.graph import Graph, Input, Node, Primitive, Value, with_primitive
from opruntime.ir.symbolic import Expr, symbols_of
from opruntime.passes.simplify import has_effect, needed_nodes, producers_of, sizes_used
from opruntime.primitives.dispatch import apply, apply_many, is_tracked, state
from opruntime.primitives.elementwise import is_differentiable
from opruntime.primitives.views import COMMIT, IDENTITY


def _is_kept(node: Node) -> bool:
    return has_effect(node) or isinstance(node.primitive, Mark)


@dataclass(eq=False, repr=False)
class Program:
    """It writes nothing: the step's own graph writes the caller's arrays, from the outputs."""

    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]

    @classmethod
    def of(cls, nodes: Sequence[Node], outputs: Sequence[Value], given: Sequence[Value] = ()) -> "Program":
        """Its inputs are the `given` values, and then the other outer values that may change or have a derivative."""
        nodes = [
            with_primitive(node, IDENTITY, ()) if node.primitive is COMMIT else node
            for node in needed_nodes(nodes, outputs, _is_kept)
        ]
        known = {*given, *(value for node in nodes for value in node.outputs)}
        used = dict.fromkeys([*(value for node in nodes for value in node.operands), *outputs])
        outer = [value for value in used if value not in known]
        inputs = dict.fromkeys([*given, *(value for value in outer if not value.constant or is_tracked(value))])
        constants = producers_of([value for value in outer if value not in inputs])
        return cls([node for node in constants if node.outputs[0] not in inputs] + nodes, [*inputs], list(outputs))

    def giving(self, outputs: Sequence[Value]) -> "Program":
        return Program(needed_nodes(self.nodes, outputs, _is_kept), self.inputs, list(outputs))

    def graph(self) -> Graph:
        """The subgraph that runs. It computes its constants itself."""
        nodes = needed_nodes(self.nodes, self.outputs, has_effect)
        made = {value for node in nodes for value in node.outputs}
        used = dict.fromkeys([*(value for node in nodes for value in node.operands), *self.outputs])
        constants = [value for value in used if value.constant and value not in made]
        inputs = [Input(Value(x.shape, x.dtype) if x.constant else x, (), "") for x in self.inputs]
        return Graph(inputs, list(dict.fromkeys(producers_of(constants) + nodes)), list(self.outputs))

    def dependents(self, sources: Iterable[Value], *, differentiable: bool = False) -> set[Value]:
        """The values that may change with `sources`, or only those whose derivatives may."""
        found = set(sources)
        sizes: set[Expr] = set()  # that are found from those values
        for node in self.nodes:
            if not found.isdisjoint(node.operands) or (sizes and not sizes.isdisjoint(symbols_of(sizes_used(node)))):
                sizes.update(() if differentiable else node.primitive.defines)
                outputs = node.primitive.split(node.operands)[2] if type(node.primitive) is RuleMark else node.outputs
                found.update([x for x in outputs if is_differentiable(x.dtype)] if differentiable else outputs)
        return found

    @cached_property
    def hidden(self) -> dict[Value, Node]:
        """The mark of each value that the tape of a custom rule must not see being made."""
        marks = [(node, node.primitive.split(node.operands)) for node in self.nodes if type(node.primitive) is RuleMark]
        return {value: node for node, (_, copies, outputs) in marks for value in (*copies, *outputs)}

    @cached_property
    def last_uses(self) -> dict[Value, Node | None]:
        return {x: node for node in self.nodes for x in node.operands} | dict.fromkeys(self.outputs)


class Replay:
    """Applies a program's nodes to other inputs, in the current context. A subclass may apply something else."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: dict[Value, Value] = {}
        self._tapes: dict[Node, Any] = {}  # of each custom rule

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        self.values, self._tapes = dict(zip(self.program.inputs, inputs, strict=True)), {}
        outer_line = state.line
        try:
            self._run(iter(self.program.nodes))
        finally:
            state.line = outer_line
        return self._now(self.program.outputs)

    def outputs_of(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        return apply_many(node.primitive, tuple(operands), *node.attributes)

    def rule_for(self, rule: Primitive, own: Sequence[Value], results: range, operands: list[Value]) -> Primitive:
        """What stands for a custom rule whose operands were `own`. It may replace those at `results`."""
        return rule

    def _now(self, values: Iterable[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in values]

    def _run(self, nodes: Iterator[Node]) -> None:
        hidden, last_uses = self.program.hidden, self.program.last_uses
        for node in nodes:
            state.line = node.line
            if node.primitive is END_RECOMPUTE:
                return
            if node.primitive is BEGIN_RECOMPUTE:
                with recomputing():
                    self._run(nodes)
            elif type(node.primitive) is RuleMark:
                self._attach(node.primitive, node)
            elif node.outputs and node.outputs[0] in hidden:
                with hidden_from(self._tape_of(hidden[node.outputs[0]])):
                    self.values[node.outputs[0]] = apply(IDENTITY, tuple(self._now(node.operands)))
            else:
                self.values.update(zip(node.outputs, self.outputs_of(node, self._now(node.operands)), strict=True))
            for operand in node.operands:
                if last_uses[operand] is node:
                    self.values.pop(operand, None)  # in eager mode, this frees its memory

    def _tape_of(self, node: Node) -> Any:
        """The innermost one that tracks an argument."""
        if node not in self._tapes:
            mark: Any = node.primitive
            own, copies, _ = mark.split(node.operands)
            serials = [argument.serial for argument in self._now(own[: len(copies)])]
            tapes = (tape for tape in reversed(state.tapes) if any(serial in tape.tracked for serial in serials))
            self._tapes[node] = next(tapes, None)
        return self._tapes[node]

    def _attach(self, mark: RuleMark, node: Node) -> None:
        own, copies, outputs = mark.split(node.operands)
        operands = self._now(own)
        rule = self.rule_for(mark.rule, own, range(len(copies), len(copies) + len(outputs)), operands)
        found = attach_rule(rule, self._tape_of(node), operands, self._now(copies), len(outputs))
        self.values.update(zip(outputs, found, strict=True))


def distinct(values: Sequence[Value]) -> list[Value]:
    """Each under a name of its own, so that a tape can watch one and not another."""
    return [apply(IDENTITY, (value,)) for value in values]
