"""Train a convolutional net on scikit-learn's handwritten digits, with `rt.nn`, `rt.optim` and `rt.Trainer`."""

import argparse
import math
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import opruntime as rt
from opruntime import nn

CHANNELS, CLASSES, BATCH = (16, 32), 10, 32

State = dict[str, Any]


def weights(*shape: int) -> Any:
    return rt.random.normal(shape, std=math.sqrt(2 / math.prod(shape[1:])))


def make_state(steps: int) -> State:
    blocks, statistics = [], []
    for inputs, outputs in zip((1, *CHANNELS), CHANNELS, strict=False):
        ones, zeros = partial(np.ones, outputs, np.float32), partial(np.zeros, outputs, np.float32)
        blocks.append({"kernel": weights(outputs, inputs, 3, 3), "gain": ones(), "bias": zeros()})
        statistics.append({"mean": zeros(), "variance": ones()})
    params = {"blocks": blocks, "head": weights(CLASSES, CHANNELS[-1] * 2 * 2)}
    optimizer = rt.optim.AdamW(params, rt.optim.cosine_schedule(0.01, steps))
    return {"params": params, "statistics": statistics, "optimizer": optimizer}


def logits(params: State, statistics: list[State], x: Any, training: bool) -> Any:
    for block, running in zip(params["blocks"], statistics, strict=True):
        x = nn.conv2d(x, block["kernel"], padding=1)
        x = nn.batch_norm(x, running["mean"], running["variance"], block["gain"], block["bias"], training=training)
        x = nn.max_pool2d(nn.relu(x), 2)
    return nn.linear(nn.dropout(x.reshape(x.shape[0], -1), 0.2, training=training), params["head"])


def step(state: State, images: Any, labels: Any) -> Any:
    def loss_of(params: State) -> Any:
        return nn.cross_entropy(logits(params, state["statistics"], images, training=True), labels)

    loss, grads = rt.value_and_grad(loss_of)(state["params"])
    state["optimizer"].update(state["params"], grads)
    return loss


@rt.jit
def accuracy(state: State, images: Any, labels: Any) -> Any:
    return (logits(state["params"], state["statistics"], images, training=False).argmax(axis=1) == labels).mean()


def batches(images: Any, labels: Any, epochs: int) -> Iterator[tuple[Any, Any]]:
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        order = rng.permutation(len(images))
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            yield images[chosen], labels[chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    pixels, digits = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    images, test_images, labels, test_labels = train_test_split(pixels, digits, random_state=0, stratify=digits)
    steps = options.epochs * math.ceil(len(images) / BATCH)
    rt.random.seed(0)
    try:
        trainer = rt.Trainer(step, partial(make_state, steps), device=options.device)
    except rt.DeviceError as error:
        sys.exit(str(error))
    losses = trainer.run(batches(images, labels, options.epochs), steps)
    print(f"loss: {losses[0]:.3f} at first, {np.mean(losses[-20:]):.3f} after {trainer.step_count} steps")
    print(f"test accuracy: {float(accuracy(trainer.state, test_images, test_labels)):.1%}")


if __name__ == "__main__":
    main()
