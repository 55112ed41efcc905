"""Random programs with views and writes give one gradient, by whichever route it is taken."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opruntime as rt
from support.random_programs import ERRORS, RandomProgram

pytestmark = pytest.mark.filterwarnings("ignore:.*it has been traced")

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 5))
WITHOUT_GRADIENTS = ("eigh",)  # of a matrix that is not symmetric, of which it reads one triangle


class FloatProgram(RandomProgram):
    """It is written for the very arrays that are differentiated, so its first call is valid. They do not overlap."""

    dtypes, aliases = ("float64",), (None,)


class FractionProgram(FloatProgram):
    def _values(self, rng, shape):
        """The fractions keep it off the kinks."""
        return super()._values(rng, shape) + rng.uniform(0.1, 0.4, shape)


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


def on_floats(program, call):
    *arrays, index, count = program.arguments(call)
    return [array.astype(np.float64) for array in arrays], index, count


def runs(function, arrays, *rest):
    try:
        function(*arrays, *rest)
    except (*ERRORS, TypeError):
        return False
    return True


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_routes_agree(seed):
    program = FloatProgram(seed, range(14), (*WITHOUT_GRADIENTS, "fill"))  # a branch may not write an argument
    print(program.source)
    functions = routes(program.function)
    later = [call for call in range(1, 4) if runs(program.function, *on_floats(program, call))]
    for call in [0, *later]:
        written, *rest = on_floats(program, call)
        program.function(*written, *rest)
        want = rt.grad(loss_of(program.function))(*on_floats(program, call))
        assert call or any(gradient.any() for gradient in want)
        for route, function in functions.items():
            given = on_floats(program, call)
            for got, expected in zip(function(*given), want, strict=True):
                assert_allclose(np.asarray(got), expected, rtol=1e-5, atol=1e-4, err_msg=f"{route}, call {call}")
            for got, expected in zip(given[0], written, strict=True):
                assert_array_equal(got, expected, err_msg=f"{route}, call {call}")


@pytest.mark.parametrize("seed", range(4 * PROGRAMS))
def test_the_gradient_is_numpys_slope(seed):
    program = FractionProgram(seed, range(14), (*WITHOUT_GRADIENTS, "float32", "unique"))  # too coarse, and not smooth
    loss = loss_of(lambda *given: program.function(*map(np.copy, given[:3]), *given[3:]))
    rng, step = np.random.default_rng(seed), 1e-8
    point, index, count = on_floats(program, 0)
    direction = [rng.standard_normal(x.shape) for x in point]

    def moved(distance):
        return [np.array(x + distance * d) for x, d in zip(point, direction, strict=True)], index, count

    print(program.source)
    up, down = loss(*moved(step)), loss(*moved(-step))
    slope = sum((g * d).sum() for g, d in zip(rt.jit(rt.grad(loss))(*moved(0)), direction, strict=True))
    assert slope == pytest.approx((up - down) / (2 * step), rel=1e-3, abs=1e-3 + 1e-6 * abs(up))


@pytest.mark.parametrize("seed", range(2 * PROGRAMS))
def test_forward_mode_and_batches_agree_with_the_gradient(seed):
    program = FractionProgram(seed, range(14), (*WITHOUT_GRADIENTS, "float32", "unique"))
    loss = loss_of(lambda *given: program.function(*map(np.copy, given[:3]), *given[3:]))
    point, *rest = on_floats(program, 0)
    print(program.source)
    examples = [point, [np.array(x + 1e-3) for x in point]]
    want = [rt.grad(loss)(example, *rest) for example in examples]
    slope = rt.jit(lambda point, *rest: rt.jvp(lambda x: loss(x, *rest), (point,), (point,))[1])(point, *rest)
    assert slope == pytest.approx(sum((g * x).sum() for g, x in zip(want[0], point, strict=True)), rel=1e-7, abs=1e-7)

    def mapped_loss(stacks):
        return rt.vmap(loss, (0, None, None))(stacks, *rest).sum()

    stacks = rt.tree.map(lambda *parts: np.stack(parts), *examples)
    for got in (rt.vmap(rt.grad(loss), (0, None, None))(stacks, *rest), rt.jit(rt.grad(mapped_loss))(stacks)):
        for gradient, *expected in zip(got, *want, strict=True):
            assert_allclose(gradient, expected, rtol=1e-7, atol=1e-7)
