"""When the death of an object can show: a block holds all that it starts with until it ends."""

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from types import CellType, FunctionType, GeneratorType
from typing import Any

import numpy as np

from opruntime.jit.bytecode import decoded
from opruntime.jit.interpreter import NULL
from opruntime.jit.places import Place
from opruntime.jit.stand_ins import Closure
from opruntime.jit.tracer import Tracer, is_plain, is_stateless
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, is_array

_DEEPEST_LOOK = 4
_WIDEST_LOOK = 100


def finalisable(values: list[Any]) -> frozenset[int]:
    """The id of each value that would run Python code if the step dropped it, as a generator runs its `finally`."""
    return frozenset(id(values[at]) for at in _held_only_by(values, 1) if _runs_code_as_it_dies(values[at], 0))


def _held_only_by(items: list[Any], holders: int) -> Iterator[int]:
    """For a list that so many containers hold, itself included. Counting takes one more reference."""
    entries, references = Counter(map(id, items)), list(map(sys.getrefcount, items))
    return (index for index, key in enumerate(map(id, items)) if references[index] == holders * entries[key] + 1)


def _runs_code_as_it_dies(item: Any, depth: int) -> bool:
    kind = type(item)
    if kind is GeneratorType and item.gi_suspended and decoded(item.gi_code).has_try:
        return True
    if any(type(vars(base).get("__del__")) is FunctionType for base in kind.__mro__):
        return True
    parts = gc.get_referents(item)[:_WIDEST_LOOK] if depth < _DEEPEST_LOOK else []
    return any(_runs_code_as_it_dies(parts[index], depth + 1) for index in _held_only_by(parts, 2))


def has_lifetime(t: Tracer, item: Any, depth: int = 0) -> bool:
    """Whether dropping a dead variable early could show, through a finaliser or a weak reference."""
    kind = type(item)
    referent = item.value if kind is Place else item
    if weakref.getweakrefcount(referent) and (type(referent) is Tensor or is_array(referent)):
        return True
    if kind is Place:
        found = item.value
        return not (
            is_array(found) or issubclass(type(found), Tensor | np.generic | int | float | str) or is_stateless(found)
        )
    if item is NULL or kind in (Tensor, Symbolic) or id(item) in t.opaque or is_stateless(item):
        return False
    if kind in (list, tuple, dict, Closure, CellType) and depth < _DEEPEST_LOOK:
        if kind is CellType:
            return item != CellType() and has_lifetime(t, item.cell_contents, depth + 1)
        parts = item.parts.values() if kind is Closure else [*item, *item.values()] if kind is dict else item
        return any(has_lifetime(t, part, depth + 1) for part in parts)
    return not is_plain(item)
