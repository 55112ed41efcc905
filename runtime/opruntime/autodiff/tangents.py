"""Forward mode: a tape that keeps no entries, and computes each value's tangent as soon as the value is made."""

from collections.abc import Sequence
from typing import Any

from opruntime.autodiff._backward import run_backward
from opruntime.autodiff.cotangents import Cotangent
from opruntime.autodiff.rules import with_remedy
from opruntime.autodiff.tape import GradientTape, stray_error
from opruntime.errors import TraceError, user_line
from opruntime.ir.graph import Node, Primitive, Value, refuse_complex
from opruntime.primitives._dispatch import AutocastBlock
from opruntime.primitives.dispatch import apply, state, using
from opruntime.primitives.elementwise import is_differentiable
from opruntime.primitives.views import IDENTITY, STOP_GRADIENT, UPDATE, Patch, full


class TangentTape(GradientTape):
    """Where a rule is missing, the error takes the tangent's place, since the result may not depend on that value."""

    is_reverse = False

    def __init__(self) -> None:
        super().__init__()
        self._tangents: dict[int, Value | Cotangent | Exception | None] = {}

    def seed(self, value: Value, tangent: Value | Cotangent | Exception | None) -> None:
        self.watch(value)
        self._tangents[value.serial] = tangent

    def tangent_of(self, value: Value) -> Value | None:
        tangent = self._tangents.get(value.serial)
        if isinstance(tangent, Exception):
            raise tangent
        if isinstance(tangent, Cotangent):
            tangent = self._tangents[value.serial] = tangent.total()
        return tangent

    def record(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None:
        tracked = self.tracked
        if primitive is STOP_GRADIENT or not any(operand.serial in tracked for operand in operands):
            return
        new = [output for output in outputs if is_differentiable(output.dtype) and output.serial not in tracked]
        if not new:
            return
        node = Node(primitive, operands, attributes, state.line or user_line(), outputs)
        tapes = state.tapes
        try:
            with using(state.context, tapes[: tapes.index(self)] if self in tapes else tapes), AutocastBlock(None):
                found: Sequence[Any] = self._pushed(node)
        except NotImplementedError as error:
            found = [with_remedy(error, node)] * len(outputs)
        except TraceError as error:
            found = [error] * len(outputs)
        for output, tangent in zip(outputs, found, strict=True):
            if is_differentiable(output.dtype):
                self.seed(output, tangent)

    def record_stray(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None:
        if primitive is not STOP_GRADIENT and any(operand.serial in self.tracked for operand in operands):
            for output in filter(lambda value: is_differentiable(value.dtype), outputs):
                self.seed(output, stray_error(user_line()))

    def _pushed(self, node: Node) -> Sequence[Value | Cotangent | None]:
        if node.primitive is UPDATE and node.operands[0].unwritten:
            return [self._filled(node)]
        tangents = [self.tangent_of(operand) for operand in node.operands]
        if not any(tangents):
            return [None] * len(node.outputs)
        if not node.primitive.differentiates_complex:
            refuse_complex(node)
        return node.primitive.tangent(tangents, node) or _transposed_gradient(node, tangents)

    def _filled(self, node: Node) -> Cotangent:
        """Eager mode fills an `empty` part by part, and an update of its tangent would copy all of it each time."""
        base, part = node.operands
        parts = self._tangents.pop(base.serial, None) or Cotangent(base.shape, base.dtype)
        if isinstance(parts, Exception):
            raise parts
        assert isinstance(parts, Cotangent)
        if tangent := self.tangent_of(part):
            parts.add(Patch(node.attributes[0], tangent))
        return parts


def _transposed_gradient(node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
    """A gradient rule is linear in its cotangents, so its own gradient, taken anywhere, is the tangent rule."""
    positions = tuple([position for position, tangent in enumerate(tangents) if tangent])
    twin = Node(node.primitive, tuple([apply(IDENTITY, (x,)) for x in node.operands]), node.attributes, node.line)
    twin.outputs = node.outputs
    seeds = {x: apply(IDENTITY, (full(x.shape, 0, x.dtype),)) for x in node.outputs if is_differentiable(x.dtype)}
    with GradientTape() as tape:
        for seed in seeds.values():
            tape.watch(seed)
        terms = run_backward([(twin, positions)], list(seeds.items()), [twin.operands[p] for p in positions], False)
    pairs = [(term, tangent) for term, tangent in zip(terms, filter(None, tangents), strict=True) if term]
    found = dict(zip(seeds, tape.backward(pairs, list(seeds.values()), once=True, zeros=False), strict=True))
    return [found.get(output) for output in node.outputs]
