"""Time what the host does for a steady step and an eager op, against one CuPy `x + x`. It needs no GPU.

The real CuPy runs over the tests' stand-in driver, whose launches return at once. A real driver adds its own time for
each launch, on both sides.
"""

import importlib
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from contenders import opruntime_step, training_state
from workloads import WORKLOADS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
stand_in = importlib.import_module("support.stand_in")


def calls() -> dict[str, tuple[Callable[[], Any], int]]:
    """Each with its target, as a multiple of the first."""
    import cupy

    import opruntime as rt

    def step(workload: str, where: Any) -> Callable[[], Any]:
        work = WORKLOADS[workload]()
        function, state = opruntime_step(work, cupy), training_state(cupy, work)
        batches = [[where.asarray(part) for part in batch] for batch in work.batches[:2]]
        for batch in batches * 2:  # so that the batch is seen to move
            function(*state, *batch)
        return partial(function, *state, *batches[0])

    @rt.jit
    def decay(arrays: list[Any]) -> None:
        for array in arrays:
            array *= 0.5

    x = cupy.zeros(1024, np.float32)
    tensor = rt.asarray(x)
    return {
        "CuPy's x + x": (lambda: x + x, 1),
        "an eager x + x": (lambda: tensor + tensor, 2),
        "a jitted x + x": (partial(rt.jit(lambda x: x + x), x), 2),
        "mlp_small, batch on the GPU": (step("mlp_small", cupy), 2),
        "mlp_small, batch on the host": (step("mlp_small", np), 2),
        "a step on 600 arrays": (partial(decay, [x.copy() for _ in range(600)]), 8),
    }


def main() -> None:
    stand_in.install()
    with stand_in.dry():
        cases = calls()
        timers = [timeit.Timer(call, timer=time.thread_time) for call, _ in cases.values()]
        rounds = [[timer.timeit(200) / 200 for timer in timers] for _ in range(15)]
    times = [min(column) for column in zip(*rounds, strict=True)]
    print(f"{'call':30} {'µs':>7} {'times':>6} {'target':>6}")
    for (name, (_, target)), seconds in zip(cases.items(), times, strict=True):
        print(f"{name:30} {seconds * 1e6:7.1f} {seconds / times[0]:6.1f} {target:6}")


if __name__ == "__main__":
    main()
