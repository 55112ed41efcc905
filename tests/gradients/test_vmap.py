"""`rt.vmap`, against a Python loop over the examples."""

from dataclasses import dataclass

import numpy as np
import pytest

import opruntime as rt
from support.arrays import assert_trees_close, to_device
from support.differences import check_gradients

RNG = np.random.default_rng(0)
W, TABLE, KERNEL = RNG.normal(size=(3, 3)), RNG.normal(size=(5, 3)), RNG.normal(size=(2, 1, 2, 2))


def normal(*shape):
    return RNG.normal(size=shape)


def looped(function):
    def run(*arguments):
        results = [function(*[x[index] for x in arguments]) for index in range(len(arguments[0]))]
        return rt.tree.map(lambda *parts: np.stack(parts), *results)

    return run


def writes(x):
    out = np.zeros((2, 3))
    out[0] = x
    row = out[1]
    row[::2] += x[:2]
    out.T[1] *= 3
    np.add.at(out, (0, np.argmax(x)), x[0])
    return out


def recurrent(x):
    return rt.scan(lambda h, row: (np.tanh(h @ W + row * x), h.sum()), np.zeros(3), TABLE)


def halving(x):
    return rt.while_loop(lambda s: (s * s).sum() > 0.3, lambda s: np.sin(s) * 0.7, x * 1)


def counted(x):
    return rt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.sin(s[1]) * x), (0, np.ones(3)))[1]


@rt.custom_vjp
def softplus(x, scale):
    return np.log1p(np.exp(rt.stop_gradient(x * scale)))


def _softplus_backward(kept, g):
    x, scale = kept
    slope = g / (1 + np.exp(-x * scale))
    return slope * scale, (slope * x).sum()


softplus.defvjp(lambda x, scale: (softplus(x, scale), (x, scale)), _softplus_backward)


def convolved(x):
    images = np.outer(x, x)[None, None]
    shared = rt.nn.max_pool2d(rt.nn.conv2d(images, KERNEL), 2)
    return shared, rt.nn.avg_pool2d(rt.nn.conv2d(images, KERNEL * x[0], x[:2]), 2)


FUNCTIONS = {
    "writes": writes,
    "products": lambda x: (W @ x, x @ W, x @ x, np.outer(x, x) @ np.outer(x, W[0]), np.stack([W, W.T]) @ x),
    "lookup": lambda x: TABLE[np.argmax(x)] * x,
    "scan": recurrent,
    "while of each example": halving,
    "while of all": counted,
    "cond of each example": lambda x: rt.cond(x[0] > 0, lambda: np.sqrt(x[0]) * x, lambda: x @ W),
    "cond that may fail": lambda x: rt.cond(x[0] > 0, lambda: x[(x[0] < 0) * 9] * x, lambda: x * x),
    "cond of all": lambda x: rt.cond(rt.asarray(W)[0, 0] > 0, lambda: (np.sin(x), W[0]), lambda: (W[1], W[2])),
    "mask": lambda x: (x[x > 0] ** 3).sum(),
    "library": lambda x: (np.linalg.solve(W, x), np.linalg.inv(np.outer(x, x) + np.eye(3))),
    "custom rule": lambda x: softplus(x, x[0]) * x,
    "recompute": rt.recompute(lambda x: np.tanh(np.sin(x) @ W)),
    "gradient": lambda x: rt.grad(lambda x: (recurrent(x)[1] ** 2).sum() + halving(x).sum())(x),
    "vmap": lambda x: rt.vmap(lambda row: np.sin(row * x).sum())(TABLE),
    "jit": rt.jit(lambda x: np.cumsum(np.ones(3) * x)),
    "images": convolved,
}
XS = np.array([[0.5, -1.1, 2.0], [-0.3, 0.2, 0.1], [1.5, 0.7, -0.9], [-2.0, -1.0, -0.4]])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_is_the_loop(strictly, name):
    assert_trees_close(strictly(rt.vmap(FUNCTIONS[name]))(XS), looped(rt.jit(FUNCTIONS[name]))(XS))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_go_through_it(name):
    check_gradients(rt.vmap(FUNCTIONS[name]), XS, strict=True)


@pytest.mark.parametrize("name", ["writes", "scan", "while of each example", "cond of each example", "library"])
def test_on_the_gpu(cuda, strictly, name):
    got = strictly(rt.vmap(FUNCTIONS[name]))(to_device(XS, "cuda"))
    assert all(isinstance(leaf, cuda.ndarray) for leaf in rt.tree.leaves(got))
    assert_trees_close(got, looped(rt.jit(FUNCTIONS[name]))(XS))


def test_a_custom_rule_sums_over_the_examples_for_a_shared_argument(strictly):
    got = strictly(rt.grad(lambda scale, xs: rt.vmap(softplus, (0, None))(xs, scale).sum()))(np.float64(0.7), XS)
    assert_trees_close(got, (XS / (1 + np.exp(-0.7 * XS))).sum())


def test_axes_trees_and_keywords(strictly):
    def f(pair, named, scale, *, shift):
        return {"sum": pair[0] * named["a"] + pair[1] + shift, "same": named["b"] * scale}, 1.0, None

    a, b, c, d = normal(3, 4), normal(3), normal(4, 3), normal(2)
    mapping = rt.vmap(f, ((1, None), {"a": -2, "b": None}, None), ({"sum": -1, "same": None}, 0, 0))
    want = {"sum": a * c.T + b[:, None] + XS.T, "same": d * 2}, np.ones(4), None
    assert_trees_close(strictly(mapping)((a, b), {"a": c, "b": d}, 2, shift=XS), want)
    assert_trees_close(strictly(rt.vmap(lambda: W, axis_size=2))(), np.stack([W, W]))


@dataclass
class Layer:
    weight: np.ndarray


class Model:
    def __init__(self, weights):
        self.layers, self.name = [Layer(weights)], "tanh"

    def __call__(self, x):
        return getattr(np, self.name)(x @ self.layers[0].weight)


def test_an_ensemble_of_objects(strictly):
    weights = normal(2, 3, 3)
    got = strictly(rt.vmap(lambda model, x: model(x), (0, None)))(Model(weights), XS)
    assert_trees_close(got, np.tanh(XS @ weights))
    each = strictly(rt.vmap(rt.grad(lambda model, x: model(x).sum()), (None, 0)))(Model(W), XS)
    assert_trees_close(each.layers[0].weight, XS[:, :, None] * (1 - np.tanh(XS @ W) ** 2)[:, None])


def test_writes_reach_the_arguments(strictly):
    def f(x, calls):
        x[1:] *= x[0]
        calls += 1

    xs, calls = XS.T.copy(), np.zeros(1)
    strictly(rt.vmap(f, (1, None)))(xs, calls)
    assert_trees_close([xs.T, calls], [np.column_stack([XS[:, 0], XS[:, 1:] * XS[:, :1]]), np.ones(1)])


def test_python_may_read_what_is_shared(mode):
    def f(x, steps):
        for _ in range(int(steps)):
            x = x * 2 if steps > 1 else x
        return x

    assert_trees_close(mode(rt.vmap(f, (0, None)))(XS, np.array(3)), XS * 8)


def test_the_examples_share_a_draw(strictly):
    noise = strictly(rt.vmap(lambda x: x * 0 + rt.random.normal((3,))))
    first, second = noise(XS), noise(XS)
    assert (first == first[0]).all()
    assert (first != second).all()


def test_a_pullback_can_be_mapped(strictly):
    def jacobian(x):
        return rt.vmap(rt.vjp(lambda x: np.tanh(W @ x), x)[1])(np.eye(3))[0]

    assert_trees_close(strictly(jacobian)(XS[0]), (1 - np.tanh(W @ XS[0]) ** 2)[:, None] * W)


def test_the_number_of_examples_may_change_or_be_zero():
    step = rt.jit(rt.vmap(recurrent), dynamic=True, strict=True)
    for xs in (XS, normal(6, 3)):
        assert_trees_close(step(xs), looped(recurrent)(xs))
    assert step.cache_info().traces == 1
    for function in (step, rt.vmap(recurrent)):
        assert [x.shape for x in function(XS[:0])] == [(0, 3), (0, 5)]


def test_it_returns_the_kind_of_array_that_it_was_given():
    assert type(rt.vmap(np.sin)(XS)) is np.ndarray
    assert type(rt.vmap(np.sin)(rt.asarray(XS))) is rt.Tensor


def _adds_to(x, total):
    total += x


def _draws_in_a_loop(x):
    return rt.while_loop(lambda x: x[0] < 9, lambda x: x + RNG.random(), x)


def _changes_the_first(x, y):
    x += 1
    return y


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.vmap(np.add)(XS, W), ValueError, r"arguments\[0\] has 4, arguments\[1\] has 3"),
        (lambda: rt.vmap(np.add, (0,))(XS, XS), ValueError, "1 entries, for 2"),
        (lambda: rt.vmap(np.add)(XS, 1.0), ValueError, "is a float, and cannot be mapped"),
        (lambda: rt.vmap(np.sin, 2)(XS), ValueError, "has 2 axes"),
        (lambda: rt.vmap(np.sin, None)(XS), ValueError, "no argument is mapped"),
        (lambda: rt.vmap(np.sin, ({"a": 0},))({"b": XS}), ValueError, "has no entry 'b'"),
        (lambda: rt.vmap(np.sin, "0")(XS), TypeError, "must be an int or None"),
        (lambda: rt.vmap(np.sin, 0, None)(XS), ValueError, "differs among the examples"),
        (lambda: rt.vmap(lambda x: x if x[0] > 0 else -x)(XS), rt.TraceError, "differs among the examples"),
        (lambda: rt.vmap(lambda x: x[x > 0])(XS), rt.TraceError, "cannot be stacked"),
        (lambda: rt.vmap(_adds_to, (0, None))(XS, np.zeros(3)), rt.TraceError, "all of them share"),
        (lambda: rt.vmap(_changes_the_first)(*[XS.copy()] * 2), rt.TraceError, "two names"),
        (lambda: rt.vmap(_draws_in_a_loop)(XS), rt.TraceError, "repeat one random draw"),
        (lambda: rt.vmap(lambda i: TABLE[i])(np.array([1, 5])), IndexError, "out of bounds"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*plain Python")
def test_mistakes_are_named(mode, call, error, message):
    with pytest.raises(error, match=message):
        mode(call)()
