"""The training workloads of the race, in the NumPy that users write.

A loss takes its array module first, so that one text serves NumPy, CuPy, JAX and PyTorch.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

Array = Any
Params = dict[str, Array]

RATE, BETA1, BETA2, EPSILON = 1e-3, 0.9, 0.999, 1e-8
VOCABULARY, HEADS, CONTEXT, CLASSES, BATCHES = 64, 4, 64, 10, 64


@dataclass
class Workload:
    loss: Callable[..., Array]  # loss(xp, params, *batch)
    params: Params
    batches: list[tuple[Array, ...]]
    counts_tracing: bool = False  # its figure is the mean over one epoch, first steps included
    tf32: bool = False  # every contender may use TF32 for its products


def _weights(rng: np.random.Generator, rows: int, columns: int) -> Array:
    return (rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)


def _labelled(rng: np.random.Generator, shape: tuple[int, ...], classes: int) -> list[tuple[Array, ...]]:
    table = np.eye(classes, dtype=np.float32)
    return [
        (rng.standard_normal(shape, np.float32), table[rng.integers(classes, size=shape[0])]) for _ in range(BATCHES)
    ]


def sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def cross_entropy(xp: Any, logits: Array, targets: Array) -> Array:
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    return -((shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))) * targets).sum(axis=-1).mean()


def _normalised(xp: Any, x: Array, gain: Array, bias: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * gain + bias


def mlp_loss(xp: Any, p: Params, x: Array, y: Array) -> Array:
    last = len(p) // 2 - 1
    for i in range(last):
        x = xp.clip(x @ p[f"w{i}"] + p[f"b{i}"], 0, None)
    return cross_entropy(xp, x @ p[f"w{last}"] + p[f"b{last}"], y)


def mlp(widths: Sequence[int], batch: int) -> Workload:
    rng, params = np.random.default_rng(0), {}
    for i, (rows, columns) in enumerate(pairwise(widths)):
        params |= {f"w{i}": _weights(rng, rows, columns), f"b{i}": np.zeros(columns, np.float32)}
    return Workload(mlp_loss, params, _labelled(rng, (batch, widths[0]), widths[-1]))


def vae_loss(xp: Any, p: Params, x: Array, noise: Array) -> Array:
    def layer(name: str, x: Array) -> Array:
        return x @ p[name] + p[f"{name}.bias"]

    hidden = xp.tanh(layer("encode", x))
    mean, log_variance = layer("mean", hidden), layer("log_variance", hidden)
    logits = layer("pixels", xp.tanh(layer("decode", mean + xp.exp(0.5 * log_variance) * noise)))
    surprise = xp.clip(logits, 0, None) - logits * x + xp.log1p(xp.exp(-xp.abs(logits)))
    return (surprise.sum() - 0.5 * (1 + log_variance - mean * mean - xp.exp(log_variance)).sum()) / len(x)


def vae(batch: int, pixels: int, hidden: int, latent: int) -> Workload:
    rng, params = np.random.default_rng(0), {}
    shapes = {"encode": (pixels, hidden), "mean": (hidden, latent), "log_variance": (hidden, latent)}
    for name, shape in (shapes | {"decode": (latent, hidden), "pixels": (hidden, pixels)}).items():
        params |= {name: _weights(rng, *shape), f"{name}.bias": np.zeros(shape[1], np.float32)}
    batches = [
        (rng.random((batch, pixels), np.float32), rng.standard_normal((batch, latent), np.float32))
        for _ in range(BATCHES)
    ]
    return Workload(vae_loss, params, batches)


def lstm_loss(xp: Any, p: Params, x: Array, y: Array) -> Array:
    size = p["wh"].shape[0]
    h = c = xp.zeros_like(x[:, 0] @ p["wx"][:, :size])
    for t in range(x.shape[1]):
        z = x[:, t] @ p["wx"] + h @ p["wh"] + p["b"]
        i, f, g, o = (z[:, k * size : (k + 1) * size] for k in range(4))
        c = sigmoid(xp, f) * c + sigmoid(xp, i) * xp.tanh(g)
        h = sigmoid(xp, o) * xp.tanh(c)
    return cross_entropy(xp, h @ p["out"], y)


def gru_loss(xp: Any, p: Params, x: Array, y: Array) -> Array:
    size = p["wh"].shape[0]
    h = xp.zeros_like(x[:, 0] @ p["wx"][:, :size])
    for t in range(x.shape[1]):
        a, b = x[:, t] @ p["wx"] + p["b"], h @ p["wh"]
        reset, keep = (sigmoid(xp, a[:, k * size : (k + 1) * size] + b[:, k * size : (k + 1) * size]) for k in range(2))
        h = (1 - keep) * xp.tanh(a[:, 2 * size :] + reset * b[:, 2 * size :]) + keep * h
    return cross_entropy(xp, h @ p["out"], y)


def recurrent(loss: Callable[..., Array], gates: int, batch: int, steps: int, features: int, size: int) -> Workload:
    rng = np.random.default_rng(0)
    params = {"wx": _weights(rng, features, gates * size), "wh": _weights(rng, size, gates * size)}
    params |= {"b": np.zeros(gates * size, np.float32), "out": _weights(rng, size, CLASSES)}
    return Workload(loss, params, _labelled(rng, (batch, steps, features), CLASSES))


def gpt_loss(xp: Any, p: Params, tokens: Array, mask: Array, y: Array) -> Array:
    batch, length = tokens.shape
    x = p["embed"][tokens] + p["position"][:length]
    width = x.shape[-1]
    for i in range(sum(name.startswith("qkv") for name in p)):
        qkv = _normalised(xp, x, p[f"gain_a{i}"], p[f"bias_a{i}"]) @ p[f"qkv{i}"]
        q, k, v = (
            qkv[..., j * width : (j + 1) * width].reshape(batch, length, HEADS, -1).swapaxes(1, 2) for j in range(3)
        )
        scores = q @ k.swapaxes(-1, -2) * (width // HEADS) ** -0.5 + mask
        e = xp.exp(scores - xp.amax(scores, axis=-1, keepdims=True))
        x = x + (e / e.sum(axis=-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, width) @ p[f"proj{i}"]
        u = _normalised(xp, x, p[f"gain_m{i}"], p[f"bias_m{i}"]) @ p[f"up{i}"]
        x = x + 0.5 * u * (1 + xp.tanh(0.7978845608 * (u + 0.044715 * u * u * u))) @ p[f"down{i}"]
    return cross_entropy(xp, x @ p["head"], y)


def text_batch(rng: np.random.Generator, length: int, batch: int = 8) -> tuple[Array, ...]:
    text = rng.integers(VOCABULARY, size=(batch, length + 1))
    mask = np.triu(np.full((length, length), -1e9, np.float32), 1)
    return text[:, :-1].copy(), mask, np.eye(VOCABULARY, dtype=np.float32)[text[:, 1:]]


def gpt(
    lengths: Iterable[int] = (CONTEXT,) * BATCHES, width: int = 64, counts_tracing: bool = False, batch: int = 8
) -> Workload:
    rng = np.random.default_rng(0)
    shapes = {"embed": (VOCABULARY, width), "position": (CONTEXT, width), "head": (width, VOCABULARY)}
    params = {name: _weights(rng, *shape) for name, shape in shapes.items()}
    for i in range(2):
        for name, (rows, columns) in {"qkv": (1, 3), "proj": (1, 1), "up": (1, 4), "down": (4, 1)}.items():
            params[f"{name}{i}"] = _weights(rng, rows * width, columns * width)
        for part in "am":
            params |= {f"gain_{part}{i}": np.ones(width, np.float32), f"bias_{part}{i}": np.zeros(width, np.float32)}
    return Workload(gpt_loss, params, [text_batch(rng, length, batch) for length in lengths], counts_tracing)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp_tiny": lambda: mlp((4, 32, 32, 3), batch=16),
    "mlp_small": lambda: mlp((64, 128, 128, 10), batch=32),
    "mlp_large": lambda: mlp((784, 1024, 1024, 10), batch=256),
    "lstm": lambda: recurrent(lstm_loss, gates=4, batch=16, steps=32, features=32, size=64),
    "gpt": gpt,
    "ragged": lambda: gpt(np.random.default_rng(1).integers(17, CONTEXT + 1, size=200).tolist(), counts_tracing=True),
    # Sizes that fill no vector, and other kinds of model.
    "mlp_odd": lambda: mlp((50, 88, 88, 50, 7), batch=50),
    "gru_odd": lambda: recurrent(gru_loss, gates=3, batch=20, steps=25, features=50, size=88),
    "gpt_odd": lambda: gpt((50,) * BATCHES, width=88),
    "vae_odd": lambda: vae(batch=37, pixels=197, hidden=75, latent=11),
}

# Large enough to fill a GPU, and too large to race on a CPU.
REAL_SIZE: dict[str, Callable[[], Workload]] = {
    "mlp_real": lambda: replace(mlp((784, 4096, 4096, 10), batch=2048), tf32=True),
    "gpt_real": lambda: replace(gpt(width=768, batch=128), tf32=True),
}
