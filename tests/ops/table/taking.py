"""The functions that read or write at indices, under a mask or along a diagonal."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ops.rows import Array, M, N, Row, indices, mask

X, CUBE, LINE = Array(N, M), Array(N, 3, M), Array(N)


def through_flat(x, values):
    x.flat[:: x.shape[1] + 1] += 1
    x.T.flat[[0, -1]] = values[:1]
    x.flat[1:] = values
    return x.flat[1::2], x.flat[0]


def windows_by_strides(x):
    x = x.copy()
    return np.lib.stride_tricks.as_strided(x[1:], (x.shape[0] - 2, 2, x.shape[1]), (x.strides[0], *x.strides)) + 0


def col2im(x, i):
    image = x * 2
    windows = sliding_window_view(image, (2, 2), writeable=True)
    windows[..., 1, 0] += x[1:, 1:]
    windows[::2, ::2] *= 3
    np.add.at(windows, ..., sliding_window_view(x, (2, 2)))
    np.add.at(windows, (i, 0, 1), x[0, :2])
    return image


def write_strided(x):
    image = x.copy()
    rows = np.lib.stride_tricks.as_strided(image, (len(x) - 1, 2, x.shape[1]), (image.strides[0], *image.strides))
    rows[:, 1] += x[:-1]
    np.add.at(rows, slice(None), x[0])
    return image


ROWS = [
    Row(col2im, Array(lambda n, m: n + 2, 4), Array(3, dtype="int64", low=0, high=1), grad=True, specialises=True),
    Row(write_strided, Array(lambda n, m: n + 2, M), grad=True),
    Row(lambda x, i: (np.take(x, i), x.take(i, 1), x.take(0), x.take([], 0)), CUBE, indices(3, 2, 2), grad=True),
    Row(lambda x, i: (x.take(i, 0, mode="wrap"), x.take(i, -1, mode="clip")), X, indices(20, 5), grad=True),
    Row(lambda x, i, out: np.take(x, i, 0, out), X, indices(N, 2), Array(2, M)),
    Row(lambda x, i: np.take_along_axis(x, i, 1), X, indices(M, N, 2), grad=True),
    Row(lambda x, i: np.take_along_axis(x, i, None), X, indices(M, 3), grad=True),
    Row(lambda x, i, v: (np.put_along_axis(x, i, v, 0), x), X, indices(N, 1, M), Array(M), grad=True),
    Row(lambda x, i, v: (np.put(x, i, v), x.put(99, 1, mode="clip"), x), X, indices(N, 3), Array(2), grad=True),
    Row(lambda x, m, v: (np.putmask(x, m, v), x), X, mask(N, M), Array(5), grad=True),
    Row(lambda x, m, v: (np.place(x, m, v), x), X, mask(N, M), Array(5), grad=True),
    Row(lambda x, m, v: (np.copyto(x, v, where=m), np.copyto(x[:1], 2), x), X, mask(N, 1), Array(M), grad=True),
    Row(lambda x, v: (x[1:].fill(v), x), X, Array(), grad=True),
    Row(lambda i, x, y: np.choose(i, [x, y, 1]), indices(3, N, 1, negative=False), X, Array(M)),
    Row(lambda i, x: np.choose(i, [x, -x], mode="wrap"), indices(9, N), LINE, grad=True, zero_d=True),
    Row(lambda m, x: (np.compress(m, x, 0), x.compress([False, True], 1), np.extract(x > 0, x)), mask(N), X, grad=True),
    Row(lambda x, i, m: x[np.ix_(i, m)], X, indices(N, 3), mask(M), grad=True),
    Row(lambda x: [np.trim_zeros(x, sides) + 0 for sides in ("fb", "f", "b")], Array(N, low=0, high=2, then=np.floor)),
    Row(through_flat, X, Array(3), grad=True),
    Row(lambda x: (np.diagonal(x), x.diagonal(1, 2, 0), x.diagonal(-20), np.linalg.diagonal(x)), CUBE, grad=True),
    Row(lambda x, v: (np.diag(x, -1), np.diag(v), np.diag(v, 2), np.diagflat(x, -1)), X, LINE, grad=True),
    Row(lambda x, v: (np.fill_diagonal(x, v), x), X, Array(3), grad=True),
    Row(lambda x, y: (np.fill_diagonal(x, 1, wrap=True), np.fill_diagonal(y, 0)), X, Array(M, M, M)),
    Row(lambda x: (np.tril(x), np.triu(x, 1), np.tril(x[:, 0, 0], -1)), CUBE, grad=True),
    Row(lambda x: (x[np.tril_indices_from(x)], x[np.triu_indices_from(x, 1)]), X, grad=True),
    Row(lambda x: x[np.diag_indices_from(x)], Array(N, N), grad=True),
    Row(lambda x: (sliding_window_view(x, (3, 2)), sliding_window_view(x, 2, axis=-1)[::2]), X, grad=True),
    Row(windows_by_strides, X, grad=True),
    Row(lambda x: x.take([24]), X, raises=IndexError),
    Row(lambda x: x.take(x), X, raises=TypeError),
    Row(lambda x, i: np.take_along_axis(x, i, 0), X, indices(N, 2), raises=ValueError),
    Row(lambda x: np.copyto(x, 1.5), X, dtypes=["int32"], raises=TypeError),
    Row(lambda i: np.choose(i, [1, 2]), np.array([0, -1]), raises=ValueError),
    Row(lambda x: x.diagonal().fill(0), X, raises=ValueError),
    Row(np.diag, CUBE, raises=ValueError),
    Row(lambda x: sliding_window_view(x, 7), LINE, raises=ValueError),
    Row(lambda x: (np.array(x.T.flat) + 0, np.sum(x.flat), np.exp(x.flat), np.append(x.flat, x[0])), X, grad=True),
]
