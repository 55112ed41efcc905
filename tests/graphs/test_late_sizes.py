"""Sizes that only a run finds, where the planner and the passes have to keep them in mind."""

import numpy as np
import pytest

import opruntime as rt


@pytest.mark.parametrize(
    "guarded",
    [
        lambda x, n: np.ones(n - 3).cumsum() if n > 3 else x,
        lambda x, n: np.ones(12 // n).cumsum()[::-1] if n else x,
        lambda x, n: np.ones(n - 3) if n > 3 else x,
    ],
)
def test_a_size_that_makes_sense_only_in_the_traced_branch(guarded):
    def step(x):
        return guarded(x, x[x > 0].shape[0])

    jitted = rt.jit(step)
    for count in (5, 6, 0, 2, 5):
        x = np.arange(6.0) - 5 + count
        np.testing.assert_array_equal(jitted(x), step(x), strict=True)


@pytest.mark.parametrize(
    "rewritten",
    [lambda x: np.maximum(rt.nn.conv2d(x, x[:, :, :3, :3]), 0), lambda x: (y := x + 1) * np.cumsum(x, -1) + y * x],
)
def test_tracing_can_read_a_size_past_a_rewriting_pass(rewritten):
    def step(x):
        y = rewritten(x)
        return y.sum() if len(y[y > 0]) > 1 else y.max()

    x = np.random.default_rng(0).standard_normal((2, 2, 16, 16))
    np.testing.assert_allclose(rt.jit(step)(x), step(x))


def test_a_late_size_that_only_describes_an_operand():
    def step(x, y):
        sums = x.cumsum(axis=0)
        np.subtract(sums.ravel()[: len(x[x > 0])], sums, out=sums)
        return y[y > 0], np.linalg.eigh(np.diag(sums[0]))[1]

    x, y = np.array([[1.0, -2], [3, -4]]), np.arange(-2.0, 3)
    np.testing.assert_equal(rt.jit(step)(x, y), step(x, y))
