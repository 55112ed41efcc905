"""Jitted functions among other threads and processes."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt

X = np.arange(3.0)
PATIENCE = 30

pytestmark = pytest.mark.filterwarnings("ignore:.*more calls for the host")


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


def test_two_functions_can_be_in_mid_call_at_the_same_time():
    barrier = threading.Barrier(2, timeout=PATIENCE)

    def step(x):
        barrier.wait()
        return x / len(x)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: rt.jit(step)(x), [X, 2 * X]))
    assert [result[1] for result in results] == [1 / 3, 2 / 3]


def test_functions_that_share_state_are_traced_at_the_same_time():
    w = np.ones(3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: rt.jit(lambda: np.cumsum(w * k))()[2], range(24)))
    assert results == [3 * k for k in range(24)] and type(w) is np.ndarray


def test_a_thread_that_the_step_waits_for_sees_its_writes_and_is_seen():
    def other():
        seen.append((type(state.w), state.w.tolist(), type(np.zeros(2))))
        state.ticks += 1

    def step(x):
        state.w += x
        in_another_thread(other)
        return state.ticks

    f, state, seen = rt.jit(step), SimpleNamespace(w=np.zeros(3), ticks=0), []
    assert [f(X) for _ in range(4)] == [1, 2, 3, 4]
    assert seen == [(np.ndarray, [0, n, 2 * n], np.ndarray) for n in (1, 2, 3, 4)]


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


def test_work_that_the_step_hands_to_another_thread():
    f = rt.jit(lambda x: in_another_thread(lambda: x * 2) + 1)
    assert [f(X + i)[0] for i in range(3)] == [1, 3, 5]


JOBLIB = """
import joblib, numpy as np, opruntime as rt

SCALE = 3

@rt.jit
def total(x):
    return (x * SCALE).sum()

assert total(np.ones(2)) == 6
assert joblib.Parallel(2)(joblib.delayed(total)(np.ones(n)) for n in (1, 2, 3)) == [3, 6, 9]
"""


def test_joblibs_workers_take_a_function_of_the_main_script(tmp_path):
    pytest.importorskip("joblib")
    (script := tmp_path / "main.py").write_text(JOBLIB)
    subprocess.run([sys.executable, script], check=True, timeout=120)


def test_steps_in_several_threads_never_draw_the_same_numbers():
    def draws(_):
        step = rt.jit(lambda: rt.random.uniform((200_000,), dtype=np.float64)[-1] + rt.random.normal((200_000,)).sum())
        return [float(step()) for _ in range(40)]

    with ThreadPoolExecutor(4) as pool:
        found = [number for numbers in pool.map(draws, range(4)) for number in numbers]
    assert len(set(found)) == len(found)


def test_steps_that_wait_for_each_other_draw_different_numbers():
    barrier = threading.Barrier(2)

    def meet(x):
        if is_running:
            barrier.wait(PATIENCE)
        return x

    def loss(w):
        return (w * wait(rt.random.uniform((4,), dtype=np.float64))).sum()

    wait, w, is_running = rt.define_op("wait", lambda x: (x.shape, x.dtype), cpu=meet), np.ones(4), False
    steps = [rt.jit(rt.grad(loss), strict=True) for _ in range(2)]
    rt.random.seed(1)
    alone = [step(w).tolist() for step in steps]
    rt.random.seed(1)
    assert alone == [rt.jit(lambda w: w * rt.random.uniform((4,), dtype=np.float64))(w).tolist() for _ in steps]
    is_running = True
    with ThreadPoolExecutor(2) as pool:
        found = [tuple(x.tolist()) for _ in range(3) for x in pool.map(lambda step: step(w), steps)]
    assert len(set(found)) == 6
