"""Eager mode against PyTorch's and `autograd`'s."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import autograd.numpy
import numpy as np
import torch

import opruntime as rt
from contenders import in_place_step, training_state
from harness import Figure, seconds_each
from opruntime.trees import map_leaves
from workloads import WORKLOADS


def _add() -> Iterator[Figure]:
    x, y = (np.ones(16, np.float32) for _ in range(2))
    a, b, c, d = rt.asarray(x), rt.asarray(y), torch.from_numpy(x), torch.from_numpy(y)
    ours, theirs = seconds_each(lambda: a + b, lambda: c + d)
    yield Figure("a cached add of 16 floats", ours * 1e6, "µs")
    yield Figure("PyTorch's time over that", theirs / ours, "x", at_least=1)


def _steps() -> Iterator[Figure]:
    """The race's Adam step without `jit`, on Tensors and on NumPy arrays."""
    work = WORKLOADS["mlp_small"]()
    train = in_place_step(np, rt.value_and_grad(partial(work.loss, np)))
    peer = in_place_step(np, autograd.value_and_grad(partial(work.loss, autograd.numpy)))

    def stepping(step: Callable[..., Any], *state: Any) -> Callable[[], float]:
        batches = cycle(work.batches)
        return lambda: float(step(*state, *next(batches)))

    theirs, *ours = seconds_each(
        stepping(peer, *training_state(np, work)),
        stepping(train, *map_leaves(rt.asarray, training_state(np, work))),
        stepping(train, *training_state(np, work)),
    )
    for kind, seconds in zip(("Tensors", "NumPy arrays"), ours, strict=True):
        yield Figure(f"an mlp_small step on {kind}", seconds * 1e6, "µs")
        yield Figure(f"autograd's time over that on {kind}", theirs / seconds, "x", at_least=2)


def measure() -> Iterator[Figure]:
    yield from _add()
    yield from _steps()
