"""The loop behind Loop, Scan and the recurrent layers: unrolled, or one graph for every iteration."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.control_flow.loop_rules import loop
from opruntime.control_flow.regions import Region
from opruntime.errors import TraceError
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.onnx.limits import check_count
from opruntime.onnx.sizes import known, number
from opruntime.primitives import views
from opruntime.primitives.control import defined_symbols, is_sized_by
from opruntime.primitives.dispatch import apply, is_tracing, same_shape, state
from opruntime.primitives.elementwise import cast
from opruntime.tracing.scalars import as_size
from opruntime.tracing.tensor import as_tensor, is_tensor, read, wrap

_MOST_UNROLLED = 128
# A branch or an iteration that is traced for all values may fail in these ways, and yet be right for the real ones.
NOT_GENERAL = (TraceError, TypeError, ValueError, IndexError, NotImplementedError)


class Iteration(NamedTuple):
    carried: Sequence[Any]
    collected: Sequence[Any] = ()
    goes_on: Any = True


Body = Callable[..., Iteration]  # of the iteration's index and the carried tensors
Results = tuple[list[Any], list[Any]]


def repeat(body: Body, carried: Sequence[Any], limit: Any, goes_on: Any = True) -> Results:
    """The carried tensors after the last iteration, and the collected ones, stacked. `limit` may be None."""
    is_short = type(limit) is int and limit <= _MOST_UNROLLED
    if is_tracing() and not state.tapes and all(map(is_tensor, carried)) and not (is_short and goes_on is True):
        return _rolled(body, carried, limit, goes_on, is_short) or _unrolled(body, carried, limit, goes_on)
    return _unrolled(body, carried, limit, goes_on)


def _unrolled(body: Body, carried: Sequence[Any], limit: Any, goes_on: Any) -> Results:
    """It has a gradient, and its shapes may change. The trace holds only for this number of iterations."""
    rows = []
    is_counted = goes_on is True and limit is not None
    for index in itertools.count() if limit is None else range(limit):
        if not number(goes_on):
            break
        check_count("iterations of a loop that must be unrolled", limit if is_counted else index)
        carried, collected, goes_on = body(index, *carried)
        rows.append(collected)
    if rows:
        return list(carried), [np.stack(column) for column in zip(*rows, strict=True)]
    sample = Region().run(lambda: body(_any_index(), *carried)) if is_tracing() else body(0, *carried)
    return list(carried), [wrap(_no_rows(read(x))) for x in sample.collected]


def _any_index() -> Any:
    return wrap(apply(views.CARRIED, (views.size_value(0),)))


def _no_rows(row: Value) -> Value:
    return views.full((0, *row.shape), 0, row.dtype)


def _scalar(item: Any) -> Value:
    return views.reshape(read(as_tensor(item)), ())


def _rolled(body: Body, carried: Sequence[Any], limit: Any, goes_on: Any, is_short: bool) -> Results | None:
    """From one iteration, traced for any index and any carried values. None if that cannot stand for them all."""
    starts, region = [read(_any_index()), *[apply(views.CARRIED, (read(x),)) for x in carried]], Region()

    def iterate() -> tuple[list[Value], list[Value], Value, bool]:
        index, *given = map(wrap, starts)
        following, collected, again = body(index, *given)
        ends, rows = ([read(as_tensor(x)) for x in part] for part in ((index + 1, *following), collected))
        return ends, rows, _is_due(index + 1, limit, again), known(again) == [True]

    try:
        ends, rows, next_test, never_breaks = region.run(iterate)
    except NOT_GENERAL:
        return None
    is_general = (
        not (region.writes or any(node.primitive.assumes for node in region.nodes))
        and not is_sized_by(ends + rows, defined_symbols(region.nodes))
        and all(x.dtype == y.dtype and same_shape(x.shape, y.shape) for x, y in zip(starts, ends, strict=True))
    )
    is_counted = limit is not None and never_breaks and known(goes_on) == [True]
    if not is_general or (is_short and is_counted):
        return None
    length = symbolic.maximum(as_size(limit), 0) if is_counted and rows else None
    found = loop("Loop", region.nodes, _is_due(0, limit, goes_on), starts, next_test, ends, rows, length)
    return list(map(wrap, found[1 : len(starts)])), list(map(wrap, found[len(starts) :]))


def _is_due(index: Any, limit: Any, goes_on: Any) -> Value:
    going = cast(_scalar(goes_on), np.dtype(bool))
    return going if limit is None else read(as_tensor(wrap(going) & (wrap(_scalar(index)) < wrap(_scalar(limit)))))
