"""The gradient of a loop that fills an array takes memory in proportion to that array."""

import numpy as np
import pytest

import opruntime as rt


def stacked(w, xs):
    states = [np.zeros_like(xs[0])]
    for x in xs[1:]:
        states.append(np.tanh(states[-1] @ w + x))
    return (np.stack(states) ** 2).sum()


def written_by_row(w, xs):
    h = np.zeros_like(xs)
    for t in range(1, len(xs)):
        h[t] = np.tanh(h[t - 1] @ w + xs[t])
    return (h * h).sum()


@pytest.mark.parametrize("loss", [stacked, written_by_row])
def test_no_iteration_copies_the_whole_array(loss, device):
    rng = np.random.default_rng(0)
    w, xs, direction = rng.normal(size=(16, 16)) / 6, rng.normal(size=(40, 8, 16)), rng.normal(size=(16, 16))
    slope = rt.jit(rt.grad(loss), device=device)
    expected = (loss(w + 1e-6 * direction, xs) - loss(w - 1e-6 * direction, xs)) / 2e-6
    assert float((slope(w, xs) * direction).sum()) == pytest.approx(expected, rel=1e-6)
    graph = slope.graph(w, xs)
    assert graph.arena_size < 6 * xs.nbytes
    if device == "cpu":
        assert sum(node.op == "copy" and node.runtime_info.work_size >= xs.size for node in graph.execution_order) < 3
