"""Train a perceptron on scikit-learn's handwritten digits, and time the step with and without `rt.jit`."""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import opruntime as rt

WIDTHS, BATCH, RATE, MOMENTUM = (64, 128, 128, 10), 32, 0.05, 0.9

Layers = list[list[Any]]


def activations(layers: Layers, x: Any) -> list[Any]:
    """The input of each layer, then the logits."""
    values = [x]
    for w, b in layers[:-1]:
        values.append(np.maximum(values[-1] @ w + b, 0))
    w, b = layers[-1]
    return [*values, values[-1] @ w + b]


def step(layers: Layers, velocities: Layers, x: Any, targets: Any, rate: float) -> Any:
    """Plain NumPy, which runs on CuPy arrays too. `rt.value_and_grad` could write the backward pass for you."""
    *inputs, logits = activations(layers, x)
    logits -= logits.max(axis=1, keepdims=True)
    log_probs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    delta = (np.exp(log_probs) - targets) / len(x)
    for index in reversed(range(len(layers))):
        gradients = inputs[index].T @ delta, delta.sum(axis=0)
        if index:
            delta = (delta @ layers[index][0].T) * (inputs[index] > 0)
        for parameter, velocity, gradient in zip(layers[index], velocities[index], gradients, strict=True):
            velocity *= MOMENTUM
            velocity += gradient
            parameter -= rate * velocity
    return -(log_probs * targets).sum() / len(x)


def train(
    run_step: Callable[..., Any], xp: Any, images: Any, labels: Any, epochs: int, title: str
) -> tuple[Layers, float]:
    """The trained layers, and the median seconds for a step."""
    rng = np.random.default_rng(0)
    layers = [
        [xp.asarray(rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5), xp.zeros(shape[1], np.float32)]
        for shape in pairwise(WIDTHS)
    ]
    velocities = [[xp.zeros_like(parameter) for parameter in layer] for layer in layers]
    targets = np.eye(WIDTHS[-1], dtype=np.float32)[labels]
    times = []
    with trange(epochs, desc=title, unit="epoch", disable=None) as progress:
        for epoch in progress:
            order, rate, losses = rng.permutation(len(images)), RATE * (1 - epoch / epochs), []
            for chosen in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
                x, y = xp.asarray(images[chosen]), xp.asarray(targets[chosen])
                start = time.perf_counter()
                losses.append(float(run_step(layers, velocities, x, y, rate)))
                times.append(time.perf_counter() - start)
            progress.set_postfix(loss=f"{statistics.mean(losses):.4f}")
    return layers, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=30)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        rt.asarray(0.0, device=options.device)
    except rt.DeviceError as error:
        sys.exit(str(error))
    xp = np if options.device == "cpu" else importlib.import_module("cupy")

    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split((pixels / 16).astype(np.float32), digits, test_size=0.2, random_state=0, stratify=digits)
    images, test_images, labels, test_labels = split
    layers, fast = train(rt.jit(step), xp, images, labels, options.epochs, "opruntime")
    _, plain = train(step, xp, images, labels, options.epochs, xp.__name__)
    guesses = activations(layers, xp.asarray(test_images))[-1].argmax(axis=1)
    print(f"test accuracy: {float((guesses == xp.asarray(test_labels)).mean()):.1%}")
    print(
        f"time per step: {fast * 1e6:.0f} µs, against {plain * 1e6:.0f} µs in plain {xp.__name__} ({plain / fast:.1f}x)"
    )


if __name__ == "__main__":
    main()
