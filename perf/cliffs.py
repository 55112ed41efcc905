"""Check that no program of cliff_programs.py costs much more under rt.jit than in NumPy. Exits 1 if one does.

A replay may take 1.1 times NumPy's time plus 20 µs, and a first call 0.3 s plus ten of NumPy's. The peak of memory may
be 1.5 times NumPy's plus 32 MB. A gradient gets four times the time and memory of NumPy's forward pass.
"""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Mapping

from cliff_programs import PROGRAMS, Program
from harness import in_child

Costs = dict[str, float]  # "first" and "step" in seconds, and "peak" in MB

_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_UNITS = {"first": (1e3, "ms"), "step": (1e3, "ms"), "peak": (1, "MB")}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_BYTES / 2**20


def measure_here(program: Program, side: str, scale: int) -> Costs:
    import opruntime as rt

    function, arguments = program.make(scale)
    if side == "jit":
        function = rt.jit(rt.grad(function) if program.is_differentiated else function)
    before, times = _peak_megabytes(), []
    while len(times) < 4 or (len(times) < 50 and sum(times) < 1):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return {"first": times[0], "step": statistics.median(times[2:]), "peak": _peak_megabytes() - before}


def measure(name: str, side: str, scale: int = 1, environment: Mapping[str, str] | None = None) -> Costs:
    costs: Costs = in_child(__file__, name, "--child", side, "--scales", str(scale), environment=environment)
    return costs


def limits(program: Program, plain: Costs) -> Costs:
    passes = 4 if program.is_differentiated else 1
    return {
        "first": 0.3 + 10 * plain["step"],
        "step": plain["step"] / program.lead if program.lead else 1.1 * passes * plain["step"] + 20e-6,
        "peak": 1.5 * passes * plain["peak"] + 32,
    }


def _check(name: str, scales: list[int]) -> bool:
    """Print a row for each scale. Later ones show how each cost has grown since the first, with NumPy's in brackets."""
    holds, smallest = True, None
    for scale in scales:
        plain, ours = (measure(name, side, scale) for side in ("plain", "jit"))
        over = [key for key, limit in limits(PROGRAMS[name], plain).items() if ours[key] > limit]
        cells = []
        for key, (factor, unit) in _UNITS.items():
            cell = f"{key} {ours[key] * factor:9.3f} ({plain[key] * factor:9.3f}) {unit}"
            if smallest and min(costs[key] for costs in smallest) > 0:
                cell += f" {ours[key] / smallest[1][key]:5.1f}x ({plain[key] / smallest[0][key]:5.1f}x)"
            cells.append(cell.ljust(48 if len(scales) > 1 else 0))
        print(f"{name:34} {scale:3}  {'  '.join(cells)}  {' '.join(over).upper()}", flush=True)
        holds, smallest = holds and not over, smallest or (plain, ours)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--scales", nargs="+", type=int, default=[1], help="`1 10` shows how the costs grow")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.programs) - set(PROGRAMS):
        parser.error(f"no program is called {', '.join(sorted(unknown))}")
    if options.child:
        print(json.dumps(measure_here(PROGRAMS[options.programs[0]], options.child, options.scales[0])))
        return
    held = sum(_check(name, options.scales) for name in options.programs)
    print(f"{held} of {len(options.programs)} hold; NumPy's figures are in brackets")
    sys.exit(held < len(options.programs))


if __name__ == "__main__":
    main()
