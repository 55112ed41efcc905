import numpy as np
import pytest

import opruntime as rt
from opruntime.backends._slots import SizeTable, slot_of
from opruntime.ir.kernel import Buffer, Home
from opruntime.kernels._planner import MemoryPlanner
from support.plans import assert_sound_plan, collisions, peak_live_bytes


def test_the_checker_sees_a_shared_byte_and_only_that():
    assert collisions([(0, 65, 0, 1), (64, 8, 1, 2)])
    assert not collisions([(0, 64, 0, 1), (64, 8, 1, 2), (0, 64, 2, 3), (8, 0, 0, 3)])


@pytest.mark.parametrize("count", [1, 2, 3, 40, 300, 4200])
def test_random_lifetimes_never_collide(count):
    rng = np.random.default_rng(count)
    sizes = (rng.choice([0, 1, 100, 5000, 70000], count) * rng.random(count)).astype(int).tolist()
    firsts = np.sort(rng.integers(count, size=count)).tolist()
    lasts = [first + int(rng.geometric(0.2)) - 1 for first in firsts]
    slots = [slot_of(Buffer(Home.ARENA, np.dtype(np.uint8), size)) for size in sizes]
    planner = MemoryPlanner(list(zip(slots, sizes, firsts, lasts, strict=True)), SizeTable())
    total = planner.lay_out()
    planner.place(4096, None)
    spans = [(slot.ptr, slot.size, first, last) for slot, first, last in zip(slots, firsts, lasts, strict=True)]
    for start in range(0, count, 150):  # lifetimes are short, so only near neighbours can be live together
        assert not collisions(spans[start : start + 300])
    assert all(ptr % 64 == 0 and ptr + size <= 4096 + total for ptr, size, _, _ in spans)


def deep_loss(weights, x):
    for w in weights:
        x = np.tanh(x @ w)
    return (x * x).mean()


def test_a_training_step_has_a_sound_and_tight_plan(device):
    widths = [64, 200, 50, 88, 300, 64, 10]
    weights = [np.ones(shape, np.float32) for shape in zip(widths, widths[1:], strict=False)]  # noqa: RUF007

    def step(weights, x):
        for w, g in zip(weights, rt.grad(deep_loss)(weights, x), strict=True):
            w -= g

    graph = rt.jit(step, device=device).graph(weights, np.ones((128, 64), np.float32))
    assert_sound_plan(graph)
    assert graph.arena_size <= 1.1 * peak_live_bytes(graph)


def test_the_plan_stays_sound_as_sizes_change(device):
    graph = rt.KernelGraph(device)
    a, b = graph.add_input((None, 8)), graph.add_input((None, 8))
    product = graph.add_node("matmul", [graph.add_node("exp", [a]), graph.add_node("transpose", [b])])
    graph.set_outputs(graph.add_node("sum", [graph.add_node("tanh", [product])], axis=0))
    executor = rt.Executor(graph)
    for m, n in [(2, 3), (300, 5), (5, 300), (0, 4), (1, 1)]:
        executor.run(np.ones((m, 8), np.float32), np.ones((n, 8), np.float32))
        assert_sound_plan(graph)
