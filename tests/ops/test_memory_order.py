"""Results lie in memory as NumPy's do, since that decides whether a later `ravel` or `reshape` is a view.

The op table checks each of its rows for this. Here are the calls whose order shows only with three axes or more,
or with operands that lie differently.
"""

import numpy as np
import pytest
import scipy.special

import opruntime as rt
from ops.comparing import assert_same_outcome, outcome_of
from ops.rows import Array, Row, indices

X, PICKS = Array(4, 3, 3, 2), indices(2, 4, 3, 3, 2, negative=False)

CALLS = [
    lambda x, y, i: (np.delete(x, [0, 1], 0), np.delete(x, [1], 1), np.delete(x, [False, True, False], 2)),
    lambda x, y, i: (np.median(x, 1), np.median(x, (0, 1)), np.nanmedian(x, 0, keepdims=True)),
    lambda x, y, i: (np.quantile(x, [0.2, 0.5], 1), np.nanquantile(x, [0.2, 0.5], 1)),
    lambda x, y, i: (np.kron(x, 2), np.kron(x[0, 0, 0], y[0, 0]), np.dot(x, 2), np.inner(2, x)),
    lambda x, y, i: (np.vecdot(x, y), np.vecdot(x, y, axis=0), np.linalg.vector_norm(x, axis=(0, 1))),
    lambda x, y, i: (np.linalg.matrix_power(x[..., 0], 0), np.cross(x, y, axis=1)),
    lambda x, y, i: (x.sum(1, where=y > 0), x.mean(1, where=y > -9), np.add(x, 1, where=y > -9, out=None)),
    lambda x, y, i: (np.nanmean(x, 1), np.count_nonzero(x, 1), np.add.reduceat(x, [0, 1], 1)),
    lambda x, y, i: (np.average(x, 1, returned=True), np.average(x, 1, y + 3, returned=True)),
    lambda x, y, i: (np.stack([x, y], 1), np.stack([x, x], 2), np.block(x), np.block([[x], [y]])),
    lambda x, y, i: (x[0, 0, 0][i], np.take_along_axis(x, i, 1), np.ravel_multi_index((i, i), (2, 2))),
    lambda x, y, i: (np.round(x), np.round(x, 1), np.round(i, -1), np.isreal(x)),
    lambda x, y, i: (x.astype(x.dtype, None, copy=False), np.asarray(x, "f4", "A"), np.require(x, None, "W")),
    lambda x, y, i: (np.zeros_like(x, shape=(2, 3)), np.ix_(i[:, 0, 0, 0], i[0, :, 0, 0])),
    lambda x, y, i: (np.linspace(x, y, 3, axis=1, retstep=True), np.gradient(x, axis=1, edge_order=2)),
    lambda x, y, i: (np.pad(x[::2], 1, "mean"), np.subtract.accumulate(x), np.bitwise_or.reduce(i)),
    lambda x, y, i: (np.random.default_rng(0).permutation(x, 1), np.random.default_rng(0).permuted(x, axis=1)),
    lambda x, y, i: (scipy.special.softmax(y, 1), scipy.special.logsumexp(y, 1)),
]


def check(function, row, *strides):
    def arguments():
        return [row.sample(strides=kind)[place] for place, kind in enumerate(strides)]

    want = outcome_of(function, arguments())
    assert want.error is None
    assert_same_outcome(outcome_of(rt.jit(function), arguments()), want, row)


@pytest.mark.parametrize("function", CALLS, ids=lambda function: f"line-{function.__code__.co_firstlineno}")
def test_results_lie_as_numpys_do(function):
    row = Row(function, X, X, PICKS, dtypes=["float64"])
    check(function, row, "transposed", "transposed", "transposed")
    check(function, row, "rotated", "contiguous", "rotated")
    check(function, row, "broadcast", "transposed", "gapped")


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x: np.nanmedian(x, 0), (600, 2, 2)), (lambda x: np.block([[x], [x]]), (64, 64, 33))],
    ids=["nanmedian", "block"],
)
def test_an_order_that_changes_with_the_size(function, shape):
    check(function, Row(function, Array(*shape)), "rotated")


@pytest.mark.parametrize("first_rows", [2, 3], ids=["from no row", "from one row"])
@pytest.mark.parametrize(
    "call",
    [
        lambda part: part // 3,
        lambda part: part.copy("K") + 1,
        lambda part: np.concatenate([part * 2, part * 3], 1),
        lambda part: (part * 2)[:, [0, 2]],
        lambda part: scipy.special.j0(part * 2),
    ],
)
def test_a_size_that_was_0_or_1_in_the_trace_keeps_its_place_in_memory(call, first_rows):
    def step(x):
        return call(x[2:])

    f = rt.jit(step, dynamic=True)
    for rows in (first_rows, 5, 7):
        x = np.asfortranarray(np.arange(rows * 12.0).reshape(rows, 3, 4))
        np.testing.assert_array_equal(f(x), step(x), strict=True)
        assert rows == first_rows or f(x).strides == step(x).strides
