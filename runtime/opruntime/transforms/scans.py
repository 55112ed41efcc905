"""`scan`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime import models, trees
from opruntime.control_flow.loop_rules import always, loop
from opruntime.control_flow.regions import Region
from opruntime.control_flow.staging import staged
from opruntime.errors import trace_error
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Size
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.ops.selection.indexing import Row
from opruntime.primitives import elementwise as ew
from opruntime.primitives.control import defined_symbols, is_sized_by
from opruntime.primitives.dispatch import apply, holds, shape_error, shown, state
from opruntime.primitives.views import CARRIED, flipped, full, size_value
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import as_tensor, handle, is_array, is_tensor, read, wrap
from opruntime.transforms.carry import Carry, for_body
from opruntime.transforms.leaves import is_numeric, mismatch

Body = Callable[[Any, Any], Any]


def scan(f: Body, init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> tuple[Any, Any]:
    """`carry, y = f(carry, x)` for each `x` along the first axis of `xs`. Returns the last carry and the stacked `y`s.

    `init`, `xs` and `y` may be trees. Under `jit` the body is traced for any iteration, and not for each, so the carry
    must keep its structure, shapes and dtypes.
    """
    if not callable(f):
        raise mismatch(f"scan: f must be a function, not a {type(f).__name__}")
    xs = state.context.opened(xs)
    count = _length_of(xs, length)
    if holds(count, operator.eq, 0):
        return init, staged(lambda: _no_rows(f, init, xs))
    return (_unrolled if state.context.is_for_one_call else _rolled)(f, init, xs, count, bool(reverse))


def _is_row_source(leaf: Any) -> bool:
    return is_tensor(leaf) or is_array(leaf)


def _length_of(xs: Any, length: Any) -> Size:
    lengths = {} if length is None else {"length": as_size(length)}
    for path, leaf in models.arrays_by_path(xs).items():
        if not (_is_row_source(leaf) and leaf.ndim):
            raise mismatch(f"scan: {trees.spell('xs', path)} must be an array with an axis to scan over")
        lengths[trees.spell("xs", path)] = as_size(leaf.shape[0])
    if not lengths:
        raise shape_error("scan: needs arrays in xs, or a length")
    first, *others = lengths.values()
    if not all(holds(first, operator.eq, other) for other in others) or holds(first, operator.lt, 0):
        found = ", ".join(f"{name} has {shown((size,))[0]}" for name, size in lengths.items())
        raise shape_error(f"scan: needs one length that is not negative, but {found}")
    return first


def _step(f: Body, carry: Any, x: Any) -> tuple[Any, Any]:
    pair = call_under_gradient(f, [for_body(carry), x], {})
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise mismatch(f"scan: f must return a pair (carry, y), not a {pair.__class__.__name__}")
    for path, leaf in trees.leaves_by_path(pair[1]).items():
        if not (leaf is None or is_numeric(leaf)):
            raise mismatch(f"scan: {trees.spell('y', path)} is a {type(leaf).__name__}, and must be an array or None")
    return pair[0], pair[1]


def _unrolled(f: Body, carry: Any, xs: Any, count: Any, reverse: bool) -> tuple[Any, Any]:
    rows = []
    for index in range(count)[:: -1 if reverse else 1]:
        carry, y = _step(f, carry, models.map_arrays(operator.itemgetter(index), xs))
        y = trees.map_leaves(lambda leaf: leaf.copy() if _is_row_source(leaf) else leaf, y)  # f may write to it again
        rows.append(trees.leaves_by_path(y))
        if rows[-1].keys() != rows[0].keys():
            raise mismatch("scan: the structure of y differs from one iteration to the next")
    rows = rows[::-1] if reverse else rows

    def stacked(path: trees.Path, leaf: Any) -> Any:
        return None if leaf is None else np.stack([row[path] for row in rows])

    return carry, trees.map_with_paths(stacked, y)


def _no_rows(f: Body, init: Any, xs: Any) -> Any:
    """The body is traced for the shapes of its results, and does not run."""

    def any_row(leaf: Any) -> Any:
        shape = as_tensor(leaf)._layout.shape[1:]
        return wrap(apply(CARRIED, (full(shape, 0, leaf.dtype),)), scalar=True)

    def types() -> Any:
        carry = trees.map_leaves(lambda leaf: as_tensor(leaf).copy() if _is_row_source(leaf) else leaf, init)
        return trees.map_leaves(_value_of, _step(f, carry, models.map_arrays(any_row, xs))[1])

    return trees.map_leaves(lambda row: row and wrap(full((0, *row.shape), 0, row.dtype)), Region().run(types))


def _value_of(leaf: Any) -> Value | None:
    return None if leaf is None else read(as_tensor(leaf))


def _rolled(f: Body, init: Any, xs: Any, count: Size, reverse: bool) -> tuple[Any, Any]:
    index, ys = apply(CARRIED, (size_value(count - 1 if reverse else 0),)), None

    def row_of(leaf: Any) -> Any:
        table = as_tensor(leaf)
        row = handle(Row(table, [index]), writeable=table._writeable)
        return row if row.ndim else wrap(read(row), scalar=True)

    def step(current: Any) -> Any:
        nonlocal ys
        current, y = _step(f, current, models.map_arrays(row_of, xs))
        ys = trees.map_leaves(_value_of, y)
        return current

    def iteration(starts: list[Value]) -> list[Value]:
        return [*carry.next_values(step, starts), ew.add(index, -1 if reverse else 1)]

    carry = Carry("scan", "f", init, step)
    region, starts, (*ends, following) = carry.trace(iteration)
    rows = list(filter(None, trees.leaves(ys)))
    if is_sized_by(rows, defined_symbols(region.nodes)):
        raise trace_error("scan: the size of y depends on values", "Keep it fixed, with np.where in place of a mask.")
    results = loop("rt.scan", region.nodes, always(), [*starts, index], always(), [*ends, following], rows, count)
    stacks = iter(map(flipped, results[len(starts) + 1 :]) if reverse else results[len(starts) + 1 :])
    return carry.finish(results, None), trees.map_leaves(lambda row: row and wrap(next(stacks)), ys)
