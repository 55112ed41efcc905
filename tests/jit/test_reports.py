"""What a step prints or logs inside `rt.grad` comes out as without `rt.jit`, and the gradient still replays."""

import logging

import numpy as np
import pytest

import opruntime as rt

log = logging.getLogger(__name__)


def loss(w, x, number):
    y = w * x
    print("y", y, x, sep=" | ")
    y += 1
    total = y.sum()
    print(f"step {number}: {total:.3f} {total}" + "!", "%.1f %s" % (total, x[0]), "{:5.2f}".format(y[1]))  # noqa: UP031, UP032
    log.warning("loss %.2f", total)
    return total


def step(w, x, number):
    print("before")
    w -= rt.grad(loss)(w, x, number)
    print("after", w)


def test_each_line_comes_once_and_in_order(xp, capsys, caplog):
    def run(function):
        w = xp.full(2, 0.1, np.float32)
        for number in range(4):
            function(w, xp.full(2, number + 0.5, np.float32), number)
        records, caplog.records[:] = [(x.getMessage(), x.lineno, x.funcName) for x in caplog.records], []
        return capsys.readouterr().out, records

    f = rt.jit(step, strict=True)
    assert run(f) == run(step) and f.cache_info().hits >= 2


@pytest.mark.parametrize("use", [len, bool, {}.get, lambda text: text == "2.0"])
def test_a_text_that_is_used_otherwise_is_real(use):
    f = rt.jit(rt.grad(lambda w: w.sum() * (2 + bool(use(f"{w.sum():.1f}")))))
    with pytest.warns(RuntimeWarning, match="plain Python"):
        assert f(np.ones(2))[0] == 2 + bool(use("2.0"))
