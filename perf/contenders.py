"""An Adam training step in each framework, as its own users would write it.

A contender takes a workload and a device, and returns `step(*batch) -> float` for batches on the host.
"""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import workloads
from workloads import BETA1, BETA2, EPSILON, HEADS, RATE, Array, Params, Workload

Step = Callable[..., float]


def _array_module(device: str) -> Any:
    return np if device == "cpu" else importlib.import_module("cupy")


def _adam(xp: Any, mean: Array, square: Array, t: Array, g: Array) -> tuple[Array, Array, Array]:
    mean, square = BETA1 * mean + (1 - BETA1) * g, BETA2 * square + (1 - BETA2) * g * g
    return mean, square, RATE * (mean / (1 - BETA1**t)) / (xp.sqrt(square / (1 - BETA2**t)) + EPSILON)


def training_state(xp: Any, work: Workload) -> tuple[Params, Params, Params, Array]:
    params = {name: xp.array(p) for name, p in work.params.items()}
    mean, square = ({name: xp.zeros_like(p) for name, p in params.items()} for _ in range(2))
    return params, mean, square, xp.zeros((), np.float32)


def in_place_step(xp: Any, value_and_grad: Callable[..., Any]) -> Callable[..., Array]:
    """`step(*training_state, *batch)`."""

    def train(params: Params, mean: Params, square: Params, t: Array, *batch: Array) -> Array:
        loss, grads = value_and_grad(params, *batch)
        t += 1
        for name, g in grads.items():
            mean[name][...], square[name][...], change = _adam(xp, mean[name], square[name], t, g)
            params[name] -= change
        return loss

    return train


def opruntime_step(work: Workload, xp: Any = np, **options: Any) -> Any:
    import opruntime as rt

    def loss_in_tf32(*arguments: Any) -> Array:
        with rt.autocast("tf32"):
            return work.loss(xp, *arguments)

    loss = loss_in_tf32 if work.tf32 else partial(work.loss, xp)
    return rt.jit(in_place_step(xp, rt.value_and_grad(loss)), **options)


def opruntime(work: Workload, device: str) -> Step:
    xp = _array_module(device)
    train, state = opruntime_step(work, xp, device=device), training_state(xp, work)
    return lambda *batch: float(train(*state, *batch))


def _mlp_by_hand(xp: Any, p: Params, x: Array, y: Array) -> tuple[Array, Params]:
    layers, inputs, grads = len(p) // 2, [x], {}
    for i in range(layers):
        z = inputs[-1] @ p[f"w{i}"] + p[f"b{i}"]
        inputs.append(xp.maximum(z, 0) if i < layers - 1 else z - z.max(axis=1, keepdims=True))
    log_probs = inputs[-1] - xp.log(xp.exp(inputs[-1]).sum(axis=1, keepdims=True))
    delta = (xp.exp(log_probs) - y) / len(y)
    for i in reversed(range(layers)):
        grads[f"w{i}"], grads[f"b{i}"] = inputs[i].T @ delta, delta.sum(axis=0)
        if i:
            delta = (delta @ p[f"w{i}"].T) * (inputs[i] > 0)
    return -(log_probs * y).sum() / len(y), grads


def plain(work: Workload, device: str) -> Step:
    """Eager NumPy or CuPy. The perceptrons have their backward pass written out; the rest take `autograd`'s.

    `autograd` does not run on CuPy, so there the rest time their forward pass alone: a lower bound.
    """
    os.environ["CUPY_TF32"] = str(int(work.tf32))
    xp = _array_module(device)
    value_and_grad: Any = partial(_mlp_by_hand, xp)
    if work.loss is not workloads.mlp_loss and device == "cpu":
        import autograd
        import autograd.numpy as anp

        value_and_grad = autograd.value_and_grad(partial(work.loss, anp))
    elif work.loss is not workloads.mlp_loss:
        params = training_state(xp, work)[0]
        return lambda *batch: float(work.loss(xp, params, *map(xp.asarray, batch))) * np.nan  # it trains nothing
    train, state = in_place_step(xp, value_and_grad), training_state(xp, work)
    return lambda *batch: float(train(*state, *map(xp.asarray, batch)))


def jax_jit(work: Workload, device: str) -> Step:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_platforms", device)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if work.tf32 else "highest")

    def lstm_cell(p: Params, carry: Any, projected: Array) -> Any:
        i, f, g, o = jnp.split(projected + carry[0] @ p["wh"], 4, axis=1)
        c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    def gru_cell(p: Params, carry: Any, projected: Array) -> Any:
        a, b = jnp.split(projected, 3, axis=1), jnp.split(carry[0] @ p["wh"], 3, axis=1)
        reset, keep = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
        return ((1 - keep) * jnp.tanh(a[2] + reset * b[2]) + keep * carry[0], carry[1]), None

    def scanned(cell: Any, p: Params, x: Array, y: Array) -> Array:
        zero = jnp.zeros((len(x), len(p["wh"])))
        (h, _), _ = jax.lax.scan(partial(cell, p), (zero, zero), x.swapaxes(0, 1) @ p["wx"] + p["b"])
        return workloads.cross_entropy(jnp, h @ p["out"], y)

    cell = {workloads.lstm_loss: lstm_cell, workloads.gru_loss: gru_cell}.get(work.loss)
    loss_of = partial(scanned, cell) if cell else partial(work.loss, jnp)

    @partial(jax.jit, donate_argnums=0)
    def train(state: Any, *batch: Array) -> Any:
        params, mean, square = map(dict, state[:3])
        loss, grads = jax.value_and_grad(loss_of)(params, *batch)
        for name, g in grads.items():
            mean[name], square[name], change = _adam(jnp, mean[name], square[name], state[3] + 1, g)
            params[name] -= change
        return loss, (params, mean, square, state[3] + 1)

    state = training_state(jnp, work)

    def step(*batch: Array) -> float:
        nonlocal state
        loss, state = train(state, *batch)
        return float(loss)

    return step


def torch_loss(work: Workload, compiled: bool = False) -> Callable[..., Array]:
    """The workload's loss on PyTorch's fused operators."""
    import torch
    from torch.nn import functional as nn

    def mlp(p: Params, x: Array, y: Array) -> Array:
        last = len(p) // 2 - 1
        for i in range(last):
            x = torch.addmm(p[f"b{i}"], x, p[f"w{i}"]).relu()
        return nn.cross_entropy(torch.addmm(p[f"b{last}"], x, p[f"w{last}"]), y)

    def vae(p: Params, x: Array, noise: Array) -> Array:
        def layer(name: str, x: Array) -> Array:
            return torch.addmm(p[f"{name}.bias"], x, p[name])

        hidden = layer("encode", x).tanh()
        mean, log_variance = layer("mean", hidden), layer("log_variance", hidden)
        logits = layer("pixels", layer("decode", mean + (0.5 * log_variance).exp() * noise).tanh())
        surprise = nn.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        return (surprise - 0.5 * (1 + log_variance - mean * mean - log_variance.exp()).sum()) / len(x)

    cells = torch.lstm if work.loss is workloads.lstm_loss else torch.gru
    if compiled:
        cells = torch.compiler.disable(partial(cells))  # as `torch.compile` does with the modules that call these

    def recurrent(p: Params, x: Array, y: Array) -> Array:
        zero = x.new_zeros(1, len(x), len(p["wh"]))
        weights = [p["wx"].T.contiguous(), p["wh"].T.contiguous(), p["b"], torch.zeros_like(p["b"])]
        start = (zero, zero) if work.loss is workloads.lstm_loss else zero
        return nn.cross_entropy(cells(x, start, weights, True, 1, 0.0, True, False, True)[1][0] @ p["out"], y)

    def gpt(p: Params, tokens: Array, mask: Array, y: Array) -> Array:
        x = nn.embedding(tokens, p["embed"]) + p["position"][: tokens.shape[1]]
        for i in range(sum(name.startswith("qkv") for name in p)):
            qkv = nn.layer_norm(x, x.shape[-1:], p[f"gain_a{i}"], p[f"bias_a{i}"]) @ p[f"qkv{i}"]
            attended = nn.scaled_dot_product_attention(
                *qkv.unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4), is_causal=True
            )
            x = x + attended.transpose(1, 2).flatten(2) @ p[f"proj{i}"]
            u = nn.layer_norm(x, x.shape[-1:], p[f"gain_m{i}"], p[f"bias_m{i}"]) @ p[f"up{i}"]
            x = x + nn.gelu(u, approximate="tanh") @ p[f"down{i}"]
        return nn.cross_entropy((x @ p["head"]).flatten(0, 1), y.flatten(0, 1))

    return {workloads.mlp_loss: mlp, workloads.vae_loss: vae, workloads.gpt_loss: gpt}.get(work.loss, recurrent)


def torch_eager(work: Workload, device: str, compiled: bool = False) -> Step:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = work.tf32
    params = {name: torch.tensor(p, device=device, requires_grad=True) for name, p in work.params.items()}
    adam = torch.optim.Adam(params.values(), RATE, (BETA1, BETA2), EPSILON, fused=True)
    loss_of = torch_loss(work, compiled)
    if compiled:
        loss_of = torch.compile(loss_of, mode=None if device == "cpu" else "reduce-overhead")

    def step(*batch: Array) -> float:
        adam.zero_grad()
        loss = loss_of(params, *(torch.from_numpy(part).to(device) for part in batch))
        loss.backward()
        adam.step()
        return float(loss.item())

    return step


CONTENDERS: dict[str, Callable[[Workload, str], Step]] = {
    "opruntime": opruntime,
    "jax.jit": jax_jit,
    "torch": torch_eager,
    "torch.compile": partial(torch_eager, compiled=True),
    "plain": plain,
}
