"""Compare opruntime's first and later step times between two results files or two git revisions. Exits 1 on a slowdown.

Revisions are built apart and run in turns. "." is the working tree.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import cliffs
from race import Runs, run_once
from real_sizes import CASES, typical_seconds
from workloads import WORKLOADS

ROOT = Path(__file__).resolve().parent.parent
SMALLEST_SLOWDOWN = 0.07
CPU_ONLY = [*CASES, *cliffs.PROGRAMS]


def is_slower(before: list[float], after: list[float]) -> bool:
    """Whether both the best and the typical run have slowed by more than the runs differ among themselves.

    Noise only ever adds time, so the gap between the best and the median run measures it.
    """
    noise = min(statistics.median(times) / min(times) - 1 for times in (before, after))
    limit = 1 + max(SMALLEST_SLOWDOWN, 1.5 * noise)
    return all(figure(after) > limit * figure(before) for figure in (min, statistics.median))


def from_file(path: str) -> dict[str, Runs]:
    results = json.loads(Path(path).read_bytes())["results"]
    return {workload: runs["opruntime"] for workload, runs in results.items() if "opruntime" in runs}


def install(revision: str, target: Path) -> None:
    source = str(ROOT)
    if revision != ".":
        command = ["git", "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"]
        source = f"git+{ROOT.as_uri()}@{subprocess.check_output(command, cwd=ROOT, text=True).strip()}"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True)


def from_revisions(revisions: list[str], workloads: list[str], rounds: int, device: str) -> list[dict[str, Runs]]:
    results: list[dict[str, Runs]] = [{workload: {} for workload in workloads} for _ in revisions]
    with tempfile.TemporaryDirectory() as folder:
        targets = [Path(folder, str(side)) for side in range(len(revisions))]
        for revision, target in zip(revisions, targets, strict=True):
            install(revision, target)
        for workload in workloads * rounds:
            for target, found in zip(targets, results, strict=True):
                environment = {"PYTHONPATH": str(target)}
                if workload in CASES:
                    found[workload].setdefault("step", []).append(typical_seconds(workload, environment))
                elif workload in cliffs.PROGRAMS:
                    for name, value in cliffs.measure(workload, "jit", environment=environment).items():
                        found[workload].setdefault(name, []).append(value)
                else:
                    run_once(workload, "opruntime", device, found[workload], environment)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", nargs="?", default="HEAD", help="a .json file from race.py, or a revision")
    parser.add_argument("after", nargs="?", default=".")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *CPU_ONLY])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    options.workloads = options.workloads or [*WORKLOADS, *(CPU_ONLY if options.device == "cpu" else ())]
    sides = [options.before, options.after]
    are_files = {side.endswith(".json") for side in sides}
    if len(are_files) > 1:
        parser.error("give two results files or two revisions")
    before, after = (
        map(from_file, sides)
        if are_files.pop()
        else from_revisions(sides, options.workloads, options.rounds, options.device)
    )
    shared = [workload for workload in options.workloads if workload in before and workload in after]
    if not shared:
        parser.error("the two results share no workload")
    rows = [(w, figure) for w in shared for figure in ("step", "first") if figure in before[w].keys() & after[w].keys()]
    slower = [(w, figure) for w, figure in rows if is_slower(before[w][figure], after[w][figure])]
    for workload, figure in rows:
        old, new = (statistics.median(side[workload][figure]) * 1e6 for side in (before, after))
        verdict = "SLOWER" * ((workload, figure) in slower)
        print(f"{workload:34} {figure:5} {old:10.1f} µs -> {new:10.1f} µs {new / old - 1:+7.1%} {verdict}")
    sys.exit(bool(slower))


if __name__ == "__main__":
    main()
