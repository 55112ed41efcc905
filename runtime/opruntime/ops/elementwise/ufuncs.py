"""Calling an elementwise ufunc: NumPy picks the loop, and we cast to it and record the primitive."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import inverse_permutation
from opruntime.ops.elementwise.composites import COMPARISONS, Formula, formula_for
from opruntime.ops.operands import (
    BOOL,
    FLOAT32,
    WEAK,
    DType,
    Operand,
    as_mask,
    as_operand,
    as_target,
    chosen_order,
    kind_of,
    result_order,
    value_as,
)
from opruntime.ops.registry import NoNativeRule
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import state
from opruntime.primitives.views import broadcast_to, transpose
from opruntime.tracing.scalars import Symbolic
from opruntime.tracing.tensor import Tensor, as_tensor, check_dtype, read, wrap, write


class Plan(NamedTuple):
    formula: Formula
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]


@lru_cache(maxsize=2048, typed=True)
def plan_for(ufunc: np.ufunc, *kinds: Any, signature: Any = None, casting: Any = "same_kind") -> Plan:
    """`kinds` are those of the operands, then the dtypes of any `out` arrays, with None for a missing one."""
    given = [BOOL if kind is bool else kind for kind in kinds]
    if all(type(kind) is type for kind in given[: ufunc.nin]) and signature is None:
        given[: ufunc.nin] = [np.result_type(kind) for kind in given[: ufunc.nin]]
    elif ufunc in COMPARISONS and any(kind is int for kind in given):
        given[:2] = _compared_with_int(*given[:2])
    options: dict[str, Any] = {} if signature is None else {"signature": signature}
    loop = ufunc.resolve_dtypes((*given, *[None] * (ufunc.nargs - len(given))), casting=casting, **options)
    for dtype in loop:
        check_dtype(dtype)
    inputs, outputs = loop[: ufunc.nin], loop[ufunc.nin :]
    formula = formula_for(ufunc, inputs)
    if formula is None:
        raise NoNativeRule
    if any(dtype.kind == "V" for dtype in inputs):  # bfloat16
        formula = _through_float32(formula, outputs)
    return Plan(formula, inputs, outputs)


def _compared_with_int(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy compares integers with a Python int as objects. We use their dtype, which `_operands` sees that it fits."""
    other = b if a is int else a
    return (other, other) if type(other) is not type and other.kind in "iu" else (a, b)


def _through_float32(formula: Formula, outputs: tuple[DType, ...]) -> Formula:
    def widened(*values: Value) -> Any:
        result = formula(*[ew.cast(x, FLOAT32) if x.dtype.name == "bfloat16" else x for x in values])
        return tuple(map(ew.cast, result, outputs)) if type(result) is tuple else ew.cast(result, outputs[0])

    return widened


def _operands(ufunc: np.ufunc, inputs: Sequence[Any]) -> list[Operand]:
    operands = [item if type(item) is Tensor else as_operand(item) for item in inputs]
    if ufunc in COMPARISONS:
        a, b = operands
        return [_comparable(a, b), _comparable(b, a)]
    return operands


def _comparable(operand: Operand, other: Operand) -> Operand:
    """A Python int compares by value, so one that may not fit the other's dtype gets a dtype of its own."""
    if kind_of(operand) is not int or type(other) in WEAK or other._dtype.kind not in "iu":
        return operand
    if type(operand) is Symbolic:
        return as_tensor(operand)
    limits = _limits(other._dtype)
    return operand if operand in limits else math.inf if operand > 0 else -math.inf


@lru_cache
def _limits(dtype: DType) -> range:
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)


def call(ufunc: np.ufunc, *inputs: Any) -> Any:
    """`ufunc(*inputs)`, with no keywords: the path of every operator."""
    operands = _operands(ufunc, inputs)
    formula, dtypes, _ = plan_for(ufunc, *map(kind_of, operands))
    values = list(map(value_as, operands, dtypes))
    if ufunc.nout > 1:
        return _call_pair(formula, values, operands)
    result = formula(*values)
    return wrap(result, scalar=True, order=result_order(result.shape, operands))


def _call_pair(formula: Formula, values: list[Value], operands: list[Operand]) -> tuple[Tensor, ...]:
    """Its kernel takes row-major operands, so they are turned to lie as they do in memory."""
    aligned = ew.aligned("ufunc", values)
    ((shape, _),) = ew.where.infer(aligned)
    order = result_order(shape, operands) or range(len(shape))
    results = formula(*[transpose(broadcast_to(x, shape), order) if x.shape else x for x in aligned])
    return tuple([wrap(transpose(x, inverse_permutation(order)), scalar=True, order=order) for x in results])


def call_in_place(ufunc: np.ufunc, target: Tensor, other: Any) -> Tensor:
    """`ufunc(target, other, out=target)`."""
    other = as_operand(other)
    formula, (left, right), _ = plan_for(ufunc, target._dtype, kind_of(other), target._dtype)
    write(target, formula(value_as(target, left), value_as(other, right)))
    return target


def call_with_keywords(
    ufunc: np.ufunc,
    *inputs: Any,
    out: tuple[Any, ...] | None = None,
    where: Any = True,
    dtype: Any = None,
    signature: Any = None,
    casting: str = "same_kind",
    order: Any = "K",
    subok: bool = True,
) -> Any:
    operands = _operands(ufunc, inputs)
    targets = [None if item is None else as_target(item) for item in out or (None,) * ufunc.nout]
    if dtype is not None:
        signature = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    kinds = [None if item is None else kind_of(item) for item in (*operands, *targets)]
    plan = plan_for(ufunc, *kinds, signature=signature, casting=casting)
    values = list(map(value_as, operands, plan.inputs))
    mask = None if where is True else as_mask(where)
    if mask is not None and (state.tapes or ufunc is np.power):
        # What is masked out must neither raise nor send a NaN back as its gradient.
        values = [x if isinstance(x.array, np.generic) else ew.where(mask, x, 1) for x in values]
    computed = plan.formula(*values)
    results = []
    for value, target in zip(computed if ufunc.nout > 1 else (computed,), targets, strict=True):
        if target is None:
            value = value if mask is None else ew.where(mask, value, 0)
            voters = operands if mask is None else [*operands, as_tensor(where)]
            results.append(wrap(value, scalar=True, order=chosen_order(order, value.shape, voters)))
        else:
            write(target, value if mask is None else ew.where(mask, ew.cast(value, target._dtype), read(target)))
            results.append(target)
    return tuple(results) if ufunc.nout > 1 else results[0]
