"""Where a step's time goes, kernel by kernel and on the host between them."""

import json
import linecache
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from opruntime.backends.base import Array, Stream
from opruntime.errors import Line
from opruntime.executor import Executor
from opruntime.ir.kernel import Level
from opruntime.kernels._replay import Segment
from opruntime.kernels.nodes import KernelNode

_MOVES = ("load", "gather", "store", "literal", "size", "iota")
# Where the forward pass's result and weight are, among the two factors and the output.
_CONVOLUTIONS = {"conv": (2, 1), "conv_transpose": (0, 1), "conv_weight_gradient": (1, 2)}
_PROMOTION_ADVICE = (
    "All that is computed from there on is float64, which is slower. If that is not meant, replace a NumPy scalar\n"
    "such as np.sqrt(d) by a Python float, or give an array such as np.zeros(n) the model's dtype."
)


@dataclass(frozen=True)
class KernelTime:
    op: str
    seconds: float
    bytes: int
    flops: int
    source: str  # the user's file and line
    is_kernel: bool = True  # or else it is the host's work around the graphs

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9 if self.seconds else 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    """`parts` are in execution order; printing shows the slowest first, and then the `promotions`."""

    parts: list[KernelTime]
    promotions: list[Line]  # the lines that turn narrower floats into float64

    @property
    def kernels(self) -> list[KernelTime]:
        return [part for part in self.parts if part.is_kernel]

    def __repr__(self) -> str:
        total = sum(part.seconds for part in self.parts)
        rows = [f"{'µs':>10} {'share':>6} {'bytes':>12} {'GFLOP/s':>8}  {'source':24} op"]
        for k in sorted(self.parts, key=lambda part: -part.seconds):
            figures = f"{k.seconds * 1e6:10.1f} {k.seconds / (total or 1):6.1%} {k.bytes:12,} {k.gflops:8.1f}"
            rows.append(f"{figures}  {os.path.basename(k.source):24} {k.op}")
        moved = sum(kernel.bytes for kernel in self.kernels)
        count = f"{len(self.kernels)} kernels"
        rows.append(f"{total * 1e6:10.1f} {'':6} {moved:12,} {'':8}  in all, with {count}")
        for path, number in self.promotions:
            source = linecache.getline(path, number).strip()
            rows.append(f"{os.path.basename(path)}:{number} promotes to float64" + (source and f": {source}"))
        return "\n".join([*rows, _PROMOTION_ADVICE] if self.promotions else rows)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the parts, end to end, in the Trace Event format that Perfetto opens."""
        events, start = [], 0.0
        for k in self.parts:
            details = {"source": k.source, "bytes": k.bytes, "GFLOP/s": k.gflops}
            events.append(
                {"name": k.op, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": k.seconds * 1e6, "args": details}
            )
            start += k.seconds * 1e6
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)


class _TimingExecutor(Executor):
    def __init__(self, executor: Executor) -> None:
        super().__init__(executor.graph, replay=False)
        self.seconds: dict[KernelNode, float] = {}  # in this run, over all iterations

    def _timed(self, node: KernelNode, action: Callable[[], Any]) -> Any:
        self.graph.device.synchronize()
        start = time.perf_counter()
        result = action()
        self.graph.device.synchronize()
        self.seconds[node] = self.seconds.get(node, 0.0) + time.perf_counter() - start
        return result

    def walk(self, nodes: Sequence[KernelNode], stream: Stream) -> None:
        for node in nodes:
            self._timed(node, partial(super().walk, (node,), stream))

    def prepare(self, segment: Segment, walks: int) -> Callable[[], bool | None]:
        if segment.bind_host is None:
            return super().prepare(segment, walks)
        return partial(self._timed, segment.nodes[0], segment.bind_host())


def profile(
    executor: Executor, arrays: list[Array], parameters: tuple[Any, ...], runs: int
) -> tuple[list[KernelTime], list[Array]]:
    """Each kernel's best time over `runs` walks, and the outputs. `arrays` are left as one run leaves them."""
    timing, graph = _TimingExecutor(executor), executor.graph
    saved = [(array, array.copy()) for array, written in zip(arrays, graph.written, strict=True) if written]
    best: dict[KernelNode, float] = {}
    for _ in range(runs):
        for array, contents in saved:
            array[...] = contents
        timing.seconds = {}
        outputs = timing.call(arrays, parameters)
        best = {node: min(seconds, best.get(node, seconds)) for node, seconds in timing.seconds.items()}
    value = graph.plan.sizes.value
    kernels = [
        KernelTime(
            node.op,
            seconds,
            0 if node.reads_sizes else _bytes(node, value),
            0 if node.reads_sizes else _flops(node, value),
            "{}:{}".format(*node.line) if node.line else "",
        )
        for node, seconds in best.items()
    ]
    return kernels, outputs


def _bytes(node: KernelNode, value: Any) -> int:
    """What it reads and writes, with a broadcast element counted once."""
    refs, gathered = node.spec.inputs + node.spec.outputs, 0
    if node.spec.op == "fused":
        instructions = [instruction for loop in node.spec.attributes for instruction in loop.instructions]
        refs = [i.detail for i in instructions if i.op in ("load", "store", "column_sum")]
        gathered = sum(i.dtype.itemsize * prod(value(i.detail.shape)) for i in instructions if i.op == "gather")
    return gathered + sum(
        ref.dtype.itemsize * prod(n for n, stride in zip(value(ref.shape), ref.strides, strict=True) if stride != 0)
        for ref in refs
    )


def _flops(node: KernelNode, value: Any) -> int:
    spec = node.spec
    if spec.op == "matmul":
        return 2 * prod(value(spec.outputs[0].shape)) * value(spec.inputs[0].shape[-1])
    if spec.op in ("attention", "attention_gradient"):  # as if it stored its scores and skipped none
        (*rows, depth), (keys, features) = value(spec.inputs[0].shape), value(spec.inputs[2].shape)[-2:]
        return (2 if spec.op == "attention" else 4) * prod(rows) * keys * (depth + features)
    if spec.op in _CONVOLUTIONS:
        images, weight = ([*spec.inputs[:2], *spec.outputs][index] for index in _CONVOLUTIONS[spec.op])
        return 2 * prod(value(images.shape)) * prod(value(weight.shape[1:]))
    if spec.op != "fused":
        return 0
    return sum(
        prod(value(loop.shape))
        for loop in spec.attributes
        for i in loop.instructions
        if i.op == "reduce" or (i.level is Level.ELEMENT and i.op not in _MOVES)
    )
