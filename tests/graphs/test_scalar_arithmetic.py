"""Long arithmetic on a Python scalar that changes stays in the graph, and takes no exponential time to trace."""

import numpy as np
import pytest

import opruntime as rt


def chain(t):
    for _ in range(3000):
        t = t * 0.99 + 1
    return t


def shared_parts(t):
    for _ in range(60):
        t = t * t % 7 + t * 3 % 5 + (t + 1) * (t + 2) % 3
    return t


def powers(t):
    value = t
    for _ in range(12):
        value = value * value + t
    return value % 1000


@pytest.mark.parametrize("arithmetic", [chain, shared_parts, powers])
def test_it_needs_no_further_trace(arithmetic):
    step = rt.jit(lambda x, t: x + arithmetic(t))
    assert [step(np.zeros(1), t)[0] for t in range(2, 8)] == [arithmetic(t) for t in range(2, 8)]
    assert step.cache_info().traces == 2
