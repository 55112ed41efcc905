"""`recompute` gives the same gradients from less memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opruntime as rt
from support.differences import check_gradients


def block(x, up, down):
    return x + np.tanh(np.tanh(x @ up) @ down)


def network(block):
    def loss(weights, x):
        for up, down in weights:
            x = block(x, up, down)
        return (x * x).mean()

    return rt.grad(loss)


def sample(rows, width=16):
    rng = np.random.default_rng(0)
    weights = [[rng.normal(size=shape) / 8 for shape in ((width, 2 * width), (2 * width, width))] for _ in range(32)]
    return weights, rng.normal(size=(rows, width))


def flat(gradients):
    return np.concatenate([part.ravel() for pair in gradients for part in pair])


def test_it_halves_the_arena_of_32_blocks(device):
    plain, lean = (rt.jit(network(each), device=device) for each in (block, rt.recompute(block)))
    assert lean.graph(*sample(512)).arena_size <= plain.graph(*sample(512)).arena_size / 2
    assert_allclose(flat(lean(*sample(4))), flat(plain(*sample(4))), atol=1e-12)


def test_it_halves_the_memory_of_an_eager_gradient():
    arguments, peaks, gradients = sample(512), [], []
    for each in (block, rt.recompute(block)):
        tracemalloc.start()
        try:
            gradients.append(flat(network(each)(*arguments)))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] <= peaks[0] / 2
    assert_allclose(*gradients, atol=1e-12)


def writes(x):
    y = x * 2
    np.asarray(y[0])

    @rt.recompute
    def change(z):
        np.add.at(y, [0, 0], z[:2])
        y[1] *= y[2]
        z[2] = np.sin(y[0])
        return y * z

    return change(x), y


def stores(x):
    kept = []
    out = rt.recompute(lambda: (kept.append(np.exp(x)), np.sin(kept[0]))[1])()
    return out, kept, np.exp(x)


PROGRAMS = {
    "writes": writes,
    "stores": stores,
    "shared work": lambda x: (np.sin(x), rt.recompute(lambda x: np.sin(x) * x)(x), rt.recompute(np.sin)(x)),
    "nested": rt.recompute(lambda x: np.sin(rt.recompute(np.cos)(x * x))),
    "gradient inside": rt.recompute(rt.grad(lambda x: rt.recompute(np.sin)(x * x).sum())),
    "indices": rt.recompute(lambda x: np.concatenate([x[x > 0], np.sort(x)[[0, 0]].ravel()]) ** 2),
    "library": rt.recompute(lambda x: np.linalg.inv(x @ x.T + np.eye(3)) * x),
    "cond": rt.recompute(lambda x: rt.cond(x.sum() > 0, np.sin, np.square, x * 2) * x),
    "in a branch": lambda x: rt.cond(x.sum() < 99, rt.recompute(lambda x: np.sin(x * x)), np.square, x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_passes_finite_differences(name):
    check_gradients(PROGRAMS[name], np.random.default_rng(3).normal(size=(3, 3)))


def test_it_sees_the_same_mask_twice_and_writes_once(mode, device):
    calls = rt.asarray(0, device)

    @rt.recompute
    def dropout(x):
        calls[...] += 1
        return x * x * (rt.random.bernoulli(64))

    @mode
    def step(x):
        gradient, out = rt.grad(lambda x: ((out := dropout(x)).sum(), out), has_aux=True)(x)
        return gradient, out

    masks = set()
    for _ in range(3):
        gradient, out = step(rt.asarray(np.ones(64), device))
        assert gradient.tolist() == (2 * out).tolist()
        masks.add(tuple(out.tolist()))
    assert len(masks) == calls == 3


def test_it_sees_shared_memory_as_each_op_did():
    buffer = np.zeros(2)
    shared = rt.asarray(buffer)

    @rt.recompute
    def loss(x):
        buffer[:] = 2
        first = x * shared
        buffer[:] = 3
        return (first * shared * x).sum()

    assert rt.grad(loss)(np.ones(2)).tolist() == [12, 12]


def test_it_sees_numpys_draws_once(mode):
    rng = np.random.default_rng(0)
    dropout = rt.recompute(lambda x: x * x * (rng.random(64) < 0.5))
    gradient, out = mode(rt.grad(lambda x: ((out := dropout(x)).sum(), out), has_aux=True))(np.ones(64))
    assert gradient.tolist() == (2 * out).tolist() == (2.0 * (np.random.default_rng(0).random(64) < 0.5)).tolist()
