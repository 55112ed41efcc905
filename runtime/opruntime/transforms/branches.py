"""`cond`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.control_flow.aliases import outer_arrays, sharing_with, standing_for
from opruntime.control_flow.branch_rules import branch
from opruntime.control_flow.regions import Region, in_control_flow
from opruntime.ir.graph import Value
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.primitives.control import defined_symbols
from opruntime.primitives.dispatch import is_tracing
from opruntime.primitives.elementwise import logical_not
from opruntime.tracing.scalars import scalar_value
from opruntime.tracing.tensor import Tensor, as_tensor, handle, is_tensor, read, wrap, write
from opruntime.transforms.leaves import (
    PYTHON_NUMBERS,
    check_same_type,
    is_numeric,
    mismatch,
    paired_leaves,
    truth_value,
)

_BOTH = "cond: the results of the two branches"


class _Leaf:
    """Something that a branch returned. If it is an array, `value` is what it held at the end of the branch."""

    def __init__(self, item: Any) -> None:
        self.item = item
        self.value: Value | None = None
        self.is_scalar = True
        self.order: tuple[int, ...] | None = None
        self.array: Tensor | None = None  # if it is one from outside the branch
        self.shares: list[Tensor] = []
        if is_numeric(item) and type(item) not in PYTHON_NUMBERS:
            tensor = as_tensor(item)
            self.value, self.is_scalar, self.order = read(tensor), tensor._is_scalar, tensor._layout.order_of_copy()
            self.shares = outer_arrays(tensor)
            if self.shares and self.shares[0] is tensor:
                self.array = self.shares.pop()


def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, where `pred` may be a traced value.

    Both functions are traced, and must return the same structure, shapes and dtypes. Only one runs.
    """
    if not (callable(true_fn) and callable(false_fn)):
        raise mismatch("cond: true_fn and false_fn must be functions; to choose between arrays, use np.where")
    if not (is_tracing() and is_tensor(pred)):
        return call_under_gradient(true_fn if pred else false_fn, operands, {})
    truth = truth_value("cond", pred)
    if truth.constant:
        return call_under_gradient(true_fn if wrap(truth) else false_fn, operands, {})
    regions = Region(), Region()

    def leaves_of(function: Callable[..., Any]) -> Any:
        with in_control_flow():
            return trees.map_leaves(_Leaf, call_under_gradient(function, operands, {}))

    results = [regions[0].run(lambda: leaves_of(true_fn)), regions[1].run(lambda: leaves_of(false_fn))]
    defined = defined_symbols(regions[0].nodes + regions[1].nodes)
    pairs = paired_leaves(_BOTH, *map(trees.leaves_by_path, results))
    chosen = {path: _values_of(path, *pair) for path, pair in pairs.items() if not _are_one(*pair)}
    for path, values in chosen.items():
        check_same_type(_BOTH, path, *values, defined)
    written = list(dict.fromkeys([*regions[0].writes, *regions[1].writes]))
    outputs = [
        [values[side] for values in chosen.values()] + [region.writes.get(s, s.value) for s in written]
        for side, region in enumerate(regions)
    ]
    found = iter(branch(truth, [region.nodes for region in regions], outputs))
    taken = {path: next(found) for path in chosen}
    for storage in written:
        write(handle(storage), next(found))
    leaves = [_result(truth, taken[path], *pair) if path in chosen else pair[0].item for path, pair in pairs.items()]
    return trees.with_leaves(results[0], leaves)


def _result(truth: Value, value: Value, first: _Leaf, second: _Leaf) -> Tensor:
    order = first.order if first.order == second.order else None
    result = wrap(value, scalar=first.is_scalar and second.is_scalar, order=order)
    sides = [(truth, first.array), (logical_not(truth), second.array)]
    result = standing_for(result, [(is_taken, array) for is_taken, array in sides if array is not None])
    return sharing_with(result, first.shares + second.shares, "rt.cond")


def _are_one(first: _Leaf, second: _Leaf) -> bool:
    """Whether both branches return one array from outside, or equal things that are not numbers."""
    if is_numeric(first.item) or is_numeric(second.item):
        return first.item is second.item
    return bool(first.item == second.item)


def _values_of(path: tuple[Any, ...], first: _Leaf, second: _Leaf) -> tuple[Value, Value]:
    """A Python number takes the dtype that it would have beside the other branch's result."""
    if not (is_numeric(first.item) and is_numeric(second.item)):
        raise mismatch(f"{_BOTH} differ at {trees.spell('result', path)}: {first.item!r} and {second.item!r}")
    dtype = np.result_type(*[leaf.value.dtype if leaf.value else leaf.item.__class__() for leaf in (first, second)])
    return first.value or scalar_value(first.item, dtype), second.value or scalar_value(second.item, dtype)
