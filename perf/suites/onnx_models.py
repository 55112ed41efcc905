"""Inference on imported ONNX models, against ONNX Runtime with the same number of threads."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from torch import nn

import opruntime as rt
from harness import Figure, seconds_each


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            *normalised(inputs, outputs, 3, stride), nn.ReLU(), *normalised(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Sequential(*normalised(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


def normalised(inputs: int, outputs: int, width: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, width, stride, width // 2, bias=False), nn.BatchNorm2d(outputs)]


def export_resnet18(path: Path) -> None:
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [*normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    network = nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), path, input_names=["image"], dynamo=False)


def _session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _seconds_alone(call: Callable[[], Any]) -> float:
    """Each side's threads spin for a while after a call, and must not take the cores from the other's."""
    time.sleep(0.2)
    return seconds_each(call, rounds=5)[0]


def _compared(name: str, path: Path, feeds: dict[str, dict[str, np.ndarray]], at_most: float) -> Iterator[Figure]:
    model, session = rt.onnx.load(path), _session(path)
    for case, feed in feeds.items():
        calls = (lambda feed=feed: model(**feed), lambda feed=feed: session.run(None, feed))
        np.testing.assert_allclose(calls[0]()[0], calls[1]()[0], atol=1e-4)
        rounds = [[_seconds_alone(call) for call in calls] for _ in range(3)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        yield Figure(f"{name}, {case}", ours * 1e3, "ms")
        yield Figure(f"{name}, {case}, over ONNX Runtime", ours / theirs, "x", at_most=at_most)


def _sentence(rng: np.random.Generator, length: int) -> dict[str, np.ndarray]:
    tokens = rng.integers(1000, 30000, (1, length))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def measure() -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    minilm = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    yield from _compared("MiniLM", minilm, {f"length {n}": _sentence(rng, n) for n in (16, 128)}, at_most=1)
    with tempfile.TemporaryDirectory() as folder:
        export_resnet18(path := Path(folder, "resnet18.onnx"))
        image = rng.standard_normal((1, 3, 224, 224), np.float32)
        yield from _compared("ResNet-18", path, {"one image": {"image": image}}, at_most=1.5)
