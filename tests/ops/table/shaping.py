"""Reshapes, transposes, broadcasts and flips."""

import copy

import numpy as np

from ops.rows import EVERY_DTYPE, Array, M, N, Row

X, CUBE, LINE = Array(N, M), Array(N, 2, M), Array(N)


def poke_flattened(x):
    y = x * 2
    y.reshape(-1)[:1] = 7
    y.T.ravel()[-1:] = 8
    return y


def assign_shape(x):
    y = x.copy()
    y.shape = (2, -1)
    return y


ROWS = [
    Row(assign_shape, X, grad=True),
    Row(lambda x: np.reshape(x, (-1, 2)), X, dtypes=EVERY_DTYPE, grad=True),
    Row(lambda x: x.reshape(x.shape[1], x.shape[0]), X, grad=True),
    Row(lambda x: (x.reshape(-1), x.reshape(1, -1, 1)), X, zero_d=True),
    Row(lambda x: x.reshape(x.shape[0] // 2, 2, -1), X),
    Row(lambda x: (x.reshape((2, -1), order="F"), x.reshape(-1, order="A")), X, grad=True),
    Row(lambda x: x.reshape(-1, copy=True), X),
    Row(lambda x: x.reshape(-1, copy=False), X),
    Row(lambda x, shape: x.reshape(shape), Array(6, 4), np.array([3, 8]), layout=False),
    Row(lambda x: [np.ravel(x, order) for order in "CFAK"], CUBE, grad=True, zero_d=True),
    Row(lambda x: (x.flatten(), x.flatten("F")), X, zero_d=True),
    Row(poke_flattened, X, grad=True),
    Row(lambda x: (np.copy(x), x.copy(), x.copy("F"), copy.copy(x), copy.deepcopy(x)), X, grad=True, zero_d=True),
    Row(lambda x: (x.sum().reshape(()), x.sum().reshape(1), x.sum().T, x.sum().copy(), np.copy(x.sum())), LINE),
    Row(lambda x: (x.T, x.mT, np.matrix_transpose(x)), CUBE, grad=True),
    Row(lambda x: (np.transpose(x, (1, -1, 0)), x.transpose(2, 0, 1), x.transpose()), CUBE, grad=True),
    Row(lambda x: (np.swapaxes(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.rollaxis(x, 0, 2)), CUBE, grad=True),
    Row(lambda x: (np.squeeze(x), x.squeeze(1), x.squeeze((1, -1))), Array(N, 1, M, 1), grad=True),
    Row(lambda x: (np.expand_dims(x, 0), np.expand_dims(x, (-1, 0))), X, grad=True, zero_d=True),
    Row(lambda x: (np.atleast_1d(x), np.atleast_2d(x, x), np.atleast_3d(x)), LINE, grad=True, zero_d=True),
    Row(lambda x: np.broadcast_to(x, (2, x.shape[0], 3)), Array(N, 1), grad=True),
    Row(lambda x, y: [part + 0 for part in np.broadcast_arrays(x, y, 2)], Array(N, 1), Array(M), grad=True),
    Row(lambda x: (np.flip(x), np.flip(x, (0, -1)), np.flipud(x), np.fliplr(x)), CUBE, grad=True),
    Row(lambda x: [np.rot90(x, turns, (2, 0)) for turns in range(-1, 3)], CUBE, grad=True),
    Row(lambda x: (np.ascontiguousarray(x), np.asfortranarray(x)), X, grad=True, zero_d=True),
    Row(lambda x: x.reshape(5, -1), X, raises=ValueError),
    Row(lambda x: x.reshape(-1, -1), X, raises=ValueError),
    Row(lambda x: x.reshape(2.0, -1), X, raises=TypeError),
    Row(lambda x: x.transpose(0, 0), X, raises=ValueError),
    Row(lambda x: x.swapaxes(0, 2), X, raises=np.exceptions.AxisError),
    Row(lambda x: x.squeeze(0), X, raises=ValueError),
    Row(lambda x: x.mT, LINE, raises=ValueError),
    Row(lambda x: np.broadcast_to(x, (5, 5)), X, raises=ValueError),
    Row(lambda x: np.broadcast_to(x, x.shape).fill(0), X, raises=ValueError),
]
