"""What changing shapes cost, on the transformer's training step."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from contenders import opruntime_step, training_state
from harness import Figure, seconds_each
from workloads import gpt, text_batch


def _seconds(step: Any, *arguments: Any) -> float:
    start = time.perf_counter()
    step(*arguments)
    return time.perf_counter() - start


def measure() -> Iterator[Figure]:
    work, rng = gpt([]), np.random.default_rng(0)
    static, dynamic, state = opruntime_step(work, dynamic=False), opruntime_step(work), training_state(np, work)
    for length in (64, 63, 62):
        dynamic(*state, *text_batch(rng, length))
    extra = []
    for length in range(17, 62):
        first, *later = (_seconds(dynamic, *state, *text_batch(rng, length)) for _ in range(6))
        extra.append(first - statistics.median(later))
    yield Figure("a length not seen before, over its replay", statistics.median(extra) * 1e3, "ms", at_most=2)
    batch = text_batch(rng, 48)
    fixed, resized = seconds_each(lambda: static(*state, *batch), lambda: dynamic(*state, *batch), rounds=41)
    yield Figure("a length seen before, over a static graph", (resized / fixed - 1) * 100, "%", at_most=5)
