"""Moments, quantiles and correlations."""

import numpy as np

from ops.rows import COMPLEX, EVERY_DTYPE, FLOATS, TYPICAL, Array, M, N, Row, mask
from ops.table.reductions import CUBE, GAPS, HOLES, LINE, X, each_way

WEIGHTS, PERCENTS = Array(M, low=1, high=3), Array(2, low=0, high=100)
WIDE = ("float64", "int32")  # NumPy interpolates float32 in mixed precision
METHODS = ("lower", "higher", "nearest", "midpoint", "hazen", "weibull", "median_unbiased", "inverted_cdf")

ROWS = [
    *[Row(each_way(f), CUBE, dtypes=EVERY_DTYPE, grad=True, covers=[f]) for f in (np.mean, np.var, np.std)],
    Row(lambda x: (x.mean(), x.var(), x.std()), X, zero_d=True),
    Row(lambda x: (x.var(0, ddof=1), x.std(ddof=1), np.var(x, correction=1), x.mean(0, np.float64)), X, grad=True),
    Row(lambda x, m: (x.mean(0, where=m), x.var(where=m)), X, mask(N, M)),
    Row(lambda x: np.std(x, 0, mean=x.mean(0, keepdims=True)), X, grad=True),
    Row(lambda x, y: np.mean(x, 0, out=y), X, Array(M, dtype="float32")),
    Row(lambda x: (x[x > 0].mean(), x[x > 99].mean(), x[x > 0].std(ddof=1)), X),
    Row(lambda x: (np.nanmean(x), np.nanvar(x, 0), np.nanstd(x, ddof=1)), HOLES, dtypes=FLOATS, grad=True),
    Row(lambda x: (np.nanmean(x, 1), np.nanvar(x, 1, ddof=2), np.nanmedian(x, 1), np.median(x, 1)), GAPS),
    Row(lambda x, w: (np.average(x, 0), np.average(x, 1, w, returned=True)), X, WEIGHTS, grad=True),
    Row(lambda x, w: np.average(x, (2, 1), w, keepdims=True), CUBE, Array(M, 3, low=1, high=3)),
    Row(lambda x: np.average(x, weights=x * 0), X, raises=ZeroDivisionError),
    Row(lambda x, w: np.average(x, weights=w), X, WEIGHTS, raises=TypeError),
    Row(each_way(np.median), CUBE, dtypes=(*TYPICAL, "float16"), grad=True, covers=[np.median]),
    Row(lambda x: (np.median(x[x > 0]), np.median(x[x > 99])), X),
    Row(lambda x: np.quantile(x, 0.3), X, grad=True),
    Row(lambda x: np.quantile(x, [0, 0.55, 1], axis=1), X, dtypes=WIDE, grad=True),
    Row(lambda x, q: np.percentile(x, q, axis=(0, 2), keepdims=True), CUBE, PERCENTS, dtypes=WIDE),
    Row(lambda x, q: np.percentile(x, q, axis=0), X, 37.5, grad=True),
    Row(lambda x: [np.quantile(x, [0.01, 0.4, 0.99], method=method) for method in METHODS], X, dtypes=WIDE),
    Row(
        lambda x: (np.nanmedian(x), np.nanquantile(x, 0.3, axis=0), np.nanpercentile(x, 70)),
        HOLES,
        dtypes=FLOATS[:2],
        grad=True,
    ),
    Row(lambda x: np.nanpercentile(x, [20, 90], axis=0), GAPS, dtypes=["float64"]),
    Row(lambda x: np.quantile(x, 1.5), X, raises=ValueError),
    Row(lambda x: (np.cov(x), np.cov(x, rowvar=False, bias=True)), X, dtypes=(*TYPICAL, *COMPLEX), grad=True),
    Row(lambda x, y: (np.cov(x), np.cov(x, y, ddof=2), np.corrcoef(x, y)), LINE, LINE, grad=True),
    Row(lambda x, w: np.cov(x, aweights=w), X, WEIGHTS),
    Row(np.corrcoef, X, grad=True),
    Row(lambda x, y: [np.convolve(x, y, mode) for mode in ("full", "same", "valid")], Array(N), LINE, grad=True),
    Row(lambda x, y: [np.correlate(x, y, mode) for mode in ("full", "same", "valid")], Array(N), Array(3), grad=True),
    Row(lambda x, y: (np.correlate(x, y, "same"), np.convolve(x, y)), LINE, Array(N), dtypes=EVERY_DTYPE),
    Row(np.convolve, X, LINE, raises=ValueError),
]
