"""Writers of the primitives that check, use and find integer indices."""

import math

from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import Size, product
from opruntime.onnx.exporting.formulas import isnan
from opruntime.onnx.exporting.reductions import any_along, in_order
from opruntime.onnx.exporting.terms import INT32, INT64, Term, carrier
from opruntime.onnx.exporting.translation import Translator, joined, writes
from opruntime.onnx.exporting.views import broadcast, reshaped
from opruntime.primitives.elementwise import CHECK_INDEX
from opruntime.primitives.host import HostPartition
from opruntime.primitives.indexing import ARGSORT, ASSUME_INDEX, GATHER, SCATTER, SEARCHSORTED
from opruntime.primitives.views import SIZE

_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@writes(CHECK_INDEX, ASSUME_INDEX)
def _check_index(out: Translator, node: Node, index: Term, size: Term) -> Term:
    outside = ((index < -size) | (index >= size)).op("Reshape", [-1])
    problem = node.attributes[1].replace("{index}", "?").replace("{size}", str(_size_in(out, node.operands[1])))
    out.check(node.outputs[0], any_along(outside, [0]), problem)
    return (index < 0).choose(index + size, index)


def _size_in(out: Translator, value: Value) -> Size | str:
    node = out.made_by(value, SIZE)
    return node.attributes[-1] if node else "?" if value.array is None else int(value.array)


def _unchecked(out: Translator, index: Value, size: Size) -> Term:
    """Gather counts from the end and checks its indices itself."""
    check = out.made_by(index, CHECK_INDEX)
    if check is None or _size_in(out, check.operands[1]) != size:
        return out.term(index)
    out.checks.pop(index, None)
    return out.term(check.operands[0])


@writes(GATHER)
def _gather(out: Translator, node: Node, x: Term, *indices: Term) -> Term:
    source, *values = node.operands
    if len(indices) == 1:
        return x.op("Gather", _unchecked(out, values[0], source.shape[0]))
    return x.op("GatherND", joined([index.op("Unsqueeze", [-1]) for index in indices], -1))


@writes(SCATTER)
def _scatter(out: Translator, node: Node, x: Term, values: Term, *indices: Term) -> Term:
    """As ScatterElements on rows: ONNX Runtime's ScatterND runs repeated indices on several threads."""
    (combine,), shape, picked = node.attributes, node.operands[0].shape, node.operands[2].shape
    rows = indices[0]
    for index, size in zip(indices[1:], shape[1:], strict=False):
        rows = rows * out.scalar(size) + index
    count, rest = product(picked), shape[len(indices) :]
    table_shape = (product(shape[: len(indices)]), *rest)
    rows = reshaped(out, rows, picked, (count,))
    table, values = reshaped(out, x, shape, table_shape), reshaped(out, values, picked + rest, (count, *rest))
    column = (count, *[1] * len(rest))
    places = broadcast(out, reshaped(out, rows, (count,), column), column, (count, *rest)) if rest else rows
    if combine is not None:
        return reshaped(out, _combined(table, places, values, _REDUCTIONS[combine]), table_shape, shape)
    if count != 1:  # ONNX does not say which of two writes to a row wins, so give both the last one's values
        zeros = broadcast(out, out.integers(0), (), table_shape[:1])
        last = zeros.op("ScatterElements", rows, out.count_to(count), reduction="max")
        values = values.op("Gather", last.op("Gather", rows))
    return reshaped(out, table.op("ScatterElements", places, values), table_shape, shape)


def _combined(table: Term, places: Term, values: Term, reduction: str) -> Term:
    def scattered(into: Term, updates: Term, how: str) -> Term:
        dtype = carrier("ScatterElements", into.dtype)
        return into.cast(dtype).op("ScatterElements", places, updates.cast(dtype), reduction=how).cast(into.dtype)

    result = scattered(table, values, reduction)
    if table.dtype.kind == "f" and reduction in ("max", "min"):
        return scattered(isnan(table), isnan(values), "max").choose(math.nan, result)
    return result


@writes(ARGSORT)
def _argsort(out: Translator, node: Node, x: Term) -> Term:
    def order_of(keys: Term) -> Term:
        inputs = [keys, out.size(node.operands[0].shape[-1])]
        return out.add_many("TopK", inputs, [keys.dtype, INT64], largest=0)[1]

    if x.dtype.kind != "f":
        return order_of(in_order(x, "TopK"))
    missing = isnan(x)
    order = order_of(missing.choose(math.inf, x))
    return order.op("GatherElements", order_of(missing.cast(INT32).op("GatherElements", order, axis=-1)), axis=-1)


@writes(HostPartition)
def _partition(out: Translator, node: Node, x: Term) -> Term:
    order = _argsort(out, node, x)
    return order if node.primitive.name == "argpartition" else x.op("GatherElements", order, axis=-1)


@writes(SEARCHSORTED)
def _searchsorted(out: Translator, node: Node, ordered: Term, x: Term) -> Term:
    (right,), (length,) = node.attributes, node.operands[0].shape

    def precedes(a: Term, b: Term) -> Term:
        return (a < b) | (isnan(b) & ~isnan(a)) if x.dtype.kind == "f" else a < b

    def halve(left: Term, start: Term) -> list[Term]:
        """The answer lies among `left` places from `start`."""
        half = left / 2
        probe = ordered.op("Gather", start + (half - 1))
        is_beyond = ~precedes(x, probe) if right else precedes(probe, x)
        return [left - half > 1, left - half, is_beyond.choose(start + half, start)]

    zeros = broadcast(out, out.integers(0), (), node.outputs[0].shape)
    return out.repeat(out.scalar(length) > 0, [out.scalar(length + 1), zeros], halve)[1]
