"""The matrix product."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ir.symbolic import Size, hint
from opruntime.primitives.dispatch import apply, holds, same_shape, shape_error, shown
from opruntime.primitives.elementwise import add, cast, multiply
from opruntime.primitives.views import BASIS, IDENTITY, RESHAPE, TRANSPOSE, mapped, reshape, transpose

TF32 = "tf32"
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_FEW_COLUMNS = 16  # narrower products waste a vector's lanes, which costs more than to transpose and join them


class _Matmul(Primitive):
    """With the attribute TF32, the device may round float32 operands to that format."""

    name = "matmul"
    strided_operands = (0, 1)

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        a, b = operands
        return [((*a.shape[:-1], b.shape[-1]), _product_dtype(a))]

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return (1 - position,)

    def gradient(self, cotangent: Value, position: int, node: Node) -> Value:
        a, b = node.operands
        cotangent = cast(cotangent, a.dtype)
        factors = (turned(a), cotangent) if position else (cotangent, turned(b))
        return cast(matmul(*factors, *node.attributes), a.dtype)

    def tangent(self, tangents: Sequence[Value | None], node: Node) -> Sequence[Value]:
        (a, b), (of_a, of_b) = node.operands, tangents
        terms = of_a and matmul(of_a, b, *node.attributes), of_b and matmul(a, of_b, *node.attributes)
        return [reduce(add, filter(None, terms))]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> Sequence[Value]:
        (a, b), (out,) = operands, node.outputs
        if b.ndim == out.ndim:
            return [_each_times(a, b, *node.attributes)]
        if a.ndim == out.ndim and hint(b.shape[-1]) < _FEW_COLUMNS:
            return [turned(_each_times(turned(b), turned(a), *node.attributes))]
        a = mapped(a, node.operands[0], size)
        if a.shape[-1] == 1:  # an outer product, as in the gradient for one example, fuses with what uses it
            return [multiply(cast(a, out.dtype), cast(b, out.dtype))]
        return [matmul(a, b, *node.attributes)]


def _each_times(a: Value, b: Value, *precision: str) -> Value:
    """`a` has a leading axis that `b` lacks. It joins the rows, which makes one large product of many small ones."""
    (size, *stack, rows, inner), depth = a.shape, a.ndim - 3
    if not stack and rows == 1 and size == inner and _is_basis(a):
        return reshape(cast(b, _product_dtype(b)), (size, 1, b.shape[-1]))
    order = (*range(1, depth + 1), 0, depth + 1, depth + 2)
    result = matmul(reshape(transpose(a, order), (*stack, size * rows, inner)), b, *precision)
    return transpose(reshape(result, (*stack, size, rows, b.shape[-1])), inverse_permutation(order))


def _product_dtype(x: Value) -> np.dtype[Any]:
    return _FLOAT64 if x.dtype == _FLOAT64 else _FLOAT32


def _is_basis(x: Value) -> bool:
    """Whether it holds the elements of a `BASIS` in their order."""
    while (node := x.node) is not None and node.primitive is not BASIS:
        if node.primitive is TRANSPOSE:
            moved = [axis for axis in node.attributes[0] if node.operands[0].shape[axis] != 1]
            if moved != sorted(moved):
                return False
        elif node.primitive not in (RESHAPE, IDENTITY):
            return False
        x = node.operands[0]
    return node is not None


def turned(x: Value) -> Value:
    return apply(TRANSPOSE, (x,), (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


MATMUL = _Matmul()


def matmul(a: Value, b: Value, *precision: str) -> Value:
    """Of two stacks of matrices with the same leading axes and one real floating dtype.

    The product of float16 or bfloat16 matrices is float32.
    """
    if a.dtype != b.dtype or a.dtype.kind in "biuc":
        raise TypeError(f"matmul: needs two operands of one floating dtype, not {a.dtype} and {b.dtype}")
    if min(a.ndim, b.ndim) < 2 or not same_shape(a.shape[:-2], b.shape[:-2]):
        raise shape_error(f"matmul: {shown(a.shape)} and {shown(b.shape)} are not equal stacks of matrices")
    if not holds(a.shape[-1], operator.eq, b.shape[-2]):
        raise shape_error(f"matmul: inner sizes differ for {shown(a.shape)} and {shown(b.shape)}")
    return apply(MATMUL, (a, b), *precision)
