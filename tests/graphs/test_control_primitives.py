"""Guards, branches and loops, recorded as a front end would, and what is left of them in the execution order."""

import signal
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends import get_device
from opruntime.control_flow.branch_rules import branch
from opruntime.control_flow.loop_rules import loop
from opruntime.control_flow.regions import Region
from opruntime.errors import AssumptionFailed
from opruntime.pipeline import build
from opruntime.primitives.control import guard
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import CARRIED
from opruntime.tracing.tensor import as_tensor, read, wrap
from opruntime.tracing.trace import Trace
from support.arrays import to_device, to_host
from support.host import check, floats


def compiled(step, *examples, device="cpu", replay=True):
    with Trace(get_device(device)) as trace:
        results = step(*[trace.add_input(x, "x") for x in to_device(list(examples), device)])
        graph = trace.finish([read(result) for result in results])
    executor = build(graph, get_device(device), replay=replay, defer_faults=True)
    return lambda *arrays: to_host(executor.call(list(arrays), ())), executor


@contextmanager
def python_calls():
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)


def guarded_step(w, index):
    w += 1
    guard(read(index >= 0), "a {negative} index", "sign")
    guard(read(index < 3), "a large index", "range")
    guard(read(index % 7 != 6), "six", "six")
    w[0] = w[index] * 10
    return [w.sum()]


@pytest.mark.parametrize("replay", [True, False])
def test_the_first_guard_to_fail_is_named_and_nothing_is_written(device, replay):
    run, executor = compiled(guarded_step, np.zeros(3), np.array(1), device=device, replay=replay)
    assert not any(node.is_host for node in executor.graph.execution_order)
    for _ in range(3):
        for index, label in [(-1, "sign"), (6, "range"), (-8, "sign")]:
            w = to_device(np.arange(3.0), device)
            with pytest.raises(AssumptionFailed, match=r"(\{negative\}|large) index") as failure:
                run(w, to_device(np.array(index), device))
            assert failure.value.guard == label and w.tolist() == [0, 1, 2]
        assert run(w, to_device(np.array(2), device)) == [35] and w.tolist() == [30, 2, 3]


def test_an_index_check_before_a_guard_fails_first(device):
    def step(x, index):
        picked = x[index]
        guard(read(index < 2), "large")
        return [picked + x]

    run, _ = compiled(step, np.zeros(3), np.array(1), device=device)
    with pytest.raises(IndexError):
        run(*to_device([np.zeros(3), np.array(5)], device))


def test_a_guard_in_a_branch_counts_only_when_that_is_taken(device):
    def step(x):
        x *= 2
        rt.cond(x[0] > 0, lambda: guard(read(x[1] > 0), "second", 2), lambda: None)
        return []

    run, _ = compiled(step, np.ones(2), device=device)
    run(x := to_device(-np.ones(2), device))
    assert x.tolist() == [-2, -2]
    with pytest.raises(AssumptionFailed):
        run(x := to_device(np.array([1.0, -1]), device))
    assert x.tolist() == [1, -1]


def test_a_branch_from_recorded_nodes_has_a_gradient(device):
    def loss(x):
        truth, nodes, arms = read(x[0] > 0), state.context.graph.nodes, []
        for function in (np.sqrt, np.square):
            start = len(nodes)
            result = read(function(x))
            arms.append((nodes[start:], [result]))
            del nodes[start:]
        return wrap(branch(truth, *zip(*arms, strict=True))[0]).sum()

    run, _ = compiled(lambda x: [rt.grad(loss)(x)], np.ones(2), device=device)
    assert [run(to_device(np.full(2, x), device))[0].tolist() for x in (4.0, -1.0)] == [[0.25] * 2, [-2] * 2]


def halvings(x, length):
    start, region = apply(CARRIED, (read(x),)), Region()

    def body():
        half = wrap(start) / 2
        return read(half.max() > 1) if length is None else read(as_tensor(np.True_)), read(half), read(half @ half)

    goes_on, end, row = region.run(body)
    return map(wrap, loop("halve", region.nodes, read(x.max() > 1), [start], goes_on, [end], [end, row], length))


@pytest.mark.parametrize("length", [None, 0, 1, 4])
def test_a_loop_stacks_its_rows(device, length):
    run, executor = compiled(lambda x: halvings(x, length), np.ones(3), device=device)
    for peak, count in [(16.0, 4), (2.0, 1), (64.0, 6)] + [(1.0, 0)] * (length is None):
        x = np.array([peak, 1, 0])
        rows = x / 2.0 ** np.arange(1, 1 + (count if length is None else length))[:, None]
        wanted = [rows[-1] if len(rows) else x, rows, (rows * rows).sum(1)]
        for found, expected in zip(run(to_device(x, device)), wanted, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    assert any(node.is_host for node in executor.graph.execution_order) == (length is None or device != "cpu")


def collatz(n, log):
    def body(state):
        count, n = state
        log[count % 4] = n
        return count + 1, rt.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

    guard(read(n > 0), "not positive")
    return rt.while_loop(lambda state: state[1] != 1, body, (0, n))


@pytest.mark.needs_replays
def test_on_the_cpu_no_python_runs_between_iterations():
    log = np.zeros(4, int)
    run, executor = compiled(collatz, np.array(6), log)
    assert run(np.array(6), log) == [8, 1]
    with python_calls() as names:
        count, _ = executor.call([np.array(27), log], ())
    assert (count, log.tolist()) == (111, [8, 4, 2, 16])
    assert [name for name in names if name not in ("__exit__", "python_calls")] == ["call"]


def test_a_loop_updates_what_it_carries_in_place():
    def fill(table, count):
        def body(index):
            table[index] = index
            table[-1 - index] += 1
            return index + 1

        rt.while_loop(lambda index: index < count, body, 0)

    check(fill, *[(np.zeros(1000), np.array(count)) for count in (3, 0, 700)])
    assert rt.jit(fill).graph(np.zeros(1000), np.array(1)).arena_size < 8 * 1000


def test_a_signal_ends_a_loop_that_would_not():
    step = rt.jit(lambda x, rate: rt.while_loop(lambda y: y > 1, lambda y: y * rate, x))

    def interrupt(*_):
        raise TimeoutError

    assert step(np.array(8.0), np.array(0.5)) == 1
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            step(np.array(8.0), np.array(1.0))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert step(np.array(8.0), np.array(0.25)) == 0.5


def test_what_a_loop_reads_outlives_its_temporaries(device):
    def step(x, w):
        scale, shift = np.tanh(x @ w), np.cos(w @ x.T)

        def body(state):
            y = np.sin((state[1] * scale) @ shift) @ shift.T
            return state[0] + 1, (y @ w) @ w.T

        return rt.while_loop(lambda state: state[0] < 3, body, (0, x))

    check(step, *[(floats(rows, 5), floats(5, 5)) for rows in (4, 4, 9, 2)], device=device)


def test_late_sizes_in_a_loop_and_in_the_gradient_of_a_branch(device):
    def shrink(x):
        return rt.while_loop(lambda y: y.max() > 0.1, lambda y: y - np.abs(y[y > 0.1] ** 2).sum() ** 0.5 / 2, x)

    def loss(x):
        return rt.cond(x[0] > 0, lambda: (x[x > 0] ** 2).sum(), lambda: np.sin(x[x < 0]).sum()) * x[x > 0.5].sum()

    inputs = [(floats(9, n)[:, 0].copy(),) for n in range(1, 7)]
    assert check(shrink, *inputs, device=device).cache_info().traces == 1
    assert check(rt.grad(loss), *inputs, device=device).cache_info().traces == 1


def test_a_branch_that_skips_an_update_copies_nothing(device):
    def step(w, g):
        def update():
            w[...] -= g

        rt.cond(g[0] > 0, update, lambda: None)

    check(step, *[(floats(1000), np.full(1000, sign)) for sign in (1.0, -1.0, 2.0)], device=device)
    graph = rt.jit(step).graph(*to_device([floats(1000), floats(1000)], device))
    assert [node.op for node in graph.execution_order[1:]] == ["cond", "subtract", "else", "end"]


def test_a_fault_in_a_branch_leaves_what_it_would_have_updated(device):
    def step(w, index):
        def update():
            w[0] = 5
            w[...] = w * w.take(index, mode="raise")

        rt.cond(index > 0, update, lambda: None)

    w = to_device(np.ones(3), device)
    with pytest.raises(IndexError):
        rt.jit(step)(w, to_device(np.array(3), device))
    assert w.tolist()[1:] == [1, 1]
