"""What a loop carries or a branch merges is a copy, so two objects here may be one in plain Python.

A step that could tell the difference does not roll.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.jit.containers import real_type
from opruntime.jit.places import Place, RunPlainly, Stop, Unbuildable, Unlike
from opruntime.jit.rolling.samples import memories_of
from opruntime.jit.stand_ins import Either, Unknown
from opruntime.jit.tracer import Tracer
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor

_ASK_FOR_IDENTITY = (id, np.shares_memory, np.may_share_memory)


def check_comparison(t: Tracer, a: Any, b: Any) -> None:
    """Before `a is b` is found to be false."""
    if Unknown in (type(a), type(b)):
        raise Unlike
    kinds = set() if type(a) is type(b) is Place else _kinds(a) & _kinds(b)
    if bool in kinds and Either in (type(a), type(b)):
        raise Stop
    if not (t.is_rolling or _merges_in(t, a) or _merges_in(t, b)):
        kinds -= {np.ndarray, list, dict}  # a loop leaves these as Python does
    if kinds - {bool}:
        _refuse(t)


def check_call(t: Tracer, function: Any, operands: Sequence[Any]) -> None:
    asks = any(function is asking for asking in _ASK_FOR_IDENTITY)
    if asks and (t.is_rolling or any(_merges_in(t, operand) for operand in operands)):
        _refuse(t)


def check_merged_arrays(t: Tracer, built: Sequence[Tensor]) -> None:
    """A merged array may outlive the block only if nothing else does that may be in the same memory."""
    holders = defaultdict(set)
    for tensor in built if t.merged_arrays else ():
        for source in memories_of(tensor, None):
            holders[source._storage].add(tensor._storage)
    for tensor in built if t.merged_arrays else ():
        storages = [source._storage for source in memories_of(tensor, None)]
        is_shared = any(storage.origin is not None or len(holders[storage]) > 1 for storage in storages)
        if is_shared and (merges := _merges_in(t, tensor)):
            raise Unbuildable(tensor, merges[0])


def _merges_in(t: Tracer, item: Any) -> list[int]:
    """The operations that have merged its memory."""
    storages = [source._storage for source in memories_of(item, None)] if type(item) is Tensor else []
    return [t.merged_arrays[storage] for storage in storages if storage in t.merged_arrays]


def _kinds(item: Any) -> set[type]:
    """What it may be in plain Python, if that is something that a loop can carry. All tuples count as one kind."""
    if type(item) is Either:
        return _kinds(item.number) | _kinds(item.tensor)
    if type(item) is Tensor:
        return {item.dtype.type if item._is_scalar else np.ndarray}
    kind = item.__class__ if type(item) is Symbolic else real_type(item)
    is_carried = kind in (bool, int, float, list, dict, np.ndarray) or issubclass(kind, np.generic)
    return {kind} if is_carried else {tuple} if issubclass(kind, tuple) else {np.ndarray} if kind is Tensor else set()


def _refuse(t: Tracer) -> None:
    problem = "a test of the identity of what a loop or a branch has changed"
    if t.trial is not None:
        raise Stop(problem)
    if t.trace.history.has_rolled:
        raise RunPlainly(problem)  # the block is then traced again, unrolled
