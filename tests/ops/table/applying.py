"""Functions that take the user's function, and questions about memory."""

import numpy as np

from ops.rows import FLOATS, Array, M, N, Row

X, CUBE, LINE = Array(N, M), Array(N, 2, M), Array(M)
CALLED_BACK = {"grad": True, "specialises": True, "layout": False, "cuda": False}


def overlaps(x):
    y = x * 2
    parts = y[1:], y[:1], y[:, ::2], y[:, 1::2], y.T, y.copy(), x
    return [[np.shares_memory(a, b), np.may_share_memory(a, b)] for a in parts[:-1] for b in parts]


ROWS = [
    Row(lambda x, w: np.apply_along_axis(lambda line: np.outer(line, w), 1, x), CUBE, LINE, **CALLED_BACK),
    Row(lambda x: np.apply_along_axis(lambda line, k: line.max() * k, 0, x, 2), X, **CALLED_BACK),
    Row(
        lambda x, w: np.piecewise(x, [x < 0, x > 1], [lambda a: a * w[0], 3, np.sin]),
        X,
        LINE,
        dtypes=FLOATS,
        **CALLED_BACK,
    ),
    Row(lambda x: np.apply_over_axes(np.sum, x, [0, -1]), CUBE, grad=True),
    Row(lambda x: np.apply_over_axes(lambda a, axis: a.sum(), x, 0), CUBE, raises=ValueError),
    Row(overlaps, Array(3, 4)),
]
