"""Differences, integrals, interpolation and polynomials."""

import numpy as np

from ops.rows import EVERY_DTYPE, Array, M, N, Row

X, LINE, KNOTS = Array(N, M), Array(M), Array(N, dtype="float64", then=np.sort)
GAPS = Array(5, dtype="float64", low=0.5)
STEPS = np.array([0.0, 1.0, 1.0, 2.0, 3.0, 4.0, 5.0])


def uneven_gradients(x, gaps):
    return np.gradient(x, gaps.cumsum(), axis=1), np.gradient(x, gaps.cumsum(), axis=1, edge_order=2)


ROWS = [
    Row(lambda x: (np.diff(x), np.diff(x, 2, axis=0)), X, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x, y: np.diff(x, axis=0, prepend=0, append=y[None]), X, LINE, grad=True),
    Row(lambda x: np.diff(x, -1), X, raises=ValueError),
    Row(lambda x: (np.ediff1d(x), np.ediff1d(x, to_begin=1, to_end=[2, 3])), X, grad=True),
    Row(lambda x, h: (np.gradient(x), np.gradient(x, h, axis=1)), X, 0.5, grad=True),
    Row(lambda x: np.gradient(x, 0.5, 2, edge_order=2), X, grad=True),
    Row(uneven_gradients, Array(N, 5), GAPS, grad=True),
    Row(np.gradient, Array(1), raises=ValueError),
    Row(lambda x, t: (np.trapezoid(x), np.trapezoid(x, t, axis=0), np.trapezoid(t, dx=0.1)), X, KNOTS, grad=True),
    Row(np.trapezoid, X, X, grad=True),
    Row(np.interp, X, KNOTS, Array(N), grad=True),
    Row(lambda x, t, y: (np.interp(x, t, y, -7, 7), np.interp(0.25, t, y)), LINE, KNOTS, Array(N), grad=True),
    Row(
        np.interp,
        np.array([-np.inf, 0, 0.5, 1, 1.5, 2, 2.5, 3.5, 4.5, 5, np.inf, np.nan]),
        STEPS,
        np.array([1, 2, 3, np.inf, np.inf, 1, np.nan]),
    ),
    Row(np.interp, LINE, Array(3), Array(2), raises=ValueError),
    Row(lambda x: (np.vander(x), np.vander(x, 3, increasing=True)), LINE, dtypes=("float64", "int32"), grad=True),
    Row(lambda p, x: (np.polyval(p, x), np.polyval([2, 0, 1], x), np.polyval(p, 0.5)), Array(3), X, grad=True),
]
