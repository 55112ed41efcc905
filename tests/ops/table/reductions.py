"""Sums, extremes, their positions, and running totals."""

import numpy as np

from ops.rows import EVERY_DTYPE, FLOATS, INTEGERS, REALS, Array, M, N, Row, mask

X, CUBE, LINE = Array(N, M), Array(N, 3, M), Array(M)
NEAR_ONE = Array(N, M, low=0.5, high=1.5)
HOLES = Array(N, M, then=lambda x: np.where(x > 1, np.nan, x).astype(x.dtype))
GAPS = np.array([[1.0, np.nan, 3.0], [np.nan, np.nan, np.nan], [-np.inf, 2.0, 2.0]])


def each_way(function):
    def reduce(x):
        return function(x), function(x, 0), function(x, axis=-1, keepdims=True), function(x, axis=(2, 0))

    return reduce


ROWS = [
    *[
        Row(each_way(function), CUBE, dtypes=EVERY_DTYPE, grad=True, covers=[function], tolerance=4)
        for function in (np.sum, np.max, np.min)
    ],
    *[Row(each_way(f), CUBE, dtypes=REALS, covers=[f]) for f in (np.any, np.all)],
    Row(lambda x: np.count_nonzero(x, (0, 2), keepdims=True), CUBE, dtypes=EVERY_DTYPE),
    Row(lambda x: np.count_nonzero(x > 0) * np.int64(1), X),  # a Python int before NumPy 2.3
    Row(each_way(np.ptp), CUBE, grad=True, covers=[np.ptp]),
    Row(lambda x: (x.sum(), x.prod(), np.amax(x), np.amin(x), x.any(), x.all(), x.sum(0)), NEAR_ONE, zero_d=True),
    Row(lambda x: (np.prod(x, 0), x.prod(1, keepdims=True)), X, dtypes=EVERY_DTYPE, grad=True, tolerance=4),
    Row(lambda x: (x.sum(()), x.max(axis=())), X, grad=True),
    Row(lambda x: (x.sum(dtype=np.float64), x.sum(0, np.int8), x.sum(1, bool)), X, dtypes=REALS),
    Row(lambda x, y: np.sum(x, 0, out=y), X, LINE, grad=True),
    Row(lambda x, y: x.copy().max(0, y.copy()), X, LINE),  # NumPy 2.1 is wrong for reversed strides with `out`
    Row(lambda x, m: (x.sum(0, where=m, initial=2), x.max(1, where=m, initial=-1)), X, mask(N, M), grad=True),
    Row(lambda x, m: (x.prod(where=m), x.all(1, where=m), x.any(where=m), x.min(initial=0)), NEAR_ONE, mask(M)),
    Row(lambda x, axis: x.sum(axis), CUBE, np.array(1)),
    Row(lambda x, axes: x.max(tuple(axes)), CUBE, np.array([0, 2])),
    Row(lambda x: (x[x > 0].sum(), x[x > 0].max(), x[x > 0].argmin()), X),
    Row(lambda x: x[x > 99].max(), X, raises=ValueError),
    Row(lambda x: x.sum(), np.full(5000, 1.0, np.float16)),
    Row(lambda x: (x.max(1), x.min(0), x.argmax(1), x.argmin(0), x.argmax()), GAPS),
    Row(lambda x: x.sum(axis=2), X, raises=np.exceptions.AxisError),
    Row(lambda x: x.sum(axis=(0, -2)), X, raises=ValueError),
    Row(lambda x: x.sum(axis=0.5), X, raises=TypeError),
    Row(lambda x: x.max(0), Array(0, 3), raises=ValueError),
    Row(lambda x: x.max(where=x > 0), X, raises=ValueError),
    Row(lambda x, y: x.sum(1, out=y), Array(3, 2), Array(2), raises=ValueError),
    Row(lambda x: (np.argmax(x), np.argmin(x, 1), x.argmax(0, keepdims=True)), CUBE, dtypes=EVERY_DTYPE),
    Row(lambda x: (x.argmax(), x.argmin(keepdims=True)), X, zero_d=True),
    Row(lambda x: x.argmax(), Array(0), raises=ValueError),
    Row(lambda x: (np.cumsum(x), x.cumsum(0), x.cumsum(-1)), X, dtypes=EVERY_DTYPE, grad=True, tolerance=8),
    Row(lambda x: (np.cumprod(x, 0), x.cumprod(1)), X, dtypes=EVERY_DTYPE, grad=True, tolerance=4),
    Row(lambda x: (x.cumsum(dtype=np.float64), x.cumprod(0)), NEAR_ONE, zero_d=True),
    Row(lambda x: np.cumsum(x, 1, out=x), X, grad=True),
    Row(lambda x: np.cumulative_sum(x, axis=1, include_initial=True), X, grad=True),
    Row(np.cumulative_prod, LINE, grad=True),
    Row(np.cumulative_sum, X, raises=ValueError),
    Row(lambda x: (np.add.reduce(x), np.maximum.reduce(x, None), np.multiply.reduce(x, 1)), X, grad=True),
    Row(lambda x: (np.logical_or.reduce(x), np.logical_xor.reduce(x), np.bitwise_and.reduce(x)), X, dtypes=["bool"]),
    Row(lambda x: np.logaddexp.reduce(x * 400, axis=1), X, dtypes=FLOATS[:2], grad=True),
    Row(lambda x: (np.bitwise_or.reduce(x), np.subtract.accumulate(x)), X, dtypes=INTEGERS[:2]),
    Row(lambda x: (np.maximum.accumulate(x), np.minimum.accumulate(x, 1)), X, dtypes=REALS, grad=True),
    Row(lambda x: np.logical_or.accumulate(x > 0), X),
    Row(lambda x: (np.nansum(x), np.nanprod(x, 1), np.nanmax(x), np.nanmin(x, 0)), HOLES, dtypes=FLOATS, grad=True),
    Row(lambda x: (np.nancumsum(x, 0), np.nancumprod(x, 1)), HOLES, dtypes=FLOATS, grad=True),
    Row(lambda x: (np.nanargmax(x), np.nanargmin(x, 0)), HOLES, dtypes=FLOATS),
    Row(lambda x: (np.nanmax(x, 1), np.nanmin(x, 1), np.nansum(x, 1), np.fmax.reduce(x)), GAPS),
    Row(lambda x: (np.nanmax(x), np.nansum(x, 0), np.nanargmin(x)), X, dtypes=INTEGERS[:2]),
    Row(lambda x: np.nanargmax(x, 1), GAPS, raises=ValueError),
]
