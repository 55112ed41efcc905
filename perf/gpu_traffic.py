"""Count the bytes that large layers move and the memory that they need, forward and backward. It needs no GPU.

The graphs are built over the tests' stand-in driver, and never run. A kernel's operand is counted once, even if the
kernel goes over a row several times. `least` is the layer's arguments and results, each moved once.
"""

import argparse
import importlib
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import opruntime as rt
from opruntime.profiling import _bytes

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
stand_in = importlib.import_module("support.stand_in")

ROWS, WIDTH, CLASSES = 8192, 768, 50257
HEADS, IMAGES = (8, 12, 1024, 64), (64, 64, 56, 56)


def both_ways(layer: Callable[..., Any]) -> Callable[..., Any]:
    def step(cotangent: Any, *arguments: Any) -> Any:
        result, pull_back = rt.vjp(layer, *arguments)
        return result, pull_back(cotangent)

    return step


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return rt.nn.layer_norm(x, gain.shape, gain, bias)


def under_bfloat16(x: Any, up: Any, down: Any) -> Any:
    with rt.autocast("bfloat16"):
        return np.maximum(x @ up, 0) @ down


# Each has a step and its arguments' shapes. An int stands for that many labels.
LAYERS: dict[str, tuple[Callable[..., Any], list[Any]]] = {
    "layer_norm": (both_ways(layer_norm), [(ROWS, WIDTH)] * 2 + [(WIDTH,)] * 2),
    "wide_norm": (both_ways(layer_norm), [(ROWS, CLASSES)] * 2 + [(CLASSES,)] * 2),
    "cross_entropy": (rt.value_and_grad(rt.nn.cross_entropy), [(ROWS, CLASSES), ROWS]),
    "attention": (both_ways(partial(rt.nn.scaled_dot_product_attention, is_causal=True)), [HEADS] * 4),
    "conv": (both_ways(lambda x, w: rt.nn.conv2d(x, w, padding=1)), [IMAGES, IMAGES, (64, 64, 3, 3)]),
    "bfloat16_mlp": (both_ways(under_bfloat16), [(ROWS, WIDTH)] * 2 + [(WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", action="store_true", help="list each layer's nodes too")
    options = parser.parse_args()
    stand_in.install()
    import cupy

    print(f"{'layer':14} {'MB moved':>9} {'least':>9} {'times':>6} {'largest workspace':>18}")
    for name, (step, shapes) in LAYERS.items():
        arguments = [cupy.empty(shape, np.int64 if type(shape) is int else np.float32) for shape in shapes]
        with stand_in.dry():
            graph = rt.jit(step).graph(*arguments)
        value = graph.plan.sizes.value
        moved = {node: _bytes(node, value) for node in graph.execution_order}
        least = sum(x.nbytes for x in arguments) + sum(
            math.prod(r.shape) * r.dtype.itemsize for r in graph.plan.results
        )
        total = sum(moved.values())
        scratch = max(sum(value(b.count) * b.dtype.itemsize for b in node.kernel.workspaces) for node in moved)
        print(f"{name:14} {total / 1e6:9.0f} {least / 1e6:9.0f} {total / least:6.2f} {scratch / 1e6:18.0f}")
        for node, size in moved.items() if options.nodes else ():
            print(f"    {size / 1e6:9.1f} {node.op}")


if __name__ == "__main__":
    main()
