"""A jitted function that is called inside an eager gradient."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opruntime as rt
from opruntime import trees
from opruntime.primitives.dispatch import state
from support.arrays import to_host
from support.differences import check_gradients

RNG = np.random.default_rng(0)


def layer(w, x):
    return np.tanh(x @ w) * x.sum(axis=1, keepdims=True)


def assert_trees_close(got, want):
    for pair in zip(trees.leaves(to_host(got)), trees.leaves(to_host(want)), strict=True):
        assert_allclose(*map(np.asarray, pair), atol=1e-12)


def test_it_is_one_entry_with_cached_graphs(xp):
    jitted, entries = rt.jit(layer), []

    def loss(w, x, layer):
        before = len(state.tapes[-1].entries)
        out = layer(w, layer(w, x))
        entries.append(len(state.tapes[-1].entries) - before)
        return out.sum()

    for rows in (4, 4, 5, 6, 7, 4):
        w, x = xp.asarray(RNG.normal(size=(3, 3))), xp.asarray(RNG.normal(size=(rows, 3)))
        got = rt.grad(loss, (0, 1))(w, x, jitted)
        assert entries[-1] == 2
        assert_trees_close(got, rt.grad(loss, (0, 1))(w, x, layer))
    assert jitted.cache_info().traces <= 3
    assert type(jitted(w, x)) is xp.ndarray


def test_its_backward_pass_runs_no_eager_op():
    jitted, w = rt.jit(layer), np.eye(3)
    out, pullback = rt.vjp(jitted, w, w + 1)
    rt.op_cache_clear()
    pullback(out)
    assert rt.op_cache_info().traces <= 1  # a copy of the cotangent


def scale_in_place(x, y):
    x[1:] *= y[:-1]
    return x[0]


CALLERS = {
    "argument returned": (lambda x, y: (x, y * x), lambda f, x: f(x, x * 2)),
    "views returned": (lambda x: (x.T, (y := x * x)[0], y), lambda f, x: f(x[1:])),
    "one argument twice": (lambda x, y: x * np.sin(y), lambda f, x: f(x, x)),
    "overlapping views": (lambda x, y: x * np.sin(y), lambda f, x: f(x[1:], x[:-1])),
    "write": (scale_in_place, lambda f, x: (f(y := x + 1, x), y)),
    "write to a view": (scale_in_place, lambda f, x: (f((y := x + 1).T[::2], x[:2]), y)),
    "write to the argument": (scale_in_place, lambda f, x: f(x, x * 2)),
    "overlapping write": (scale_in_place, lambda f, x: (f(y := x + 1, y), y)),
    "write to zeros": (lambda out, x: out.__iadd__(x * x).sum(), lambda f, x: (f(y := np.zeros((3, 3)), x), y)),
    "changed afterwards": (lambda x: np.exp(x) * x, lambda f, x: (f(y := x + 1).__imul__(y), y.__imul__(x))),
    "unused result": (lambda x: (np.sqrt(x - x), x * x), lambda f, x: f(x)[1]),
    "integers": (lambda x, i: (x[i] ** 2, x.argmax()), lambda f, x: f(x, np.array([0, 0, 2]))),
    "scalars": (lambda x, s, t: x * s**2 * t, lambda f, x: [f(x, x.sum(), t) for t in (0.5, 1.5, 2.5)]),
    "constant": (lambda x: np.ones(3), lambda f, x: f(x) * x),
    "mask": (lambda x: x[x > 0] ** 2, lambda f, x: f(x)),
    "library": (lambda x: np.linalg.inv(x @ x.T + np.eye(3)), lambda f, x: f(x)),
    "cond": (lambda x: rt.cond(x.sum() > 0, np.sin, np.square, x), lambda f, x: (f(x), f(-x))),
    "gradient inside": (rt.grad(lambda x: np.sin(x * x).sum()), lambda f, x: f(x)),
    "recompute inside": (rt.recompute(lambda x: np.sin(x @ x)), lambda f, x: f(x)),
    "recompute around": (lambda x: np.sin(x @ x), lambda f, x: rt.recompute(lambda x: f(x * 2) * x)(x)),
    "stop_gradient": (lambda x: x * x + 0 * rt.stop_gradient(x), lambda f, x: f(x)),
}


@pytest.mark.parametrize("name", CALLERS)
def test_it_passes_finite_differences(name):
    function, caller = CALLERS[name]
    jitted = rt.jit(function)
    check_gradients(lambda x: caller(jitted, x), np.random.default_rng(2).normal(size=(3, 3)))


def test_it_differentiates_what_the_function_closes_over(device):
    class Model:
        def __init__(self):
            self.w, self.calls = rt.asarray(np.arange(3.0), device), rt.asarray(0, device)

        @rt.jit
        def loss(self, x):
            self.calls += 1
            return (self.w**2 * x).sum()

    model = Model()
    for step in (1, 2, 4):
        assert rt.grad(model.loss, wrt=model.w)(np.full(3, 0.5)).tolist() == [0, step, 2 * step]
        model.w *= 2
    assert model.calls == 3 and model.loss.cache_info().traces == 1
    assert rt.grad(lambda x: rt.jit(lambda: (x * x).sum())())(model.w).tolist() == [0, 16, 32]


def test_a_pullback_outlives_later_calls_and_can_be_differentiated():
    jitted, x = rt.jit(lambda x: np.sin(x) * x), np.arange(3.0)
    _, pullback = rt.vjp(jitted, x)
    rt.vjp(jitted, x + 1)
    jitted.cache_clear()
    want = np.cos(x) * x + np.sin(x)
    assert_allclose(pullback(np.ones(3))[0], want)
    assert_allclose(rt.grad(lambda g: pullback(g)[0].sum())(x), want)


def test_plain_arrays_may_change_after_the_call(xp):
    given, hidden = xp.asarray([1.0, 2.0]), xp.asarray([3.0, 4.0])
    jitted = rt.jit(lambda x, given: (x * given + x * x * hidden).sum())
    _, pullback = rt.vjp(lambda x: jitted(x, given), xp.ones(2))
    given[:] = hidden[:] = 0
    assert pullback(1.0)[0].tolist() == [7, 10]


def test_an_op_without_a_rule_matters_only_if_it_is_needed():
    jitted = rt.jit(lambda x: (x * x, np.linalg.cond(x)))
    assert rt.grad(lambda x: jitted(x)[0].sum())(np.eye(2)).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(NotImplementedError, match="cond"):
        rt.grad(lambda x: jitted(x)[1].sum())(np.eye(2))


def test_the_pullback_of_a_jitted_cond_has_a_gradient():
    _, pullback = rt.vjp(rt.jit(lambda x: rt.cond(x.sum() > 0, np.sin, np.cos, x)), np.ones(2))
    np.testing.assert_allclose(rt.grad(lambda cotangent: pullback(cotangent)[0].sum())(np.ones(2)), np.cos([1, 1]))


def _with_rule(backward):
    function = rt.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (backward(g),))
    return function


def _as_op(backward):
    return rt.define_op("same", lambda x: (x.shape, x.dtype), cpu=np.copy, gradient=lambda g, out, x: backward(g))


@pytest.mark.parametrize("define", [_with_rule, _as_op])
@pytest.mark.parametrize("rule", ["scalar", "array", "draw", "count"])
def test_a_rule_sees_the_state_of_each_call(define, rule):
    def history(jit):
        def count(g):
            nonlocal calls
            calls += 1
            return g * calls

        rules = {
            "scalar": lambda g: g * strength,
            "array": lambda g: g * (weights + 1),
            "draw": lambda g: g * np.random.rand(),
            "count": count,
        }
        np.random.seed(0)
        f, weights, calls, found = jit(define(rules[rule])), np.ones(1), 0, []
        for strength in (1.0, 2.0, 3.0, 4.0):
            weights[0] = strength
            found.append(rt.grad(lambda x: f(x).sum())(np.ones(1))[0])
        return found

    assert history(rt.jit) == history(lambda function: function)


def test_a_rule_that_reads_only_constants_is_compiled():
    f = rt.jit(_with_rule(lambda g: np.clip(g, -0.5, 0.5)))
    assert [rt.grad(lambda x: f(x).sum())(np.ones(1))[0] for _ in range(3)] == [0.5] * 3
    assert f.cache_info().hits == 2
