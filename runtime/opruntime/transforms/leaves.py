"""The conditions of branches and loops, and the trees of arrays that pass through them."""

import math
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.errors import at_line, trace_error, user_line
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Symbol
from opruntime.primitives.control import is_sized_by
from opruntime.primitives.dispatch import decide, same_shape, shown
from opruntime.primitives.elementwise import cast
from opruntime.primitives.views import reshape
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import as_tensor, is_array, is_tensor, read

Leaves = dict[trees.Path, Any]

PYTHON_NUMBERS = (bool, int, float, complex, Symbolic)


def is_numeric(leaf: Any) -> bool:
    return type(leaf) in PYTHON_NUMBERS or is_tensor(leaf) or is_array(leaf) or isinstance(leaf, np.generic)


def mismatch(message: str) -> TypeError:
    return TypeError(at_line(message, user_line()))


def truth_value(name: str, condition: Any) -> Value:
    """A condition as a 0-d bool."""
    if not is_numeric(condition):
        raise mismatch(f"{name}: the condition must be a scalar, not a {type(condition).__name__}")
    value = read(as_tensor(condition))
    if math.prod(map(decide, value.shape)) != 1:
        problem = f"{name}: the condition has shape {shown(value.shape)}; reduce it with any() or all()"
        raise ValueError(at_line(problem, user_line()))
    return cast(reshape(value, ()), np.dtype(bool))


def paired_leaves(what: str, ours: Leaves, theirs: Leaves) -> dict[trees.Path, tuple[Any, Any]]:
    """The leaves of two trees of one structure, by path. `what` names the two in a message."""
    if ours.keys() != theirs.keys():
        spelled = [[trees.spell("result", path) for path in leaves] for leaves in (ours, theirs)]
        raise mismatch(f"{what} differ in structure: {spelled[0]} and {spelled[1]}")
    return {path: (leaf, theirs[path]) for path, leaf in ours.items()}


def check_same_type(what: str, path: tuple[Any, ...], first: Value, second: Value, defined: set[Symbol]) -> None:
    """`defined` are the sizes that only a run of the region finds."""
    place = trees.spell("result", path)
    if is_sized_by([first, second], defined):
        problem = f"{what}: the size of {place} depends on values"
        raise trace_error(problem, "Keep its size fixed, with np.where in place of a mask.")
    if first.dtype != second.dtype or not same_shape(first.shape, second.shape):
        found = " and ".join(f"{value.dtype} of shape {shown(value.shape)}" for value in (first, second))
        raise mismatch(f"{what} differ at {place}: {found}")
