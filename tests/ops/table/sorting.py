"""Sorting, searching, counting, and the results whose size depends on values."""

import numpy as np

from ops.rows import FLOATS, INTEGERS, REALS, Array, M, N, Row, indices

X, LINE = Array(N, M), Array(N)
ASCENDING = Array(N, then=np.sort)
LABELS = Array(N, low=0, high=4)
REPEATS = Array(N, M, then=lambda x: x // 1 if x.dtype != bool else x)
WITH_NANS = Array(N, M, then=lambda x: np.where(x > 1, np.nan, x // 1))
COUNTABLE = ("int64", "int32", "uint8")

ROWS = [
    Row(lambda x: (np.sort(x), np.sort(x, 0), np.sort(x, None)), X, dtypes=REALS, grad=True),
    Row(lambda x: (x.sort(0), x), X, grad=True),
    Row(lambda x: (np.argsort(x, stable=True), x.argsort(0, "stable")), REPEATS, dtypes=REALS, zero_d=True),
    Row(lambda x: (np.sort(x), np.unique(x), np.unique(x, equal_nan=False), np.isin(x, x)), WITH_NANS, dtypes=FLOATS),
    Row(
        lambda x: (np.partition(x, 2, 0)[2] + 0, np.sort(np.argpartition(x, -2)[:, -2:])),
        X,
        dtypes=FLOATS[:2],
        grad=True,
    ),
    Row(lambda x, y: (np.lexsort((x, y)), np.lexsort((x, y), 0)), REPEATS, REPEATS),
    Row(lambda a, v: (np.searchsorted(a, v), a.searchsorted(a, "right"), a.searchsorted(0.5)), ASCENDING, X),
    Row(lambda a, v: np.searchsorted(a, v, sorter=a.argsort()), LINE, Array(3)),
    Row(lambda a, v: (np.digitize(v, a), np.digitize(a, a[::-1], True), np.digitize(v, [0, 1])), ASCENDING, X),
    Row(lambda x, y: (np.isin(x, y), np.isin(x, [1, 2], invert=True)), REPEATS, Array(3, then=np.floor)),
    Row(lambda x: (np.nonzero(x > 0), np.flatnonzero(x), np.where(x < 0)), Array(N, 2, M), dtypes=REALS, layout=False),
    Row(lambda x: np.argwhere(x > 0), X, zero_d=True),
    Row(lambda x: np.unique(x, True, True, True), REPEATS, dtypes=REALS, zero_d=True),
    Row(lambda x: np.unique(x[x > 0]) * 2, X, grad=True),
    Row(lambda x: (np.unique_all(x), np.unique_counts(x), np.unique_inverse(x), np.sort(np.unique_values(x))), REPEATS),
    Row(lambda x, y: (np.union1d(x, y), np.intersect1d(x, y), np.setdiff1d(x, y)), REPEATS, Array(5, then=np.floor)),
    Row(lambda i: (np.bincount(i), np.bincount(i, minlength=5), np.bincount(i, None, 1)), LABELS, dtypes=COUNTABLE),
    Row(
        lambda i, w: np.bincount(i, w, 4),
        indices(4, lambda n, m: n + 1, negative=False),
        Array(lambda n, m: n + 1),
        grad=True,
    ),
    Row(lambda x: (np.histogram(x, 4), np.histogram_bin_edges(x, 2)), X),
    Row(lambda x, w: (np.histogram(x, 4, (-1, 1), weights=w), np.histogram(x, [-1, 0, 2], density=True)), X, X),
    Row(
        lambda i: (np.unravel_index(i, (2, 3, 2)), np.unravel_index(i, (2, 3), "F")),
        LABELS,
        dtypes=INTEGERS[:3],
        zero_d=True,
        layout=False,
    ),
    Row(lambda i, j: np.ravel_multi_index((i, j), (4, 3), ("raise", "wrap")), LABELS, LABELS, dtypes=COUNTABLE),
    Row(np.sort, Array(), raises=np.exceptions.AxisError),
    Row(lambda x: np.partition(x, 6), LINE, raises=ValueError),
    Row(np.nonzero, Array(), raises=ValueError),
    Row(np.bincount, np.array([1, -1]), raises=ValueError),
    Row(np.bincount, LINE, raises=TypeError),
    Row(np.digitize, LINE, np.array([0, 2, 1]), raises=ValueError),
    Row(lambda i: np.unravel_index(i, (2, 2)), np.array([4]), raises=ValueError),
    Row(
        lambda x: (np.partition(x, (2, -1), 0)[[2, -1]], np.sort(x.take(np.argpartition(x, -3, None)[-3:]))),
        Array(300, M),
    ),
]
