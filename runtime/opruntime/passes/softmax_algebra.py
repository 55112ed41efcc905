"""Says what each value in and after a softmax is, however the formulas for it and its gradient were arranged.

From the exponential on, a value is a polynomial in the weights P, the total T that they were divided by, their
cotangent G, and D, which is the sum of P G along a row. The sum of P along a row is 1. The scores' cotangent, here
called the slopes, is P G - P D.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import Shape
from opruntime.primitives import elementwise as ew
from opruntime.primitives.reductions import REDUCTIONS


class _Term(NamedTuple):
    """The power of each symbol."""

    p: int = 0
    t: int = 0
    g: int = 0
    d: int = 0


Polynomial = frozenset[tuple[_Term, int]]  # with the terms' coefficients
Role = str | Polynomial
_MOST_TERMS = 4


def _sum(terms: Iterable[tuple[_Term, int]]) -> Polynomial:
    coefficients: Counter[_Term] = Counter()
    for term, coefficient in terms:
        coefficients[term] += coefficient
    return frozenset(item for item in coefficients.items() if item[1])


def _symbols(**powers: int) -> Polynomial:
    return _sum([(_Term(**powers), 1)])


SCORES, _MAXIMUM, _SHIFTED = "scores", "maximum", "scores - maximum"
WEIGHTS, COTANGENT, _TOTAL, _ONE = _symbols(p=1), _symbols(g=1), _symbols(t=1), _symbols()
SLOPES = _sum([(_Term(p=1, g=1), 1), (_Term(p=1, d=1), -1)])


def is_literal(value: Value, number: Any) -> bool:
    return (
        isinstance(value.array, np.generic) and isinstance(number, int | float | np.generic) and value.array == number
    )


def is_per_query(role: Role) -> bool:
    if isinstance(role, str):
        return role == _MAXIMUM
    return all(term.p == term.g == 0 for term, _ in role)


def role_of(node: Node, roles: Sequence[Role | None], shape: Shape) -> Role | None:
    """That of the node's output, given its operands' and the scores' shape. None is anything else."""
    primitive, x = node.primitive, roles[0]
    if primitive in (REDUCTIONS["maximum"], REDUCTIONS["add"]):
        if node.attributes[0] != (len(shape) - 1,) or node.operands[0].shape != shape:
            return None
        if primitive is REDUCTIONS["maximum"]:
            return _MAXIMUM if x == SCORES else None
        return _row_sum(x) if isinstance(x, frozenset) else None
    if primitive is ew.finite_peak:
        return x if x == _MAXIMUM else None
    if primitive is ew.nonzero_total:
        return x if x == _TOTAL else None
    if primitive is ew.subtract and list(roles) == [SCORES, _MAXIMUM]:
        return _SHIFTED
    if primitive is ew.exp:
        return _symbols(p=1, t=1) if x == _SHIFTED else None
    operands = [_ONE if is_literal(value, 1) else role for value, role in zip(node.operands, roles, strict=True)]
    polynomials = [role for role in operands if isinstance(role, frozenset)]
    result = _combined(node, *polynomials) if len(polynomials) == len(operands) <= 2 else None
    return result if result and len(result) <= _MOST_TERMS else None


def _row_sum(x: Polynomial) -> Polynomial | None:
    if any(term.p != 1 or term.g > 1 for term, _ in x):
        return None
    return _sum((_Term(t=term.t, d=term.d + term.g), coefficient) for term, coefficient in x)


def _combined(node: Node, x: Polynomial, y: Polynomial = _ONE) -> Polynomial | None:
    primitive = node.primitive
    if primitive is ew.negative:
        return _sum((term, -coefficient) for term, coefficient in x)
    if primitive is ew.add or primitive is ew.subtract:
        sign = 1 if primitive is ew.add else -1
        return _sum([*x, *[(term, sign * coefficient) for term, coefficient in y]])
    if primitive is ew.divide and y == _TOTAL:
        y = _symbols(t=-1)
    elif primitive is not ew.multiply:
        return None
    return _sum((_Term(*map(sum, zip(a, b, strict=True))), m * n) for a, m in x for b, n in y)
