import ctypes
import gc
import weakref

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends import get_device
from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import SizeTable, point_at, slot_of
from opruntime.backends.base import Fault
from opruntime.ir.kernel import Buffer, Home, KernelSpec, Ref
from support.cpu_kernels import Guards, refer

DEVICE = get_device("cpu")
INT64 = np.dtype(np.int64)


def walker(*specs):
    launches = [launch for module in DEVICE.kernels(specs) for launch in module.launches]

    def walk(stream):
        for launch in launches:
            stream.launch(launch.function, PackedArguments(launch.words, SizeTable()))

    return walk


def running_sum(x, out):
    return KernelSpec("scan", [x], [out], ("add",))


class TwoSums:
    """result = cumsum(cumsum(x[1:])), by way of the arena."""

    def __init__(self):
        self.x, self.middle, self.result = (Buffer(home, INT64, 4) for home in (Home.INPUT, Home.ARENA, Home.RESULT))
        arena = DEVICE.allocate(32)
        point_at(slot_of(self.middle), DEVICE.address(arena), arena)
        middle = Ref(self.middle, (3,), (1,))
        self.walk = walker(
            running_sum(Ref(self.x, (3,), (1,), 1), middle), running_sum(middle, Ref(self.result, (3,), (1,)))
        )
        self.binding = DEVICE.binding([slot_of(self.x)], [False], [slot_of(self.result)], None)

    def captured(self):
        tape = self.binding.capture(self.walk)

        def run(arrays):
            self.binding.enter(arrays)
            self.binding.place_result(0, (3,))
            tape()
            return self.binding.leave()

        return run


def test_the_direct_stream_launches_at_once():
    graph = TwoSums()
    graph.binding.enter([np.array([9, 1, 2, 3])])
    graph.binding.place_result(0, (3,))
    graph.walk(graph.binding.stream)
    assert [result.tolist() for result in graph.binding.leave()] == [[1, 4, 10]]


def test_a_capture_runs_nothing_until_it_is_replayed():
    x, out = np.array([1, 2, 3]), np.zeros(3, np.int64)
    tape = DEVICE.binding([], [], [], None).capture(walker(running_sum(refer(x), refer(out))))
    assert not out.any()
    tape()
    assert out.tolist() == [1, 3, 6]


def test_each_run_follows_its_inputs_and_has_results_of_its_own():
    run = TwoSums().captured()
    inputs = [np.array([9, 1, 2, 3]) * factor for factor in range(10)]
    results = [run([x])[0] for x in inputs]
    assert [result.tolist() for result in results] == [[factor, 4 * factor, 10 * factor] for factor in range(10)]


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_keeps_no_array_of_the_caller(fails):
    def kernel(x):
        if fails and seen:
            raise KeyboardInterrupt
        return x + 1

    op, seen = rt.define_op("increment", shape=lambda x: (x.shape, x.dtype), cpu=kernel), []
    x = np.arange(4)
    executor = rt.Executor(rt.jit(lambda x: (x * 2, op(x))).graph(x.copy()))
    seen.append(weakref.ref(x))
    if fails:
        with pytest.raises(KeyboardInterrupt):
            executor.run(x)
    else:
        executor.run(x)
    del x
    assert seen[0]() is None
    assert [node.runtime_info.output_device_address(at).owner for node, at in executor.graph.outputs] == [None, None]


def test_a_tape_keeps_the_arena_that_it_was_captured_on():
    graph = TwoSums()
    run = graph.captured()
    arena = weakref.ref(slot_of(graph.middle).owner)
    point_at(slot_of(graph.middle), 0, None)
    gc.collect()
    assert run([np.array([9, 1, 2, 3])])[0].tolist() == [1, 4, 10]
    assert arena() is not None
    del run
    assert arena() is None


@pytest.mark.parametrize("arrays", [[], [np.arange(4)] * 2, [[0, 1, 2, 3]]])
def test_a_run_refuses_the_wrong_arguments(arrays):
    with pytest.raises(TypeError, match="arrays"):
        TwoSums().captured()(arrays)


@pytest.mark.parametrize(("outcome", "error", "message"), [(1, Fault, r"\(3, 7, 5\)"), (2, MemoryError, "scratch")])
def test_a_tape_stops_at_the_first_failure_and_then_works_again(outcome, error, message):
    outcomes = iter([outcome, 0])

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def fails_once(words, status):
        ctypes.memmove(status, words, 24)
        return next(outcomes)

    def walk(stream):
        stream.launch(ctypes.cast(fails_once, ctypes.c_void_p).value, PackedArguments([3, 7, 5], SizeTable()))
        walker(running_sum(refer(np.array([1, 4])), refer(out)))(stream)

    out = np.zeros(2, np.int64)
    tape = DEVICE.binding([], [], [], None).capture(walk)
    with pytest.raises(error, match=message):
        tape()
    assert not out.any()
    tape()
    assert out.tolist() == [1, 5]


@pytest.mark.parametrize("count", [0, 1, 1_000_003])
def test_zero_fill(count):
    guards = Guards()
    array = guards.copy(np.ones(count, np.int16))
    launch = DEVICE.zero_fill(refer(array).buffer)
    DEVICE.binding([], [], [], None).stream.launch(launch.function, PackedArguments(launch.words, SizeTable()))
    guards.check()
    assert not array.any()


def test_memory_is_aligned_and_a_view_keeps_it_alive():
    block = DEVICE.allocate(48)
    assert DEVICE.address(block) % 64 == 0
    block.view(np.int64)[:] = range(6)
    view = DEVICE.view(block, DEVICE.address(block) + 40, INT64, (2, 3), (-24, -8))
    owner = weakref.ref(block)
    del block
    assert owner() is not None
    assert view.tolist() == [[5, 4, 3], [2, 1, 0]]
