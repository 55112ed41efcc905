"""An Adam training step of a small convolutional net, beside PyTorch and JAX. Each runs in a process of its own."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # for a child, which runs this file as a script

from contenders import Step, in_place_step, jax_jit, training_state
from harness import Figure, in_child
from workloads import BETA1, BETA2, CLASSES, EPSILON, RATE, Array, Params, Workload

BATCH, SIDE, STEPS, ROUNDS = 32, 28, 100, 3


def _workload(loss: Callable[..., Array]) -> Workload:
    rng = np.random.default_rng(0)
    params = {}
    for name, shape in {"1": (16, 1, 3, 3), "2": (32, 16, 3, 3), "3": (CLASSES, 32 * (SIDE // 4) ** 2)}.items():
        params[f"w{name}"] = rng.standard_normal(shape, np.float32) / float(np.sqrt(np.prod(shape[1:])))
        params[f"b{name}"] = np.zeros(shape[0], np.float32)
    images, labels = rng.standard_normal((8, BATCH, 1, SIDE, SIDE), np.float32), rng.integers(CLASSES, size=(8, BATCH))
    return Workload(loss, params, list(zip(images, labels, strict=True)))


def _loss(nn: Any, p: Params, x: Array, y: Array) -> Array:
    for layer in "12":
        x = nn.max_pool2d(nn.relu(nn.conv2d(x, p[f"w{layer}"], p[f"b{layer}"], padding=1)), 2)
    return nn.cross_entropy(nn.linear(x.reshape(x.shape[0], -1), p["w3"], p["b3"]), y)


def _jax_loss(jnp: Any, p: Params, x: Array, y: Array) -> Array:
    """In NHWC, as Flax would run it."""
    import jax

    x = x.transpose(0, 2, 3, 1)
    for layer in "12":
        x = jax.lax.conv_general_dilated(x, p[f"w{layer}"], (1, 1), "SAME", dimension_numbers=("NHWC", "OIHW", "NHWC"))
        x = jax.nn.relu(x + p[f"b{layer}"])
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    logits = x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ p["w3"].T + p["b3"]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean()


def _opruntime(work: Workload) -> Step:
    import opruntime as rt

    train, state = rt.jit(in_place_step(np, rt.value_and_grad(partial(_loss, rt.nn)))), training_state(np, work)
    return lambda *batch: float(train(*state, *batch))


def _torch(work: Workload, channels_last: bool = False) -> Step:
    import torch

    params = {name: torch.tensor(p) for name, p in work.params.items()}
    if channels_last:
        params |= {name: params[name].to(memory_format=torch.channels_last) for name in ("w1", "w2")}
    adam = torch.optim.Adam([p.requires_grad_() for p in params.values()], RATE, (BETA1, BETA2), EPSILON, fused=True)

    def step(*batch: Array) -> float:
        adam.zero_grad()
        loss = _loss(torch.nn.functional, params, *map(torch.from_numpy, batch))
        loss.backward()
        adam.step()
        return float(loss.item())

    return step


_CONTENDERS: dict[str, Callable[[Workload], Step]] = {
    "opruntime": _opruntime,
    "PyTorch": _torch,
    "PyTorch, channels last": partial(_torch, channels_last=True),
    "JAX": partial(jax_jit, device="cpu"),
}


def _run(contender: str) -> dict[str, float]:
    work = _workload(_jax_loss)
    step, times, losses = _CONTENDERS[contender](work), [], []
    for batch in islice(cycle(work.batches), STEPS):
        start = time.perf_counter()
        losses.append(step(*batch))
        times.append(time.perf_counter() - start)
    return {"step": statistics.median(times[10:]), "loss": losses[9]}


def measure() -> Iterator[Figure]:
    rounds = [{name: in_child(__file__, name) for name in _CONTENDERS} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(found[name]["step"] for found in rounds) for name in _CONTENDERS}
    for name, value in seconds.items():
        yield Figure(f"a step in {name}", value * 1e3, "ms")
    ours = seconds.pop("opruntime")
    yield Figure("the fastest peer's step over ours", min(seconds.values()) / ours, "x", at_least=1.5)
    losses = [found["loss"] for found in rounds[0].values()]
    yield Figure("the spread of their tenth losses", (max(losses) / min(losses) - 1) * 100, "%", at_most=0.1)


if __name__ == "__main__":
    print(json.dumps(_run(sys.argv[1])))
