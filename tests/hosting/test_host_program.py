"""Threads, processes, interrupts and failures. After each, the next call works."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_host


def layer(x, w):
    return np.tanh(x @ w).sum(axis=0)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_works(function, rows=200):
    x, w = floats(rows, 150), floats(150, 180) / 12
    np.testing.assert_allclose(to_host(function(x, w)), layer(x, w), atol=1e-3)


@pytest.mark.parametrize("shared", [True, False])
def test_several_threads(shared):
    one = rt.jit(layer)

    def work(seed):
        function = one if shared else rt.jit(layer)
        for call in range(30):
            assert_works(function, rows=1 + (seed * 37 + call * 53) % 300)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_lose_no_update():
    @rt.jit
    def bump(counts):
        counts += 1

    counts = np.zeros(100_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: bump(counts), range(200)))
    assert (counts == 200).all()


JITTED = rt.jit(layer)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_after_the_thread_pool_has_run():
    assert_works(JITTED)
    child = multiprocessing.get_context("fork").Process(target=assert_works, args=(JITTED,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert_works(JITTED)


SPAWNING = """
import multiprocessing
import numpy as np, opruntime as rt

@rt.jit
def total(x):
    return (x @ x).sum()

if __name__ == "__main__":
    x = np.ones((200, 200))
    assert total(x) == 200**3
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(total, [x, 2 * x]) == [200**3, 4 * 200**3]
"""


def test_spawn_takes_a_jitted_function(tmp_path):
    script = tmp_path / "spawning.py"
    script.write_text(SPAWNING)
    subprocess.run([sys.executable, script], check=True, timeout=120)


@pytest.mark.parametrize("replay", [True, False])
def test_an_interrupt_during_a_long_run(replay):
    def deep(x, w):
        for _ in range(40):
            x = np.tanh(x @ w)
        return x

    function, x, w = rt.jit(deep, replay=replay), floats(200, 200), floats(200, 200) / 14
    expected = function(x, w)
    timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(100_000):
                function(x, w)
    finally:
        timer.join()
    np.testing.assert_array_equal(function(x, w), expected)


@pytest.mark.parametrize("rows", [2**21, 2**26])
def test_running_out_of_memory(rows):
    def gram(x, w):
        w += 1
        return np.sort(x @ x.T)[0, :3]

    function, w = rt.jit(gram), np.zeros(2)
    for small in (3, 4, 5):
        function(np.ones((small, 1)), w)
    with pytest.raises(MemoryError):
        function(np.broadcast_to(1.0, (rows, 1)), w)
    assert function(np.ones((4, 1)), w).tolist() == [1, 1, 1]
    assert w.tolist() == [4, 4]


def test_an_exception_during_capture(device, monkeypatch):
    function, plain_walk = rt.jit(layer, device=device), rt.Executor.walk

    def failing_walk(self, nodes, stream):
        plain_walk(self, nodes[:1], stream)
        raise rt.DeviceError("in mid-capture")

    with monkeypatch.context() as patch:
        patch.setattr(rt.Executor, "walk", failing_walk)
        with pytest.raises(rt.DeviceError, match="mid-capture"):
            assert_works(function, rows=8)
    for _ in range(3):
        assert_works(function, rows=8)


def test_with_pytorch_loaded_and_busy():
    torch = pytest.importorskip("torch")
    function, t = rt.jit(layer), torch.ones(300, 300)
    for _ in range(3):
        assert (t @ t)[0, 0] == 300
        assert_works(function)


WITH_JAX = """
import jax, numpy as np, opruntime as rt

x = np.ones((200, 200), np.float32)
theirs, ours = jax.jit(lambda x: x @ x), rt.jit(lambda x: x @ x + np.zeros(200, np.float32))
for _ in range(3):
    assert theirs(x)[0, 0] == ours(x)[0, 0] == 200
"""


@pytest.mark.skipif(not find_spec("jax"), reason="needs JAX")
def test_with_jax_loaded_and_busy():
    """In a process of its own, since JAX's threads would make the other tests' forks unsafe."""
    subprocess.run([sys.executable, "-c", WITH_JAX], check=True, timeout=120, env=os.environ | {"JAX_PLATFORMS": "cpu"})


def test_results_and_graphs_outlive_their_function_which_keeps_no_argument():
    function, x, w = rt.jit(layer), floats(5, 4), floats(4, 3)
    expected, result, graph = layer(x, w), function(x, w), function.graph(x, w)
    copy, watched = x.copy(), weakref.ref(x)
    del x
    gc.collect()
    assert watched() is None
    del function
    gc.collect()
    np.testing.assert_allclose(result, expected, rtol=1e-4)
    np.testing.assert_array_equal(rt.Executor(graph).run(copy, w)[0], result)


def test_the_same_input_gives_the_same_bits():
    def gradient(w, x):
        return rt.grad(lambda w: np.log1p(np.exp(x @ w + w[0])).sum() * x.var())(w)

    x, w = floats(700, 300), floats(300, 200) / 17
    results = [function(w, x) for function in (rt.jit(gradient), rt.jit(gradient, replay=False)) for _ in range(10)]
    assert len({result.tobytes() for result in results}) == 1


def test_more_than_two_to_the_31_elements():
    count = 2**31 + 5
    x = np.zeros(count, np.uint8)  # untouched pages take no memory

    @rt.jit
    def step(x, index):
        x[index] = 7
        return x[-3:].copy(), x.max()

    tail, largest = step(x, np.array([count - 2]))
    assert (tail.tolist(), largest) == ([0, 7, 0], 7)


NONSENSE = [None, "text", -1, 2**70, float("nan"), object(), [], {"a": []}, np.ones(2), np.array(["a"]), print]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", rt.__all__)
def test_nonsense_raises_and_never_crashes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(rt, name)
    attempts = [(), *((a,) for a in NONSENSE), *((a, b) for a in NONSENSE for b in NONSENSE[-3:])]
    for arguments in attempts:
        try:
            made = public(*arguments)
        except Exception as error:
            assert not isinstance(error, SystemError)
        else:
            repr(made)
    assert_works(JITTED, rows=2)


@pytest.mark.parametrize("kind", [rt.DeviceAddress, rt.OpRuntimeInfo, rt.KernelGraph, rt.Executor, type(JITTED)])
def test_an_object_that_skipped_its_constructor_never_crashes(kind):
    blank = kind.__new__(kind)
    for name in dir(kind):
        for arguments in [(), (0,)] if name not in ("__init_subclass__", "__class__") else ():
            try:
                getattr(blank, name)(*arguments)
            except Exception as error:
                assert not isinstance(error, SystemError)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (np.datetime64(1, "s"), np.datetime64(1, "D")),
        (np.timedelta64(1, "s"), np.timedelta64(1, "ms")),
        (range(0), range(10, 10)),
    ],
)
def test_values_with_equal_bytes_or_items_are_told_apart(first, second):
    function = rt.jit(lambda x, value: x * len(repr(value)))
    assert [function(np.ones(()), value) for value in (first, second)] == [len(repr(first)), len(repr(second))]
