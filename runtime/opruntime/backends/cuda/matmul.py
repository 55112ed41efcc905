"""Matrix products by cuBLAS. Fused loops copy the operands that it cannot take, and finish the result."""

from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.axes import merged_layout
from opruntime.backends.base import KernelMod, Launch
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.expressions import c_type
from opruntime.backends.cuda.loops import add_loops
from opruntime.backends.cuda.stream import CudaStream, Operation
from opruntime.ir.kernel import Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Size, is_nonnegative, maximum, product


class _Placed(NamedTuple):
    """An operand as cuBLAS can address it."""

    ref: Ref
    by_rows: bool  # whether the elements of a row are neighbours, or those of a column
    leading: Size
    batch_stride: Size


class _Gemm(Operation):
    multiplies = True

    def __init__(self, operands: list[_Placed], accumulate: bool, tf32: bool) -> None:
        self._forms = [(operand.ref.dtype.name, operand.by_rows) for operand in operands]
        self._adds, self._tf32 = accumulate, tf32

    def enqueue(self, stream: CudaStream, words: list[int]) -> None:
        batch, m, n, k = words[:4]
        if not (batch and m and n and k):
            return
        # cuBLAS is column-major, so for a result that lies by rows it computes the transpose: b' @ a'.
        flipped = self._forms[2][1]
        a, b, c = (
            driver.Matrix(address, dtype_name, by_rows != flipped, leading, batch_stride)
            for (dtype_name, by_rows), address, leading, batch_stride in zip(
                self._forms, words[4::3], words[5::3], words[6::3], strict=True
            )
        )
        sizes, matrices = ((batch, n, m, k), (b, a, c)) if flipped else ((batch, m, n, k), (a, b, c))
        stream.gpu.blas.gemm(sizes, matrices, self._adds, stream.current, stream.timeline.blas_workspace, self._tf32)


def matmul(spec: KernelSpec) -> KernelMod:
    a, b, *addends = spec.inputs
    (c,), (relu, *precision) = spec.outputs, spec.attributes
    c_type(c.dtype)  # refuses complex
    mod = KernelMod(work=product(c.shape))
    operands = [_placed(ref) or _in_workspace(mod, ref) for ref in (a, b, c)]
    target = operands[2].ref
    accumulate = addends == [target]
    k = a.shape[-1]

    before = [
        _sum_into(placed.ref, [ref]) for placed, ref in zip(operands[:2], (a, b), strict=True) if placed.ref != ref
    ]
    if not accumulate:
        # cuBLAS is not asked for an empty sum. This loop has elements only when k is 0.
        once_if_empty = (maximum(1 - k, 0), *c.shape)
        before.append(_sum_into(target._replace(shape=once_if_empty, strides=(0, *target.strides)), []))
    add_loops(mod, before)

    words: list[Size | Ref] = [product(c.shape[:-2]), *c.shape[-2:], k]
    for operand in operands:
        words += (operand.ref, operand.leading, operand.batch_stride)
    mod.launches.append(Launch(_Gemm(operands, accumulate, bool(precision)), words))

    terms = [target] if accumulate else [target, *addends]
    if relu or terms != [c]:
        add_loops(mod, [_sum_into(c, terms, relu)], spec.after_check)
    return mod


def _placed(ref: Ref) -> _Placed | None:
    """None unless the strides suit cuBLAS on every run."""
    batch_axes = merged_layout(ref.shape[:-2], ref.strides[:-2])
    batch_stride = batch_axes[0][1] if batch_axes else 0
    if len(batch_axes) > 1 or not is_nonnegative(batch_stride):
        return None
    for by_rows, (outer, inner) in ((True, (-2, -1)), (False, (-1, -2))):
        length = ref.shape[inner]
        leading = length if ref.shape[outer] == 1 else ref.strides[outer]
        if (length == 1 or ref.strides[inner] == 1) and is_nonnegative(leading - length):
            return _Placed(ref, by_rows, leading, batch_stride)
    return None


def _in_workspace(mod: KernelMod, like: Ref) -> _Placed:
    strides = row_major(like.shape).strides
    ref = mod.workspace(like.dtype, product(like.shape))._replace(shape=like.shape, strides=strides)
    return _Placed(ref, True, like.shape[-1], product(like.shape[-2:]))


def _sum_into(target: Ref, terms: list[Ref], relu: bool = False) -> Loop:
    wide = target.dtype if target.dtype.itemsize >= 4 else np.dtype(np.float32)
    steps = [Instruction("literal", wide, (), wide.type(0), Level.SCALAR)]

    def append(op: str, dtype: np.dtype[Any], arguments: tuple[int, ...], detail: Any = None) -> int:
        steps.append(Instruction(op, dtype, arguments, detail, Level.ELEMENT))
        return len(steps) - 1

    zero = total = 0
    for term in terms:
        value = append("cast", wide, (append("load", term.dtype, (), term),))
        total = value if total == zero else append("add", wide, (total, value))
    if relu:
        total = append("maximum", wide, (total, zero))
    append("store", target.dtype, (append("cast", target.dtype, (total,)),), target)
    return Loop(target.shape, 0, tuple(steps))
