"""The ops that hold graphs. A graph among the attributes arrives as a function from tensors to a list of them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from opruntime.onnx.adapters.common import Array, row_at
from opruntime.onnx.registry import register
from opruntime.onnx.repetition import NOT_GENERAL, Iteration, repeat
from opruntime.onnx.sizes import known, number
from opruntime.transforms.branches import cond

Graph = Callable[..., list[Array]]


@register("If")
def branch(condition: Array, *, then_branch: Graph, else_branch: Graph) -> tuple[Array, ...]:
    """Branches whose results differ in shape cannot share a trace, which then holds only for this condition."""
    if known(condition) == [None]:
        with suppress(*NOT_GENERAL):
            return tuple(cond(condition, then_branch, else_branch))
    return tuple(then_branch() if number(condition) else else_branch())


@register("Loop")
def loop(limit: Array = None, condition: Array = None, *carried: Array, body: Graph) -> tuple[Array, ...]:
    if limit is None and condition is None:
        raise ValueError("a Loop with neither a trip count nor a condition would never end")

    def iteration(index: Any, *values: Array) -> Iteration:
        goes_on, *results = body(index, True, *values)
        return Iteration(results[: len(values)], results[len(values) :], True if condition is None else goes_on)

    most = None if limit is None else number(limit)
    last, collected = repeat(iteration, carried, most, True if condition is None else condition)
    return (*last, *collected)


@register("Scan", since=9)
def scan(
    *inputs: Array, body: Graph, num_scan_inputs: int,
    scan_input_axes: list[int] | None = None, scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None, scan_output_directions: list[int] | None = None,
) -> tuple[Array, ...]:  # fmt: skip
    carried, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    rows = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in _ways(scanned, scan_input_axes, scan_input_directions)]
    if any(x.shape[0] != rows[0].shape[0] for x in rows):
        raise ValueError(f"the inputs of Scan have different lengths: {[x.shape[0] for x in rows]}")

    def iteration(index: Any, *values: Array) -> Iteration:
        results = body(*values, *[row_at(x, index) for x in rows])
        return Iteration(results[: len(values)], results[len(values) :])

    last, collected = repeat(iteration, carried, rows[0].shape[0])
    ways = _ways(collected, scan_output_axes, scan_output_directions)
    return (*last, *[np.moveaxis(x[::step], 0, axis) for x, axis, step in ways])


@register("SequenceMap")
def sequence_map(*inputs: Any, body: Graph, output_count: int) -> tuple[list[Array], ...]:
    """ONNX's function for it would cut `body` off from the tensors of the enclosing graph."""
    sequences = [x if type(x) is list else [x] * len(inputs[0]) for x in inputs]
    results = [body(*items) for items in zip(*sequences, strict=True)]
    return tuple([result[output] for result in results] for output in range(output_count))


def _ways(arrays: Any, axes: list[int] | None, directions: list[int] | None) -> Any:
    """Each array with its axis and its step."""
    steps = [-1 if backwards else 1 for backwards in directions or [0] * len(arrays)]
    return zip(arrays, axes or [0] * len(arrays), steps, strict=True)
