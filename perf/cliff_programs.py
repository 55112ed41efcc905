"""Ordinary NumPy programs of kinds that a tracing compiler tends to make slower or larger than they are in NumPy.

Each takes a scale, by which its work grows, and gives a function and its arguments.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
Call = tuple[Callable[..., Any], tuple[Any, ...]]

rng = np.random.default_rng(0)


@dataclass
class Program:
    make: Callable[[int], Call]
    is_differentiated: bool  # jitted, that is. NumPy runs the forward pass alone
    lead: float | None  # over NumPy, which a program must have if it is mostly overhead there


PROGRAMS: dict[str, Program] = {}


def program(*, gradient: bool = False, lead: float | None = None) -> Callable[[Callable[[int], Call]], None]:
    return lambda make: PROGRAMS.update({make.__name__: Program(make, gradient, lead)})


def _noise(*shape: int) -> Array:
    return rng.standard_normal(shape, np.float32)


def _side(length: int, scale: int) -> int:
    """Of a square whose area grows with the scale."""
    return round(length * scale**0.5)


# Long loops


@program(gradient=True)
def stacked_states(scale: int) -> Call:
    def loss(weights: Array, inputs: Array) -> Array:
        history = [np.zeros_like(inputs[0])]
        for row in inputs:
            history.append(np.tanh(history[-1] @ weights + row))
        return (np.stack(history) ** 2).mean()

    return loss, (_noise(128, 128) / 12, _noise(256 * scale, 32, 128))


@program(gradient=True)
def states_written_by_row(scale: int) -> Call:
    def loss(weights: Array, inputs: Array) -> Array:
        history = np.zeros_like(inputs)
        for t in range(1, len(inputs)):
            history[t] = np.tanh(history[t - 1] @ weights + inputs[t])
        return (history * history).mean()

    return loss, (_noise(32, 32) / 6, _noise(800 * scale, 32, 32))


@program(gradient=True, lead=8)
def runge_kutta(scale: int) -> Call:
    dt = 0.01 / scale

    def loss(rates: Array, populations: Array) -> Array:
        def growth(y: Array) -> Array:
            return rates * y * (1 - y[::-1])

        for _ in range(1000 * scale):
            k1 = growth(populations)
            k2 = growth(populations + dt / 2 * k1)
            k3 = growth(populations + dt / 2 * k2)
            populations = populations + dt / 6 * (k1 + 2 * k2 + 2 * k3 + growth(populations + dt * k3))
        return (populations * populations).sum()

    return loss, (np.array([1.0, -1.0]), np.array([0.5, 1.5]))


@program(lead=12)
def a_whole_fit(scale: int) -> Call:
    def fit(features: Array, targets: Array) -> Array:
        weights = np.zeros(features.shape[1], np.float32)
        for _ in range(20_000 * scale):
            weights -= 1e-3 * features.T @ (features @ weights - targets)
        return weights

    return fit, (_noise(32, 4), _noise(32))


@program(lead=15)
def element_by_element(scale: int) -> Call:
    def blur_lower_triangle(grid: Array) -> None:
        for i in range(1, len(grid)):
            for j in range(1, i):
                grid[i, j] = 0.5 * grid[i, j] + 0.25 * (grid[i - 1, j] + grid[i, j - 1])

    return blur_lower_triangle, (_noise(_side(250, scale), _side(250, scale)),)


@program(lead=8)
def rows_of_uneven_length(scale: int) -> Call:
    def totals(entries: Array, bounds: Array) -> Array:
        result = np.empty(len(bounds) - 1, np.float32)
        for row in range(len(result)):
            result[row] = entries[bounds[row] : bounds[row + 1]].sum()
        return result

    return totals, (_noise(30_000 * scale), np.sort(rng.integers(30_000 * scale, size=3000 * scale)))


@program()
def sampling_tokens(scale: int) -> Call:
    def chain(transitions: Array) -> list[Any]:
        tokens = [0]
        for _ in range(50 * scale):
            tokens.append(rng.choice(len(transitions), p=transitions[tokens[-1]]))
        return tokens

    return chain, (rng.dirichlet(np.ones(60), 60),)


# Values that need not all be in memory at once


@program()
def chunks_to_bound_memory(scale: int) -> Call:
    def gaussian_total(points: Array) -> Array:
        return sum(np.exp(points[at : at + 500] @ points.T).sum() for at in range(0, len(points), 500))

    return gaussian_total, (_noise(500 * _side(24, scale), 16) / 8,)


@program()
def two_passes_over_chunks(scale: int) -> Call:
    def entropy(points: Array) -> Array:
        chunks = np.array_split(points, 8)
        total = sum(np.exp(chunk @ points.T).sum() for chunk in chunks)
        return sum((np.exp(chunk @ points.T) / total * np.log(total)).sum() for chunk in chunks)

    return entropy, (_noise(_side(6000, scale), 16) / 8,)


@program()
def draws_in_a_loop(scale: int) -> Call:
    def diffuse(positions: Array) -> Array:
        for _ in range(60 * scale):
            positions = 0.9 * positions + rng.normal(size=positions.shape)
        return positions

    return diffuse, (np.zeros(500_000),)


@program(lead=20)
def a_long_formula(scale: int) -> Call:
    def recurrence(first: Array, second: Array) -> Array:
        terms = [first, second]
        for k in range(2, 120):
            terms.append(0.4 * terms[k // 2] * terms[k - 1] + 0.1 * terms[k // 3])
        return terms[-1] + terms[-2]

    return recurrence, (rng.random(250_000 * scale), rng.random(250_000 * scale))


# Small changes to something large


@program()
def a_few_rows_then_a_test(scale: int) -> Call:
    def update(table: Array, rows: Array) -> Any:
        table[rows] -= 0.1
        late = rows[rows > 2]
        return late.mean() if len(late) else 0.0

    return update, (_noise(500_000 * scale, 64), np.arange(8))


@program()
def a_few_rows_then_a_library_call(scale: int) -> Call:
    def update(table: Array, rows: Array) -> Array:
        table[rows] -= 0.1
        return np.linalg.det(table[rows[:3], :3])

    return update, (_noise(500_000 * scale, 64), np.arange(8))


@program()
def swapping_two_rows(scale: int) -> Call:
    def pivot(table: Array) -> None:
        upper = table[3].copy()
        table[3], table[4] = table[4], upper

    return pivot, (_noise(500_000 * scale, 64),)


@program()
def one_entry_of_a_big_container(scale: int) -> Call:
    values, replay_buffer = dict.fromkeys(range(300_000 * scale), 0.0), deque([None] * 30_000 * scale, 30_000 * scale)

    def remember(state: Array) -> int:
        values[7] = state.sum()
        replay_buffer.append(state)
        return len(replay_buffer)

    return remember, (_noise(8),)


# Single ops for which NumPy has a special routine


@program()
def means_by_label(scale: int) -> Call:
    def centroids(samples: Array, labels: Array) -> Array:
        return np.array([samples[labels == label].mean() for label in range(100)])

    return centroids, (_noise(400_000 * scale), rng.integers(100, size=400_000 * scale))


@program()
def a_histogram(scale: int) -> Call:
    return lambda samples: np.histogram(samples, 1000)[0], (rng.random(400_000 * scale),)


@program()
def a_gram_matrix(scale: int) -> Call:
    return lambda design: design.T @ design, (rng.random((800 * scale, 600)),)


@program()
def a_thin_batch_through_a_wide_layer(scale: int) -> Call:
    return lambda batch, weights: batch @ weights, (_noise(8, 20_000), _noise(20_000, 2000 * scale))
