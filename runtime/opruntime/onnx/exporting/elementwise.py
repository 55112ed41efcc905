"""Writers of the elementwise primitives and the matrix product."""

import numpy as np

from opruntime.ir.graph import Node
from opruntime.onnx.exporting.formulas import FORMULAS
from opruntime.onnx.exporting.terms import Term
from opruntime.onnx.exporting.translation import Translator, writes
from opruntime.primitives import elementwise as ew
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.reductions import REDUCTIONS


@writes(ew.Elementwise)
def _elementwise(out: Translator, node: Node, *operands: Term) -> Term:
    assert isinstance(node.primitive, ew.Elementwise)
    op, dtypes = node.primitive.op, {x.dtype for x in operands}
    if op == "random_bits":
        raise NotImplementedError("it draws random numbers; turn dropout off, or pass the numbers in")
    if op not in FORMULAS:
        raise NotImplementedError(f"{node.primitive.name} has no ONNX op")
    if op == "maximum" and operands[0].dtype.kind == "f":
        for x, other in (operands, operands[::-1]):
            if other.array is not None and other.array.ndim == 0 and other.array == 0:
                return x.apply("Relu")
    if op == "divide" and (softmax := _as_softmax(out, node)):
        return softmax
    if dtypes == {np.dtype(np.int64), np.dtype(np.uint64)}:
        return _mixed_comparison(op, *operands)
    return FORMULAS[op](*operands)


def _as_softmax(out: Translator, quotient: Node) -> Term | None:
    """For `e / e.sum(axis)`, where `e = exp(x - x.max(axis))`."""
    top, bottom = quotient.operands
    total, power = out.made_by(bottom, REDUCTIONS["add"]), out.made_by(top, ew.exp)
    shift = power and out.made_by(power.operands[0], ew.subtract)
    peak = shift and out.made_by(shift.operands[1], REDUCTIONS["maximum"])
    if not (total and shift and peak and total.operands == (top,) and peak.operands == shift.operands[:1]):
        return None
    (axes,) = total.attributes
    return out.term(*peak.operands).op("Softmax", axis=axes[0]) if peak.attributes == (axes[:1],) == (axes,) else None


def _mixed_comparison(op: str, x: Term, y: Term) -> Term:
    """NumPy compares int64 with uint64 exactly."""
    signed, unsigned = (x, y) if x.dtype.kind == "i" else (y, x)
    if_negative = getattr(np, op)(*((-1, 0) if signed is x else (0, -1)))
    return (signed < 0).choose(if_negative, FORMULAS[op](x.cast(unsigned.dtype), y.cast(unsigned.dtype)))


@writes(ew.CAST)
def _cast(out: Translator, node: Node, x: Term) -> Term:
    return x.cast(node.outputs[0].dtype)


@writes(MATMUL)
def _matmul(out: Translator, node: Node, a: Term, b: Term) -> Term:
    dtype = node.outputs[0].dtype
    return a.cast(dtype).op("MatMul", b.cast(dtype))
