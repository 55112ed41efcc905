"""OPRUNTIME_CHECK=1 passes what is right, with each effect once, and reports what a broken rule gets wrong."""

import builtins
import functools
import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt
from jit import everyday_python
from opruntime.ops import registry
from support.arrays import to_device, to_host
from support.host import assert_same, floats
from support.outcomes import cases_in, check_case

pytestmark = pytest.mark.filterwarnings("error:OPRUNTIME_CHECK")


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


def test_a_memoised_singleton_is_changed_once():
    state = functools.cache(lambda: {"total": np.zeros(1)})
    f = rt.jit(lambda x: np.add(state()["total"], x, out=state()["total"]))
    assert [f(np.ones(1))[0] for _ in range(3)] == [1, 2, 3]


def test_pythons_own_generator_draws_once():
    random.seed(0)
    drawn = rt.jit(lambda x: x * random.random())(np.ones(1))
    assert drawn[0] == random.Random(0).random()


@pytest.mark.parametrize("case", cases_in(everyday_python))
def test_everyday_python_passes_and_acts_once(case):
    names = dict(vars(builtins))
    check_case(case, rt.jit)
    assert vars(builtins) == names


def test_rounding_noise_that_the_step_scales_up_passes():
    def step(w, x):
        e = np.exp(x @ w)
        gradient = (e / e.sum(axis=1, keepdims=True) - 1 / 64).sum(axis=1)  # nothing but noise
        return gradient / (np.abs(gradient) + 1e-8)

    x, w = floats(50, 20, dtype=np.float32), floats(20, 64, dtype=np.float32)
    f = rt.jit(step)
    assert (f(w, x) == step(w, x)).all()
    assert np.abs(rt.Executor(f.graph(w, x)).run(w, x)[0] - step(w, x)).max() > 0.1


@pytest.mark.parametrize("make", [lambda x: np.empty(9), np.empty_like])
def test_uninitialised_memory_passes(make):
    f = rt.jit(lambda x: (str(make(x)), make(x)))
    for _ in range(5):
        del [np.full(9, 7.0), np.full(3, 7.0)][:]
        assert f(floats(3))[1].ndim == 1


def test_a_generator_without_a_seed_is_not_checked_and_says_so():
    f = rt.jit(lambda x: x + np.random.default_rng().random())
    with pytest.warns(RuntimeWarning, match="cannot check .* without a seed"):
        assert len({f(floats(3))[0] for _ in range(20)}) == 20


@pytest.fixture
def broken(monkeypatch):
    """`np.flip` under `jit` now forgets to flip."""
    registry.rule_of(np.flip)
    monkeypatch.setitem(registry.RULES, np.flip, lambda x: x + 0)


class Slotted:
    __slots__ = ("y",)


def setter_of_a_cell():
    kept = None

    def step(state, x):
        nonlocal kept
        kept = np.flip(x)

    return step


def after_a_host_node(state, x):
    print(end="")
    state.w[...] = np.flip(x)


def before_a_host_node(state, x):
    y = np.flip(x)
    print(end="")
    return y * 2


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lambda state, x: (x, {"y": np.flip(x)}), r"the result\[1\]\['y'\]"),
        (lambda state, x: SimpleNamespace(y=np.flip(x)), r"the result\.y"),
        (lambda state, x: np.copyto(state.w, np.flip(x)), r"state\.w"),
        (lambda state, x: setattr(state, "new", np.flip(x)), r"state\.new"),
        (lambda state, x: state.rows.append(np.flip(x)), r"state\.rows\[0\]"),
        (lambda state, x: state.recent.append(np.flip(x)), r"state\.recent\[0\]"),
        (lambda state, x: setattr(state.slotted, "y", np.flip(x)), r"state\.slotted\.y"),
        (lambda state, x: setattr(Model, "y", np.flip(x)), r"Model\.y"),
        (setter_of_a_cell(), "kept"),
        (lambda state, x: print(np.flip(x)), r"at the host node: print.* operands\[0\]"),
        (after_a_host_node, r"state\.w"),
        (before_a_host_node, r"at the host node: print.* y"),
    ],
)
def test_a_wrong_value_is_reported_by_name(step, name, broken, device):
    state = SimpleNamespace(w=np.zeros(3), rows=[], recent=deque(maxlen=2), slotted=Slotted())
    with pytest.raises(AssertionError, match=rf"{name}.* is 0.5 at \[0\], the first of 2 .* but 2.5 without"):
        rt.jit(step, device=device)(state, np.arange(3.0) + 0.5)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float32, 1.01), (np.float64, 1 + 1e-6)])
def test_a_small_error_is_reported(dtype, factor, monkeypatch):
    registry.rule_of(np.flip)
    monkeypatch.setitem(registry.RULES, np.flip, lambda x: x[::-1] * factor)
    with pytest.raises(AssertionError, match="the result is"):
        rt.jit(lambda x: np.flip(np.tanh(x @ x)))(floats(9, 9, dtype=dtype))


def test_a_wrong_dtype_is_reported(monkeypatch):
    registry.rule_of(np.flip)
    monkeypatch.setitem(registry.RULES, np.flip, lambda x: x[::-1].astype(float))
    with pytest.raises(AssertionError, match=r"the result is float64\[3\] under jit, but float32\[3\]"):
        rt.jit(lambda x: np.flip(x))(floats(3, dtype=np.float32))


def test_an_error_of_the_plain_function_alone_is_reported(broken):
    with pytest.raises(AssertionError, match=r"plain .* raises IndexError"):
        rt.jit(lambda x, at: x[np.flip(at)[0]])(floats(3), np.array([0, 9]))


def test_a_graph_with_effects_is_not_repeated_and_says_so():
    calls = []
    op = rt.define_op(
        "noted", lambda x: (x.shape, x.dtype), cpu=lambda x: calls.append(1) or x, gradient=lambda g, *_: g
    )
    f = rt.jit(rt.grad(lambda x: op(x).sum()))
    with pytest.warns(RuntimeWarning, match="cannot check a graph with an op of yours"):
        f(floats(3))
        calls.clear()
        assert f(floats(3)).tolist() == [1, 1, 1] and calls == [1]


def test_a_route_that_it_cannot_follow_says_so_and_stays_right(capsys):
    class Settings:
        def __getattr__(self, name):
            print(name)
            return 2

    f, settings = rt.jit(lambda x: (x + 1) * settings.rate), Settings()
    with pytest.warns(RuntimeWarning, match="cannot check the rest of the call"):
        assert f(np.ones(1)) == 4
    assert capsys.readouterr().out == "rate\n"


def test_an_error_of_both_is_raised_as_it_is():
    with pytest.raises(IndexError):
        rt.jit(lambda x, i: x[i])(floats(3), np.array(7))
