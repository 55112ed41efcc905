"""Which results share memory, with each other and with the arguments, where that turns on values or sizes."""

from itertools import combinations

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device, to_host


def two_views_of_a_strided_row(x, at):
    row = (x + 1)[at[0], :2, 2:]
    return row, row[1:]


def a_row_and_its_table(x, at):
    table = (x + 1).T
    return table[at[0]], table


def a_row_used_in_a_branch(x, at):
    row = x[at[0]]
    rt.cond(row.sum() > 0, lambda: row[0].fill(3), lambda: None)
    return (rt.cond(row.sum() > 0, lambda: row + 1, lambda: row * 2),)


def a_reshape_that_is_a_view_for_these_sizes(x, at):
    return x[:, ::2, 0].reshape(-1, 4), x[:, :, 0].reshape(-1, 2)


def column_major(make):
    def step(x, at):
        result = make(x.T, at)
        return result, result.ravel(), result.T.ravel()

    return step


STEPS = [
    two_views_of_a_strided_row,
    a_row_and_its_table,
    a_row_used_in_a_branch,
    a_reshape_that_is_a_view_for_these_sizes,
    column_major(lambda x, at: x[at[0] : at[1]] * 2),
    column_major(lambda x, at: x + [x, x]),  # noqa: RUF005
    column_major(lambda x, at: rt.cond(at[0] > 0, lambda: x + 1, lambda: x * 2)),
    column_major(lambda x, at: rt.while_loop(lambda y: y.sum() < 1e4, lambda y: y * 2, x + 1)),
]


def arguments():
    return np.arange(32.0).reshape(2, 4, 4), np.array([1, 4])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", STEPS)
def test_results_share_memory_as_in_numpy(step, dynamic):
    ours, theirs = arguments(), arguments()
    ours, theirs = [*rt.jit(step, dynamic=dynamic)(*ours), ours[0]], [*step(*theirs), theirs[0]]
    np.testing.assert_equal(ours, theirs)
    got, wanted = ([np.shares_memory(*pair) for pair in combinations(arrays, 2)] for arrays in (ours, theirs))
    assert got == wanted


@pytest.mark.parametrize("step", STEPS[:2])
def test_rows_on_the_gpu(cuda, step):
    np.testing.assert_equal(to_host(rt.jit(step)(*to_device(arguments(), "cuda"))), step(*arguments()))


def test_a_write_through_a_reshape_that_only_some_values_make_a_view():
    @rt.jit
    def step(x, width):
        x[:, : width[0]].ravel()[0] = 7

    for width in (2, 3, 2, 3):
        step(x := np.zeros((2, 3)), np.array([width]))
        assert x.sum() == (7 if width == 3 else 0)


def test_a_product_fills_a_stack_of_outputs():
    out = np.zeros((2, 3))
    rt.jit(lambda v, m, out: np.matmul(v, m, out=out))(np.ones(2), np.ones((2, 3)), out)
    assert (out == 2).all()
