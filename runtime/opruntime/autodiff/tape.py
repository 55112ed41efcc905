"""The tape. Its backward pass applies primitives, so it is recorded under `jit` and by outer tapes."""

from collections.abc import Sequence
from typing import Any

from opruntime.autodiff.cotangents import Cotangent
from opruntime.errors import at_line
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.dispatch import state
from opruntime.primitives.views import STOP_GRADIENT


class Tape:
    """Records, while it is in `state.tapes`, the primitives that act on values derived from the watched ones."""

    def __init__(self) -> None:
        self.tracked: set[int] = set()  # serials, so that the tape keeps alive only what gradient rules read
        self.entries: list[tuple[Node, list[int]]] = []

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
            node = state.context.saved_node(primitive, operands, attributes, outputs, positions)
        self.entries.append((node, positions))

    def backward(self, seeds: Sequence[tuple[Value, Value]], watched: Sequence[Value]) -> list[Value]:
        """The cotangent of each watched value, given (output, its cotangent) pairs."""
        sums: dict[int, Cotangent] = {}

        def accumulate(value: Value, term: Any) -> None:
            if value.serial not in sums:
                sums[value.serial] = Cotangent(value.shape, value.dtype)
            sums[value.serial].add(term)

        for output, seed in seeds:
            accumulate(output, seed)
        outer_line = state.line
        try:
            for node, positions in reversed(self.entries):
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


def _terms(node: Node, sums: list[Cotangent | None], positions: list[int]) -> list[Any]:
    try:
        if any(value.dtype.kind == "c" for value in node.operands + node.outputs):
            raise NotImplementedError(f"{node.primitive.name} has no gradient rule for complex numbers")
        return node.primitive.backward([part and part.total() for part in sums], positions, node)
    except NotImplementedError as error:
        remedy = "Give it one with rt.custom_vjp, or put rt.stop_gradient around its input."
        raise NotImplementedError(f"{at_line(str(error), node.line)}. {remedy}") from None
