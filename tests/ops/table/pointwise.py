"""Choosing, clipping, rounding and comparing."""

import numpy as np

from ops.rows import EVERY_DTYPE, FLOATS, INTEGERS, REALS, Array, M, N, Row, mask

X, LINE = Array(N, M), Array(M)
SPECIAL = np.array([0.0, np.inf, -np.inf, np.nan, 1.0, 1.000001, -2.5, 1e-9])

ROWS = [
    Row(np.where, mask(N, M), X, LINE, dtypes=EVERY_DTYPE, grad=True, zero_d=True),
    Row(lambda x: (np.where(x > 0, x, 0), np.where(x, 0.5, x), np.where(x > 0, 1, 0.0)), X, dtypes=REALS, grad=True),
    Row(lambda x: np.where(x > 0), X, layout=False),
    Row(lambda x: np.where(x > 0, x), X, raises=ValueError),
    Row(lambda x, y: np.select([x < -1, x < 1], [y, x * x], 5), X, LINE, grad=True),
    Row(lambda x: np.select([x], [x]), X, raises=TypeError),
    Row(lambda x: (np.clip(x, -1, 1), x.clip(min=0), x.clip(None, 0.5)), X, dtypes=REALS, grad=True, zero_d=True),
    Row(np.clip, X, LINE, Array(N, 1), grad=True),
    Row(lambda x: np.clip(x, -1, 1, out=x), X, grad=True),
    Row(lambda x: (np.clip(x, -300, 300), np.clip(x, 3, 1)), X, dtypes=INTEGERS),
    Row(lambda x: (np.clip(x, 0, 1), np.clip(x, np.nan, None)), SPECIAL),
    Row(lambda x: np.clip(x, 0.5, 1, out=x), Array(N, dtype="int64"), raises=TypeError),
    Row(lambda x: (np.round(x), x.round(1), np.around(x * 9, -1), np.fix(x)), X, grad=True, zero_d=True),
    Row(lambda x: round(x.sum(), 2), X),
    Row(lambda x: (np.nan_to_num(x), np.nan_to_num(x, nan=1, posinf=2, neginf=-3)), SPECIAL),
    Row(lambda x: np.nan_to_num(x, copy=False), SPECIAL),
    Row(np.nan_to_num, X, dtypes=REALS, grad=True, zero_d=True),
    Row(lambda x: (np.isposinf(x), np.isneginf(x)), SPECIAL),
    Row(lambda x: (np.isclose(x[:, None], x), np.isclose(x, x, equal_nan=True), np.isclose(x, 0)), SPECIAL),
    Row(lambda x, y: np.isclose(x, y, rtol=0.5, atol=0.3), X, LINE, dtypes=EVERY_DTYPE, zero_d=True),
    Row(lambda x, y: np.array([np.allclose(x, x), np.allclose(x, y), np.allclose(x, 0, atol=9)]), X, LINE),
    Row(lambda x, y: np.array([np.array_equal(x, x), np.array_equal(x, y), np.array_equal(x, x + 1)]), X, LINE),
    Row(lambda x: np.array([np.array_equal(x, x), np.array_equal(x, x, equal_nan=True)]), SPECIAL),
    Row(lambda x: np.array([np.array_equiv(x, x[None]), np.array_equiv(x, x[:2])]), Array(3)),
    Row(lambda x: (np.sinc(x), np.sinc(x * 0)), X, dtypes=(*FLOATS[:2], "int64"), grad=True, zero_d=True),
    Row(np.real_if_close, Array(N, M), grad=True),
]
