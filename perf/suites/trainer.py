"""What `Trainer.run` adds to a bare loop, and what it saves when batches are slow to come."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opruntime as rt
from harness import Figure, seconds_each
from workloads import WORKLOADS


def _over_bare_loop(
    name: str, batches_from: Callable[[list[Any]], Iterable[Any]], rounds: int, **options: Any
) -> float:
    """The trainer's time over the loop's. They share one state, so its place in memory favours neither."""
    work = WORKLOADS[name]()

    @rt.jit
    def step(state: dict[str, Any], *batch: Any) -> Any:
        loss, grads = rt.value_and_grad(partial(work.loss, np))(state["params"], *batch)
        state["optimizer"].update(state["params"], grads)
        return loss

    state = {"params": work.params, "optimizer": rt.optim.Adam(work.params, 1e-5)}
    trainer = rt.Trainer(step, state)
    bare, trained = seconds_each(
        lambda: [step(state, *batch) for batch in batches_from(work.batches)],
        lambda: trainer.run(batches_from(work.batches), **options),
        rounds=rounds,
    )
    return trained / bare


def _slowly(batches: list[Any]) -> Iterator[Any]:
    for batch in batches:
        time.sleep(0.002)
        yield batch


def measure() -> Iterator[Figure]:
    sources = {"a list": lambda batches: batches * 4, "a generator": lambda batches: (batch for batch in batches * 4)}
    for name, source in sources.items():
        ratio = _over_bare_loop("mlp_small", source, rounds=41)
        yield Figure(f"Trainer.run over a bare loop, mlp_small from {name}", (ratio - 1) * 100, "%", at_most=10)
    gain = 1 / _over_bare_loop("gpt", _slowly, 5, prefetch=True)
    yield Figure("a bare loop over Trainer.run with prefetch, gpt with 2 ms reads", gain, "x")
