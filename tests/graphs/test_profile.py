"""`f.profile`: its table, its trace file, and that it changes nothing."""

import json
import linecache
import time
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt


@rt.jit
def step(w, x):
    hidden = x @ w
    w *= 0.5
    return np.tanh(hidden).sum()


def test_each_kernel_has_its_work_and_its_line(xp, tmp_path):
    w, x = xp.ones((20, 30), np.float32), xp.ones((10, 20), np.float32)
    profile = step.profile(w, x)
    assert (w == 1).all()

    product = next(kernel for kernel in profile.kernels if kernel.op == "matmul")
    assert (product.flops, product.bytes) == (2 * 10 * 20 * 30, 4 * (200 + 600 + 300))
    assert product.source == f"{__file__}:16"
    assert product.gflops == pytest.approx(product.flops / product.seconds / 1e9)
    assert "test_profile.py:16" in str(profile)

    profile.save_trace(tmp_path / "step.json")
    events = json.loads((tmp_path / "step.json").read_bytes())["traceEvents"]
    assert [(event["name"], event["ph"]) for event in events] == [(kernel.op, "X") for kernel in profile.parts]
    assert events[1]["ts"] == events[0]["dur"]


def test_a_convolution_and_its_gradients_do_equal_work():
    gradient = rt.jit(rt.grad(lambda x, w: np.sin(rt.nn.conv2d(x, w)).sum(), argnums=(0, 1)))
    kernels = gradient.profile(np.ones((2, 3, 6, 6)), np.ones((5, 3, 3, 3))).kernels
    assert [kernel.flops for kernel in kernels if kernel.op.startswith("conv")] == [2 * (2 * 5 * 4 * 4) * 27] * 3


def test_a_call_that_can_be_one_graph_has_its_guards_and_library_calls_timed_on_copies():
    def update(state):
        state.t += 1
        state.w += np.linalg.eigvalsh(np.diag(state.w)) * state.rng.random()

    f, state = rt.jit(update), SimpleNamespace(t=0, w=np.ones(3), rng=np.random.default_rng(0))
    parts = f.profile(state).parts
    assert (parts[0].op, parts[-1].op) == ("guards", "results") and all(part.seconds > 0 for part in parts)
    assert any("eigvalsh" in part.op for part in parts)
    assert (state.t, state.w.tolist(), state.rng.random()) == (0, [1, 1, 1], np.random.default_rng(0).random())


def test_a_call_with_host_nodes_runs_once_and_is_accounted_for(xp, capsys):
    def update(state, x):
        state.w += x @ x * state.rng.random()

    def epoch(state, x):
        for _ in range(3):
            update(state, x)
            time.sleep(0.01)
        state.t += 1
        print("done")

    f, x = rt.jit(epoch), xp.ones((32, 32))
    mine, theirs = (SimpleNamespace(t=0, w=xp.zeros((32, 32)), rng=np.random.default_rng(0)) for _ in range(2))
    profile = f.profile(mine, x)
    assert capsys.readouterr().out == "done\n" and f.cache_info() == (0, 0, 0, 0)
    epoch(theirs, x)
    assert (mine.t, mine.rng.random()) == (1, theirs.rng.random()) and (mine.w == theirs.w).all()

    sleeps = [part for part in profile.parts if part.op == "host node: time.sleep"]
    assert sum(part.seconds for part in sleeps) >= 0.03
    assert {part.source for part in sleeps} == {f"{__file__}:{epoch.__code__.co_firstlineno + 3}"}
    work = [sum(kernel.flops for kernel in p.kernels) for p in (profile, rt.jit(update).profile(mine, x))]
    assert work[0] == 3 * work[1] > 0
    assert "host node: print" in str(profile) and "guards" in str(profile)


def test_what_runs_as_plain_python_is_accounted_for():
    def step(x):
        try:
            x = x[int(x.sum())]
        except IndexError:
            time.sleep(0.01)

    assert max(rt.jit(step).profile(np.full(2, 9.0)).parts, key=lambda part: part.seconds).op == "plain Python"


def scaled(x, w, scale):
    hidden = x @ w
    scores = hidden / scale
    return np.tanh(scores) @ w.T.copy()


def promoting_sources(function, *arguments):
    profile = rt.jit(function).profile(*arguments)
    return [linecache.getline(*line).strip() for line in profile.promotions], str(profile)


X32, W32 = np.ones((4, 3), np.float32), np.ones((3, 3), np.float32)


def gradient_of_scaled(x, w, scale):
    return rt.grad(lambda w: scaled(x, w, scale).sum())(w)


def scaled_in_a_scan(x, w, scale):
    return rt.scan(lambda carry, row: (carry, scaled(row, w, scale)), x, x)[1]


def scaled_between_prints(x, w, scale):
    print(x.sum())
    y = scaled(x, w, scale)
    print(y.sum())
    return y @ w


@pytest.mark.parametrize("function", [scaled, gradient_of_scaled, scaled_in_a_scan, scaled_between_prints])
def test_it_points_at_the_one_line_that_promotes_to_float64(function):
    sources, text = promoting_sources(function, X32, W32, np.sqrt(3))
    assert sources == ["scores = hidden / scale"]
    assert "promotes to float64: scores = hidden / scale" in text
    sources, text = promoting_sources(function, X32, W32, 3**0.5)
    assert sources == [] and "float64" not in text


def test_float64_that_ends_within_its_line_is_no_promotion():
    def update(w, x, rate):
        w -= rate * (x.T @ x)
        return rt.nn.layer_norm(x @ w, (3,)).mean()

    assert promoting_sources(update, W32.copy(), X32, np.float64(0.1))[0] == []
    assert promoting_sources(scaled, X32.astype(float), W32.astype(float), np.sqrt(3))[0] == []
