"""Exchanges between the ranks of a job: a host node on the CPU, and a launch on the GPU."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opruntime.ir.collective import Collective
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.ir.symbolic import Shape
from opruntime.primitives.dispatch import Recorder, apply, state
from opruntime.primitives.host import HostPrimitive


def exchange(vector: Value, collective: Collective, sizes: Shape) -> Value:
    """Tracing never waits for another rank: where it needs the result, this rank's own vector stands in."""
    if isinstance(state.context, Recorder):
        state.context.has_collectives = True
    if state.context.device_for(collective.call, vector).name != "cpu":
        return apply(COLLECTIVE, (vector,), collective, sizes)
    return _HostExchange(collective, vector, sizes)([vector], sizes)[0]


class _HostExchange(HostPrimitive):
    effect = exchanges = True

    def __init__(self, collective: Collective, vector: Value, sizes: Shape) -> None:
        self.name, self.types = collective.call, [(vector.shape, vector.dtype)]
        self._collective, self._sizes, self._purpose = collective, sizes, lru_cache(maxsize=64)(collective.purpose)

    def run(self, vector: Any, *sizes: int) -> Sequence[Any]:
        self._collective.ranks.meet(self._purpose(sizes))
        return [self._collective.ranks.exchange(self._collective.kind, vector)]

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return [_gradient(cotangents[0], self._collective, self._sizes)]


def _gradient(cotangent: Any, collective: Collective, sizes: Shape) -> Value:
    if collective.kind != "sum":
        raise NotImplementedError(f"{collective.call} has no gradient rule; call it outside the function")
    return exchange(cotangent, collective, sizes)


class _Collective(Primitive):
    """Attributes: see ir/collective.py."""

    name = "collective"
    exchanges = True
    overwrites_first = True
    mergeable = foldable = False

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        return _gradient(cotangent, *node.attributes)


COLLECTIVE = _Collective()
