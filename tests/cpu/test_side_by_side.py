"""Threads share a loop's batch only if its examples are independent."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends import get_device

STEPS, WIDTH = 40, 72


def gated(h, x, w):
    z = h @ w + x
    return np.tanh(np.concatenate([z[:, 30:] * z[:, :42], z[:, :30]], axis=1))


def normalised(h, x, w):
    z = h @ w + x
    return z / np.abs(z).max(axis=1, keepdims=True)


def centred_over_the_batch(h, x, w):
    z = h @ w + x
    return np.tanh(z - z.mean(axis=0))


CELLS = {
    "plain": (lambda h, x, w: np.tanh(h @ w + x), True),
    "gated": (gated, True),
    "normalised": (normalised, True),
    "centred": (centred_over_the_batch, False),
    "reversed batch": (lambda h, x, w: np.tanh((h @ w)[::-1] + x), False),
    "rolled batch": (lambda h, x, w: np.tanh(np.roll(h @ w, 1, axis=0) + x), False),
    "first example": (lambda h, x, w: np.tanh(h @ w + h[0] + x), False),
    "one element": (lambda h, x, w: np.tanh(h @ w + x) * np.cos(h[-1, 0]), False),
    "total": (lambda h, x, w: np.tanh(h @ w + x) * np.cos(h.sum() / 99), False),
    "mixed examples": (lambda h, x, w: np.tanh(h @ h.T @ h @ w / 99 + x), False),
    "turned": (lambda h, x, w: np.tanh((h @ w).T.reshape(h.shape) + x), False),
    "row numbers": (lambda h, x, w: np.tanh(h @ w + x + np.arange(len(h))[:, None] * x[:, :1] / 9), None),
}


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("name", CELLS)
def test_states_and_gradients(name, threads, monkeypatch):
    monkeypatch.setattr(type(get_device("cpu")), "loop_threads", threads)
    cell, is_shared = CELLS[name]

    def states(w, xs, h):
        return rt.scan(lambda h, x: (cell(h, x, w), h), h, xs)[1]

    def gradient(w, xs, h):
        return rt.grad(lambda w: (states(w, xs, h) ** 2).mean())(w)

    rng = np.random.default_rng(0)
    for function in (states, gradient) if is_shared else (states,):
        step = rt.jit(function, strict=True)
        for steps in (STEPS, STEPS + 1, 5):
            arrays = [rng.standard_normal(shape) / 16 for shape in [(WIDTH, WIDTH), (steps, 12, WIDTH), (12, WIDTH)]]
            np.testing.assert_allclose(step(*arrays), function(*arrays), atol=1e-10)
            loops = [node.spec.op for node in step.graph(*arrays).execution_order].count("side_by_side")
            assert is_shared is None or steps < STEPS or loops == is_shared * (1 + (function is gradient))
