"""A gradient stops only where the user says so: at Python numbers, at plain arrays, and at other threads."""

import cmath
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from math import ceil, floor, fsum, log

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.optimize import brentq

import opruntime as rt

X = np.array([1.0, 2.0, 3.0])


def float_or_zero(a):
    try:
        return float(a)
    except Exception:
        return 0.0


CONVERSIONS = {
    "float": float,
    "complex": lambda a: complex(a).real,
    "log": log,
    "cmath": lambda a: cmath.exp(a).real,
    "fsum": lambda a: fsum([a, a]),
    "quad": lambda a: quad(lambda x: a * x, 0, 1)[0],
    "swallowed": float_or_zero,
    "brentq": lambda a: brentq(lambda x: x - a, 0, 5),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_to_a_python_number_is_refused(name):
    with pytest.raises(rt.TraceError, match=r"rt\.stop_gradient.*\.item\(\)"):
        rt.grad(lambda a: a + CONVERSIONS[name](a))(2.0)
    with pytest.raises((rt.TraceError, NotImplementedError)):
        rt.jit(rt.grad(lambda a: a + CONVERSIONS[name](a)))(2.0)
    assert rt.grad(lambda a: a + CONVERSIONS[name](rt.stop_gradient(a)))(2.0) == 1
    assert rt.grad(lambda a: a + CONVERSIONS[name](a.item()))(2.0) == 1


def test_other_ways_out_are_refused():
    outside = np.zeros(3)
    ways = [partial(outside.__setitem__, ...), outside.__iadd__, pickle.dumps, np.from_dlpack, rt.Tensor.dumps]
    for lose in [*ways, lambda x: Fraction(x[0]), lambda x: outside.fill(x[0])]:
        with pytest.raises(rt.TraceError, match="gradient"):
            rt.grad(lambda x, lose=lose: (lose(x), x.sum())[1])(X)


def test_an_item_is_no_loss():
    with pytest.raises(TypeError, match="Python float"):
        rt.grad(lambda x: x.sum().item() / 3)(X)
    assert rt.grad(lambda x: x if x.item() > 1 else 1.5)(0.5) == 0


def test_text_comparisons_and_whole_numbers_need_no_gradient(caplog):
    seen = []

    def loss(a):
        text = "%.1f"
        text %= a
        logging.warning("loss %.2f", a)
        seen.extend([text, "%.1f %g" % (a, a), f"{a:.2f} {a}", bool(a > 2), int(a), floor(a), ceil(a)])  # noqa: UP031
        return a * a

    assert rt.grad(loss)(2.5) == 5
    assert seen == ["2.5", "2.5 2.5", "2.50 2.5", True, 2, 2, 3] and caplog.messages == ["loss 2.50"]


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def gradient_of(loss, way):
    w = rt.asarray(X.copy())
    return (rt.grad(loss)(w) if way == "argument" else rt.grad(lambda: loss(w), wrt=w)()).tolist()


@pytest.mark.parametrize("way", ["argument", "wrt"])
def test_a_loss_from_another_thread_is_refused(elsewhere, way):
    for work in (np.sum, lambda w: w[0] * 2, lambda w: rt.grad(lambda v: (v * w).sum())(w).sum()):
        with pytest.raises(rt.TraceError, match="another thread"):
            gradient_of(lambda w, work=work: w.sum() + elsewhere(work, w), way)
    assert gradient_of(lambda w: w[0] * elsewhere(np.sum, rt.stop_gradient(w)), way) == [6, 0, 0]
    assert gradient_of(lambda w: w[0] * rt.stop_gradient(elsewhere(np.sum, w)), way) == [6, 0, 0]


@pytest.mark.parametrize("way", ["argument", "wrt"])
def test_another_thread_cannot_convert_either(elsewhere, way):
    for work in (lambda w: log(w.sum()), lambda w: np.asarray(w).sum(), lambda w: np.zeros(3).__iadd__(w).sum()):
        with pytest.raises(rt.TraceError, match="gradient"):
            gradient_of(lambda w, work=work: w.sum() + elsewhere(work, w), way)


def test_a_weight_that_another_thread_changes_is_refused(elsewhere):
    with pytest.raises(rt.TraceError, match="another thread"):
        gradient_of(lambda w: (elsewhere(w.__imul__, 2), w.sum())[1], "wrt")


def test_another_thread_may_use_the_weights_meanwhile(elsewhere):
    norms = []
    assert gradient_of(lambda w: (norms.append(elsewhere(lambda: (w @ w).item())), w @ w)[1], "wrt") == [2, 4, 6]
    assert norms == [14]


def test_another_thread_may_read_a_gradient_of_its_own(elsewhere):
    def own(w):
        value, gradient = rt.value_and_grad(lambda: w @ w, wrt=w)()
        return float(value) + np.asarray(gradient).sum()

    assert gradient_of(lambda w: w.sum() * elsewhere(own, w), "wrt") == [26] * 3


def test_threads_differentiate_one_tensor_at_once():
    w, meeting = rt.asarray(X.copy()), threading.Barrier(3, timeout=60)

    def loss(scale):
        before = w * scale
        meeting.wait()
        return (before * w).sum()

    with ThreadPoolExecutor(3) as pool:
        gradients = list(pool.map(rt.grad(loss, wrt=w), (1, 2, 3)))
    assert [gradient.tolist() for gradient in gradients] == [[2, 4, 6], [4, 8, 12], [6, 12, 18]]
