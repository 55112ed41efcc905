"""Spells small kernels out element by element."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from opruntime.backends.cpu.scalar.arithmetic import CHEAP, can_apply, can_cast, holds_dtype
from opruntime.backends.cpu.scalar.builder import Op
from opruntime.backends.cpu.scalar.memory import Index, Memory
from opruntime.ir.kernel import Instruction, KernelSpec, Level, Loop, Ref
from opruntime.ir.panels import PANELS
from opruntime.ir.symbolic import Shape

_STRUCTURAL = {"load", "literal", "size", "iota", "where", "check_index", "gather", "store"}
_FOLDS = ("reduce", "column_sum")

# In instructions. A kernel's vectors gain nothing on the first few elements.
_LAUNCH_COST, _CALL_COST = 160, 30
_FREE_ELEMENTS = 3


def _is_worth_spelling(shape: Shape, cost: int) -> bool:
    sizes: Any = shape
    if not all(type(size) is int and size for size in sizes):
        return False
    return bool((math.prod(sizes) - _FREE_ELEMENTS) * cost <= _LAUNCH_COST)


def can_spell(step: Instruction, steps: Sequence[Instruction]) -> bool:
    if not holds_dtype(step.dtype):
        return False
    if step.op == "cast":
        return can_cast(steps[step.arguments[0]].dtype, step.dtype)
    return step.op in _STRUCTURAL or step.op in _FOLDS or can_apply(step.op, step.dtype)


def cost_of(step: Instruction) -> int:
    return 1 if step.op in _STRUCTURAL or step.op in CHEAP or step.op in ("cast", *_FOLDS) else _CALL_COST


def is_spelled_out(part: KernelSpec | Loop) -> bool:
    if isinstance(part, Loop):
        steps = part.instructions
        cost = sum([cost_of(step) for step in steps if step.level is not Level.SCALAR])
        return _is_worth_spelling(part.shape, max(cost, 1)) and all(can_spell(step, steps) for step in steps)
    if part.op == "fused":
        return all(map(is_spelled_out, part.attributes))
    if part.op == "scatter":
        return holds_dtype(part.inputs[0].dtype) and _is_worth_spelling(part.inputs[0].shape, 10)
    if part.op == "matmul" and part.attributes == (False,):
        return _is_worth_spelling((*part.outputs[0].shape, part.inputs[0].shape[-1]), 4)
    return False


def accesses(spec: KernelSpec) -> Iterator[tuple[Ref, bool, bool]]:
    """Each array of a kernel that is spelled out, whether it is written, and whether at computed indices."""
    if spec.op != "fused":
        yield from [(ref, False, False) for ref in spec.inputs]
        yield spec.outputs[0], True, spec.op == "scatter"
        return
    for loop in spec.attributes:
        for op, _, _, detail, _ in loop.instructions:
            if op in ("load", "gather", "store", "column_sum"):
                yield detail, op in ("store", "column_sum"), op == "gather"


def indices_of(shape: Any) -> Iterator[Index]:
    return product(*map(range, shape))


def spell_out(code: Memory, spec: KernelSpec) -> None:
    if spec.op == "fused":
        for loop in spec.attributes:
            spell_out_loop(code, loop)
    else:
        (_scatter if spec.op == "scatter" else _matmul)(code, spec)


def _folded(code: Memory, ufunc: str, dtype: np.dtype[Any], terms: list[int]) -> int:
    total, *others = [code.constant(0, dtype), *terms] if ufunc == "add" else terms
    for term in others:
        total = code.apply(ufunc, dtype, total, term)
    return total


def spell_out_loop(code: Memory, loop: Loop) -> None:
    rank, indices = loop.row_rank, list(indices_of(loop.shape))
    owners = {  # the first index at which a value of each level is the same as at this one
        Level.SCALAR: [0] * len(indices),
        Level.ROW: [indices.index(index[:rank] + indices[0][rank:]) for index in indices],
        Level.ELEMENT: list(range(len(indices))),
    }
    columns: list[list[int]] = []  # each instruction's value at each index
    stores: list[tuple[Ref, Index, int]] = []  # loads yield what was there before the loop
    for step in loop.instructions:
        arguments, own = [columns[argument] for argument in step.arguments], owners[step.level]
        found: dict[int, int] = {}
        if step.op == "column_sum":
            width = owners[Level.ROW].count(0)
            totals = [_folded(code, "add", step.dtype, arguments[0][at::width]) for at in range(width)]
            stores += [(step.detail, index, total) for index, total in zip(indices, totals, strict=False)]
        for at in dict.fromkeys(own) if step.op != "column_sum" else ():
            if step.op == "store":
                stores.append((step.detail, indices[at], arguments[0][at]))
            elif step.op == "reduce":
                terms = [term for term, owner in zip(arguments[0], own, strict=True) if owner == at]
                found[at] = _folded(code, step.detail, step.dtype, terms)
            else:
                found[at] = value_of(code, step, indices[at], [column[at] for column in arguments])
        columns.append([found[at] for at in own] if found else [])
    for ref, index, value in stores:
        code.write(ref, index, value)


def value_of(code: Memory, step: Instruction, index: Index, arguments: list[int]) -> int:
    op, dtype, _, detail, _ = step
    match op:
        case "load":
            return code.read(detail, index)
        case "gather":
            return code.read(detail, index, [(arguments[0], 1)])
        case "literal":
            return code.constant(detail, dtype)
        case "size":
            return code.size(detail)
        case "iota":
            return code.size(
                detail.offset + sum([at * stride for at, stride in zip(index, detail.strides, strict=True)])
            )
        case "cast":
            return code.cast(arguments[0], dtype)
        case "where":
            return code.select(code.test_of(arguments[0]), arguments[1], arguments[2])
        case "check_index":
            return code.checked(arguments[0], arguments[1], detail or 0)  # an assumption has no fault code
    return code.apply(op, dtype, *arguments)


def _scatter(code: Memory, spec: KernelSpec) -> None:
    (values, *indices), (x,), (combine,) = spec.inputs, spec.outputs, spec.attributes
    rank = len(indices[0].shape)
    for index in indices_of(values.shape):
        picks = [(code.read(ref, index[:rank]), stride) for ref, stride in zip(indices, x.strides, strict=False)]
        value, place = code.read(values, index), (0,) * len(indices) + index[rank:]
        if combine is not None:
            value = code.apply(combine, x.dtype, code.read(x, place, picks), value)
        code.write(x, place, value, picks)


def operands_of(product: KernelSpec) -> list[Ref]:
    """Without any packed copy."""
    return [ref for ref in product.inputs if ref.buffer.format != PANELS]


def _matmul(code: Memory, spec: KernelSpec) -> None:
    (a, b, *addends), (c,) = operands_of(spec), spec.outputs
    results = {}
    for index in indices_of(c.shape):
        *batch, row, column = index
        pairs = [
            (code.read(a, (*batch, row, k)), code.read(b, (*batch, k, column))) for (k,) in indices_of(a.shape[-1:])
        ]
        terms = [code.pure(Op.MULTIPLY, c.dtype, *pair) for pair in pairs]
        results[index] = _folded(code, "add", c.dtype, terms + [code.read(addend, index) for addend in addends])
    for index, value in results.items():
        code.write(c, index, value)
