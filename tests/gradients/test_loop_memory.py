"""The gradient of a loop that fills an array takes time and memory in proportion to that array."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.ir.symbolic import hint, product
from support.rolled import Plain, Rolled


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


def written_by_column(w, xs):
    xs = xs.transpose(1, 0, 2).copy()
    h = np.zeros_like(xs)
    for t in range(1, xs.shape[1]):
        h[:, t] = np.tanh(h[:, t - 1] @ w + xs[:, t])
    return (h * h).sum()


def written_in_parts(w, xs):
    h = np.zeros((2, *xs.shape))
    upper = h[1]
    for t in range(1, len(xs)):
        h[0, t, :, :8] = np.tanh(upper[t - 1] @ w + xs[t])[:, 8:]
        upper[t] += h[0, t] * xs[t, 1]
    return (h * h).sum()


def read_by_windows(w, xs):
    h = xs.copy()
    for t in range(3, len(xs)):
        h[t : t + 1] = np.tanh((h[t - 3 : t] @ w * xs[::-1][t - 3 : t]).sum(0) * h[0])
    return (h * h).sum()


def written_at_many_indices(w, xs):
    h, rows = xs.copy(), np.array([0, 1, 1])
    for t in range(1, len(xs) - 1):
        h[rows + t] = np.tanh(h[rows + t - 1] @ w) * np.arange(3)[:, None, None]
    return (h * h).sum()


def written_in_branches(w, xs):
    h = np.zeros_like(xs)
    for t in range(1, len(xs)):
        if xs[t, 0, 0] > 0:
            h[t] = np.tanh(h[t - 1] @ w + xs[t])
        else:
            h[t] = h[t - 1] * xs[t]
    return (h * h).sum()


def written_in_a_triangle(w, xs):
    h = np.zeros((len(xs), len(xs)))
    for i in range(1, len(xs)):
        for j in range(1, i):
            h[i][j] = np.tanh(h[i - 1, j] * w[0, 0] + h[i][j - 1] * w[1, 1] + xs[j, 1, 1] * xs[i, 0, 0])
    return (h * h).sum()


LOSSES = [
    *(stacked, written_by_row, written_by_column, written_in_parts, read_by_windows, written_at_many_indices),
    *(written_in_branches, written_in_a_triangle),
]


def largest_work_in_loops(graph):
    depth, largest = 0, 0
    for spec in [part.spec for node in graph.execution_order for part in node.parts or [node]]:
        depth += (spec.op == "jump" and bool(spec.outputs)) - (spec.names == ["repeat"])
        if depth and spec.op == "fused":
            largest = max(largest, *[hint(product(loop.shape)) for loop in spec.attributes])
    return largest


@pytest.mark.parametrize("loss", LOSSES)
def test_no_iteration_copies_the_whole_array(loss):
    rng = np.random.default_rng(0)
    w, xs, dw, dxs = (rng.normal(size=shape) for shape in [(16, 16), (100, 8, 16)] * 2)
    w /= 12
    slope = rt.jit(rt.grad(loss, (0, 1)), strict=True)
    expected = (loss(w + 1e-6 * dw, xs + 1e-6 * dxs) - loss(w - 1e-6 * dw, xs - 1e-6 * dxs)) / 2e-6
    by_w, by_xs = slope(w, xs)
    assert float((by_w * dw).sum() + (by_xs * dxs).sum()) == pytest.approx(expected, rel=1e-6)
    graph = slope.graph(w, xs)
    assert graph.arena_size < 16 * xs.nbytes
    assert 0 < largest_work_in_loops(graph) < xs.size // 10
    assert not any(node.is_host for node in graph.execution_order)


def test_a_scan_that_writes_through_views(device):
    def loss(run, xs):
        h = np.zeros((2, *xs.shape))

        def iteration(t):
            h[1, :, t] = np.tanh(h[1, :, t - 1] + xs[::-1, t]) * h[:, 1][1, t - 2]

        h[1] = xs
        run.count(2, xs.shape[1], iteration)
        return (h * h).sum()

    xs, direction = np.random.default_rng(0).normal(size=(2, 3, 50))
    slope = rt.jit(rt.grad(lambda xs: loss(Rolled, xs)), device=device, strict=True)
    expected = (loss(Plain, xs + 1e-6 * direction) - loss(Plain, xs - 1e-6 * direction)) / 2e-6
    assert float((slope(xs) * direction).sum()) == pytest.approx(expected, rel=1e-6)
    assert 0 < largest_work_in_loops(slope.graph(xs)) < 10


@pytest.mark.parametrize("loss", LOSSES[2:])
def test_the_second_derivative(loss):
    rng = np.random.default_rng(1)
    w, xs, dw = rng.normal(size=(16, 16)) / 12, rng.normal(size=(60, 2, 16)), rng.normal(size=(16, 16))
    slope = rt.jit(rt.grad(loss), strict=True)
    expected = (slope(w + 1e-6 * dw, xs) - slope(w - 1e-6 * dw, xs)) / 2e-6
    found = rt.jit(rt.grad(lambda w, xs: (rt.grad(loss)(w, xs) * dw).sum()), strict=True)(w, xs)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
