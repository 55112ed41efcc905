"""Gradient rules of the user's own."""

from functools import partial

import numpy as np
import pytest

import opruntime as rt
from support.differences import check_gradients

X = np.array([1.0, -2.0, 3.0])


def with_rule(function, forward, backward, **options):
    custom = rt.custom_vjp(function, **options)
    custom.defvjp(forward, backward)
    return custom


@partial(rt.custom_vjp, nondiff_argnums=(0,))
def clip_gradient(bound, x):
    return x


clip_gradient.defvjp(lambda bound, x: (x, None), lambda bound, _, g: (np.clip(g, -bound, bound),))


@pytest.mark.parametrize("inner", [lambda f: f, rt.jit, rt.recompute], ids=["plain", "jit", "recompute"])
def test_the_rule_is_used(mode, xp, inner):
    loss = inner(lambda x: (clip_gradient(3.0, x=x * 2) ** 2).sum() / 2)
    value, gradient = mode(rt.value_and_grad(loss))(xp.asarray(X))
    assert (float(value), gradient.tolist()) == (28, [4, -6, 6])
    assert float(mode(loss)(xp.asarray(X))) == 28


def test_the_rule_is_used_in_a_branch(mode):
    gradient = rt.grad(lambda x: rt.cond(x[0] > 0, lambda: clip_gradient(0.5, x) * x, lambda: x).sum())
    assert mode(gradient)(X).tolist() == [1.5, -2.5, 3.5]


def test_the_rule_holds_at_second_order(mode):
    """As in JAX, `fwd` may call the function itself."""
    doubled = rt.custom_vjp(lambda x: x * x)
    doubled.defvjp(lambda x: (doubled(x), x), lambda x, g: (4 * x * g,))
    assert mode(rt.grad(rt.grad(lambda x: doubled(x) ** 2)))(1.0) == 8 * 4 + 8


def test_in_a_traced_branch_fwd_may_call_the_function_at_any_order():
    doubled = rt.custom_vjp(lambda x: x * x)
    doubled.defvjp(lambda x: (doubled(x), x), lambda x, g: (4 * x * g,))
    gradient = rt.grad(lambda x: rt.cond(x > 0, doubled, np.sin, x))
    assert rt.jit(gradient)(np.float64(1)) == 4
    assert rt.jit(rt.grad(gradient), strict=True)(np.float64(1)) == 4


def test_trees_integers_and_closures():
    def program(a, b):
        def function(pair, index, power=2):
            return {"y": pair["a"][index] ** power * b.sum(), "rest": (pair["b"] * 3, index + 1)}

        def backward(residuals, g):
            x, index, power = residuals
            of_a = np.zeros_like(x)
            np.add.at(of_a, index, g["y"] * power * x[index] ** (power - 1) * b.sum())
            return {"a": of_a, "b": g["rest"][0] * 3}, None, None

        custom = with_rule(function, lambda pair, *rest: (function(pair, *rest), (pair["a"], *rest)), backward)
        return custom({"a": a, "b": b}, np.array([0, 0, 2])), custom({"a": b, "b": X}, np.array([1]))["y"]

    check_gradients(program, X.copy(), X + 0.5)


def test_it_gives_a_rule_to_an_op_that_has_none(mode):
    def forward(x):
        values, vectors = np.linalg.eigh(x)
        return values, vectors

    eigenvalues = with_rule(lambda x: forward(x)[0], forward, lambda v, g: ((v * g) @ v.T,))
    assert mode(rt.grad(lambda x: eigenvalues(x)[0]))(np.diag([2.0, 1.0])).tolist() == [[0, 0], [0, 1]]


def test_residuals_are_as_the_forward_pass_left_them(mode):
    scaled = with_rule(np.multiply, lambda x, y: (x * y, y), lambda y, g: (g * y, None))

    def loss(x, y):
        out = scaled(x, y)
        y[:] = 0
        return out.sum()

    assert mode(rt.grad(loss))(X, X.copy()).tolist() == X.tolist()


def test_so_are_the_arguments_that_are_not_differentiated():
    scaled = with_rule(np.multiply, lambda y, x: (x * y, None), lambda y, _, g: (g * y,), nondiff_argnums=(0,))
    y = X.copy()
    _, pullback = rt.vjp(partial(scaled, y), X)
    y[:] = 0
    assert pullback(np.ones(3))[0].tolist() == X.tolist()


def test_a_rule_may_write_to_what_it_is_given(mode):
    def backward(x, g):
        g[x < 0] = 0
        x *= 0
        return (g,)

    relu = with_rule(np.abs, lambda x: (np.maximum(x, 0), x), backward)
    assert mode(rt.grad(lambda x: ((relu(x) + x) * x).sum()))(X).tolist() == [4, -4, 12]


@pytest.mark.parametrize(
    ("forward", "backward", "error", "message"),
    [
        (lambda x: x, None, TypeError, r"fwd of sin.*pair"),
        (lambda x: (x, x), lambda x, g: g, TypeError, r"bwd of sin.*tuple of 1"),
        (lambda x: (x, x), lambda x, g: (g[:2],), ValueError, r"bwd of sin has shape \(2,\)"),
        (lambda x: (x, x), lambda x, g: ([g],), TypeError, "bwd of sin"),
    ],
)
def test_a_faulty_rule_is_named(mode, forward, backward, error, message):
    custom = with_rule(np.sin, forward, backward or forward)
    with pytest.raises(error, match=message):
        mode(rt.grad(lambda x: custom(x).sum()))(X)


def test_misuse_is_refused():
    with pytest.raises(TypeError, match=r"sin\.defvjp"):
        rt.grad(rt.custom_vjp(np.sin))(1.0)
    with pytest.raises(TypeError, match="function"):
        rt.custom_vjp(3)
    with pytest.raises(TypeError, match="nondiff_argnums"):
        rt.grad(with_rule(np.sin, np.sin, np.sin, nondiff_argnums=(1,)))(1.0)


def test_a_rule_for_a_ufunc_replays():
    scaled = with_rule(np.multiply, lambda x, y: (x * y, y), lambda y, g: (2 * g * y, None))
    assert rt.jit(rt.grad(lambda x: scaled(x, X).sum()), strict=True)(X.copy()).tolist() == (2 * X).tolist()
