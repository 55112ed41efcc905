"""A backward pass takes work and memory in proportion to its forward pass, whether or not the loop rolls."""

import os
from random import Random

import numpy as np
import pytest

import opruntime as rt
from opruntime.jit.rolling.tracer import RollingTracer

READS = [
    "xs[t]",
    "xs[t - 1] * xs[-t]",
    "xs[t - 1 : t + 1].sum(axis=0)",
    "xs.T[..., t].T",
    "xs.reshape(len(xs), -1)[t].reshape(h.shape)",
    "xs[order[t]]",
    "xs[order[t - 1 : t + 1]].mean(axis=0)",
    "xs[t, ::-1]",
    "xs[t, :1]",
    "projected[t]",
    "rows[t - 1]",
    "rows[t // 2]",
    "columns[:, t - 1]",
    "kept[-1]",
    "np.arange(len(xs))[t]",
    "np.linspace(0, 1, len(xs))[t]",
    "np.ones(len(xs))[order[t]]",
]
CELLS = ["np.tanh(h @ w + {})", "h * 0.5 + {}", "np.maximum(h, {}) @ w", "h - h.mean(axis=1, keepdims=True) * {}"]
WRITES = [
    "rows[t] = h",
    "rows[t] += h",
    "rows[t] *= h",
    "rows[order[t]] = h",
    "rows[t, :2] = h[:2]",
    "rows[t - 1 : t + 1] += h",
    "np.add.at(rows, order[t : t + 1], h)",
    "columns[:, t] = h",
    "kept.append(h)",
    "total = total + (h * h).sum()",
]
ENDS = ["np.stack(kept)", "np.concatenate(kept)", "np.stack(kept, axis=1)", "np.array(kept)", "sum(kept)"]


def random_loss(seed):
    rng = Random(seed)
    body = [
        rng.choice(WRITES) if index % 2 else "h = " + rng.choice(CELLS).format(rng.choice(READS))
        for index in range(2 * rng.randint(1, 2))
    ]
    lines = [
        "def loss(w, xs, order):",
        "h, total, projected = xs[0], 0.0, xs @ w",
        "rows, columns, kept = xs * 0.5, np.zeros_like(xs.swapaxes(0, 1)), [h]",
        "for t in range(1, len(xs)):",
        *[f"    {line}" for line in body],
        f"return total + (h * h).sum() + (rows * rows).sum() + (columns**2).sum() + ({rng.choice(ENDS)} ** 2).sum()",
    ]
    exec(source := "\n    ".join(lines), scope := {"np": np})
    return scope["loss"], source


def cost(function, length):
    """The elements that the kernels compute, those in a loop for each iteration, and the arena's bytes."""
    graph = rt.jit(function).graph(np.ones((8, 8)), np.ones((length, 32, 8)), np.arange(length))
    nodes = [part for node in graph.execution_order for part in node.parts or [node]]
    work = [0 if node.is_host else graph.plan.sizes.value(node.kernel.work) for node in nodes]
    jumps = {node.spec.attributes.label: at for at, node in enumerate(nodes) if node.spec.op == "jump"}
    loops = [(jumps[nodes[end].spec.attributes.target], end) for end in jumps.values()]
    return sum(work) + length * sum(sum(work[start:end]) for start, end in loops), graph.arena_size


@pytest.mark.parametrize("rolls", [False, True])
@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_PROGRAMS", 12))))
def test_three_times_the_length_costs_three_times_as_much(seed, rolls, monkeypatch):
    if not rolls:
        monkeypatch.setattr(RollingTracer, "begin_iteration", lambda *arguments: None)
    loss, source = random_loss(seed)
    short, long = (cost(rt.value_and_grad(loss, argnums=(0, 1)), length * (1 + 11 * rolls)) for length in (12, 36))
    assert long[0] < 4.5 * short[0] and long[1] < 4 * short[1], source
