"""A right operand that many products share is packed once, and again whenever it has changed."""

import numpy as np
import pytest

import opruntime as rt

WIDTH = 70


def chained(x, w):
    for _ in range(5):
        x = np.tanh(x @ w.T)
    return x


def changed_midway(x, w):
    x = chained(x, w)
    w[3] += 1
    return chained(x, w)


def in_a_loop(x, w):
    return rt.scan(lambda x, _: (np.tanh(x @ w), None), x, length=6)[0]


def changed_in_a_loop(x, w):
    return rt.scan(lambda s, _: ((np.tanh(s[0] @ s[1]), s[1] * 0.9), None), (x, w), length=6)[0][0]


def changed_in_an_outer_loop(x, w):
    return rt.scan(lambda s, _: ((in_a_loop(*s), s[1] * 0.9), None), (x, w), length=3)[0][0]


def first_in_a_branch(x, w):
    return chained(rt.cond(x[0, 0] > 0, lambda: np.tanh(x @ w.T), lambda: x), w)


PACKS = {chained: 1, changed_midway: 2, in_a_loop: 1, changed_in_a_loop: 0}
PACKS |= {changed_in_an_outer_loop: 1, first_in_a_branch: 1}


@pytest.mark.parametrize("rows", [4, 200])
@pytest.mark.parametrize("program", PACKS, ids=lambda program: program.__name__)
def test_a_shared_weight_is_packed_once(program, rows):
    rng, step = np.random.default_rng(0), rt.jit(program, strict=True)
    for sign in (1, -1, 1):
        x, w = rng.random((rows, WIDTH), np.float32) * sign, rng.standard_normal((WIDTH, WIDTH), np.float32) / 16
        np.testing.assert_allclose(step(x, w.copy()), program(x, w.copy()), atol=1e-4)
    nodes = [part for node in step.graph(x, w).execution_order for part in node.parts or [node]]
    assert [node.op for node in nodes].count("pack") == PACKS[program]
