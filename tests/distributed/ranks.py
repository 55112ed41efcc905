"""What each rank of a test's job runs: `ranks.py DEVICE SCENARIO...`."""

import sys
import threading
import time
import warnings
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import opruntime as rt
from opruntime import launcher
from opruntime.distributed.job import current_job
from support import simulated

dist = rt.distributed


def host(array):
    return array.get() if hasattr(array, "get") else np.asarray(array)


def loss_fn(params, x, y):
    return ((np.tanh(x @ params["w"]) + params["b"] - y) ** 2).mean()


def step(params, x, y, average):
    loss, grads = average(rt.value_and_grad(loss_fn)(params, x, y))
    for name in params:
        params[name] -= 0.1 * grads[name]
    return loss


def made_from(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def halves_match_whole_batches(xp):
    rank, jitted, whole_step = dist.rank(), rt.jit(step), rt.jit(step)
    params = {"w": xp.asarray(made_from(rank, 5, 3)), "b": xp.asarray(made_from(rank, 3))}
    whole = {"w": made_from(0, 5, 3), "b": made_from(0, 3)}
    dist.broadcast(params)
    for number in range(10):
        x, y = made_from(number, 8, 5), made_from(number + 99, 8, 3)
        half = [xp.asarray(array[rank::2]) for array in (x, y)]
        if rank == 1 and number == 4:
            jitted.cache_clear()
        if rank == 0 and number == 2:
            ops = [node.op for node in jitted.graph(params, *half, dist.mean).execution_order]
            assert ops.count("distributed.mean" if xp is np else "collective") == 1, ops
        loss = jitted(params, *half, dist.mean)
        np.testing.assert_allclose(host(loss), whole_step(whole, x, y, tuple), rtol=1e-5)
    for name in params:
        np.testing.assert_allclose(host(params[name]), whole[name], atol=1e-5)


def trees_of_every_kind(xp):
    rank = dist.rank()

    def tree(rank, xp):
        items = {
            "half": xp.asarray(np.full(3, 60000 - 32 * 2 * rank, np.float16)),
            "strided": xp.asarray(np.arange(12).reshape(3, 4) + rank).T[::2],
            "empty": xp.asarray(np.zeros((0, 2), np.float32)),
            "rest": (None, "text", 1.5 + rank, 3 + rank),
        }
        return dict(reversed(items.items())) if rank else items

    for wrapper in (lambda function: function, rt.jit):
        given = tree(rank, xp)
        means = wrapper(dist.mean)(given)
        np.testing.assert_array_equal(host(means["half"]), np.full(3, 59968, np.float16), strict=True)
        np.testing.assert_array_equal(host(means["strided"]), tree(0.5, np)["strided"], strict=True)
        assert (means["empty"].shape, means["rest"]) == ((0, 2), (None, "text", 2.0, 3.5))
        np.testing.assert_array_equal(host(given["strided"]), tree(rank, np)["strided"])
        sent = wrapper(dist.broadcast)(given)
        assert sent["strided"] is given["strided"]
        np.testing.assert_array_equal(host(given["strided"]), tree(0, np)["strided"])
        assert sent["rest"] == (None, "text", 1.5, 3)
    assert type(dist.broadcast(rank)) is int
    model = SimpleNamespace(w=xp.full(2, 1.0 + rank), act=np.tanh, rate=rank)
    assert (dist.mean(model).w.tolist(), dist.broadcast(model).rate, model.w.tolist()) == ([1.5, 1.5], rank, [1, 1])


def long_vectors_travel_in_parts(xp):
    with mock.patch("opruntime.distributed.job._MOST_BYTES_IN_MESSAGE", 16):
        x = np.arange(11.0) * (1 + 2 * dist.rank())
        np.testing.assert_array_equal(dist.mean(x), np.arange(11.0) * 2)
        np.testing.assert_array_equal(dist.broadcast(x), np.arange(11.0))


def exchanges_happen_once_each(xp):
    x = xp.asarray(np.eye(2, dtype=np.float32) * (1 + 2 * dist.rank()))

    def unused_and_twice(x):
        dist.mean(x)
        return dist.mean(x) + dist.mean(x)

    # Only rank 0 compiles, so a node too few or too many would leave the ranks out of step.
    compiled = rt.jit if dist.rank() == 0 else lambda function: function
    np.testing.assert_array_equal(host(compiled(unused_and_twice)(x)), np.eye(2) * 4)
    inverse = compiled(lambda x: xp.linalg.inv(dist.mean(x)))(x)  # tracing evaluates a library call's operand
    np.testing.assert_allclose(host(inverse), np.eye(2) / 2)
    gradient = compiled(rt.grad(lambda x: (dist.mean(x) * x).sum()))(x)
    np.testing.assert_array_equal(host(gradient), np.eye(2) * 4)


def a_step_is_not_run_twice(xp):
    def count(x):
        return x * len([*x[dist.mean(x) > 0]])

    step = rt.jit(count) if dist.rank() == 0 else count  # a repeated exchange would leave the ranks out of step
    assert [float(step(xp.asarray(np.float32([1, 1, last])))[0]) for last in (-1, 1, -1)] == [2, 3, 2]

    gradient = rt.jit(rt.grad(lambda x: count(x).sum()))
    gradient(xp.asarray(np.float32([1, 1, -1])))
    with pytest.raises(rt.TraceError, match="cannot be repeated"):
        gradient(xp.asarray(np.float32([1, 1, 1])))


def different_trees_are_refused(xp):
    shape = (2, 3) if dist.rank() else (3, 2)
    with pytest.raises(ValueError, match=r"rank 0 has tree\['w'\] of float32\[3, 2\], rank 1 has .*\[2, 3\]"):
        dist.mean({"w": xp.asarray(np.ones(shape, np.float32))})
    assert dist.mean(dist.rank()) == 0.5


def nccl_is_captured_on_own_gpu(xp):
    from opruntime.backends.cuda import driver

    calls, launch_graph = Counter(), driver.launch_graph
    driver.launch_graph = lambda *arguments: (calls.update(["graphs"]), launch_graph(*arguments))
    with warnings.catch_warnings(action="error"):
        halves_match_whole_batches(xp)
    assert calls["graphs"] >= 7
    assert xp.zeros(1).device.id == dist.rank()


def steps_stay_on_the_main_thread(xp):
    threads, job = set(), current_job()
    meet, job.meet = job.meet, lambda *given: (threads.add(threading.current_thread()), meet(*given))[1]

    def slow_batches():
        for _ in range(8):
            time.sleep(0.005)
            yield (xp.ones(2),)

    rt.Trainer(lambda state, x: dist.mean(x).sum(), {"w": xp.ones(2)}).run(slow_batches(), prefetch=True)
    assert threads == {threading.main_thread()}


def _fail_midway(xp, fail):
    average = rt.jit(lambda x: dist.mean(x * 2) + 1)
    for number in range(8):
        if dist.rank() == 1 and number == 4:
            fail()
        average(xp.asarray(np.ones(3, np.float32)))


def one_rank_raises(xp):
    _fail_midway(xp, lambda: 1 / 0)


def one_rank_exits(xp):
    _fail_midway(xp, sys.exit)


if __name__ == "__main__":
    device, *scenarios = sys.argv[1:]
    if device == "simulated":
        simulated.install()
    module = np if device == "cpu" else __import__("cupy")
    if scenarios == ["one_rank_raises_before_joining"] and launcher.local_rank() == 1:
        raise FileNotFoundError
    assert dist.size() == 2
    for scenario in scenarios:
        globals()[scenario](module)
    sys.stdout.write(f"rank {dist.rank()} finished\n")
