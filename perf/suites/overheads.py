"""What a call, an argument, a kernel, the import and a long graph cost."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import opruntime as rt
from harness import Figure, seconds_each

EXTRA = 32


def _chain(length: int) -> Any:
    """Each op reads the last one's result backwards, so that none fuses with the one before."""

    def step(x: Any) -> Any:
        for _ in range(length):
            x = x[::-1] + x
        return x

    return rt.jit(step)


def _build_seconds(ops: int) -> float:
    """It recurses, since a loop would roll and be traced only once."""

    def layers(x: Any, w: Any, count: int) -> Any:
        if count > 5:
            return layers(layers(x, w, count // 2), w, count - count // 2)
        for _ in range(count):
            x = np.tanh(x @ w) * x + 1
        return x

    start = time.perf_counter()
    rt.jit(lambda x, w: layers(x, w, ops // 4))(np.ones((4, 4)), np.eye(4))
    return time.perf_counter() - start


def _first_update_seconds(count: int) -> float:
    parameters, gradients = ([np.ones((8 + i % 5, 16), np.float32) for i in range(count)] for _ in range(2))
    optimiser = rt.optim.Adam(parameters, lr=1e-3)
    step = rt.jit(lambda parameters, gradients: optimiser.update(parameters, gradients))
    start = time.perf_counter()
    step(parameters, gradients)
    return time.perf_counter() - start


def _import_seconds(statement: str) -> float:
    program = f"import numpy, time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(15))


def measure() -> Iterator[Figure]:
    x = np.zeros(16, np.float32)
    one = rt.jit(lambda x: x + x)
    yield Figure("call of a one-op function", seconds_each(lambda: one(x))[0] * 1e6, "µs", at_most=1)

    total = rt.jit(lambda *arrays: sum(arrays[1:], arrays[0]))
    few, many = ([np.zeros(4, np.float32) for _ in range(count)] for count in (2, 2 + EXTRA))
    short_total = rt.jit(total.__wrapped__)
    small, large = seconds_each(lambda: short_total(*few), lambda: total(*many))
    yield Figure("each further array argument, with its addition", (large - small) / EXTRA * 1e9, "ns", at_most=50)

    short, long = _chain(2), _chain(2 + EXTRA)
    assert len(long.graph(x).execution_order) - len(short.graph(x).execution_order) == EXTRA
    small, large = seconds_each(lambda: short(x), lambda: long(x))
    yield Figure("each further tiny kernel", (large - small) / EXTRA * 1e9, "ns", at_most=50)

    loop = rt.jit(lambda count: rt.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] / 2 + 1), (0, 0.0)))
    counts = np.array(0), np.array(EXTRA)
    small, large = seconds_each(lambda: loop(counts[0]), lambda: loop(counts[1]))
    yield Figure("each iteration of a tiny rt.while_loop", (large - small) / EXTRA * 1e9, "ns", at_most=300)

    small, large = (min(_build_seconds(ops) for _ in range(2)) for ops in (10_000, 100_000))
    yield Figure("building a graph of 100,000 ops", large, "s")
    yield Figure("that over a graph of 10,000 ops", large / small, "x", at_most=12)
    yield Figure("the first step of Adam over 1,000 parameters", _first_update_seconds(1000), "s", at_most=0.5)
    yield Figure("import opruntime, after NumPy", _import_seconds("import opruntime") * 1e3, "ms", at_most=100)
    yield Figure("that and the first use of rt.jit", _import_seconds("from opruntime import jit") * 1e3, "ms")
