"""The loop behind Loop, Scan and the recurrent layers: unrolled, or one graph for every iteration."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.control_flow.loops import CARRIED
from opruntime.control_flow.regions import Region
from opruntime.control_flow.subgraph import Runner, Subgraph, host_node
from opruntime.errors import TraceError
from opruntime.ir import symbolic
from opruntime.ir.graph import Value
from opruntime.ir.symbolic import Symbol, expressions_in, symbols_of
from opruntime.onnx.limits import check_count
from opruntime.onnx.sizes import known, number
from opruntime.primitives import views
from opruntime.primitives.dispatch import apply, is_tracing, same_shape, state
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


def repeat(body: Body, carried: Sequence[Any], limit: Any, goes_on: Any = True) -> tuple[list[Any], list[Any]]:
    """The carried tensors after the last iteration, and the collected ones, stacked. `limit` may be None."""
    is_short = type(limit) is int and limit <= _MOST_UNROLLED
    if is_tracing() and not state.tapes and all(map(is_tensor, carried)) and not (is_short and goes_on is True):
        loop = _Replayed(body, carried)
        if loop.is_general and not (is_short and loop.never_breaks and known(goes_on) == [True]):
            return loop.record(limit, goes_on)
    return _unrolled(body, carried, limit, goes_on)


def _unrolled(body: Body, carried: Sequence[Any], limit: Any, goes_on: Any) -> tuple[list[Any], list[Any]]:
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
    return wrap(apply(CARRIED, (views.size_value(0),)))


def _no_rows(row: Value) -> Value:
    return views.full((0, *row.shape), 0, row.dtype)


def _scalar(item: Any) -> Value:
    return views.reshape(read(as_tensor(item)), ())


class _Replayed:
    """One iteration, traced for any index and any carried values."""

    def __init__(self, body: Body, carried: Sequence[Any]) -> None:
        self._starts = [read(_any_index()), *[apply(CARRIED, (read(x),)) for x in carried]]
        region = Region()
        try:
            outputs = region.run(lambda: self._iterate(body))
        except NOT_GENERAL:
            self.is_general = False
            return
        self._graph = Subgraph(region.nodes, outputs, given=self._starts)
        sizes = symbols_of(expressions_in(tuple([value.shape for value in outputs])))
        assumes = any(getattr(node.primitive, "assumes", False) for node in region.nodes)
        ends = zip(self._starts, outputs[1:], strict=False)
        self.is_general = (
            not (assumes or region.writes)
            and sizes.isdisjoint(self._graph.defined)
            and all(start.dtype == end.dtype and same_shape(start.shape, end.shape) for start, end in ends)
        )

    def _iterate(self, body: Body) -> list[Value]:
        index, *carried = map(wrap, self._starts)
        iteration = body(index, *carried)
        self.never_breaks = known(iteration.goes_on) == [True]
        return [
            _scalar(iteration.goes_on),
            *[read(as_tensor(x)) for x in (index + 1, *iteration.carried, *iteration.collected)],
        ]

    def record(self, limit: Any, goes_on: Any) -> tuple[list[Any], list[Any]]:
        width, input_count, xp = len(self._starts), len(self._graph.inputs), state.context.device.xp
        rows = self._graph.outputs[1 + width :]
        is_counted = limit is not None and self.never_breaks and known(goes_on) == [True]
        found = [] if is_counted or not rows else [Symbol("iterations", None, late=True)]
        count = found[0] if found else symbolic.maximum(as_size(limit), 0) if is_counted else 0

        def control(runners: list[Runner], arrays: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
            going, most, *rest = arrays
            current, fixed = rest[:width], rest[width:input_count]
            columns = [[empty] for empty in rest[input_count:]]
            iterations, most = 0, int(most)
            while iterations < most and (is_counted or going):
                going, *results = runners[0](current + fixed, numbers)
                current, iterations = results[:width], iterations + 1
                for column, row in zip(columns, results[width:], strict=True):
                    column.append(row.reshape(1, *row.shape))
            return [*current[1:], *map(xp.concatenate, columns), *[iterations] * len(found)]

        most = np.iinfo(np.int64).max if limit is None else limit
        operands = [_scalar(goes_on), _scalar(most), *self._graph.inputs, *map(_no_rows, rows)]
        types = [*self._starts[1:], *[Value((count, *row.shape), row.dtype) for row in rows]]
        meaning = ("onnx_loop", self._graph, width)
        values = host_node("an ONNX loop", [self._graph], operands, types, control, meaning=meaning, defines=found)
        results = list(map(wrap, values))
        return results[: width - 1], results[width - 1 :]
