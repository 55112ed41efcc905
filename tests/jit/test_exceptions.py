"""A step raises, catches and reports what the plain function would, and from the same lines."""

import logging
import traceback
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg

import opruntime as rt
from support.outcomes import check_case, outcome

X = np.arange(3.0)


def own_raise(state, x):
    if x[0] > 1:
        raise KeyError(x[0])


def failed_assertion(state, x):
    assert x[0] <= 1


def index_out_of_range(state, x):
    state.w += x[x.astype(int)]


def singular_matrix(state, x):
    state.w += np.linalg.inv(np.diag(x - 5))[0]


def python_division(state, x):
    state.w += 1 / int(x[0] - 5)


def shapes_that_do_not_fit(state, x):
    state.w += x[x < 7]


FAILING = [own_raise, failed_assertion, index_out_of_range, singular_matrix, python_division, shapes_that_do_not_fit]


def inputs(first_fails):
    return [X + 5 * fails for fails in (first_fails, 0, 0, 1, 0, 1, 1, 0)]


@pytest.mark.parametrize("first_fails", [False, True])
@pytest.mark.parametrize("handling", ["none", "except", "finally"])
@pytest.mark.parametrize("fail", FAILING)
def test_the_writes_before_an_error_stay_and_none_after_it_happen(fail, handling, first_fails):
    def step(state, x):
        state.t += 1
        state.w += state.rng.random(3)
        try:
            fail(state, x)
        except Exception as error:
            if handling != "except":
                raise
            state.errors.append(type(error))
        finally:
            state.w *= 0.5 if handling == "finally" else 1
        state.w -= x
        state.done += 1

    def case(jit):
        f, state = jit(step), SimpleNamespace(t=0, done=0, w=np.ones(3), rng=np.random.default_rng(0), errors=[])
        seen = [(outcome(f, state, x), state.w.copy(), state.t, state.done) for x in inputs(first_fails)]
        assert state.done < state.t or state.errors
        return seen, state.errors, state.rng.random()

    (jitted,) = check_case(case, rt.jit)
    assert jitted.cache_info().hits >= 2


@pytest.mark.parametrize("first_fails", [False, True])
@pytest.mark.parametrize("fail", FAILING)
def test_a_traceback_has_the_users_lines(fail, first_fails):
    def step(state, x):
        state.w += 1
        fail(state, x)

    def lines(function):
        for x in inputs(first_fails):
            try:
                function(SimpleNamespace(w=np.ones(3)), x)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                yield str(error), [(frame.name, frame.lineno) for frame in frames if frame.filename == __file__]

    assert list(lines(rt.jit(step))) == list(lines(step)) != []


def test_a_log_record_and_a_warning_name_the_users_line(caplog):
    def report(loss):
        logging.getLogger(__name__).warning("loss %.1f", loss)
        warnings.warn(f"loss {loss:.1f}", stacklevel=1)

    def step(x):
        report(np.tanh(x).sum())
        return x * 2

    def reports(function):
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for i in range(3):
                function(X + i)
        records = [(r.getMessage(), r.pathname, r.lineno, r.funcName) for r in caplog.records]
        return records + [(str(w.message), w.filename, w.lineno) for w in caught]

    assert reports(rt.jit(step)) == reports(step) and len(reports(step)) == 6


def overflowing(state, x):
    state.t += 1
    state.w += np.exp(x)


def errstate_inside(state, x):
    with np.errstate(over="raise"):
        overflowing(state, x)


def seterr_inside(state, x):
    before = np.seterr(over="raise")
    try:
        overflowing(state, x)
    finally:
        np.seterr(**before)


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
@pytest.mark.parametrize(
    ("step", "around"),
    [
        (overflowing, "raise"),
        (errstate_inside, "ignore"),
        (seterr_inside, "ignore"),
        (np.errstate(over="raise")(overflowing), "ignore"),
    ],
)
def test_an_errstate_that_asks_for_an_exception_gets_it(step, around):
    def case(jit):
        f, state = jit(step), SimpleNamespace(t=0, w=np.zeros(3))
        f(state, X), f(state, X)
        with np.errstate(over=around):
            outcomes = [outcome(f, state, X * top) for top in (1, 1000, 2, 1000)]
            assert outcomes == [None, FloatingPointError] * 2 and np.geterr()["over"] == around
        return state

    check_case(case, rt.jit)


def test_an_errstate_that_calls_a_function_does_so():
    f, seen = rt.jit(lambda x: 1 / x), []
    f(X + 1)
    with np.errstate(divide="call", call=lambda kind, flag: seen.append(kind)):
        f(X), f(X + 1), f(X)
    assert seen == ["divide by zero"] * 2


def test_an_errstate_that_silences_replays():
    @rt.jit(strict=True)
    def step(x):
        with np.errstate(divide="ignore"):
            return np.log(x)

    assert [step(X)[0] for _ in range(3)] == [-np.inf] * 3 and step.cache_info() == (2, 1, 0, 1)


def in_a_loop(check, x):
    for _ in range(40):
        check(x)
        x = x * 1.0
    return x


@pytest.mark.parametrize("check", [np.linalg.cholesky, np.linalg.inv, scipy.linalg.cholesky])
@pytest.mark.parametrize(
    "step",
    [lambda check, x: (check(x), x + 1)[1], in_a_loop, lambda check, x: rt.grad(lambda x: (check(x), x.sum())[1])(x)],
    ids=["alone", "in a loop", "in a gradient"],
)
def test_a_library_call_raises_although_nothing_uses_its_result(step, check):
    f = rt.jit(step)
    f(check, np.eye(2)), f(check, np.eye(2))
    assert f.cache_info().hits == 1
    with pytest.raises(np.linalg.LinAlgError):
        f(check, np.zeros((2, 2)))
