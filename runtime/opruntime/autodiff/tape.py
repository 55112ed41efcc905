"""The tape. Its backward pass applies primitives, so it is recorded under `jit` and by outer tapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.autodiff.cotangents import Cotangent
from opruntime.errors import at_line, user_line
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import state
from opruntime.primitives.views import STOP_GRADIENT


class Entry(NamedTuple):
    node: Node
    positions: list[int]  # of the operands that need a gradient


class Tape:
    """Records, while it is in `state.tapes`, the primitives that act on values derived from the watched ones."""

    def __init__(self) -> None:
        self.tracked: set[int] = set()  # serials, so that the tape keeps alive only what gradient rules read
        self.entries: list[Entry] = []

    def watch(self, value: Value) -> None:
        self.tracked.add(value.serial)

    def __enter__(self) -> "Tape":
        state.tapes = (*state.tapes, self)
        return self

    def __exit__(self, *error: object) -> None:
        state.tapes = tuple([tape for tape in state.tapes if tape is not self])

    def record(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None:
        tracked = self.tracked
        positions = [position for position, operand in enumerate(operands) if operand.serial in tracked]
        if not positions or primitive is STOP_GRADIENT:
            return
        serials = [output.serial for output in outputs if output.dtype.kind not in "biu"]
        if not serials or serials[0] in tracked:  # merged with an entry that is here already
            return
        tracked.update(serials)
        node = outputs[0].node
        if node is None or node.primitive is not primitive:
            node = _saved_node(primitive, operands, attributes, outputs, positions)
        self.entries.append(Entry(node, positions))

    def backward(
        self, seeds: Sequence[tuple[Value, Value]], watched: Sequence[Value], *, once: bool = False
    ) -> list[Value]:
        """The cotangent of each watched value, given (output, its cotangent) pairs. `once` frees the tape as it goes."""
        sums: dict[int, Cotangent] = {}

        def accumulate(value: Value, term: Any) -> None:
            if value.serial not in sums:
                sums[value.serial] = Cotangent(value.shape, value.dtype)
            sums[value.serial].add(term)

        for output, seed in seeds:
            accumulate(output, seed)
        entries = self.entries if once else self.entries.copy()
        outer_line = state.line
        try:
            while entries:
                node, positions = entries.pop()
                found = [sums.pop(output.serial, None) for output in node.outputs]
                if not any(found):
                    continue
                state.line = node.line
                for position, term in zip(positions, _terms(node, found, positions), strict=True):
                    if term is not None:
                        accumulate(node.operands[position], term)
        finally:
            state.line = outer_line
        return [(sums.get(value.serial) or Cotangent(value.shape, value.dtype)).total() for value in watched]


def kept(value: Value) -> Value:
    """The value as it is now, for use after the memory that it may have borrowed has changed."""
    return state.context.detached(value) if value.borrowed else value


def outline(value: Value) -> Value:
    """The value's identity, shape and dtype, without its memory."""
    return value if value.array is None or isinstance(value.array, np.generic) else value.holding(None)


def _saved_node(
    primitive: Primitive,
    operands: tuple[Value, ...],
    attributes: tuple[Any, ...],
    outputs: tuple[Value, ...],
    positions: list[int],
) -> Node:
    values = operands + outputs
    needed: set[int] = set()
    for position in positions:
        saves = primitive.saves(position, *attributes)
        needed.update(range(len(values)) if saves is None else [index % len(values) for index in saves])
    saved = tuple([kept(value) if index in needed else outline(value) for index, value in enumerate(values)])
    node = Node(primitive, saved[: len(operands)], attributes, state.line or user_line())
    node.outputs = saved[len(operands) :]
    return node


def _terms(node: Node, sums: list[Cotangent | None], positions: list[int]) -> list[Any]:
    try:
        if any(value.dtype.kind == "c" for value in node.operands + node.outputs):
            raise NotImplementedError(f"{node.primitive.name} has no gradient rule for complex numbers")
        return node.primitive.backward([part and part.total() for part in sums], positions, node)
    except NotImplementedError as error:
        if str(error).endswith(_REMEDY):
            raise
        raise NotImplementedError(f"{at_line(str(error), node.line)}. {_REMEDY}") from None


_REMEDY = "Give it one with rt.custom_vjp, or put rt.stop_gradient around its input."
