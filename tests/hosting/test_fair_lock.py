"""Threads that want one function, or eager mode, at once; and a thread that interrupts itself."""

import ctypes
import gc
import os
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import opruntime as rt

KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def op_that_calls(action):
    """Its kernel runs inside the replay, with the lock held."""
    return rt.define_op("calling", lambda x: (x.shape, x.dtype), cpu=KERNEL(lambda arrays, sizes: action()))


@pytest.fixture(params=["jitted", "eager", "executor"])
def runner(request):
    """Makes a function that calls `action` in the middle of a run."""

    def make(action):
        op, x = op_that_calls(action), rt.asarray(np.ones(3))
        if request.param == "executor":
            executor = rt.Executor(rt.jit(op, device="cpu").graph(np.ones(3)))
            return lambda: executor.run(np.ones(3))[0]
        function = rt.jit(op, device="cpu") if request.param == "jitted" else op
        return lambda: function(x)

    return make


@contextmanager
def stuck_in_a_run(runner):
    """Yields a function whose lock another thread holds, and the event that lets that thread finish."""
    is_inside, may_finish = threading.Event(), threading.Event()

    def action():
        if threading.current_thread() is thread:
            is_inside.set()
            may_finish.wait()

    run = runner(action)
    thread = threading.Thread(target=run)
    run()
    thread.start()
    is_inside.wait()
    try:
        yield run, may_finish
    finally:
        may_finish.set()
        thread.join()


@contextmanager
def soon_interrupted_by(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def test_a_thread_that_calls_in_a_loop_starves_no_other(runner):
    callers, is_looping = [], threading.Event()

    def action():
        callers.append(threading.current_thread())
        is_looping.set()
        time.sleep(0.003)

    def loop():
        while threading.main_thread() not in callers and len(callers) < 100:
            run()

    run, thread = runner(action), threading.Thread(target=loop)
    thread.start()
    is_looping.wait()
    run()
    thread.join()
    assert callers.index(threading.main_thread()) < 20


def test_a_wait_can_be_interrupted(runner):
    def interrupt():
        raise KeyboardInterrupt

    with stuck_in_a_run(runner) as (run, _), pytest.raises(KeyboardInterrupt), soon_interrupted_by(interrupt):
        run()
    assert run().shape == (3,)


def test_a_signal_handler_may_call_what_its_thread_waits_for(runner):
    results = []

    def handler():
        threading.Timer(0.01, may_finish.set).start()
        results.append(run())

    with stuck_in_a_run(runner) as (run, may_finish), soon_interrupted_by(handler):
        results.append(run())
    assert len(results) == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_holds_the_lock(runner):
    with stuck_in_a_run(runner) as (run, _):
        child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.alarm(20)
                status = int(run().shape != (3,))
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_a_function_may_be_called_but_not_cleared_from_its_own_run():
    pending, errors, inner = [], [], []

    def action():
        while pending:
            try:
                pending.pop()()
            except RuntimeError as error:
                errors.append(str(error))

    op, x = op_that_calls(action), np.ones(3)
    function = rt.jit(lambda x: (op(x), x + 1)[1], device="cpu")
    function(x)
    pending += [lambda: inner.append(function(x * 5)), function.cache_clear]
    assert function(x).tolist() == [2, 2, 2]
    assert inner[0].tolist() == [6, 6, 6] and len(errors) == 1 and "inside one of its own runs" in errors[0]


@pytest.mark.parametrize("clears", [False, True])
def test_an_eager_op_inside_the_same_op(clears):
    pending, inner = [], []

    def double(arrays, sizes):
        while pending:
            inner.append(op(pending.pop()))
            if clears:
                rt.op_cache_clear()
        x, out = [np.ctypeslib.as_array(address, (3,)) for address in arrays[:2]]
        out[:] = 2 * x

    kernel = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.POINTER(ctypes.c_double)), ctypes.c_void_p)(double)
    op = rt.define_op("double", lambda x: (x.shape, x.dtype), cpu=kernel)
    for _ in range(3):
        pending.append(rt.asarray(np.full(3, 5.0)))
        assert op(rt.asarray(np.ones(3))).tolist() == [2, 2, 2]
        assert inner.pop().tolist() == [10, 10, 10]


def test_eager_ops_in_finalisers():
    ones, zeros, inner = rt.asarray(np.ones(5)), rt.asarray(np.zeros(5)), []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            inner.append(zeros + zeros)

    outer, lists, thresholds = [ones + ones for _ in range(3)], [], gc.get_threshold()
    try:
        for allocations in range(20):  # a collection comes at each place of the op in turn
            gc.collect(0)
            lists += [[] for _ in range(100)]  # a list that is reused, and not allocated, starts no collection
            Cycle()
            gc.set_threshold(gc.get_count()[0] + allocations)
            outer.append(ones + ones)
            gc.set_threshold(*thresholds)
    finally:
        gc.set_threshold(*thresholds)
    assert {float(x.sum()) for x in outer} == {10} and {float(x.sum()) for x in inner} == {0}


@pytest.mark.parametrize("edits", [False, True])
def test_a_graph_refuses_to_be_run_or_changed_from_its_own_run(edits):
    pending, graph = [], rt.KernelGraph()
    op = rt.define_op("calling", lambda x: (x.shape, x.dtype), cpu=lambda x: pending.pop()() if pending else x)
    x = graph.add_input((3,), np.float64)
    graph.set_outputs(graph.add_node("add", [graph.add_node(op, [x]), x]))
    executor = rt.Executor(graph)
    pending.append(lambda: graph.add_node("exp", [x]) if edits else executor.run(np.zeros(3)))
    with pytest.raises(RuntimeError, match="inside one of its own runs"):
        executor.run(np.ones(3))
    assert executor.run(np.ones(3))[0].tolist() == [2, 2, 2]
