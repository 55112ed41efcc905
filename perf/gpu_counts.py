"""Count what a step of each workload asks of the GPU. It needs no GPU, and runs no kernel.

The back end runs on the simulated device of the tests, with its launches counted instead of made. `launches` are the
kernels, cuBLAS calls and memory fills of one step. `bytes` are what its nodes read and write, with a broadcast element
counted once. `kernels` are the distinct ones that a first step has to compile.
"""

import argparse
import importlib
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from contenders import opruntime_step, training_state
from workloads import WORKLOADS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
importlib.import_module("support.simulated").install()


def count(workload: str) -> tuple[Counter[str], Any, list[Any]]:
    """The counts, the step's graph, and the kernels."""
    import cupy

    import opruntime as rt
    from opruntime.backends.cuda import compiler, driver
    from opruntime.profiling import _bytes

    work, counts, kernels = WORKLOADS[workload](), Counter[str](), {}
    arguments = (*training_state(cupy, work), *map(cupy.asarray, work.batches[0]))
    with (
        patch.object(compiler.Library, "load", lambda _, new: kernels.update(dict.fromkeys(new))),
        patch.object(compiler.Library, "function", lambda _, kernel: kernels.setdefault(kernel)),
        patch.object(driver, "launch", lambda *_: counts.update(["launches"])),
        patch.object(driver, "clear", lambda *_: counts.update(["launches"])),
        patch.object(driver.Blas, "gemm", lambda *_: counts.update(["launches", "cuBLAS"])),
    ):
        step = opruntime_step(work, cupy)
        step(*arguments)
        of_one_step = counts.copy()
        graph: rt.KernelGraph = step.graph(*arguments)
    of_one_step["bytes"] = sum(_bytes(node, graph.plan.sizes.value) for node in graph.execution_order)
    return of_one_step, graph, list(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[name for name in WORKLOADS if name != "ragged"])
    parser.add_argument("--nodes", action="store_true", help="list each step's nodes too")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    print(f"{'workload':10} {'launches':>9} {'of cuBLAS':>9} {'MB moved':>9} {'kernels':>9}")
    for workload in options.workloads:
        counts, graph, kernels = count(workload)
        print(
            f"{workload:10} {counts['launches']:9} {counts['cuBLAS']:9} {counts['bytes'] / 1e6:9.2f} {len(kernels):9}"
        )
        for node in graph.execution_order if options.nodes else ():
            info = node.runtime_info
            print(f"    {node.op}", *[info.input_layout(i)[0] for i in range(min(info.input_count, 3))])


if __name__ == "__main__":
    main()
