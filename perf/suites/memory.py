"""How tight the arena is, and that resident memory levels off."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

import opruntime as rt
from contenders import opruntime_step, training_state
from harness import Figure
from workloads import WORKLOADS


def peak_live_bytes(graph: rt.KernelGraph) -> int:
    infos = [node.runtime_info for node in graph.execution_order if node.runtime_info]
    spans: dict[rt.DeviceAddress, list[int]] = {}
    for time, info in enumerate(infos):
        for slot in map(info.output_device_address, range(info.output_count)):
            spans.setdefault(slot, [time, time])[1] = time
        for slot in map(info.workspace_device_address, range(info.workspace_count)):
            spans[slot] = [time, time]
        for slot in map(info.input_device_address, range(info.input_count)):
            spans.get(slot, [0, 0])[1] = time
    for node in graph.inputs:
        spans.pop(node.runtime_info.output_device_address(0), None)
    return max(sum(s.size for s, (first, last) in spans.items() if first <= time <= last) for time in range(len(infos)))


def _growth(call: Callable[[int], Any], count: int) -> float:
    """Megabytes gained over the last four fifths of the calls."""
    sizes = []
    for indices in (range(count // 5), range(count // 5, count)):
        for index in indices:
            call(index)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return (sizes[1] - sizes[0]) / 1e6


def _centred_product(x: Any, w: Any) -> Any:
    return np.tanh((x - x.mean(axis=0)) @ w).sum(axis=0)


def measure() -> Iterator[Figure]:
    for name in ("mlp_small", "mlp_large", "lstm", "gpt"):
        work = WORKLOADS[name]()
        graph = opruntime_step(work).graph(*training_state(np, work), *work.batches[0])
        excess = (graph.arena_size / peak_live_bytes(graph) - 1) * 100
        yield Figure(f"{name}: arena over the largest sum of live bytes", excess, "%", at_most=10)

    step, data, w = rt.jit(_centred_product), np.ones((5002, 16)), np.ones((16, 16))
    lengths = (2 + np.random.default_rng(0).permutation(5000)).tolist()
    yield Figure("growth over 5,000 lengths", _growth(lambda i: step(data[: lengths[i]], w), 5000), "MB", at_most=2)
    yield Figure("growth over a million replays", _growth(lambda _: step(w, w), 1_000_000), "MB", at_most=1)
    growth = _growth(lambda _: rt.jit(_centred_product)(w, w), 10_000)
    yield Figure("growth over 10,000 functions made and dropped", growth, "MB", at_most=2)
