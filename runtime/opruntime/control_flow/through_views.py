"""Gradient rules for a small part of an array that is reached through views of much of it, as `h[:, t]` is.

Taken node by node, each such view would get a cotangent of its own, so an iteration that touches a row would take
time for the whole array. A tape is given these rules in place of those nodes. They are never part of a graph.
"""

from collections.abc import Sequence
from typing import Any

from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives.indexing import GATHER, SCATTER
from opruntime.primitives.views import RESHAPE, SLICE, TRANSPOSE, UPDATE, Patch, Path, Sprinkle, follow, update

Step = tuple[Primitive, tuple[Value, ...], tuple[Any, ...]]  # with its operands and attributes


class _Through(Primitive):
    """Another primitive, on the view of its first operand at the path in its first attribute."""

    differentiates_complex = True

    def __init__(self, inner: Primitive) -> None:
        self.name = inner.name


class _Slice(_Through):
    def gradient(self, cotangent: Value, position: int, node: Node) -> Patch:
        return Patch(node.attributes[0], cotangent)


class _Gather(_Through):
    def gradient(self, cotangent: Value, position: int, node: Node) -> Sprinkle:
        return Sprinkle(node.operands[1:], cotangent, node.attributes[0])


class _Scatter(_Through):
    """Its result is the whole array."""

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        (whole,), (path, combine) = cotangents, node.attributes
        assert whole is not None
        part = follow(whole, path)
        inner = Node(SCATTER, (part, *node.operands[1:]), (combine,), node.line, (part,))
        found = dict(zip(positions, SCATTER.backward([part], positions, inner), strict=True))
        if 0 in found:
            found[0] = whole if found[0] is part else update(whole, path, found[0])
        return list(found.values())


_SLICE, _GATHER, _SCATTER = _Slice(SLICE), _Gather(GATHER), _Scatter(SCATTER)


class Shortcuts:
    """Follows a replay."""

    def __init__(self) -> None:
        self._views: dict[Value, tuple[Value, Path]] = {}
        self._scatters: dict[Value, Step] = {}

    def for_tape(self, step: Step) -> Step | None:
        """What to note in place of this step, if it reaches an array through views."""
        primitive, operands, attributes = step
        if primitive is UPDATE and (scatter := self._scatters.get(operands[1])):
            return scatter if scatter[1][0] is operands[0] and scatter[2][0] == attributes[0] else None
        if primitive not in (SLICE, GATHER) or operands[0] not in self._views:
            return None
        base, path = self._views[operands[0]]
        if primitive is SLICE:
            return _SLICE, (base,), ((*path, (SLICE, attributes)),)
        return _GATHER, (base, *operands[1:]), (path,)

    def note(self, step: Step, outputs: Sequence[Value]) -> None:
        primitive, operands, attributes = step
        if primitive is SLICE or primitive is TRANSPOSE or primitive is RESHAPE:
            base, path = self._views.get(operands[0], (operands[0], ()))
            self._views[outputs[0]] = base, (*path, (primitive, attributes))
        elif primitive is SCATTER and operands[0] in self._views and attributes[0] in (None, "add"):
            base, path = self._views[operands[0]]
            self._scatters[outputs[0]] = _SCATTER, (base, *operands[1:]), (path, *attributes)
