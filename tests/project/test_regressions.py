"""The speed checks that no noise can upset: counts for the race's steps, and the verdicts of perf/compare.py."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import compare
from contenders import opruntime_step, training_state
from workloads import WORKLOADS

# The most launches, and arena bytes with room for more threads' partial sums. Lower them when a change does.
COUNTS = {"mlp_tiny": (15, 13_500), "mlp_small": (15, 145_000), "lstm": (33, 1_600_000), "gpt": (51, 6_400_000)}


@pytest.mark.parametrize("name", COUNTS)
def test_launches_arena_and_allocations(name):
    work = WORKLOADS[name]()
    step, arguments = opruntime_step(work), (*training_state(np, work), *work.batches[0])
    graph = step.graph(*arguments)
    most_launches, most_bytes = COUNTS[name]
    assert len(graph.execution_order) <= most_launches
    assert graph.arena_size <= most_bytes

    for _ in range(3):
        step(*arguments)
    tracemalloc.start()
    try:
        step(*arguments)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept == 0 and peak < 1024  # the loss, and the list that carries it


def verdict(tmp_path, before, after, figure="step"):
    paths = [tmp_path / "before.json", tmp_path / "after.json"]
    for path, times in zip(paths, (before, after), strict=True):
        path.write_text(json.dumps({"results": {"gpt": {"opruntime": {"step": [1.0], figure: list(times)}}}}))
    return subprocess.run([sys.executable, compare.__file__, *paths], capture_output=True, text=True)


def test_the_comparison_catches_a_slowdown_and_forgives_noise(tmp_path):
    times = np.array([1.00, 1.02, 1.01, 1.35, 1.03]) * 1e-3
    slower, noisy = verdict(tmp_path, times, times * 1.2), verdict(tmp_path, times, times * [1.3, 1, 1.4, 1, 1.2])
    assert slower.returncode == 1 and "SLOWER" in slower.stdout
    assert noisy.returncode == 0 and "gpt" in noisy.stdout
    assert verdict(tmp_path, times, times * 1.2, "first").returncode == 1
