"""Writers of the reductions and scans."""

import math

import numpy as np

from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import Size
from opruntime.onnx.exporting.formulas import FORMULAS, isnan
from opruntime.onnx.exporting.terms import BOOL, INT32, INT64, Term, carrier
from opruntime.onnx.exporting.translation import Translator, joined, writes
from opruntime.onnx.exporting.views import padded
from opruntime.primitives.elementwise import CAST
from opruntime.primitives.reductions import ORDERED_PRODUCT, SCAN, Reduce

_KINDS = {"add": "ReduceSum", "multiply": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}
_TOP_BIT = 2**63


def in_order(x: Term, kind: str) -> Term:
    """`x` in the dtype that the op `kind` takes, with the order of its elements kept."""
    return (x + _TOP_BIT).cast(INT64) if x.dtype == np.uint64 else x.cast(carrier(kind, x.dtype))


def any_along(mask: Term, axes: list[int]) -> Term:
    return mask.cast(INT32).op("ReduceMax", axes) > 0


@writes(Reduce)
def _reduce(out: Translator, node: Node, x: Term) -> Term:
    assert isinstance(node.primitive, Reduce)
    combine, (source,), axes = node.primitive.combine, node.operands, list(node.attributes[0])
    kind = _KINDS[combine]
    if x.dtype == BOOL:
        return any_along(x, axes) if combine in ("add", "maximum") else ~any_along(~x, axes)
    if combine in ("maximum", "minimum"):
        result = in_order(x, kind).op(kind, axes).cast(x.dtype)
        if x.dtype.kind == "f":  # runtimes drop NaN
            return any_along(isnan(x), axes).choose(math.nan, result)
        return result + _TOP_BIT if x.dtype == np.uint64 else result
    if x.dtype.kind == "f":
        return x.op(kind, axes)
    if combine == "add" and _is_small(out, source):
        return x.cast(INT64).op(kind, axes).cast(x.dtype)
    for axis in axes:  # ONNX Runtime reduces integers in float64, but scans them exactly
        margins: list[Size] = [int(place == axis) for place in range(2 * source.ndim)]
        running = _scanned(
            out, padded(out, x, margins, x.like(combine == "multiply")), combine, axis, source.shape[axis] + 1
        )
        x = running.op("Gather", [-1], axis=axis)
    return x


@writes(ORDERED_PRODUCT)
def _ordered_product(out: Translator, node: Node, x: Term) -> Term:
    return x.op("ReduceProd", [1])


def _is_small(out: Translator, integers: Value) -> bool:
    widening = out.made_by(integers, CAST)
    return min(integers.dtype.itemsize, widening.operands[0].dtype.itemsize if widening else 8) <= 2


@writes(SCAN)
def _scan(out: Translator, node: Node, x: Term) -> Term:
    return _scanned(out, x, node.attributes[0], -1, node.operands[0].shape[-1])


def _scanned(out: Translator, x: Term, combine: str, axis: int, length: Size) -> Term:
    if combine == "add":
        return x.cast(carrier("CumSum", x.dtype)).op("CumSum", axis).cast(x.dtype)

    def double_the_span(span: Term, partial: Term) -> list[Term]:
        def part(start: Term | list[int], end: Term) -> Term:
            return partial.op("Slice", start, end, [axis])

        longer = FORMULAS[combine](part([0], -span), part(span, out.size(length)))
        return [(span * 2 < out.size(length)).op("Squeeze"), span * 2, joined([part([0], span), longer], axis)]

    return out.repeat(out.scalar(length) > 1, [out.integers([1]), x], double_the_span)[1]
