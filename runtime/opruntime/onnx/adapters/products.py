"""Matrix products."""

import numpy as np

from opruntime.onnx.adapters.common import Array
from opruntime.onnx.registry import register


@register("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


@register("Gemm")
def gemm(a: Array, b: Array, c: Array = None, *, alpha: float, beta: float, transA: int, transB: int) -> Array:
    result = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)


@register("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return np.einsum(equation.replace(" ", ""), *operands)


@register("Det")
def determinant(x: Array) -> Array:
    return np.linalg.det(x.astype(np.promote_types(x.dtype, np.float32))).astype(x.dtype)
