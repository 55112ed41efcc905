"""Whole steps under `rt.jit`."""

import gc
import itertools
from functools import partial

import numpy as np
import pytest

import opruntime as rt
from support import simulated, stand_in
from support.arrays import to_device, to_host

pytestmark = pytest.mark.usefixtures("cuda")


def loss_of(params, x, labels):
    logits = np.maximum(x @ params["w0"] + params["b0"], 0) @ params["w1"]
    return rt.nn.cross_entropy(logits, labels)


def step(params, x, labels, rate):
    loss, grads = rt.value_and_grad(loss_of)(params, x, labels)
    for name in params:
        params[name] -= rate * grads[name]
    return loss


def new_params():
    rng = np.random.default_rng(0)
    shapes = {"w0": (6, 19), "b0": (19,), "w1": (19, 3)}
    return {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}


def batches(lengths):
    rng = np.random.default_rng(1)
    return [(x := rng.standard_normal((length, 6), np.float32), x[:, :3].argmax(1)) for length in lengths]


def train(function, params, data):
    losses = [function(params, *batch, 0.5 * 0.99**number) for number, batch in enumerate(data)]
    return np.array(to_host(losses)), to_host(params)


@pytest.mark.parametrize("lengths", [[32] * 20, [8, 40, 17, 100] * 5], ids=["static", "ragged"])
def test_walked_and_replayed_training_give_the_losses_of_the_cpu(lengths):
    expected, trained = train(rt.jit(step), new_params(), batches(lengths))
    assert expected[-4:].mean() < expected[:4].mean() / 1.5
    for replay, batches_on in ((False, "cuda"), (True, "cuda"), (True, "cpu")):
        function = rt.jit(step, device="cuda", replay=replay)
        losses, params = train(function, to_device(new_params(), "cuda"), to_device(batches(lengths), batches_on))
        np.testing.assert_allclose(losses, expected, rtol=1e-4)
        for name in params:
            np.testing.assert_allclose(params[name], trained[name], rtol=1e-3, atol=1e-5)


def test_a_steady_step_is_one_graph_and_two_copy_kernels(driver_calls):
    function, params, data = rt.jit(step), to_device(new_params(), "cuda"), to_device(batches([32] * 14), "cuda")
    train(function, params, data[:4])
    driver_calls.clear()
    train(function, params, data[4:])
    assert driver_calls == {"launch_graph": 10, "launch": 20}


def test_a_shape_seen_once_is_not_captured(driver_calls):
    function, params = rt.jit(step, dynamic=True), to_device(new_params(), "cuda")
    train(function, params, to_device(batches(range(20, 40)), "cuda"))
    assert driver_calls["capture"] == 0


def test_staged_views_stay_right_as_their_length_changes():
    def ends(x, w):
        return ((x[0] @ w) @ w) @ w, x[-1] + x.sum(0)

    function, w = rt.jit(ends, dynamic=True), np.eye(3)[::-1].copy()
    for length in [900, 5, 40] * 4:
        x = np.arange(3.0 * length).reshape(-1, 3)[::-1]
        np.testing.assert_array_equal(to_host(function(*to_device((x, w), "cuda"))), ends(x, w))


@pytest.mark.parametrize("good_calls", [0, 4])
def test_a_bad_label_spoils_the_loss_spares_the_weights_and_is_raised_by_the_next_call(good_calls):
    function, params = rt.jit(step, dynamic=False), to_device(new_params(), "cuda")
    x, labels = to_device(batches([32])[0], "cuda")
    for _ in range(good_calls):
        function(params, x, labels, 0.1)
    before = to_host(params)
    assert np.isnan(function(params, x, labels + 3 * (labels == 2), 0.1).get())
    with pytest.raises(IndexError, match=r"target 5 is out of range.*size 3.*test_cuda_training"):
        function(params, x, labels, 0.1)
    np.testing.assert_equal(to_host(params), before)
    assert function(params, x, labels, 0.1).get() > 0


def test_a_fault_that_no_call_could_raise_is_a_warning(cuda):
    function = rt.jit(lambda table, indices: table.take(indices, mode="raise"))
    assert function(cuda.arange(3), cuda.arange(4)).tolist() == [0] * 4
    with pytest.warns(RuntimeWarning, match="index 3, size 3"):
        del function
        gc.collect()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_that_runs_out_of_memory_writes_nothing_and_the_next_works(monkeypatch, dynamic):
    from opruntime.backends.cuda import driver

    data = batches([4] * 3)
    expected = train(rt.jit(step), new_params(), data)[1]
    for failing in itertools.count():
        allocations = itertools.count()

        def scarce(allocate, *arguments, failing=failing, allocations=allocations):
            if next(allocations) == failing:
                raise MemoryError
            return allocate(*arguments)

        function, params = rt.jit(step, dynamic=dynamic), to_device(new_params(), "cuda")
        with monkeypatch.context() as patch:
            for name in ("empty", "allocate_apart", "allocate_pinned"):
                patch.setattr(driver, name, partial(scarce, getattr(driver, name)))
            for number, batch in enumerate(data):
                try:
                    function(params, *batch, 0.5 * 0.99**number)
                except MemoryError:
                    function(params, *batch, 0.5 * 0.99**number)
        for name in params:
            np.testing.assert_allclose(to_host(params[name]), expected[name], rtol=1e-3, atol=1e-5)
        if next(allocations) <= failing:
            break
    assert failing > 10


def test_a_parameter_that_is_replaced_for_one_call_is_the_one_updated():
    function, data = rt.jit(step), batches([32] * 6)
    params, others = (to_device(new_params(), "cuda") for _ in range(2))
    train(function, params, data[:3])
    before, expected = to_host(params), train(rt.jit(step), new_params(), data[:1])[1]
    for replacement in (others, new_params()):
        for name, trained in train(function, replacement | {"w0": others["w0"]}, data[:1])[1].items():
            np.testing.assert_allclose(trained, expected[name], rtol=1e-4, atol=1e-6)
        others["w0"].set(new_params()["w0"])
    np.testing.assert_equal(to_host(params), before)


def test_arrays_of_more_than_four_billion_elements(cuda):
    if simulated.is_installed() or stand_in.is_installed() or cuda.cuda.Device().mem_info[0] < 20 << 30:
        pytest.skip("needs a real GPU with 20 GiB free")

    @rt.jit
    def ends(x, at):
        x[:, 1:] += 1
        return x[2, at], x.max(), x.max(axis=1)

    x = cuda.zeros((3, 2**31 + 5), np.uint8)
    x[2, -1] = 8
    assert [result.tolist() for result in ends(x, np.array([0, -2, -1]))] == [[0, 1, 9], 9, [1, 1, 9]]


def test_a_steady_call_follows_every_change_of_array(cuda):
    def advance(total, x, w):
        total += x
        return (x - x.max())[::-1].cumsum() * w, total[:0], total.sum()

    function, w = rt.jit(advance), cuda.ones(20_000)
    kept = []
    for number, where in enumerate(["cuda"] * 5 + ["cpu"] * 3 + ["cuda"] * 3):
        total, x = np.full(20_000, 1.0 + number), (np.arange(20_000.0) % (3 + number))[::-1]
        w = cuda.full(20_000, 2.0) if number == 8 else w
        given = to_device(total, "cuda"), to_device(x, where), w
        kept.append((given, function(*given)))
        np.testing.assert_equal(to_host((kept[-1][1], given[0])), (advance(total, x, to_host(w)), total))
