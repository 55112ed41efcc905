"""What a step reads from outside the program's variables is read on every call."""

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
from datetime import datetime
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
    assert f.cache_info().traces <= 3


def _opened(path):
    with open(path) as file:
        return json.load(file)


@pytest.mark.parametrize(
    "read", [_opened, np.loadtxt, lambda path: int(path.read_text()), lambda path: np.fromfile(path, sep=" ")]
)
def test_a_file(read, tmp_path):
    path = tmp_path / "scale"
    f = rt.jit(lambda x: x * read(path))
    for scale in (2, 3):
        path.write_text(str(scale))
        assert f(X)[0] == f(X)[0] == scale
    assert f.cache_info().traces <= 2


def test_a_file_that_appears_and_one_that_is_only_written(tmp_path):
    def step(x):
        with open(tmp_path / "log", "a") as log:
            log.write("called\n")
        return x * os.path.exists(tmp_path / "stop")

    f = rt.jit(step)
    assert f(X)[0] == f(X)[0] == 0
    (tmp_path / "stop").touch()
    assert f(X)[0] == 1 and (tmp_path / "log").read_text().count("called") == 3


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
    assert step.cache_info().traces <= 2 and contextvars.Context().run(step, X)[0] == 2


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

    assert [step(X)[0] for _ in range(20)] == [2] * 20 and step.cache_info().traces <= 3
    printed = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert printed == [entry["taken"] for entry in log] and len(set(printed)) > 1 and type(log[-1]["taken"]) is float


@pytest.mark.parametrize(
    "step",
    [
        lambda x, state: (x * time.time())[0],
        lambda x, state: (x * math.sqrt(time.monotonic()))[0],
        lambda x, state: (x * float(perf_counter()))[0],
        lambda x, state: setattr(state, "last", time.time_ns()) or state.last,
        lambda x, state: datetime.now(),
    ],
)
def test_a_clock_is_read_on_every_call(step):
    f, state = rt.jit(step), SimpleNamespace(last=0)
    readings = [function(X, state) for _ in range(10) for function in (step, f) if not time.sleep(0.001)]
    assert all(a < b for a, b in itertools.pairwise(readings)) and f.cache_info().traces <= 2


def test_a_seed_from_the_clock_is_fresh():
    f = rt.jit(lambda x: x * np.random.default_rng(time.time_ns()).random(2))
    assert len({f(X)[0] for _ in range(8)}) == 8 and f.cache_info().traces <= 2


def test_a_folders_listing(tmp_path):
    f = rt.jit(lambda x: x * len(os.listdir(tmp_path)))
    for count in range(5):
        assert f(X)[0] == count
        (tmp_path / str(count)).touch()


def _queue():
    items = queue.Queue()
    for n in range(1, 9):
        items.put(n)
    return items


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (lambda: itertools.count(1), lambda source: next(source)),
        (lambda: itertools.count(1), lambda source: sum(itertools.islice(source, 1))),
        (lambda: itertools.count(1).__next__, lambda source: source()),
        (lambda: (n for n in range(1, 9)), lambda source: source.send(None)),
        (lambda: io.StringIO("\n".join("12345678")), lambda source: int(source.readline())),
        (_queue, lambda source: source.get()),
        (lambda: _queue().get, lambda source: source()),
    ],
)
def test_an_item_from_an_outside_source_is_taken_on_every_call(make, take):
    state = SimpleNamespace(source=(source := make()))
    f = rt.jit(lambda x: x * take(state.source))
    assert [f(X)[0] for _ in range(8)] == list(range(1, 9))
    assert state.source is source and f.cache_info().traces <= 2


def test_sources_may_be_advanced_written_and_returned():
    counter, log = itertools.count(), io.StringIO()

    def step(x):
        for _ in range(3):
            next(counter)
        print("called", file=log)
        return x + next(iter([1])), isinstance(log, io.StringIO), counter

    f = rt.jit(step)
    assert [f(X)[1:] for _ in range(3)] == [(True, counter)] * 3
    assert (next(counter), log.getvalue()) == (9, "called\n" * 3)
