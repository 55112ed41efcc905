import functools
import itertools
import random

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device, to_host
from support.host import assert_same, floats

pytestmark = pytest.mark.filterwarnings("ignore:next")


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CHECK", "1")


class Model:
    def __init__(self, device):
        self.params, self.steps, self.rng = to_device({"w": floats(3)}, device), 0, np.random.default_rng(0)

    def step(self, x):
        self.steps += 1
        self.last = x
        self.params["w"] -= x * self.rng.random() / self.steps
        self.params["b"] = self.params["w"] * np.random.rand()
        x *= 2
        return {"w": self.params["w"], "loss": x.sum()}


def test_a_correct_step_passes_and_acts_once(device):
    def history(step):
        np.random.seed(0)
        model, x = Model(device), to_device(floats(3), device)
        return [step(model, x)["loss"] for _ in range(4)], model.params, model.steps, model.rng.random(), x

    assert_same(history(rt.jit(Model.step)), to_host(history(Model.step)))


def test_a_memoised_singleton_is_put_back():
    state = functools.cache(lambda: {"total": np.zeros(1)})
    f = rt.jit(lambda x: np.add(state()["total"], x, out=state()["total"]))
    assert [f(np.ones(1))[0] for _ in range(3)] == [1, 2, 3]


def test_pythons_own_generator_is_put_back():
    random.seed(0)
    drawn = rt.jit(lambda x: x * random.random())(np.ones(1))
    assert drawn[0] == random.Random(0).random()


def test_a_frozen_value_is_reported():
    counter = itertools.count()

    def step(state):
        state["w"][1:] += min(next(counter), 2)

    with pytest.raises(AssertionError, match=r"state\['w'\] is 1.0 at \[1\], the first of 2 .* but 0.0 without"):
        rt.jit(step)({"w": np.zeros(3)})


def test_a_different_result_is_reported():
    dtypes = iter([np.float32, np.float64])
    with pytest.raises(AssertionError, match=r"the result\[1\] is float64\[3\] under jit, but float32\[3\]"):
        rt.jit(lambda x: (x, x.astype(next(dtypes))))(floats(3))


def test_an_error_of_the_plain_function_alone_is_reported():
    divisors = iter([0, 1])
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        rt.jit(lambda x: x * (1 / next(divisors)))(floats(3))


def test_an_error_of_both_is_raised_as_it_is():
    with pytest.raises(IndexError):
        rt.jit(lambda x, i: x[i])(floats(3), np.array(7))
