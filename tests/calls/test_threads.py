"""Jitted functions among other threads and processes."""

import builtins
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt

X = np.arange(3.0)
PATIENCE = 30


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(PATIENCE)


def test_threads_that_share_a_function_each_act_once():
    def step(x):
        state.total += x.sum()
        state.calls += 1

    f, state = rt.jit(step), SimpleNamespace(total=np.zeros(()), calls=0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(f, [np.ones(2 + i % 5) for i in range(200)]))
    assert (state.total, state.calls) == (800, 200)


def test_two_functions_can_be_traced_at_the_same_time():
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def step(x):
        barrier.wait()
        return x / len(x)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: rt.jit(step)(x), [X, 2 * X]))
    assert [result[1] for result in results] == [1 / 3, 2 / 3] and "len" not in globals()


def test_functions_that_share_state_are_traced_in_turn():
    w = np.ones(3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: rt.jit(lambda: np.cumsum(w * k))()[2], range(24)))
    assert results == [3 * k for k in range(24)] and type(w) is np.ndarray


@pytest.mark.filterwarnings("ignore:next")
def test_what_another_thread_sees_and_does_during_a_trace():
    state, params = SimpleNamespace(w=X.copy(), ticks=0), {"b": X.copy()}
    seen = []

    def other():
        seen.extend([type(params["b"]), np.asarray(state.w).tolist(), float(state.w.sum()), type(np.zeros(2))])
        state.ticks = 7

    tasks = iter([lambda: in_another_thread(other)])

    def step(params):
        state.w += params["b"] + state.ticks
        for task in tasks:
            task()

    f = rt.jit(step)
    f(params)
    assert seen == [np.ndarray, [0, 1, 2], 3, np.ndarray]
    assert (state.w.tolist(), state.ticks) == ([0, 2, 4], 7)
    state.ticks = 0
    f(params)
    assert state.ticks == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_holds_the_lock():
    f, held, done = rt.jit(lambda x: x + 1), threading.Event(), threading.Event()
    f(X)
    holder = threading.Thread(target=f._exclusively, args=[lambda: (held.set(), done.wait())])
    holder.start()
    held.wait()
    if (child := os.fork()) == 0:
        try:  # a new thread is likely to get the id of the lost one
            in_another_thread(lambda: os._exit(0 if f(X)[0] == 1 else 1))
        finally:
            os._exit(1)
    done.set()
    holder.join()
    assert os.waitpid(child, 0)[1] == 0


def test_work_that_the_step_hands_to_another_thread_is_refused():
    with pytest.raises(rt.TraceError, match="Another thread"):
        rt.jit(lambda x: in_another_thread(lambda: x * 2) + 1)(X)


@pytest.mark.parametrize("moment", ["_bind", "_install", "_remove", "step", "close", "_restore", "build"])
def test_ctrl_c_leaves_no_stand_in_behind(moment):
    def step(x):
        state.w += len(x)

    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    f, state = rt.jit(step), SimpleNamespace(w=np.zeros(1))
    before = builtins.__import__, signal.getsignal(signal.SIGINT), set(globals())
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        f(X)
    assert (builtins.__import__, signal.getsignal(signal.SIGINT), set(globals())) == before
    assert type(state.w) is np.ndarray and type(np) is type(sys)
    f(X)
    assert state.w.tolist() == [3]


@pytest.mark.parametrize("moment", ["GradientTape.__exit__", "Watching.__exit__", "watch_modules"])
def test_ctrl_c_ends_an_eager_gradient_wholly(moment):
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_qualname == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        rt.grad(np.sum)(X)
    assert type(np) is type(sys) and type(rt.grad(np.sum)(X)) is np.ndarray
