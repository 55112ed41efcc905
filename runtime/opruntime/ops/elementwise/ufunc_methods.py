"""The ufunc methods `outer`, `at` and `reduceat`. The module `reductions` has `reduce` and `accumulate`."""

from typing import Any

import numpy as np

from opruntime.ir.layout import inverse_permutation
from opruntime.ops.elementwise.ufuncs import call_with_keywords, plan_for
from opruntime.ops.miniatures import numpys_order
from opruntime.ops.operands import WEAK, as_operand, deliver, kind_of, leave_large_to_numpy, refuse, value_as, widened
from opruntime.ops.registry import NoNativeRule, ufunc_method
from opruntime.ops.selection.indexing import combine_at
from opruntime.ops.shape_arguments import one_axis
from opruntime.ops.statistics.reductions import combine_for, extreme_identity, total_dtype
from opruntime.primitives import elementwise as ew
from opruntime.primitives.indexing import gather, scatter
from opruntime.primitives.views import INDEX, RESHAPE, full, iota, transpose
from opruntime.tracing.scalars import wrapped
from opruntime.tracing.tensor import Tensor, as_tensor, read, view, wrap

_NEUTRAL = {"add": -0.0, "multiply": 1}  # adding +0.0 would change the sign of -0.0
_KEEPS_SCALARS_WEAK = np.lib.NumpyVersion(np.__version__) >= "2.6.0"  # before, `outer` and `at` made arrays of them


@ufunc_method("outer")
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    if _KEEPS_SCALARS_WEAK and (type(a) in WEAK or type(b) in WEAK):
        return call_with_keywords(ufunc, a, b, **options)
    x, y = as_tensor(a), as_tensor(b)
    return call_with_keywords(ufunc, view(x, RESHAPE, x._layout.shape + (1,) * y.ndim), y, **options)


@ufunc_method("at")
def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    if ufunc.nin != 2:
        raise NoNativeRule
    if b is None:
        raise ValueError("second operand needed for ufunc")
    target, operand = as_tensor(a), as_operand(b)
    wraps_around = ufunc in (np.add, np.subtract, np.multiply) or target._dtype == np.uint64
    if target._dtype.kind in "iu" and wraps_around and not _KEEPS_SCALARS_WEAK:
        operand = as_tensor(operand)  # here a Python int is an int64: it wraps around, or meets uint64 as a float
    (computed_in,) = plan_for(ufunc, target._dtype, kind_of(operand)).outputs
    both_wrap_around = {computed_in.kind, target._dtype.kind} <= {"i", "u"} and ufunc not in (np.maximum, np.minimum)
    if not (computed_in == target._dtype or target._dtype.kind == computed_in.kind == "f" or both_wrap_around):
        raise NoNativeRule  # NumPy casts back after each element, which casting the operand once would not match
    combine = combine_for(np.add if ufunc is np.subtract else ufunc, target._dtype)
    values = ew.cast(value_as(operand, computed_in), target._dtype)
    combine_at(target, indices, ew.negative(values) if ufunc is np.subtract else values, combine)


@ufunc_method("reduceat")
def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Tensor:
    x, starts = as_tensor(array), wrap(value_as(as_tensor(indices), INDEX))
    along, dtype = one_axis(axis, x.ndim), total_dtype(ufunc, x, dtype, out)
    combine = combine_for(ufunc, dtype)
    leave_large_to_numpy(read(x))
    if starts.ndim != 1:
        raise ValueError("reduceat: the indices must have one dimension")
    length = wrapped(x._layout.shape[along])
    refuse(
        read((starts < 0) | (starts >= length)), f"an index is out of bounds in {ufunc.__name__}.reduceat", IndexError
    )

    # Stretches may overlap, so list the places in each, with the number of its stretch beside them.
    counts: Any = np.maximum(np.diff(starts, append=length), 1)
    stretch: Any = np.repeat(wrap(iota(starts._layout.shape[0])), counts)
    places = (starts - (counts.cumsum() - counts))[stretch] + wrap(iota(stretch._layout.shape[0]))

    axis_first = (along, *range(along), *range(along + 1, x.ndim))
    rows = transpose(ew.cast(value_as(x, dtype), widened(dtype)), axis_first)
    start = _NEUTRAL[combine] if combine in _NEUTRAL else extreme_identity(combine, rows.dtype)
    blank = full((*starts._layout.shape, *rows.shape[1:]), start, rows.dtype)
    terms = gather(rows, [ew.check_index(read(places), rows.shape[0], "index {index} is out of bounds in reduceat")])
    totals = scatter(blank, [read(stretch)], terms, combine)
    order = numpys_order(x.ndim, lambda miniature: ufunc.reduceat(miniature, [0, 0], along), x)
    return deliver(ew.cast(transpose(totals, inverse_permutation(axis_first)), dtype), out, order)
