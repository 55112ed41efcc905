"""`vmap`. The function is traced on one example, and the batching rules then apply its nodes to all."""

import operator
from collections.abc import Sequence
from functools import wraps
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.control_flow.batching import example_of, for_all
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size, hint
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.primitives.dispatch import holds, shape_error, state
from opruntime.primitives.views import mapped, moved
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import (
    Tensor,
    as_tensor,
    handle,
    holds_numbers,
    is_tensor,
    read,
    storage_of,
    wrap,
    write,
)
from opruntime.transforms.gradients import Function, require_function
from opruntime.transforms.leaves import is_numeric


def vmap(fun: Function, in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Any = None) -> Function:
    """A function that maps `fun` over an axis of its arguments, and stacks the results.

    `in_axes` gives that axis, or None for an argument that all examples share: one for all the positional arguments, or
    a tuple with one for each, which may be a tree. `out_axes` says in the same way where the new axis of each result
    goes. Keyword arguments are mapped over their first axis. `fun` is called once.
    """
    require_function(fun)

    @wraps(fun, updated=())
    def vectorised(*arguments: Any, **keywords: Any) -> Any:
        given = state.context.opened((arguments, keywords))
        axes = state.context.opened(in_axes), state.context.opened(out_axes)
        return staged(lambda: _Mapping(*axes, axis_size).run(fun, *given))

    return vectorised


def _axis_at(name: str, axes: Any, path: trees.Path) -> int | None:
    """`axes` is a tree that may end, in an int or None, on the way to the leaf at `path`."""
    for depth, key in enumerate(path):
        if (pairs := trees.children(axes)) is None:
            break
        branches = dict(pairs)
        if key not in branches:
            raise ValueError(f"vmap: {trees.spell(name, path[:depth])} has no entry {key!r}")
        axes = branches[key]
    if axes is not None and not isinstance(axes, int | np.integer):
        raise TypeError(f"vmap: {trees.spell(name, path)} must be an int or None, not {axes!r}")
    return None if axes is None else int(axes)


class _Mapping:
    def __init__(self, in_axes: Any, out_axes: Any, size: Any) -> None:
        self._in_axes, self._out_axes = in_axes, out_axes
        self._sizes: dict[str, Size] = {} if size is None else {"axis_size": as_size(size)}
        self._examples: dict[Value, Value] = {}  # the mapped value for each
        self._arguments: dict[trees.Path, tuple[Tensor, int, Value]] = {}  # with its axis and its example
        self._outputs: list[Value] = []

    def run(self, fun: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if isinstance(self._in_axes, tuple | list) and len(self._in_axes) != len(arguments):
            raise ValueError(
                f"vmap: in_axes has {len(self._in_axes)} entries, for {len(arguments)} positional arguments"
            )
        given = models.map_with_paths(self._take, (arguments, keywords))
        size, region, rows = self._size(), Region(), {}

        def row(path: trees.Path, leaf: Any) -> Any:
            if path not in self._arguments:
                return leaf
            tensor, axis, example = self._arguments[path]
            order = tensor._layout.order_of_copy()
            order = order and tuple([other - (other > axis) for other in order if other != axis])
            rows[path] = wrap(example, scalar=True, order=order)
            rows[path]._writeable &= tensor._writeable
            return rows[path]

        def trace() -> tuple[Any, dict[trees.Path, Value]]:
            result = call_under_gradient(fun, *models.map_with_paths(row, given))
            ends = {path: storage_of(tensor).value for path, tensor in rows.items()}
            return models.map_with_paths(self._output, result), ends

        tree, ends = region.run(trace)
        written = {path: value for path, value in ends.items() if value is not self._arguments[path][2]}
        outputs = [*self._outputs, *written.values(), *region.writes.values()]
        found = iter(zip(for_all(region.nodes, outputs, self._examples, size), outputs, strict=True))
        result = models.map_with_paths(lambda path, leaf: self._result(path, leaf, found, size), tree)
        for path, (value, own) in zip(written, found, strict=False):
            tensor, axis, _ = self._arguments[path]
            self._require_alone(storage_of(tensor), path)
            write(tensor, moved(mapped(value, own, size), 0, axis))
        for storage, (value, own) in zip(region.writes, found, strict=True):
            self._require_alone(storage, None)
            if value.ndim > own.ndim:
                problem = "vmap: each example writes its own value to an array that all of them share"
                raise trace_error(problem, "Return the value, or pass the array as a mapped argument.")
            write(handle(storage), value)
        return result

    def _take(self, path: trees.Path, leaf: Any) -> Any:
        is_positional, name = path[0] == 0, trees.spell("arguments" if path[0] == 0 else "keywords", path[1:])
        if leaf is None or models.is_setting(path, leaf):
            return leaf
        axis = _axis_at("in_axes", self._in_axes, path[1:]) if is_positional else 0
        tensor = (leaf if is_tensor(leaf) else state.context.argument(leaf)) if holds_numbers(leaf) else None
        if axis is None:
            return leaf if tensor is None else tensor
        if tensor is None or not -tensor.ndim <= axis < tensor.ndim:
            found = f"is a {leaf.__class__.__name__}" if tensor is None else f"has {tensor.ndim} axes"
            raise shape_error(f"vmap: {name} {found}, and cannot be mapped over axis {axis}; give it None in in_axes")
        value = moved(read(tensor), axis % tensor.ndim, 0)
        self._sizes[name] = value.shape[0]
        self._arguments[path] = tensor, axis % tensor.ndim, example_of(value)
        self._examples[self._arguments[path][2]] = value
        return tensor

    def _size(self) -> Size:
        if not self._sizes:
            raise shape_error("vmap: no argument is mapped; give one an axis in in_axes, or give axis_size")
        first, *others = self._sizes.values()
        if not all(holds(first, operator.eq, other) for other in others) or holds(first, operator.lt, 0):
            found = ", ".join(f"{name} has {hint(size)}" for name, size in self._sizes.items())
            raise shape_error(f"vmap: the mapped axes must have one size, but {found}")
        return first

    def _output(self, path: trees.Path, leaf: Any) -> Any:
        if leaf is None or models.is_setting(path, leaf):
            return leaf
        if not is_numeric(leaf):
            raise TypeError(f"vmap: {trees.spell('result', path)} is a {type(leaf).__name__}, and must be an array")
        tensor = as_tensor(leaf)
        self._outputs.append(read(tensor))
        return tensor

    def _result(self, path: trees.Path, leaf: Any, found: Any, size: Size) -> Any:
        if not is_tensor(leaf):
            return leaf
        (value, own), axis = next(found), _axis_at("out_axes", self._out_axes, path)
        if axis is None and value.ndim == own.ndim:
            return wrap(value, scalar=leaf._is_scalar)
        if axis is None or not -own.ndim - 1 <= axis <= own.ndim:
            problem = "differs among the examples" if axis is None else f"has {own.ndim + 1} axes"
            raise shape_error(f"vmap: {trees.spell('result', path)} {problem}, so its out_axes cannot be {axis}")
        return wrap(moved(mapped(value, own, size), 0, axis % (own.ndim + 1)))

    def _require_alone(self, storage: Any, own: trees.Path | None) -> None:
        """The examples are copies, so a write would not show under another name."""
        if any(storage_of(tensor) is storage for path, (tensor, _, _) in self._arguments.items() if path != own):
            raise trace_error("vmap: the function writes to a mapped array that it has under two names", "Pass a copy.")
