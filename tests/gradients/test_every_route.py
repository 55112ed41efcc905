"""Random programs with views and writes give one gradient, by whichever route it is taken."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opruntime as rt
from support.random_programs import Program

pytestmark = pytest.mark.filterwarnings("ignore:.*traced")


def loss_of(function):
    def loss(arrays, *rest):
        results = [*function(*arrays, *rest), *arrays]
        return sum((x * (np.arange(x.size) % 3 + 1.0).reshape(x.shape)).sum() for x in results)

    return loss


def by_wrt(loss):
    def gradient(arrays, *rest):
        tensors = [rt.asarray(array) for array in arrays]
        return rt.grad(loss, wrt=tensors)(tensors, *rest)

    return gradient


def routes(function):
    loss, lean = loss_of(function), loss_of(rt.recompute(function))
    return {
        "jitted": rt.jit(rt.grad(loss)),
        "wrt": by_wrt(loss),
        "jit inside": rt.grad(loss_of(rt.jit(function))),
        "jit inside, wrt": by_wrt(loss_of(rt.jit(function))),
        "recomputed": rt.grad(lean),
        "recomputed, wrt": by_wrt(lean),
        "recomputed, jitted": rt.jit(rt.grad(lean)),
    }


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 5))))
def test_routes_agree(seed):
    program = Program(seed, range(14))
    program.alias = None  # differentiated arguments may not overlap if one is written

    def arguments(call):
        *arrays, index, count = program.arguments(call)
        return [array.astype(np.float64) for array in arrays], index, count

    print(program.source)
    functions = routes(program.function)
    for call in range(4):
        written, *rest = arguments(call)
        try:
            program.function(*written, *rest)
        except (ValueError, IndexError, TypeError):
            continue
        want = rt.grad(loss_of(program.function))(*arguments(call))
        for route, function in functions.items():
            given = arguments(call)
            for got, expected in zip(function(*given), want, strict=True):
                assert_allclose(np.asarray(got), expected, rtol=1e-5, atol=1e-4, err_msg=f"{route}, call {call}")
            for got, expected in zip(given[0], written, strict=True):
                assert_array_equal(got, expected, err_msg=f"{route}, call {call}")
