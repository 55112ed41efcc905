"""What a step reads from outside the program's variables is live, or else it warns."""

import builtins
import contextvars
import io
import itertools
import json
import logging
import math
import multiprocessing
import os
import queue
import threading
import time
import warnings
from time import perf_counter
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt

X = np.ones(2)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.getenv("STEP_SCALE", "1"),
        lambda: os.environ["STEP_SCALE"] if "STEP_SCALE" in os.environ else "1",  # noqa: SIM401
        lambda: dict(os.environ).get("STEP_SCALE", "1"),
    ],
)
def test_an_environment_variable(read, monkeypatch):
    f = rt.jit(lambda x: x * int(read()))
    assert f(X)[0] == 1
    for scale in (2, 2, 3):
        monkeypatch.setenv("STEP_SCALE", str(scale))
        assert f(X)[0] == scale
    assert f.cache_info().traces == 3 and "environment variable" in f.explain()


def _opened(path):
    with open(path) as file:
        return json.load(file)


@pytest.mark.parametrize(
    "read", [_opened, np.loadtxt, lambda path: int(path.read_text()), lambda path: np.fromfile(path, sep=" ")]
)
@pytest.mark.parametrize("padding", [0, 5000])
def test_a_file(read, padding, tmp_path):
    path = tmp_path / "scale"
    f = rt.jit(lambda x: x * read(path))
    for scale in (2, 3):
        path.write_text(f"{scale}{' ' * padding * scale}")
        assert f(X)[0] == f(X)[0] == scale
    assert f.cache_info().traces == 2 and f"the file {path} changed" in f.explain()


def test_a_file_that_appears_and_one_that_is_only_written(tmp_path):
    def step(x):
        with open(tmp_path / "log", "a") as log:
            log.write("traced\n")
        return x * os.path.exists(tmp_path / "stop")

    f = rt.jit(step)
    assert f(X)[0] == f(X)[0] == 0
    (tmp_path / "stop").touch()
    assert f(X)[0] == 1 and (tmp_path / "log").read_text().count("traced") == 2


def test_context_variables():
    scale, count = contextvars.ContextVar("scale", default=1.0), contextvars.ContextVar("count")

    @rt.jit
    def step(x):
        count.set(count.get(0) + 1)
        token = scale.set(scale.get() * 2)
        doubled = x * scale.get()
        scale.reset(token)
        return doubled

    assert step(X)[0] == 2
    for value in (2.0, 3.0, 4.0, 5.0):
        scale.set(value)
        assert (step(X)[0], scale.get(), count.get()) == (2 * value, value, value)
    assert step.cache_info().traces == 3 and contextvars.Context().run(step, X)[0] == 2


def test_flags_that_other_threads_and_processes_set():
    stop, scale = threading.Event(), multiprocessing.Value("d", 1)
    f = rt.jit(lambda x: x * (0 if stop.is_set() else scale.value))
    assert f(X)[0] == 1
    scale.value = 2
    assert f(X)[0] == 2
    stop.set()
    assert f(X)[0] == 0


def test_a_step_may_be_timed_for_printing(capsys):
    log = []

    @rt.jit
    def step(x):
        start = perf_counter()
        y = x * 2
        taken = time.perf_counter() - start
        print("took", taken, f"{len(x) / taken:.1f}", "%.3f" % (taken * 1000), round(taken, 3))
        logging.getLogger(__name__).warning("%.3f", taken)
        log.append({"taken": taken})
        return y

    assert [step(X)[0] for _ in range(3)] == [2, 2, 2] and step.cache_info().traces == 1
    assert 0 < float(capsys.readouterr().out.split()[1]) == log[0]["taken"] and type(log[0]["taken"]) is float


@pytest.mark.parametrize(
    "step",
    [
        lambda x, state: x * time.time(),
        lambda x, state: x * math.sin(time.monotonic()),
        lambda x, state: x * float(perf_counter()),
        lambda x, state: perf_counter() - perf_counter(),
        lambda x, state: setattr(state, "last", time.time_ns()),
        lambda x, state: x if time.time() > state.last else -x,
        lambda x, state: np.random.default_rng(int(time.time())).random(2),
        lambda x, state: np.random.default_rng(time.time_ns()).random(2),
        lambda x, state: x * time.localtime(time.time()).tm_hour,
    ],
)
def test_any_other_use_of_the_clock_warns(step):
    with pytest.warns(RuntimeWarning, match=r"time\.\w+\(\) runs only while") as caught:
        rt.jit(step)(X, SimpleNamespace(last=0.0))
    assert (caught[0].filename, caught[0].lineno) == (__file__, step.__code__.co_firstlineno)


def _queue():
    items = queue.Queue()
    items.put(1)
    return items


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: itertools.count(1), lambda source: next(source)),
        (lambda: itertools.count(1), lambda source: sum(itertools.islice(source, 1))),
        (lambda: itertools.count(1).__next__, lambda source: source()),
        (lambda: (n for n in [1]), lambda source: source.send(None)),
        (lambda: io.StringIO("1\n"), lambda source: int(source.readline())),
        (_queue, lambda source: source.get()),
        (lambda: _queue().get, lambda source: source()),
    ],
)
def test_an_item_from_an_outside_source_warns(make, take):
    state = SimpleNamespace(source=(source := make()))
    with pytest.warns(RuntimeWarning, match=r"runs only while the step is traced"):
        assert rt.jit(lambda x: x * take(state.source))(X)[0] == 1
    assert state.source is source


def test_sources_may_be_advanced_written_and_returned():
    counter, log = itertools.count(), io.StringIO()

    def step(x):
        for _ in range(100):  # enough for the interpreter to specialise the call
            next(counter)
        print("traced", file=log)
        return x + next(iter([1])), isinstance(log, io.StringIO), counter

    _, is_file, returned = rt.jit(step)(X)
    assert is_file and returned is counter and (next(counter), log.getvalue()) == (100, "traced\n")


@pytest.mark.parametrize("error", [None, KeyError, KeyboardInterrupt])
def test_other_threads_read_as_ever_and_nothing_stays_wrapped(error, tmp_path):
    def functions():
        return [id(item) for item in (builtins.open, io.open, os.stat, builtins.__import__, type(os.environ).__iter__)]

    def look():
        seen.extend([(tmp_path / "other").exists(), os.stat in os.supports_fd, type(time.time())])

    def step(x):
        other = threading.Thread(target=look)
        other.start()
        other.join()
        if error:
            raise error
        return x

    f, seen, before = rt.jit(step), [], functions()
    with pytest.raises(error) if error else warnings.catch_warnings():
        f(X)
    assert seen == [False, True, float] and functions() == before
