"""Schedules: functions from the number of updates so far, an int or a 0-d array, to the next update's rate."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opruntime.optim.parameters import require

Schedule = Callable[[Any], Any]


def linear_schedule(lr: float, steps: int, *, final: float = 0.0) -> Schedule:
    """From `lr` to `final` in a straight line over `steps` updates, and `final` after that."""
    return partial(_linear, float(lr), float(final), _positive("steps", steps))


def cosine_schedule(lr: float, steps: int, *, final: float = 0.0) -> Schedule:
    """From `lr` to `final` along half a cosine over `steps` updates, and `final` after that."""
    return partial(_cosine, float(lr), float(final), _positive("steps", steps))


def step_schedule(lr: float, every: int, *, gamma: float = 0.1) -> Schedule:
    """`lr`, multiplied by `gamma` after each `every` updates."""
    return partial(_staircase, float(lr), float(_positive("gamma", gamma)), _positive("every", every))


def exponential_schedule(lr: float, gamma: float) -> Schedule:
    """`lr`, multiplied by `gamma` after each update."""
    return step_schedule(lr, 1, gamma=gamma)


def warmup_schedule(lr: float | Schedule, steps: int) -> Schedule:
    """Rises evenly over `steps` updates to `lr`. If that is a schedule, it then starts from its own beginning."""
    require(steps >= 0, "steps", "at least 0", steps)
    return partial(_warmup, lr if callable(lr) else float(lr), steps)


def _positive(name: str, number: Any) -> Any:
    require(number > 0, name, "above 0", number)
    return number


def _linear(first: float, final: float, steps: int, count: Any) -> Any:
    return first + (final - first) * np.minimum(count / steps, 1.0)


def _cosine(first: float, final: float, steps: int, count: Any) -> Any:
    return final + (first - final) / 2 * (1 + np.cos(math.pi * np.minimum(count / steps, 1.0)))


def _staircase(first: float, gamma: float, every: int, count: Any) -> Any:
    return first * gamma ** (count // every)


def _warmup(later: float | Schedule, steps: int, count: Any) -> Any:
    rate = later(np.maximum(count - steps, 0)) if callable(later) else later
    return rate * np.minimum((count + 1) / max(steps, 1), 1.0)
