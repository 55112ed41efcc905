"""No pass raises the peak of memory much above that of the program's own order."""

import tracemalloc

import numpy as np
import pytest

import opruntime as rt
from opruntime.ir.kernel import Home
from opruntime.passes._memory_budget import GROWTH, SLACK_BYTES
from support.plans import peak_live_bytes

SIDE = 1024  # a value takes 4 MiB
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a * 0.5 - np.tanh(b),
    lambda a, b: a + np.cumsum(b, axis=1),
    lambda a, b: a * np.sort(b),
    lambda a, b: np.maximum(a, np.exp(b @ b)),
    lambda a, b: a - b.mean(axis=1, keepdims=True),
    lambda a, b: a + b.sum(axis=0),
    lambda a, b: a * b.T,
    lambda a, b: a / np.abs(np.cumsum(b, axis=0)).sum(),
]


def peak(program):
    return peak_live_bytes(rt.jit(program).graph(np.ones((SIDE, SIDE), np.float32)))


@pytest.mark.parametrize("seed", range(30))
def test_the_peak_stays_near_that_of_the_plain_order(seed, monkeypatch):
    plan = np.random.default_rng(seed)
    count, kinds = int(plan.integers(1, 4)), plan.choice(len(OPERATIONS), plan.integers(1, 5))
    steps = [(*plan.integers(count, size=2).tolist(), plan.random() < 0.7, plan.choice(kinds)) for _ in range(40)]
    steps = [(target, source, bool(is_fresh), int(kind)) for target, source, is_fresh, kind in steps]

    def program(x):
        """A few running values, each updated again and again from the others or from a fresh one."""
        running = [x * (k + 2) for k in range(count)]
        for index, (target, source, is_fresh, kind) in enumerate(steps):
            running[target] = OPERATIONS[kind](running[target], x + index if is_fresh else running[source])
        return sum(running).sum()

    fused = peak(program)
    monkeypatch.setenv("OPRUNTIME_FUSE", "0")
    recomputed = 2 * 4 * SIDE**2  # a value that is computed again lies beside its source for a moment
    assert fused <= GROWTH * (peak(program) + recomputed) + 2 * SLACK_BYTES  # for the loops, and for their launches


def in_two_passes(x, other, index):
    """The program computes the same thing again later, so as not to keep it."""
    return np.exp(x * (index % 12 / 64)) @ x + other


def with_a_constant(x, other, index):
    return np.cumsum(other, axis=0) * np.sin(np.arange(x.size, dtype=x.dtype).reshape(x.shape) * (index + 0.5))


@pytest.mark.parametrize("seed", range(12))
def test_the_peak_and_the_constants_stay_near_numpys_peak(seed):
    plan = np.random.default_rng(seed)
    kinds = [[in_two_passes, with_a_constant][seed % 2], lambda x, other, index: OPERATIONS[seed % 9](other, x + index)]
    steps = [kinds[int(kind)] for kind in plan.random(36) < 0.25]

    def program(x):
        running = x
        for index, step in enumerate(steps):
            running = step(x, running, index) / 4
        return running.sum()

    tracemalloc.start()
    with np.errstate(all="ignore"):
        program(np.ones((SIDE // 8, SIDE // 8), np.float32))
    plain = 64 * tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    graph = rt.jit(program).graph(np.ones((SIDE, SIDE), np.float32))
    buffers = {ref.buffer for node in graph.execution_order for ref in node.spec.inputs}
    constants = sum(buffer.contents.nbytes for buffer in buffers if buffer.home is Home.CONSTANT)
    assert graph.arena_size + constants <= 1.5 * plain + (16 << 20)


def long_formula(x, y):
    terms = [x, y]
    for k in range(2, 300):
        terms.append(0.4 * terms[k // 2] * terms[k - 1] + 0.1 * terms[k // 3])
    return terms[-1] + terms[-2]


def test_a_long_formula_keeps_none_of_its_values_in_memory():
    x, y = np.random.default_rng(0).random((2, 1003))
    step = rt.jit(long_formula)
    assert np.array_equal(step(x, y), long_formula(x, y))
    assert step.graph(x, y).arena_size == 0


def test_a_loop_walks_few_enough_arrays_for_the_prefetchers():
    rows = np.random.default_rng(0).random((200, 64))
    step = rt.jit(lambda rows: sum(rows[k] * k for k in range(200)))
    assert np.array_equal(step(rows), sum(rows[k] * k for k in range(200)))
    loops = [loop for node in step.graph(rows).execution_order for loop in node.spec.attributes]
    assert max(sum(each.op == "load" for each in loop.instructions) for loop in loops) < 60
