"""Staging, capture, streams and faults, on hand-built kernels."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends import get_device
from opruntime.backends.base import Fault
from opruntime.errors import DeviceError
from opruntime.ir.kernel import Home, KernelSpec
from support.arrays import to_device, to_host
from support.cuda_specs import LoopBuilder, SpecRunner, fused, input_like, new_ref

pytestmark = pytest.mark.usefixtures("cuda")


def added(a, b, out, after_check=False):
    loop = LoopBuilder(out.shape)
    loop.store(loop.add("add", out.dtype, loop.load(a), loop.load(b)), out)
    return fused(loop, after_check=after_check)


def accumulator(total, batch):
    """`total += 2 * batch`, and return `total + batch`."""
    total, batch = input_like(total), input_like(batch)
    twice, out = (new_ref(home, total.dtype, total.shape) for home in (Home.ARENA, Home.RESULT))
    specs = [added(batch, batch, twice), added(total, twice, total), added(total, batch, out)]
    return SpecRunner(specs, [total, batch], [total], [out])


def test_fresh_batches_cause_one_capture_and_parameters_stay_in_place(cuda, driver_calls):
    total, batches = cuda.zeros(5), [cuda.full(5, float(n)) for n in range(8)]
    runner = accumulator(np.zeros(5), np.zeros(5))
    results = [runner(total, batch)[0] for batch in batches]
    assert [result.get()[0] for result in results] == [n * (n + 1) + n for n in range(8)]
    assert (driver_calls["capture"], driver_calls["launch_graph"]) == (1, 7)
    assert runner.inputs[0].buffer.slot.ptr == total.data.ptr


def test_an_input_that_moves_later_is_staged_and_copied_back(cuda, driver_calls):
    totals, batch = [cuda.zeros(5) for _ in range(3)], cuda.ones(5)
    runner = accumulator(np.zeros(5), np.zeros(5))
    for which in (0, 0, 0, 1, 2, 0, 1):
        runner(totals[which], batch)
    assert [total.get()[0] for total in totals] == [8, 4, 2]
    assert driver_calls["capture"] == 2


@pytest.mark.parametrize("where", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", [np.int8, np.float64])
@pytest.mark.parametrize("key", [np.s_[:], np.s_[::-1], np.s_[1:, ::-2], np.s_[1:, 1]], ids=str)
def test_staging_keeps_strides_and_spares_the_gaps(where, dtype, key):
    start = np.arange(15, dtype=dtype).reshape(3, 5)
    runner = accumulator(start[key], start[key])
    wholes = [to_device(start, where) for _ in range(4)]
    for whole in wholes:
        (result,) = runner(whole[key], to_device(start, where)[key])
        np.testing.assert_array_equal(result.get(), 4 * start[key])
    expected = start.copy()
    expected[key] *= 3
    assert all(whole.tolist() == expected.tolist() for whole in wholes)


@pytest.mark.parametrize("length", [3, 20_000])
def test_a_numpy_batch_can_be_refilled_at_once_and_nothing_waits(cuda, driver_calls, length):
    total, batch = cuda.zeros(length), np.zeros(length)
    runner = accumulator(batch, batch)
    for step in range(40):
        if step == 2:
            cuda.cuda.Device().synchronize()
            driver_calls.clear()
        if step == 12:
            assert driver_calls["wait_for"] == 0
        batch[:] = step
        runner(total, batch)
    np.testing.assert_array_equal(total.get(), np.full(length, 40 * 39))


def test_the_binding_keeps_no_array_alive(cuda):
    runner = accumulator(np.zeros(5), np.zeros(5))
    arrays = [cuda.zeros(5), cuda.ones(5)]
    references = [weakref.ref(array) for array in (*arrays, *runner(*arrays))]
    del arrays
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize("on_threads", [False, True])
def test_calls_from_different_streams_run_in_order(cuda, on_threads):
    total, batch = cuda.zeros(1000), cuda.ones(1000)
    runner = accumulator(np.zeros(1000), np.zeros(1000))
    cuda.cuda.Device().synchronize()
    streams, results = [cuda.cuda.Stream(non_blocking=True) for _ in range(3)], []

    def call(stream):
        with stream:
            results.extend(runner(total, batch))

    for stream in streams * 2:
        if on_threads:
            thread = threading.Thread(target=call, args=[stream])
            thread.start()
            thread.join()
        else:
            call(stream)
    with streams[-1]:
        assert [result.get()[0] for result in results] == [3, 5, 7, 9, 11, 13]


def test_threads_that_share_a_function_or_have_their_own_run_at_once(cuda):
    def advance(total, batch, w):
        total += (batch @ w).cumsum(axis=1)[::-1]
        return total.max(axis=0).cumsum()

    shared, start = rt.jit(advance, dynamic=True), threading.Barrier(4)

    def train(number):
        function = shared if number % 2 else rt.jit(advance, dynamic=True)
        total, w = np.zeros((2 + number, 3)), np.full((4, 3), number + 1.0)
        with cuda.cuda.Stream(non_blocking=True):
            total_on_gpu, w_on_gpu = to_device([total, w], "cuda")
            batches = [np.full((len(total), 4), float(step)) for step in range(6)]
            start.wait()
            results = [function(total_on_gpu, batch, w_on_gpu) for batch in batches]
            np.testing.assert_array_equal(to_host(results), [advance(total, batch, w) for batch in batches])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))


def test_memory_is_cleared_on_the_callers_stream_and_in_every_replay(cuda, driver_calls):
    @rt.jit
    def place(x, at, values):
        x[at] = values  # it clears a table of claims, and the flag of the bounds check
        return x.cumsum()

    with cuda.cuda.Stream(non_blocking=True):
        for at in ([0, 0, 1], [2, 1, 1], [0, 1, 2], [1, 0, 0], [2, 2, 2]):
            arguments = np.zeros(3), np.array(at), np.array([1.0, 2, 4])
            found = place(*to_device(arguments, "cuda"))
            assert found.tolist() == place.__wrapped__(*arguments).tolist()
    assert driver_calls["launch_graph"]


def test_a_functions_own_memory_does_not_come_from_the_users_allocator(cuda, monkeypatch):
    monkeypatch.delattr(cuda.cuda, "alloc")
    assert get_device("cuda").allocate(64).nbytes == 64


def test_an_empty_array_has_views_at_any_offset():
    assert np.roll(rt.asarray(np.zeros((0, 3)), "cuda"), 1, axis=1).shape == (0, 3)


def test_tracing_evaluates_a_sum_over_an_empty_input_with_strides_of_zero(cuda):
    shifted = rt.jit(lambda x: np.fft.fftshift(np.ones(1) + x.sum()), device="cuda")
    for empty in (cuda.empty((0, 3)), np.empty((0, 3))):
        assert shifted(empty).item() == 1


def test_a_dropped_functions_constants_outlast_its_run_on_another_stream(cuda):
    table, x, stream = np.arange(100.0) % 7, cuda.zeros(100), cuda.cuda.Stream(non_blocking=True)
    function = rt.jit(lambda x: x + np.array([*range(7)] * 15, float)[:100])
    function(x).get()
    with stream:
        result = function(x)
    del function
    gc.collect()
    _successors = [cuda.full(size, -1.0) for size in (100, 105) * 2]
    stream.synchronize()
    np.testing.assert_array_equal(result.get(), table)


def test_a_size_that_only_an_empty_loop_uses(cuda):
    def step(a, b):
        b[b < 0] = 2
        return np.roll(a, -2, axis=1)

    assert rt.jit(step, dynamic=True)(cuda.ones((0, 19)), cuda.ones(())).shape == (0, 19)


def test_a_stream_chosen_with_use_stays_current(cuda):
    stream = cuda.cuda.Stream(non_blocking=True).use()
    try:
        get_device("cuda").allocate(64)
        assert cuda.cuda.get_current_stream() is stream
    finally:
        cuda.cuda.Stream.null.use()


def test_a_graph_runs_on_its_own_gpu_and_refuses_arrays_of_another(simulator):
    runner = accumulator(np.zeros(5), np.zeros(5))
    total = simulator.zeros(5)
    with simulator.cuda.Device(1):
        for _ in range(3):
            (result,) = runner(total, np.ones(5))
        with pytest.raises(ValueError, match="on cuda:1 was given to a graph on cuda:0"):
            runner(total, simulator.ones(5))
        assert simulator.cuda.Device().id == 1
    assert (result.device.id, result.get()[0]) == (0, 7)


def test_a_misaligned_array_is_refused(cuda):
    misaligned = cuda.ndarray((5,), np.float64, cuda.zeros(6).data + 4)
    with pytest.raises(ValueError, match="not aligned"):
        accumulator(np.zeros(5), np.zeros(5))(cuda.zeros(5), misaligned)


def sabotage(runner, monkeypatch, act):
    """Make the runner's last launch call `act` when it is captured."""
    operation = runner.launches[-1].function
    enqueue = operation.enqueue

    def sabotaged(stream, words):
        if stream.current.is_capturing():
            act(stream.current)
        enqueue(stream, words)

    monkeypatch.setattr(operation, "enqueue", sabotaged)


def test_an_exception_during_a_capture_runs_nothing_and_the_next_call_works(cuda, monkeypatch, driver_calls):
    total, batch = cuda.zeros(5), cuda.ones(5)
    runner = accumulator(np.zeros(5), np.zeros(5))
    runner(total, batch)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        sabotage(runner, patch, interrupt)
        with pytest.raises(KeyboardInterrupt):
            runner(total, batch)
    assert runner(total, batch)[0].get()[0] == 5
    assert driver_calls["launch_graph"] == 1


def test_an_interrupt_just_before_a_capture_ends_leaves_no_stream_capturing(cuda, monkeypatch):
    from opruntime.backends.cuda import driver

    stream = driver.new_stream()

    def interrupt():
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(stream, "end_capture", interrupt)
    with pytest.raises(KeyboardInterrupt):
        driver.capture(stream, lambda: None)
    assert not stream.is_capturing()


def test_captures_that_keep_failing_give_way_to_plain_launches(cuda, monkeypatch, driver_calls):
    from opruntime.backends.cuda import driver

    total, batch = cuda.zeros(5), cuda.ones(5)
    runner = accumulator(np.zeros(5), np.zeros(5))
    sabotage(runner, monkeypatch, driver.wait_for)
    with pytest.warns(UserWarning, match="captures keep failing"):
        results = [runner(total, batch)[0] for _ in range(7)]
    assert [result.get()[0] for result in results] == [3, 5, 7, 9, 11, 13, 15]
    assert (driver_calls["capture"], driver_calls["launch_graph"]) == (3, 0)


def test_a_gpu_that_is_not_there():
    with pytest.raises(DeviceError, match="there is no cuda:99"):
        get_device("cuda:99")


def lookup():
    """`total += table[indices]`, with the indices checked."""
    total, table, indices = input_like(np.zeros(3)), input_like(np.zeros(4)), input_like(np.zeros(3, np.int64))
    checked, found = new_ref(Home.ARENA, np.int64, (3,)), new_ref(Home.ARENA, np.float64, (3,))
    loop = LoopBuilder((3,))
    size = loop.add("size", np.int64, detail=4)
    loop.store(loop.add("check_index", np.int64, loop.load(indices), size, detail=7), checked)
    gather = KernelSpec("gather", [table, checked], [found], after_check=True)
    return SpecRunner(
        [fused(loop), gather, added(total, found, total, after_check=True)], [total, table, indices], [total]
    )


@pytest.mark.parametrize("moves", [False, True])
def test_a_fault_writes_nothing_and_surfaces_at_a_later_call(cuda, moves):
    runner, table, good = lookup(), cuda.arange(4.0), np.array([1, -1, 2])
    totals = [cuda.full(3, 10.0 * n) for n in range(3)] if moves else [cuda.zeros(3)] * 3
    for total in totals[:2]:
        runner(total, table, good)
    before = totals[2].get()
    runner(totals[2], table, np.array([0, -5, 1]))
    np.testing.assert_array_equal(totals[2].get(), before)
    with pytest.raises(Fault) as raised:
        runner(totals[2], table, good)
    assert raised.value.args == (7, -5, 4)
    runner(totals[2], table, good)
    np.testing.assert_array_equal(totals[2].get() - before, [1, 3, 2])


def test_a_fault_does_not_spoil_the_calls_made_before_it_surfaces(simulator):
    runner, total, table = lookup(), simulator.zeros(3), simulator.arange(4.0)
    get_device("cuda").synchronize()
    for indices in ([1, 1, 1], [1, 1, 1], [4, 0, 0], [1, 2, 3]):
        runner(total, table, np.array(indices))
    assert total.tolist() == [3, 4, 5]
    with pytest.raises(Fault):
        runner.binding.wait()


def test_a_fault_is_raised_before_a_numpy_array_is_written(cuda):
    total = np.ones(3)
    with pytest.raises(Fault):
        lookup()(total, cuda.arange(4.0), np.array([0, 1, 4]))
    assert total.tolist() == [1, 1, 1]


def test_memory_is_not_handed_out_again_while_another_stream_uses_it(cuda):
    device, ones = get_device("cuda"), cuda.ones(998)
    runner = accumulator(np.zeros(998), np.zeros(998))
    device.synchronize()
    block = device.allocate(ones.nbytes)
    with cuda.cuda.Stream(non_blocking=True):
        runner(block.view(float), ones)
    del block
    reused = device.allocate(ones.nbytes).view(float)
    reused[...] = 5
    device.synchronize()
    assert reused.tolist() == [5] * 998
