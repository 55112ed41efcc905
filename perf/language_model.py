"""A GPT-2 of distilgpt2's shapes with random weights, in plain NumPy and on PyTorch's fused operators."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from workloads import BETA1, BETA2, EPSILON, Array, Params

LAYERS, WIDTH, HEADS, VOCABULARY, CONTEXT = 6, 768, 12, 50257, 1024
RATE, DECAY = 1e-4, 0.01
BATCH, LENGTH = 4, 64
POSITIONS = range(64, 128)  # of the tokens that are decoded

Attend = Callable[[int, Array, Array, Array], Array]  # a layer's number, and its queries, keys and values by head


def _weights() -> Params:
    rng, shapes = np.random.default_rng(0), {"tokens": (VOCABULARY, WIDTH), "positions": (CONTEXT, WIDTH)}
    params, norms = {}, ["last"]
    for layer in range(LAYERS):
        norms += [f"{layer}.first", f"{layer}.second"]
        for name, (rows, columns) in {"qkv": (1, 3), "join": (1, 1), "up": (1, 4), "down": (4, 1)}.items():
            shapes[f"{layer}.{name}"] = (rows * WIDTH, columns * WIDTH)
            params[f"{layer}.{name}.bias"] = np.zeros(columns * WIDTH, np.float32)
    for name in norms:
        params |= {name: np.ones(WIDTH, np.float32), f"{name}.bias": np.zeros(WIDTH, np.float32)}
    return params | {name: (rng.random(shape, np.float32) - 0.5) * 0.07 for name, shape in shapes.items()}


def _text() -> Array:
    return np.random.default_rng(1).integers(VOCABULARY, size=(BATCH, LENGTH + 1))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _plain_logits(p: Params, tokens: Array, start: int, attend: Attend) -> Array:
    def normalised(name: str, x: Array) -> Array:
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5) * p[name] + p[f"{name}.bias"]

    def linear(name: str, x: Array) -> Array:
        return x @ p[name] + p[f"{name}.bias"]

    x = p["tokens"][tokens] + p["positions"][start : start + tokens.shape[1]]
    for layer in range(LAYERS):
        qkv = np.split(linear(f"{layer}.qkv", normalised(f"{layer}.first", x)), 3, axis=-1)
        heads = attend(layer, *(part.reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2) for part in qkv))
        x = x + linear(f"{layer}.join", heads.swapaxes(1, 2).reshape(x.shape))
        u = linear(f"{layer}.up", normalised(f"{layer}.second", x))
        x = x + linear(f"{layer}.down", 0.5 * u * (1 + np.tanh(0.7978845608 * (u + 0.044715 * u**3))))
    return normalised("last", x) @ p["tokens"].T


def _torch_logits(p: Params, tokens: Array, start: int, attend: Attend) -> Array:
    from torch.nn import functional as nn

    def normalised(name: str, x: Array) -> Array:
        return nn.layer_norm(x, (WIDTH,), p[name], p[f"{name}.bias"])

    def linear(name: str, x: Array) -> Array:
        return nn.linear(x, p[name].T, p[f"{name}.bias"])

    x = nn.embedding(tokens, p["tokens"]) + p["positions"][start : start + tokens.shape[1]]
    for layer in range(LAYERS):
        qkv = linear(f"{layer}.qkv", normalised(f"{layer}.first", x))
        heads = attend(layer, *qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4))
        x = x + linear(f"{layer}.join", heads.transpose(1, 2).flatten(2))
        u = linear(f"{layer}.up", normalised(f"{layer}.second", x))
        x = x + linear(f"{layer}.down", nn.gelu(u, approximate="tanh"))
    return nn.linear(normalised("last", x), p["tokens"])


def _decode(logits: Any, attention: Any, p: Params, keys: Array, values: Array, token: Array, position: int) -> Array:
    def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
        keys[layer, :, :, position], values[layer, :, :, position] = k[:, :, 0], v[:, :, 0]
        return attention(q, keys[layer, :, :, : position + 1], values[layer, :, :, : position + 1])

    return logits(p, token, position, attend)


def _plain_attention(q: Array, k: Array, v: Array, mask: Array = 0) -> Array:
    return _softmax(q @ k.swapaxes(-1, -2) * q.shape[-1] ** -0.5 + mask) @ v


def token_calls(contender: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    """One token with a cache of keys and values, each call at the next position."""
    params, arrays = (
        _weights(),
        [*np.zeros((2, LAYERS, 1, HEADS, CONTEXT, WIDTH // HEADS), np.float32), _text()[:1, :1]],
    )
    if contender == "opruntime":
        import opruntime as rt

        decode = rt.jit(partial(_decode, _plain_logits, _plain_attention))
    else:
        import torch

        decode = torch.inference_mode()(
            partial(_decode, _torch_logits, torch.nn.functional.scaled_dot_product_attention)
        )
        params, arrays = {name: torch.from_numpy(p) for name, p in params.items()}, [*map(torch.from_numpy, arrays)]
    for position in POSITIONS[:3]:  # which shows that it changes
        decode(params, *arrays, position)
    positions = cycle(POSITIONS)
    yield "", lambda: decode(params, *arrays, next(positions))


def _plain_loss(p: Params, text: Array) -> Array:
    mask = np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1)
    logits = _plain_logits(p, text[:, :-1], 0, lambda _, q, k, v: _plain_attention(q, k, v, mask))
    shifted = logits - logits.max(axis=-1, keepdims=True)
    chosen = np.take_along_axis(shifted, text[:, 1:, None], axis=-1)
    return (np.log(np.exp(shifted).sum(axis=-1, keepdims=True)) - chosen).mean()


def training_calls(contender: str) -> Iterator[tuple[str, Callable[[], Any]]]:
    """An AdamW step. Its result is the loss after one such step, so the update is compared too."""
    params, text = _weights(), _text()
    if contender == "opruntime":
        import opruntime as rt

        mean, square = ({name: np.zeros_like(p) for name, p in params.items()} for _ in range(2))
        t = np.zeros((), np.float32)

        @rt.jit
        def step() -> Array:
            loss, grads = rt.value_and_grad(_plain_loss)(params, text)
            t[...] += 1
            for name, g in grads.items():
                m, v = mean[name], square[name]
                m[...], v[...] = BETA1 * m + (1 - BETA1) * g, BETA2 * v + (1 - BETA2) * g * g
                change = m / (1 - BETA1**t) / (np.sqrt(v / (1 - BETA2**t)) + EPSILON)
                params[name] -= RATE * (change + DECAY * params[name])
            return loss

    else:
        import torch
        from torch.nn import functional as nn

        p, tokens = {name: torch.from_numpy(p).requires_grad_() for name, p in params.items()}, torch.from_numpy(text)
        adam = torch.optim.AdamW(p.values(), RATE, (BETA1, BETA2), EPSILON, DECAY, fused=True)

        def step() -> Array:
            adam.zero_grad()
            logits = _torch_logits(
                p, tokens[:, :-1], 0, lambda _, *qkv: nn.scaled_dot_product_attention(*qkv, is_causal=True)
            )
            (loss := nn.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())).backward()
            adam.step()
            return loss.detach()

    step()
    yield "", step
