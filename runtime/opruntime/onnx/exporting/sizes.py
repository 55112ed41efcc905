"""Arithmetic on symbolic sizes, as ops on tensors of one element."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from opruntime.ir.symbolic import Call, Expr, Polynomial, from_end, parts
from opruntime.onnx.exporting.formulas import FORMULAS, log
from opruntime.onnx.exporting.terms import FLOAT64, INT64, Term
from opruntime.onnx.sizes import OnScalars

_UFUNC_NAMES: dict[Callable[..., Any], str] = {
    operator.add: "add", operator.sub: "subtract", operator.mul: "multiply", operator.truediv: "divide",
    operator.floordiv: "floor_divide", operator.mod: "remainder", operator.pow: "power", operator.neg: "negative",
    operator.eq: "equal", operator.ne: "not_equal", operator.lt: "less", operator.le: "less_equal",
    operator.gt: "greater", operator.ge: "greater_equal", max: "maximum", min: "minimum", abs: "absolute",
    math.floor: "floor", math.ceil: "ceil", math.trunc: "trunc", math.sqrt: "sqrt", math.exp: "exp",
    math.log2: "log2", math.log10: "log10", math.pow: "power",
}  # fmt: skip
_FUNCTIONS: dict[Callable[..., Any], Callable[..., Term]] = {
    **{function: FORMULAS[name] for function, name in _UFUNC_NAMES.items()},
    math.log: lambda x, *base: log(x) / log(*base) if base else log(x),
    from_end: lambda position, size: (position < 0).choose(position + size, position),
}


def _formula(function: Any) -> Callable[..., Term] | None:
    if not isinstance(function, OnScalars):
        return _FUNCTIONS.get(function)
    formula = (lambda x: x) if function.function is np.asarray else FORMULAS.get(function.__name__)
    if formula is None or any(dtype.kind not in "biuf" for dtype in (*function.dtypes, function.dtype)):
        return None
    return lambda *operands: formula(*map(Term.cast, operands, function.dtypes)).cast(function.dtype)


def beyond_onnx(expression: Expr) -> bool:
    """Whether it calls a function that has no formula."""
    is_unknown = isinstance(expression, Call) and _formula(expression.function) is None
    return is_unknown or any(map(beyond_onnx, parts(expression)))


def computed(expression: Expr, term_of: Callable[[Any], Term]) -> Term:
    """An expression, from the terms of its parts."""
    if isinstance(expression, Polynomial):
        products = [
            reduce(operator.mul, [term_of(x).cast(INT64) for x in (*atoms, *[factor] * (factor != 1 or not atoms))])
            for atoms, factor in expression.terms.items()
        ]
        return reduce(operator.add, products)
    if not isinstance(expression, Call) or (formula := _formula(expression.function)) is None:
        raise NotImplementedError(f"ONNX cannot compute the size {expression}")
    operands = list(map(term_of, expression.arguments))
    is_real = expression.kind is float or any(operand.dtype == FLOAT64 for operand in operands)
    result = formula(*[operand.cast(FLOAT64 if is_real else INT64) for operand in operands])
    return result.cast(np.dtype(expression.kind))
