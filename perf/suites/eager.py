"""Eager mode against PyTorch's and `autograd`'s."""

from collections.abc import Iterator
from functools import partial

import contenders
import numpy as np
from harness import Figure, seconds_each
from workloads import WORKLOADS

import opruntime as rt
from opruntime.trees import map_leaves


def _add() -> Iterator[Figure]:
    import torch

    x, y = (np.ones(16, np.float32) for _ in range(2))
    a, b, c, d = rt.asarray(x), rt.asarray(y), torch.from_numpy(x), torch.from_numpy(y)
    ours, theirs = seconds_each(lambda: a + b, lambda: c + d)
    yield Figure("a cached add of 16 floats", ours * 1e6, "µs")
    yield Figure("PyTorch's time over that", theirs / ours, "x", at_least=1)


def _step() -> Iterator[Figure]:
    """The race's Adam step without `jit`, on Tensors and on NumPy arrays."""
    work = WORKLOADS["mlp_small"]()
    batch, with_autograd = work.batches[0], contenders.autograd_step(work)
    train = contenders.in_place_step(np, rt.value_and_grad(partial(work.loss, np)))
    arrays = contenders.training_state(np, work)
    for kind, state in (("Tensors", map_leaves(rt.asarray, contenders.training_state(np, work))), ("arrays", arrays)):
        ours, theirs = seconds_each(lambda: float(train(*state, *batch)), lambda: with_autograd(*batch))
        yield Figure(f"an mlp_small step on {kind}", ours * 1e6, "µs")
        yield Figure("autograd's time over that", theirs / ours, "x", at_least=2)


def measure() -> Iterator[Figure]:
    yield from _add()
    yield from _step()
