"""A program that was traced for one example, applied to many at once. See `Primitive.batch`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from opruntime.autodiff._backward import run_backward
from opruntime.control_flow.programs import Program, Replay, distinct
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged_values
from opruntime.errors import trace_error
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.ir.symbolic import Size
from opruntime.primitives.control import defined_symbols, is_sized_by
from opruntime.primitives.dispatch import apply, apply_many, holds, state
from opruntime.primitives.indexing import gather
from opruntime.primitives.reductions import sum_to
from opruntime.primitives.views import CARRIED, full, mapped, reshape, take_slice

Values = Sequence[Value]


def _first_of(x: Value) -> Value:
    size, shape = x.shape[0], x.shape[1:]
    if holds(size, operator.eq, 0):
        return sum_to(x, shape) if x.dtype.kind == "f" else full(shape, 0, x.dtype)
    return reshape(take_slice(x, (0,) * x.ndim, (1,) * x.ndim, (1, *shape)), shape)


def example_of(x: Value) -> Value:
    """What a region is traced on, for the mapped `x`. Where tracing needs contents, it holds the first example."""
    return apply(CARRIED, (_first_of(x),))


def for_all(nodes: Sequence[Node], outputs: Values, examples: dict[Value, Value], size: Size) -> list[Value]:
    """`outputs`, which `nodes` make from the keys of `examples`, for the mapped values beside those keys."""
    program = Program.of(nodes, outputs, list(examples))
    return batched(program, [examples.get(value, value) for value in program.inputs], size)


def batched(program: Program, inputs: Values, size: Size) -> list[Value]:
    """The outputs. One that is the same for all examples may be left unmapped."""
    varying = program.dependents([own for x, own in zip(inputs, program.inputs, strict=True) if x.ndim > own.ndim])
    ragged = [node for node in program.nodes if node.primitive.defines and not varying.isdisjoint(node.operands)]
    if not ragged:
        return _Batching(program, size)(inputs)
    if is_sized_by(program.outputs, defined_symbols(program.nodes)):
        problem = "vmap: the size of a result depends on values, so the results cannot be stacked"
        raise trace_error(problem, "Keep its size fixed, with np.where in place of a mask.")
    for node in program.nodes:
        if node.primitive.effect and varying.isdisjoint(node.operands):
            problem = f"vmap: a size depends on each example's values, so {node.primitive.name} would run once for each"
            raise trace_error(problem, "Call it before rt.vmap.")
    found = _one_by_one(Replay(program), inputs, program.inputs, size)
    return [x if own in varying else _first_of(x) for x, own in zip(found, program.outputs, strict=True)]


def _one_by_one(function: Callable[[Values], Values], values: Values, examples: Values, size: Size) -> Values:
    from opruntime.control_flow.loop_rules import for_each  # whose own batching rule is built on this module

    def one(index: Value) -> Values:
        return function(
            [gather(x, [index]) if x.ndim > own.ndim else x for x, own in zip(values, examples, strict=True)]
        )

    return for_each(size, one)


class _Batching(Replay):
    def __init__(self, program: Program, size: Size) -> None:
        super().__init__(program)
        self._size = size

    def outputs_of(self, node: Node, operands: Values) -> Values:
        def plainly(given: Values) -> Values:
            return apply_many(node.primitive, tuple(given), *node.attributes)

        if all(x.ndim == own.ndim for x, own in zip(operands, node.operands, strict=True)):
            return plainly(operands)
        found = node.primitive.batch(operands, node, self._size)
        return _one_by_one(plainly, operands, node.operands, self._size) if found is None else found

    def rule_for(self, rule: Primitive, own: Values, results: range, operands: list[Value]) -> Primitive:
        if all(x.ndim == example.ndim for x, example in zip(operands, own, strict=True)):
            return rule
        for place in results:  # the rule needs each example's own cotangent
            operands[place] = mapped(operands[place], own[place], self._size)
        return _MappedRule(rule, [example.ndim for example in own])


class _MappedRule(Primitive):
    """A custom gradient rule for one example, applied to each. `ranks` are those of its operands."""

    foldable = False
    differentiates_complex = True

    def __init__(self, rule: Primitive, ranks: list[int]) -> None:
        self.name, self._rule, self._ranks = rule.name, rule, ranks

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return staged_values(lambda: self._backward(cotangents, positions, node))

    def _backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        size, examples = node.outputs[0].shape[0], {}

        def one_of(x: Value) -> Value:
            examples[example := example_of(x)] = x
            return example

        pairs = zip(distinct(node.operands), self._ranks, strict=True)
        operands = [one_of(x) if x.ndim > rank else x for x, rank in pairs]
        twin = Node(self._rule, tuple(operands), (), state.line)
        twin.outputs = tuple([Value(output.shape[1:], output.dtype) for output in node.outputs])
        seeds = [(output, one_of(x)) for output, x in zip(twin.outputs, cotangents, strict=True) if x]
        watched, region = [operands[position] for position in positions], Region()
        terms = region.derive(lambda: run_backward([(twin, tuple(positions))], seeds, watched, True))
        found = zip(for_all(region.nodes, terms, examples, size), watched, positions, strict=True)
        return [sum_to(mapped(x, own, size), node.operands[position].shape) for x, own, position in found]
