"""The gradient through a maximum is dropped only where it is zero."""

import numpy as np
import pytest

import opruntime as rt

X = np.random.default_rng(0).standard_normal((4, 4))
WEIGHTS = np.arange(16.0).reshape(4, 4)


def shifted(x, axis=-1):
    return x - x.max(axis=axis, keepdims=True)


def softmax(x, shift_axis=-1):
    e = np.exp(shifted(x, shift_axis))
    return e / e.sum(axis=-1, keepdims=True)


IDLE = [
    softmax,
    lambda x: softmax(x, None),
    lambda x: shifted(x) - np.log(np.exp(shifted(x)).sum(axis=-1, keepdims=True)),
    lambda x: np.log(np.exp(x - x.max(axis=1)[:, None]).sum(axis=1)) + x.max(axis=1),
]
NEEDED = [
    shifted,
    lambda x: softmax(x, 0),
    lambda x: np.exp(shifted(x)) / (np.exp(shifted(x)).sum(axis=-1, keepdims=True) + 1),
    lambda x: np.exp(shifted(x)) / np.exp(shifted(x)).sum(axis=-1),
    lambda x: softmax(x) + x.max(axis=-1, keepdims=True),
    lambda x: np.exp(2 * shifted(x)) / np.exp(shifted(x)).sum(axis=-1, keepdims=True),
]


@pytest.mark.parametrize("function", IDLE + NEEDED)
def test_the_gradient_is_right_and_skips_an_idle_maximum(function):
    def loss(x):
        return (function(x) * WEIGHTS).sum()

    steps = 1e-6 * np.eye(16).reshape(16, 4, 4)
    expected = np.reshape([(loss(X + step) - loss(X - step)) / 2e-6 for step in steps], (4, 4))
    gradient = rt.jit(rt.grad(loss))
    np.testing.assert_allclose(gradient(X), expected, atol=1e-5)
    assert any("equal" in node.op for node in gradient.graph(X).execution_order) == (function in NEEDED)
