"""Race a training step against JAX, PyTorch and plain NumPy or CuPy.

Each run is a process of its own, and the contenders take turns. `first` is the first step, with tracing and
compiling. `step` is the median later step, or for `ragged` the mean over an epoch, tracing included.
A run that takes very long, as `torch.compile`'s do, is not repeated in later rounds.
"""

import argparse
import json
import math
import statistics
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from contenders import CONTENDERS
from harness import in_child, save_results
from workloads import REAL_SIZE, WORKLOADS

Runs = dict[str, list[float]]  # "first", "step" and "loss", one of each for every round

# Times the fastest peer.
TARGETS = {"mlp_tiny": 13, "mlp_small": 4, "mlp_large": 1.2, "lstm": 4, "gpt": 3.5, "ragged": 3}
OTHER_TARGET = 2
LOSS_TOLERANCE, TF32_LOSS_TOLERANCE = 1e-4, 1e-2
LEFT_OUT = {("ragged", "jax.jit")}  # unless `--only` names it, since it compiles for every length, for minutes in all
RACED = REAL_SIZE | WORKLOADS


def measure(workload: str, contender: str, device: str) -> dict[str, float]:
    work = RACED[workload]()
    step = CONTENDERS[contender](work, device)
    times, losses, deadline = [], [], math.inf
    for batch in islice(cycle(work.batches), len(work.batches) if work.counts_tracing else 20000):
        start = time.perf_counter()
        losses.append(step(*batch))
        times.append(time.perf_counter() - start)
        if len(times) == 5 and not work.counts_tracing:
            deadline = start + 1
        if len(times) > 30 and start > deadline:
            break
    later = statistics.mean(times) if work.counts_tracing else statistics.median(times[5:])
    return {"first": times[0], "step": later, "loss": losses[9]}


def run_once(workload: str, contender: str, device: str, runs: Runs, environment: dict[str, str] | None = None) -> None:
    figures = in_child(__file__, workload, "--device", device, "--child", contender, environment=environment)
    for name, value in figures.items():
        runs.setdefault(name, []).append(value)


def report(workload: str, results: dict[str, Runs], device: str) -> bool:
    """Print one workload's rows. False if our loss is off the peers'."""
    medians = {name: {key: statistics.median(values) for key, values in runs.items()} for name, runs in results.items()}
    ours = medians.get("opruntime")
    peers = [figures for name, figures in medians.items() if name != "opruntime"]
    losses = [peer["loss"] for peer in peers if not math.isnan(peer["loss"])]
    tolerance = TF32_LOSS_TOLERANCE if workload in REAL_SIZE else LOSS_TOLERANCE
    is_right = not (ours and losses) or abs(ours["loss"] / statistics.median(losses) - 1) < tolerance
    for name, figures in medians.items():
        note = f"{figures['step'] / ours['step']:7.2f}x ours" if ours and figures is not ours else ""
        if figures is ours and peers:
            lead = min(peer["step"] for peer in peers) / figures["step"]
            target = TARGETS.get(workload, OTHER_TARGET) if device == "cpu" else 1
            note = f"{lead:7.2f}x the fastest peer, target {target}x{'' if is_right else ', WRONG LOSS'}"
        times = f"{figures['first'] * 1e3:10.1f} {figures['step'] * 1e6:11.1f}"
        print(f"{workload:10} {name:14} {times} {figures['loss']:9.5f} {note}", flush=True)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(RACED)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=12, help="the seconds beyond which a run is not repeated")
    parser.add_argument("--json", type=Path, help="where to save the results")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.workloads = options.workloads or list(WORKLOADS if options.device == "cpu" else RACED)
    if unknown := set(options.workloads) - set(RACED):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}")
    if options.child:
        print(json.dumps(measure(options.workloads[0], options.child, options.device)))
        return
    print(f"{'workload':10} {'contender':14} {'first, ms':>10} {'step, µs':>11} {'10th loss':>9}")
    results: dict[str, dict[str, Runs]] = {}
    is_sound = True
    for workload in options.workloads:
        names = options.only or [name for name in CONTENDERS if (workload, name) not in LEFT_OUT]
        runs: dict[str, Runs] = {contender: {} for contender in names}
        done = set()
        for contender in names * options.rounds:
            if contender in done:
                continue
            start = time.perf_counter()
            try:
                run_once(workload, contender, options.device, runs[contender])
            except ChildProcessError as error:
                print(error, file=sys.stderr)
                del runs[contender]
                is_sound = is_sound and contender != "opruntime"
            if contender not in runs or time.perf_counter() - start > options.patience:
                done.add(contender)
        results[workload] = runs
        is_sound = report(workload, runs, options.device) and is_sound
        if options.json:
            save_results(options.json, options.device, results)
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
