"""Time loops over elements under `rt.jit`, against the same functions under Numba. Exits 1 if one is too slow."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import opruntime as rt

MOST_RATIO = 2
ROUNDS = 50

Array = np.ndarray[Any, Any]


def smoothing(a: Array) -> Array:
    for i in range(1, len(a)):
        for j in range(1, i):
            a[i, j] = 0.5 * a[i, j] + 0.25 * (a[i - 1, j] + a[i, j - 1])
    return a


def bubble_sort(x: Array) -> Array:
    a = x.copy()
    for i in range(len(a)):
        for j in range(len(a) - 1 - i):
            if a[j] > a[j + 1]:
                a[j], a[j + 1] = a[j + 1], a[j]
    return a


def edit_distance(s: Array, t: Array) -> Array:
    d = np.zeros((len(s) + 1, len(t) + 1), np.int64)
    for i in range(1, len(s) + 1):
        for j in range(1, len(t) + 1):
            d[i, j] = min(d[i - 1, j] + 1, d[i, j - 1] + 1, d[i - 1, j - 1] + (s[i - 1] != t[j - 1]))
    return d


def matrix_product(a: Array, b: Array) -> Array:
    c = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(len(a)):
                c[i, j] += a[i, k] * b[k, j]
    return c


def uneven_rows(values: Array, starts: Array) -> Array:
    sums = np.empty(len(starts) - 1)
    for i in range(len(sums)):
        sums[i] = values[starts[i] : starts[i + 1]].sum()
    return sums


def functions(x: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += np.exp(x[i]) * np.sin(x[i]) + np.log(x[i]) + np.tanh(x[i])
    return total


def stencil(u: Array) -> Array:
    v = np.zeros_like(u)
    for i in range(1, len(u) - 1):
        for j in range(1, len(u) - 1):
            v[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return v


def update_in_place(x: Array, y: Array) -> Array:
    for i in range(len(x)):
        y[i] = 0.5 * y[i] + x[i]
    return y


def histogram(x: Array) -> Array:
    counts = np.zeros(37, np.int64)
    for i in range(len(x)):
        counts[x[i] % 37] += 1
    return counts


def mandelbrot(points: Array) -> Array:
    counts = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        x, y, n = 0.0, 0.0, 0
        while x * x + y * y < 4 and n < 100:
            x, y, n = x * x - y * y + points[i, 0], 2 * x * y + points[i, 1], n + 1
        counts[i] = n
    return counts


def cholesky(a: Array) -> Array:
    low = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i):
            low[i, j] = (a[i, j] - low[i, :j] @ low[j, :j]) / low[j, j]
        low[i, i] = np.sqrt(a[i, i] - low[i, :i] @ low[i, :i])
    return low


def programs() -> dict[Callable[..., Any], list[Array]]:
    rng = np.random.default_rng(0)
    return {
        smoothing: [rng.random((250, 250))],
        bubble_sort: [rng.random(600)],
        edit_distance: [*rng.integers(4, size=(2, 300))],
        matrix_product: [*rng.random((2, 60, 60))],
        uneven_rows: [rng.random(30_000), np.sort(rng.integers(30_000, size=3000))],
        functions: [rng.random(20_000)],
        stencil: [rng.random((200, 200))],
        update_in_place: [*rng.random((2, 50_000))],
        histogram: [rng.integers(10_000, size=50_000)],
        mandelbrot: [rng.uniform(-1, 1, (3000, 2))],
        cholesky: [np.cov(rng.random((200, 400)))],
    }


def seconds(function: Callable[..., Any], arrays: list[Array]) -> float:
    start = time.perf_counter()
    function(*arrays)
    return time.perf_counter() - start


def main() -> None:
    ratios = []
    for program, arrays in programs().items():
        sides = rt.jit(program), numba.njit(program)
        np.testing.assert_allclose(*[side(*[x.copy() for x in arrays]) for side in sides], atol=1e-9)
        ours, theirs = np.min([[seconds(side, arrays) for side in sides] for _ in range(ROUNDS)], axis=0)
        ratios.append(ours / theirs)
        print(f"{program.__name__:16} {ours * 1e6:8.1f} µs, {ratios[-1]:5.2f} times Numba's", flush=True)
    sys.exit(bool(max(ratios) > MOST_RATIO))


if __name__ == "__main__":
    main()
