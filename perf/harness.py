"""What the benchmarks share: clean child processes, timing, and the results file."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

_BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # they would hold the peers to older kernels
_PACKAGES = ("opruntime", "numpy", "jax", "torch", "autograd", "onnxruntime", "cupy-cuda12x", "cupy-cuda13x")


class Figure(NamedTuple):
    """A measurement and, if it has one, its target."""

    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    def is_met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


def seconds_each(*calls: Callable[[], Any], rounds: int = 9, round_seconds: float = 0.03) -> list[float]:
    """The median time of each call. They take turns, so that a slow spell hits all alike."""
    timers = [timeit.Timer(call) for call in calls]
    counts = [max(1, int(round_seconds / min(timer.repeat(5, 1)))) for timer in timers]
    samples = [[timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def in_child(script: str, *arguments: str, environment: Mapping[str, str] | None = None) -> Any:
    """The JSON on the last line that a script prints, run with empty compiler caches."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {name: value for name, value in os.environ.items() if name not in _BLAS_OVERRIDES}
        variables |= {"TORCHINDUCTOR_CACHE_DIR": cache, "XDG_CACHE_HOME": cache, "CUPY_CACHE_DIR": cache}
        variables |= {"OPRUNTIME_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}  # NVRTC keeps its work in the driver's
        command = [sys.executable, script, *arguments]
        done = subprocess.run(
            command, env=variables | dict(environment or {}), capture_output=True, text=True, check=False
        )
    if done.returncode:
        raise ChildProcessError(f"{' '.join(arguments)} failed: {done.stderr.strip().rpartition(os.linesep)[2]}")
    return json.loads(done.stdout.splitlines()[-1])


def save_results(path: Path, device: str, results: Any) -> None:
    import cpuinfo

    processor = cpuinfo.get_cpu_info()
    machine = {
        "cpu": processor.get("brand_raw"),
        "vector_flags": sorted({"avx2", "avx512f", "asimd"} & set(processor.get("flags", ()))),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "forced_isa": os.environ.get("OPRUNTIME_ISA"),
    }
    if device != "cpu":
        import cupy

        machine["gpu"] = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = {"python": platform.python_version()} | {
        name: installed[name] for name in _PACKAGES if name in installed
    }
    path.write_text(json.dumps({"machine": machine, "versions": versions, "results": results}, indent=1) + "\n")
