"""`cond`, and its gradient, which is another `cond`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.autodiff.tape import GradientTape
from opruntime.control_flow.aliases import outer_arrays, sharing_with, standing_for
from opruntime.control_flow.leaves import (
    PYTHON_NUMBERS,
    check_same_type,
    is_numeric,
    mismatch,
    paired_leaves,
    truth_value,
)
from opruntime.control_flow.regions import Region
from opruntime.control_flow.subgraph import subgraph
from opruntime.ir.graph import Node, Value
from opruntime.passes.simplify import needed_nodes
from opruntime.primitives.control import Branch, defined_symbols
from opruntime.primitives.dispatch import is_tracing
from opruntime.primitives.elementwise import logical_not
from opruntime.tracing.scalars import scalar_value
from opruntime.tracing.tensor import Tensor, as_tensor, handle, is_tensor, read, wrap, write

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
        return (true_fn if pred else false_fn)(*operands)
    truth = truth_value("cond", pred)
    if truth.constant:
        return (true_fn if wrap(truth) else false_fn)(*operands)
    regions = Region(), Region()

    def leaves_of(function: Callable[..., Any]) -> Any:
        return trees.map_leaves(_Leaf, function(*operands))

    results = [regions[0].run(lambda: leaves_of(true_fn)), regions[1].run(lambda: leaves_of(false_fn))]
    defined = defined_symbols(regions[0].nodes + regions[1].nodes)
    pairs = paired_leaves(_BOTH, *results)
    chosen = {path: _values_of(path, *pair) for path, pair in pairs.items() if not _are_one(*pair)}
    for path, values in chosen.items():
        check_same_type(_BOTH, path, *values, defined)
    written = list(dict.fromkeys([*regions[0].writes, *regions[1].writes]))
    outputs = [
        [values[side] for values in chosen.values()] + [region.writes.get(s, s.value) for s in written]
        for side, region in enumerate(regions)
    ]
    found = iter(branch(truth, regions, outputs))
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


def branch(
    truth: Value,
    regions: Sequence[Region],
    outputs: Sequence[Sequence[Value]],
    renamed: dict[Value, Value] | None = None,
) -> tuple[Value, ...]:
    """The outputs of the first region if `truth`, else of the second. `renamed` replaces outer values."""
    arms = [subgraph(region.nodes, values) for region, values in zip(regions, outputs, strict=True)]
    inputs = list(dict.fromkeys(arms[0].inputs + arms[1].inputs))
    types = [(value.shape, value.dtype) for value in outputs[0]]
    primitive = _Cond("cond", tuple([replace(arm, inputs=inputs) for arm in arms]), types, regions, outputs)
    return primitive([truth, *[(renamed or {}).get(given.value, given.value) for given in inputs]])


@dataclass(eq=False, repr=False)
class _Cond(Branch):
    """Its gradient is taken from the regions, which also hold what custom rules and `recompute` have noted."""

    regions: Sequence[Region] = ()
    results: Sequence[Sequence[Value]] = ()

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        if not is_tracing():
            raise NotImplementedError("the pullback of a jitted rt.cond has no gradient rule outside jit")
        inputs = [given.value for given in self.subgraphs[0].inputs]
        watched = [inputs[position - 1] for position in positions]
        arms = [_backward(*side, cotangents, watched) for side in zip(self.regions, self.results, strict=True)]
        names = dict(zip(inputs, node.operands[1:], strict=True))
        return list(branch(node.operands[0], [region for region, _ in arms], [values for _, values in arms], names))


def _backward(
    forward: Region, outputs: Sequence[Value], cotangents: Sequence[Value | None], watched: list[Value]
) -> tuple[Region, list[Value]]:
    """A region that repeats as much of the branch as its gradient needs, and then computes that gradient."""
    tape = GradientTape()
    for value in watched:
        tape.watch(value)
    for application in forward.applications:
        tape.record(*application)
    seeds = [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if cotangent]
    region = Region(before=forward)
    gradients = region.run(lambda: tape.backward(seeds, watched))

    region.nodes = needed_nodes(region.nodes, gradients, lambda node: bool(node.primitive.defines))
    for node in set(region.nodes).intersection(forward.nodes):
        if node.primitive.effect:
            problem = f"the gradient of cond would run {node.primitive.name} a second time"
            raise NotImplementedError(f"{problem}, so call that before the cond")
    return region, gradients
