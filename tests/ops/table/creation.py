"""New arrays, conversions, and questions about an array."""

import numpy as np

from ops.rows import EVERY_DTYPE, FLOATS, Array, M, N, Row

X, LINE = Array(N, M), Array(N)


def fill_by_parts(x):
    result = np.empty((x.shape[0], 2), x.dtype)
    result[:, 0], result[:, 1] = x, 1
    return result


ROWS = [
    Row(lambda x: (np.zeros(x.shape), np.ones(x.shape[0], x.dtype), np.zeros((), int), np.ones((2, 3), order="F")), X),
    Row(lambda x, v: (np.full(x.shape, v), np.full((2, x.shape[0]), x), np.full(2, x[:1].sum(), "f8")), LINE, 1.5),
    Row(lambda x: np.full((2, 3), x), Array(3), grad=True),
    Row(lambda x: (np.require(x, "f8", "F"), np.require(x, requirements=["C_CONTIGUOUS", "W"])), X, grad=True),
    Row(lambda x: np.fromiter((2 * item for item in x), x.dtype), Array(3), grad=True),
    Row(lambda x: (np.zeros_like(x), np.ones_like(x, bool), np.full_like(x, 3)), X, dtypes=EVERY_DTYPE, zero_d=True),
    Row(lambda x: (np.empty_like(x).shape, np.zeros_like(x, shape=(2, 3)), np.full_like(x, x.sum())), X, grad=True),
    Row(fill_by_parts, LINE, grad=True),
    Row(lambda x: (np.arange(x.shape[0]), np.arange(x.size, 2, -3), np.arange(1, x.size, dtype=x.dtype)), X),
    Row(lambda x, step: (np.arange(0, 1, 0.3), np.arange(0.5, x.shape[0], step)), X, 0.75),
    Row(lambda n: (np.arange(n), np.zeros(abs(n)), np.arange(n / 2)), Array(), dtypes=["int64"]),
    Row(lambda x: (np.linspace(0, 1, 5), np.linspace(0, 3, x.shape[0], endpoint=False, retstep=True)), X),
    Row(lambda x, y: np.linspace(x, y, 4, axis=-1), LINE, Array(), grad=True, zero_d=True),
    Row(lambda x: (np.eye(*x.shape, 1), np.eye(3, dtype=x.dtype), np.identity(x.shape[0]), np.tri(*x.shape, -1)), X),
    Row(lambda x: (np.indices(x.shape), np.indices(x.shape, sparse=True)), X),
    Row(lambda x: (np.array(x), np.asarray(x), np.asanyarray(x, "f8"), np.array(x, ndmin=3)), X, zero_d=True),
    Row(lambda x: np.array([[x[0], 0, x[1] * 2], [1.5, x[1], True]]), Array(2), grad=True),
    Row(lambda x, k: (np.array([x, 2 * x]), np.array([k, x.shape[0]]), np.array((k, x.sum()), "f4")), LINE, 2),
    Row(lambda x: (np.asarray(x.sum()), np.array([1, 2]) * x[:1].sum(), np.array([[], []])), LINE, grad=True),
    Row(lambda x: x * int(np.arange(4).sum() + np.eye(2)[0, 0]), LINE),
    Row(lambda x: (np.shape(x), np.ndim(x), np.size(x), np.size(x, -1)), X),
    Row(lambda x: (np.result_type(x, 1.0), np.can_cast(x, "f4"), np.iscomplexobj(x), np.isrealobj(x)), X),
    Row(lambda x: np.zeros(2, np.common_type(x)), X, dtypes=FLOATS),
    Row(lambda x: (x.flags.c_contiguous, x.T.flags["F_CONTIGUOUS"], x[:, ::2].flags.forc), X),
    Row(lambda x: np.zeros(2 - x.shape[0]), X, raises=ValueError),
    Row(lambda x: np.zeros(x.shape[0] / 2), X, raises=TypeError),
    Row(lambda x: np.array([x, x[1:]]), LINE, raises=ValueError),
    Row(lambda x: np.asarray(x, "f8", copy=False), LINE, raises=ValueError),
    Row(lambda x: np.arange(0, x.size, 0), X, raises=ZeroDivisionError),
]
