"""What `rt.recompute` puts on a tape: a call's inputs alone, and its primitives to run again in the backward pass.

It is the primitives that are repeated and not the Python function, so they see the same random state and
the same closed-over values, and nothing that the function writes is written twice.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from opruntime.autodiff.tape import GradientTape, kept, outline
from opruntime.errors import user_line
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import apply, apply_many, state
from opruntime.primitives.views import BARRIER, COMMIT, IDENTITY
from opruntime.tracing.eager_values import held


@contextmanager
def journalled(tape: GradientTape) -> Iterator[None]:
    """All that the tape sees in the block becomes one entry."""
    start = len(tape.entries)
    tape.journal = journal = _Journal(tape.tracked)
    try:
        yield
    finally:
        tape.journal = None
    journal.replace_entries(tape, start)


def _is_repeatable(primitive: Primitive) -> bool:
    """Whether it has no effect and calls none of the user's code. The results of the others are kept."""
    is_pure_control = bool(primitive.subgraphs) and not (primitive.effect or primitive.assumes or primitive.defines)
    return primitive.foldable or primitive is COMMIT or is_pure_control


class _Journal(Primitive):
    """All that a tape saw of one call, tracked or not. It then stands for the call on that tape."""

    name = "recompute"
    foldable = False
    differentiates_complex = True

    def __init__(self, tracked: Container[int]) -> None:
        self._tracked = tracked
        self._nodes: list[Node] = []
        self._inputs: dict[int, Value] = {}  # by serial
        self._made: dict[int, Value] = {}

    def record(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None:
        if not outputs or outputs[0].serial in self._made:  # a trace merges equal work
            return
        if outputs[0].borrowed and not outputs[0].unwritten and not any(x.serial in self._tracked for x in operands):
            return  # a view of, or a write to, memory that is copied wherever it is read
        operands = tuple([self._as_read(operand) for operand in operands])
        for operand in operands:
            if operand.serial not in self._made and operand.serial not in self._inputs:
                self._inputs[operand.serial] = kept(operand)
        node = Node(primitive, tuple(map(outline, operands)), attributes, state.line or user_line())
        node.outputs = tuple(map(outline if _is_repeatable(primitive) else kept, outputs))
        self._made.update({output.serial: outline(output) for output in outputs})
        self._nodes.append(node)

    def _as_read(self, value: Value) -> Value:
        """Others can change shared memory between two reads, so each read of it is a new input."""
        if not value.borrowed or value.unwritten or value.serial in self._tracked:
            return value
        return held(kept(value).array, constant=value.constant)

    def replace_entries(self, tape: GradientTape, start: int) -> None:
        """Any value that the call made is an output, since it may have been stored anywhere."""
        operands, outputs = (
            tuple([value for serial, value in values.items() if serial in tape.tracked])
            for values in (self._inputs, self._made)
        )
        if operands and outputs:
            tape.entries[start:] = [(Node(self, operands, (), user_line(), outputs), tuple(range(len(operands))))]
        self._made.clear()

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        again = {
            serial: value if isinstance(value.array, np.generic) else apply(BARRIER, (value,))
            for serial, value in self._inputs.items()
        }
        watched = [outline(again[node.operands[position].serial]) for position in positions]
        with GradientTape() as tape:
            for value in watched:
                tape.watch(value)
            for step in self._nodes:
                state.line = step.line
                outputs = _repeat(step, tuple([again[operand.serial] for operand in step.operands]), tape)
                again.update(zip([output.serial for output in step.outputs], outputs, strict=True))
        pairs = zip(node.outputs, cotangents, strict=True)
        seeds = [(outline(again[output.serial]), cotangent) for output, cotangent in pairs if cotangent is not None]
        again.clear()
        return tape.backward(seeds, watched, once=True, zeros=False)


def _repeat(step: Node, operands: tuple[Value, ...], tape: GradientTape) -> tuple[Value, ...]:
    if step.primitive is COMMIT:
        return operands
    if _is_repeatable(step.primitive):
        return apply_many(step.primitive, operands, *step.attributes)
    outputs = tuple([apply(IDENTITY, (output,)) for output in step.outputs])
    tape.record(step.primitive, operands, step.attributes, outputs)
    return outputs
