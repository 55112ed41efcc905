"""Totals and positions that ignore NaN. Its means, extremes and quantiles are with their plain kin."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ops.elementwise.ufuncs import call
from opruntime.ops.operands import refuse
from opruntime.ops.registry import implements
from opruntime.ops.shape_arguments import memory_order
from opruntime.ops.statistics.reductions import position_of_extreme, product_of, running_total, sum_of
from opruntime.primitives import elementwise as ew
from opruntime.tracing.tensor import Tensor, as_tensor, read, wrap


def _filled(a: Any, number: float) -> Tensor:
    x = as_tensor(a)
    if x._dtype.kind not in "fc":
        return x
    return wrap(ew.where(ew.isnan(read(x)), number, read(x)), order=memory_order("K", x.ndim, x._layout))


def _total(number: float, total: Callable[..., Tensor], *leading: Any) -> Callable[..., Tensor]:
    return lambda a, *arguments, **keywords: total(*leading, _filled(a, number), *arguments, **keywords)


def _position(combine: str, worst: float) -> Callable[..., Tensor]:
    def rule(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Tensor:
        refuse(read(call(np.isnan, a).all(axis)), "All-NaN slice encountered")
        return position_of_extreme(combine, _filled(a, worst), axis, out, keepdims=keepdims)

    return rule


implements(np.nansum)(_total(0, sum_of))
implements(np.nanprod)(_total(1, product_of))
implements(np.nancumsum)(_total(0, running_total, np.add))
implements(np.nancumprod)(_total(1, running_total, np.multiply))
implements(np.nanargmax)(_position("maximum", -math.inf))
implements(np.nanargmin)(_position("minimum", math.inf))
