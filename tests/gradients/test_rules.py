"""Gradients of whole programs against finite differences, and of ties, kinks and the race's losses against PyTorch."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opruntime as rt
from support import simulated
from support.arrays import to_device, to_host
from support.differences import check_gradients

WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "perf" / "workloads.py"))["WORKLOADS"]


def assignments(x):
    y = np.sin(x)
    row = y[1]
    y[y > 0.5] = 0
    y[:, ::2] *= x[:, 1:2]
    row += y.T[0]
    y[[2, 0, 2]] = x * 3
    np.add.at(y, ([0, 0], [1, 1]), x[0, :2])
    return y, row


def filled_in_a_loop(x):
    states = np.zeros((4, 3))
    for step, row in enumerate(x):
        states[step + 1] = np.tanh(states[step] + row)
    return states


def linear_algebra(x):
    positive = x @ x.T + np.eye(3)
    return np.linalg.cholesky(positive), np.linalg.inv(positive), np.linalg.solve(positive, x[0])


def branches(x):
    return [rt.cond(x[0, 0] > edge, lambda y: np.sin(y) @ x, lambda y: y * y, x * 2) for edge in (-9, 9)]


PROGRAMS = {
    "assignments": assignments,
    "filled in a loop": filled_in_a_loop,
    "repeated indices": lambda x: x[[0, 0, 2, -1]][:, [1, 1]],
    "einsum": lambda x: (np.einsum("ij,jk,kl->li", x, x, x), np.einsum("ii", x)),
    "sorting": lambda x: np.sort(x, axis=0) * np.arange(3),
    "changing shapes": lambda x: np.concatenate([x[x > 0], x[0]]).cumsum().mean(),
    "linear algebra": linear_algebra,
    "cond": branches,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_passes_finite_differences(name, device):
    check_gradients(PROGRAMS[name], np.random.default_rng(1).normal(size=(3, 3)), device=device)


def test_one_trace_serves_changing_shapes():
    def loss(w, x):
        hidden = np.tanh(np.concatenate([x[1:], x[:1] * w[0]]) @ w)
        return hidden[hidden > 0].sum() / x.shape[0] + np.sort(hidden, axis=0)[-1].mean()

    rng, jitted = np.random.default_rng(0), rt.jit(rt.grad(loss, (0, 1)), dynamic=True)
    for rows in (5, 9, 4, 12):
        w, x = rng.normal(size=(3, 3)), rng.normal(size=(rows, 3))
        for got, want in zip(jitted(w, x), rt.grad(loss, (0, 1))(w, x), strict=True):
            assert_allclose(got, want, atol=1e-12)
    assert jitted.cache_info().traces == 1


KINKS = {  # NumPy's spelling, then PyTorch's if it differs
    "maximum": lambda xp, x: xp.maximum(x, xp.zeros_like(x)) + 3 * xp.minimum(x, x[[1, 0, 3, 2, 5, 4]]),
    "maximum of a number": (lambda xp, x: xp.maximum(x, 0), lambda xp, x: xp.maximum(x, xp.tensor(0.0))),
    "fmax": lambda xp, x: xp.fmax(x, x[[1, 0, 3, 2, 5, 4]]) + 3 * xp.fmin(x, x * 0),
    "max": lambda xp, x: xp.amax(x) + 3 * xp.amin(x[:4]),
    "clip": lambda xp, x: xp.clip(x, 0, 2) + 3 * xp.clip(x, None, 0),
    "abs": lambda xp, x: xp.abs(x),
    "sqrt": lambda xp, x: xp.sqrt(x[:4]),
    "power": lambda xp, x: x**0 + x**1 + x**2 + xp.abs(x) ** x[2],
    "exponent": lambda xp, x: xp.abs(x) ** (x[2] * x[[2, 0, 0, 1, 2, 3]]),
    "norm": lambda xp, x: xp.linalg.norm(x[:2]) + xp.linalg.norm(x, 1) + xp.linalg.norm(x, np.inf),
    "std": (lambda xp, x: x[2:4].std(), lambda xp, x: x[2:4].std(correction=0)),
    "prod": lambda xp, x: x.prod() + x[1:].prod() + x[2:].prod(),
    "cumprod": lambda xp, x: xp.cumprod(x[[2, 0, 4, 1, 3]], 0),
    "sort": (lambda xp, x: xp.sort(x), lambda xp, x: xp.sort(x, stable=True)[0]),
    "running max": (lambda xp, x: xp.maximum.accumulate(x), lambda xp, x: xp.cummax(x, 0)[0]),
    "where": lambda xp, x: xp.where(x > 0, x, 0.1 * x),
    "logaddexp": lambda xp, x: xp.logaddexp(x * 500, x[0]),
    "hypot": lambda xp, x: xp.hypot(x, x[[1, 2, 3, 4, 5, 0]]),
    "arctan2": lambda xp, x: xp.arctan2(x, x[[1, 2, 3, 4, 5, 0]]),
    "steps": lambda xp, x: xp.sign(x) + xp.floor(x) + xp.round(x) + x % 2,
}


@pytest.mark.parametrize("name", KINKS)
def test_ties_and_kinks_follow_pytorch(mode, name):
    torch = pytest.importorskip("torch")
    ours, theirs = KINKS[name] if isinstance(KINKS[name], tuple) else [KINKS[name]] * 2
    x = np.array([0.0, 0.0, 2.0, 2.0, -1.0, -2.0])
    twin = torch.tensor(x, requires_grad=True)
    out = theirs(torch, twin)
    cotangent = np.arange(1.0, out.numel() + 1).reshape(out.shape)
    out.backward(torch.tensor(cotangent))
    (gradient,) = mode(lambda x, cotangent: rt.vjp(partial(ours, np), x)[1](cotangent))(x, cotangent)
    assert_allclose(gradient, twin.grad, atol=1e-12)


@pytest.mark.parametrize("name", ["mlp_tiny", "mlp_small", "lstm", "gru_odd", "gpt"])
def test_the_races_losses_give_pytorchs_gradients(name, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and name != "mlp_tiny" and simulated.is_installed():
        pytest.skip("too slow to simulate")
    work = WORKLOADS[name]()
    twins = {key: torch.tensor(value, requires_grad=True) for key, value in work.params.items()}
    want = work.loss(torch, twins, *map(torch.tensor, work.batches[0]))
    want.backward()
    both = rt.value_and_grad(partial(work.loss, np))
    for function in (both, rt.jit(both), rt.value_and_grad(rt.jit(partial(work.loss, np)))):
        loss, gradients = to_host(function(*to_device((work.params, *work.batches[0]), device)))
        assert_allclose(loss, want.item(), rtol=1e-5)
        for key, twin in twins.items():
            assert np.linalg.norm(gradients[key] - twin.grad.numpy()) <= 1e-3 * twin.grad.norm().item(), key
