"""`cond`, and its gradient, which is another `cond`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.autodiff.tape import GradientTape
from opruntime.control_flow.leaves import (
    PYTHON_NUMBERS,
    check_same_type,
    is_numeric,
    mismatch,
    paired_leaves,
    truth_value,
)
from opruntime.control_flow.regions import Region, call_in_region
from opruntime.control_flow.subgraph import Runner, Subgraph, host_node
from opruntime.ir.graph import Node, Value
from opruntime.passes.simplify import needed_nodes
from opruntime.primitives.dispatch import is_tracing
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
        if is_numeric(item) and type(item) not in PYTHON_NUMBERS:
            tensor = as_tensor(item)
            self.value, self.is_scalar, self.order = read(tensor), tensor._is_scalar, tensor._layout.order_of_copy()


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

    def branch(function: Callable[..., Any]) -> Any:
        return trees.map_leaves(_Leaf, call_in_region(function, *operands, outer=operands))

    results = [regions[0].run(lambda: branch(true_fn)), regions[1].run(lambda: branch(false_fn))]
    defined = [s for region in regions for node in region.nodes for s in getattr(node.primitive, "defines", ())]
    pairs = paired_leaves(_BOTH, *results)
    chosen = {path: _values_of(path, *pair) for path, pair in pairs.items() if not _are_one(*pair)}
    for path, values in chosen.items():
        check_same_type(_BOTH, path, *values, defined)
    written = list(dict.fromkeys([*regions[0].writes, *regions[1].writes]))
    outputs = [
        [values[side] for values in chosen.values()] + [region.writes.get(s, s.value) for s in written]
        for side, region in enumerate(regions)
    ]
    found = iter(_choose(truth, regions, outputs))
    leaves = [_result(next(found), *pair) if path in chosen else pair[0].item for path, pair in pairs.items()]
    for storage in written:
        write(handle(storage), next(found))
    return trees.with_leaves(results[0], leaves)


def _result(value: Value, first: _Leaf, second: _Leaf) -> Tensor:
    return wrap(
        value, scalar=first.is_scalar and second.is_scalar, order=first.order if first.order == second.order else None
    )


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


def _choose(
    truth: Value,
    regions: Sequence[Region],
    outputs: Sequence[Sequence[Value]],
    renamed: dict[Value, Value] | None = None,
) -> tuple[Value, ...]:
    """The outputs of the first region if `truth`, else of the second. `renamed` replaces outer values."""
    subgraphs = [Subgraph(region.nodes, values) for region, values in zip(regions, outputs, strict=True)]
    outer = list(dict.fromkeys([truth, *subgraphs[0].inputs, *subgraphs[1].inputs]))
    places = [[outer.index(value) for value in subgraph.inputs] for subgraph in subgraphs]

    def control(runners: list[Runner], arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        side = 0 if arrays[0] else 1
        return runners[side]([arrays[place] for place in places[side]], numbers)

    def vjp(cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Value]:
        if not is_tracing():
            raise NotImplementedError("the pullback of a jitted rt.cond has no gradient rule outside jit")
        watched = [outer[position] for position in positions]
        backward = [_backward(*side, cotangents, watched) for side in zip(regions, outputs, strict=True)]
        names = dict(zip(outer, node.operands, strict=True))
        return list(_choose(truth, [region for region, _ in backward], [values for _, values in backward], names))

    operands = [renamed.get(value, value) for value in outer] if renamed else outer
    return host_node("cond", subgraphs, operands, outputs[0], control, vjp, meaning=("cond", subgraphs, places))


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

    def finds_size(node: Node) -> bool:
        return bool(getattr(node.primitive, "defines", ()))

    region.nodes = needed_nodes(region.nodes, gradients, finds_size)
    for node in set(region.nodes).intersection(forward.nodes):
        if getattr(node.primitive, "effect", False):
            problem = f"the gradient of cond would run {node.primitive.name} a second time"
            raise NotImplementedError(f"{problem}, so call that before the cond")
    return region, gradients
