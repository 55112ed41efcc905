"""Joining, splitting, repeating and padding."""

import numpy as np

from ops.rows import EVERY_DTYPE, Array, M, N, Row, indices, mask

X, CUBE, LINE = Array(N, M), Array(N, 2, M), Array(N)


def padding(mode, widths, **options):
    return Row(lambda x: np.pad(x, widths, mode, **options), X, grad=True)


ROWS = [
    Row(lambda x, y: np.concatenate([x, y, x]), X, Array(2, M), dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x, y: np.concatenate((x, y), -1), X, Array(N, 1, dtype="float64"), grad=True),
    Row(lambda x: (np.concatenate([x, [[1]], 2], None), np.concatenate([x], dtype="f8")), X),
    Row(lambda x, out: np.concatenate([x, x], 1, out), Array(N, 1), Array(N, 2)),
    Row(lambda x, y: (np.stack([x, y]), np.stack([x, y], -1)), X, X, grad=True, zero_d=True),
    Row(lambda x: (np.vstack([x, x]), np.hstack([x, 1]), np.dstack([x, x])), LINE, grad=True, zero_d=True),
    Row(lambda x, v: (np.hstack([x, x]), np.column_stack([v, x])), X, LINE, grad=True),
    Row(lambda x, v: (np.append(x, 1.5), np.append(x, [v], 0)), X, Array(M), grad=True),
    Row(lambda x, v: np.block([[x, x[:, :1]], [v, 1]]), X, Array(M), grad=True),
    Row(lambda x: (np.split(x, 2), np.split(x, [1, 3, -1], 1), np.array_split(x, 4)), X, grad=True),
    Row(lambda x: (np.hsplit(x, 2), np.vsplit(x, [1]), np.dsplit(x, 2), np.unstack(x, axis=1)), CUBE, grad=True),
    Row(lambda x: (np.tile(x, 2), np.tile(x, (2, 1, 3)), np.tile(x, 1)), X, grad=True, zero_d=True),
    Row(lambda x: (np.repeat(x, 2), x.repeat(3, 0), x.repeat(x.shape[0], -1)), X, grad=True, zero_d=True),
    Row(lambda x, n: (x.repeat(n, 0), x[:2].repeat([2, 1], 0)), X, indices(3, N, negative=False), grad=True),
    Row(lambda x: np.resize(x, (3, 11)), X, grad=True, specialises=True),
    Row(lambda x: (np.roll(x, 1), np.roll(x, -7, 0), np.roll(x, (1, 2), (0, 1)), np.roll(x, 1, (0, 1))), X, grad=True),
    Row(lambda x, i, k: (np.roll(x, i, 0), np.roll(x, k, 1)), X, indices(20), 3, grad=True),
    Row(lambda x, y: (np.meshgrid(x, y), np.meshgrid(x, y, sparse=True, indexing="ij")), LINE, Array(M), grad=True),
    Row(lambda x: (np.delete(x, 0), np.delete(x, -1, 1), np.delete(x, np.s_[::2], 0)), X, grad=True),
    Row(lambda x, i, m: (np.delete(x, i, 0), np.delete(x, m, 1)), X, indices(N, 3), mask(M)),
    Row(lambda x, v: (np.insert(x, 1, 5), np.insert(x, 0, v, 1), np.insert(x, [-1], x, 0)), X, LINE, grad=True),
    Row(lambda x, i, v: np.insert(x, i, v, 1), X, indices(M, 3), Array(3), grad=True),
    padding("constant", 1),
    padding("constant", ((0, 2), (1, 0)), constant_values=-1),
    padding("constant", (1, 2), constant_values=((1, 2), (3, 4))),
    padding("edge", ((2, 1), (0, 3))),
    *[padding(mode, widths) for mode in ("wrap", "reflect", "symmetric") for widths in ((1, 2), ((23, 0), (9, 30)))],
    Row(lambda x: np.concatenate([x, x.T]), X, raises=ValueError),
    Row(lambda x: np.concatenate([x, x]), Array(), raises=ValueError),
    Row(lambda x: np.concatenate([x, x], dtype=int), X, raises=TypeError),
    Row(lambda x: np.stack([x, x[1:]]), X, raises=ValueError),
    Row(lambda x: np.split(x, 4), X, raises=ValueError),
    Row(lambda x, n: x.repeat(n), Array(2), np.array([3, -1]), raises=ValueError),
    Row(lambda x: np.insert(x, 1, x[:, :-1], 0), X, raises=ValueError),
    Row(lambda x: np.pad(x, -1), X, raises=ValueError),
    Row(lambda x: np.delete(x, 6, 0), X, raises=IndexError),
    Row(lambda x: np.insert(x, 7, 0, 0), X, raises=IndexError),
]
