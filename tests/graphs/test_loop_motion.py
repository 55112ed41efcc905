"""Work that leaves a loop gives what it gave inside, and work that must stay does."""

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device, to_host

STEPS = 7


def projected(xs, w, h):
    return rt.scan(lambda h, x: (np.tanh(x @ w + h), h), h, xs)


def projected_backwards_from_the_left(xs, w, h):
    return rt.scan(lambda h, x: (np.tanh((w.T @ (2 * x).T).T + h), None), h, xs, reverse=True)[0]


def invariant(xs, w, h):
    return rt.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 1, s[1] * np.exp(xs[2] @ w)), (0, h))[1]


def summed(xs, w, h):
    def step(carry, x):
        h, total, bias = np.tanh(carry[0] + 1), carry[1], carry[2]
        return (h, total + x.T @ h + 1 + np.sin(x * h[:, :1]).T @ h, bias + h.sum(axis=0)), None

    return rt.scan(step, (h, w, w[0]), xs)[0]


def sum_that_is_stacked(xs, w, h):
    return rt.scan(lambda total, x: (total + x.T @ (h * x[:, :1]), total), w, xs)


def sum_that_is_read(xs, w, h):
    return rt.scan(lambda w, x: (w + x.T @ np.tanh(x @ w) / 9, None), w, xs)[0]


def recurrent_gradient(xs, w, h):
    def loss(w, u, b):
        return (rt.scan(lambda h, x: (np.tanh(x @ w + h @ u + b), h), h, xs)[1] ** 2).sum()

    return rt.grad(loss, argnums=(0, 1, 2))(w, w.T @ w, w[0])


PRODUCTS_LEFT = {projected: 0, projected_backwards_from_the_left: 0, invariant: 0, summed: 0}
PRODUCTS_LEFT |= {sum_that_is_stacked: 1, sum_that_is_read: 2, recurrent_gradient: 2}


def arrays(steps=STEPS):
    rng = np.random.default_rng(steps)
    return [rng.standard_normal(shape) / 3 for shape in [(steps, 3, 5), (5, 4), (3, 4)]]


def products_in_loops(graph):
    depth = count = 0
    for node in [part for whole in graph.execution_order for part in whole.parts or [whole]]:
        if node.spec.op == "jump":
            depth += -1 if node.spec.names == ["repeat"] else 1
        count += depth > 0 and node.spec.op == "matmul"
    return count


@pytest.mark.parametrize("program", PRODUCTS_LEFT, ids=lambda program: program.__name__)
def test_results_and_what_stays(program, device):
    step = rt.jit(program, strict=True)
    for steps in (STEPS, 9, 3):  # the length then changes from call to call
        found, wanted = to_host(step(*to_device(arrays(steps), device))), program(*arrays(steps))
        for ours, theirs in zip(rt.tree.leaves(found), rt.tree.leaves(wanted), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12)
        if device == "cpu" and steps == STEPS:
            assert products_in_loops(step.graph(*arrays())) == PRODUCTS_LEFT[program]


def test_a_long_loop_gets_no_large_stack():
    xs, w, h = np.ones((3000, 8, 2)), np.ones((2, 512)), np.zeros((8, 512))
    step = rt.jit(lambda xs, w, h: rt.scan(lambda h, x: (np.tanh(x @ w + h), None), h, xs)[0])
    assert step.graph(xs, w, h).arena_size < 1 << 20


def test_an_index_is_not_used_by_a_loop_that_never_runs():
    def program(table, index, count):
        return rt.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + table[index] * 2), (0, table[0]))[1]

    assert rt.jit(program, strict=True)(np.ones((3, 2)), np.array(10**12), np.array(0)).tolist() == [1, 1]
