"""Scaled dot-product attention."""

import math
import operator
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.nn.activations import check_probability, dropped_out, is_zero
from opruntime.nn.arguments import Array, dtype_error, float_dtype, layer, stopped, working
from opruntime.ops.algebra.contraction import multiply_broadcast_stacks
from opruntime.ops.operands import size_as, value_of
from opruntime.primitives import elementwise as ew
from opruntime.primitives.dispatch import holds, shape_error, shown
from opruntime.primitives.matmul import turned
from opruntime.primitives.reductions import reduce
from opruntime.primitives.views import broadcast_to, iota, reshape, stretchable

_NAME = "scaled_dot_product_attention"


@layer
def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """`softmax(query @ key.mT * scale + mask) @ value`, for arrays shaped (..., length, features).

    A boolean mask is true where a query may look, and a float one is added. A query that may look nowhere gives zeros.
    With `enable_gqa`, the keys and values may have fewer heads (axis -3) than the queries.
    """
    check_probability(_NAME, "dropout_p", dropout_p)
    dtype = float_dtype(_NAME, query, key, value)
    q, k, v = (working(array, dtype) for array in (query, key, value))
    fits = min(q.ndim, k.ndim, v.ndim) >= (3 if enable_gqa else 2)
    if not (fits and holds(q.shape[-1], operator.eq, k.shape[-1]) and holds(k.shape[-2], operator.eq, v.shape[-2])):
        given = f"{shown(q.shape)}, {shown(k.shape)} and {shown(v.shape)}"
        raise shape_error(
            f"{_NAME}: query, key and value are shaped (..., L, E), (..., S, E), (..., S, V), not {given}"
        )
    if enable_gqa:
        k, v = _with_heads_of(q, k), _with_heads_of(q, v)
    scores = ew.multiply(multiply_broadcast_stacks(_NAME, q, turned(k)), _scale(q, scale))
    if is_causal:
        rows, columns = scores.shape[-2:]
        scores = ew.where(ew.causal(iota(columns), reshape(iota(rows), (rows, 1))), scores, -math.inf)
    if attn_mask is not None:
        scores = _masked(scores, value_of(attn_mask))
    weights = _softmax(scores, may_be_blind=attn_mask is not None)
    if not is_zero(dropout_p):
        weights = dropped_out(weights, dropout_p)
    return ew.cast(multiply_broadcast_stacks(_NAME, weights, v), dtype)


def _scale(query: Value, scale: Any) -> Value:
    features = query.shape[-1]
    if scale is not None:
        return working(scale, query.dtype)
    if isinstance(features, int):
        return working(max(features, 1) ** -0.5, query.dtype)
    return ew.divide(1, ew.sqrt(size_as(features, query.dtype)))


def _with_heads_of(query: Value, x: Value) -> Value:
    """Each head of `x` repeated for its run of the query's heads."""
    wanted, (*batch, heads, length, features) = query.shape[-3], x.shape
    if holds(heads, operator.eq, 0) or holds(wanted % heads, operator.ne, 0):
        raise shape_error(f"{_NAME}: the heads of {shown(x.shape)} must divide those of the query {shown(query.shape)}")
    single = reshape(x, (*batch, heads, 1, length, features))
    return reshape(
        broadcast_to(single, (*batch, heads, wanted // heads, length, features)), (*batch, wanted, *x.shape[-2:])
    )


def _masked(scores: Value, mask: Value) -> Value:
    if mask.dtype.kind in "iuc":
        raise dtype_error(_NAME, f"attn_mask must be boolean or floating-point, not {mask.dtype}")
    if stretchable(mask.shape, scores.shape) is None:
        raise shape_error(f"{_NAME}: attn_mask {shown(mask.shape)} does not broadcast to {shown(scores.shape)}")
    return ew.where(mask, scores, -math.inf) if mask.dtype.kind == "b" else ew.add(scores, ew.cast(mask, scores.dtype))


def _softmax(scores: Value, may_be_blind: bool) -> Value:
    last = [scores.ndim - 1]
    highest = reduce("maximum", stopped(scores), last)
    if may_be_blind:
        highest = ew.finite_peak(highest, float(np.finfo(scores.dtype).min))
    powers = ew.exp(ew.subtract(scores, highest))
    total = reduce("add", powers, last)
    return ew.divide(powers, ew.nonzero_total(total, 1) if may_be_blind else total)
