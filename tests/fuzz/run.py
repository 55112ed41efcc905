"""A long run of random programs against NumPy, which goes on after a failure, a crash or a hang.

A seed decides the program, its mode and the kernels that run it, so `--first SEED --count 1` repeats a failure.
"""

import argparse
import contextlib
import faulthandler
import gc
import json
import os
import random
import re
import resource
import subprocess
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest

from opruntime.backends.cpu.library import runnable_instruction_sets
from support import poison, random_loops, twin_runs
from support.python_loops import LoopWriter
from support.python_programs import CALLS, Writer, shortened
from support.random_checks import LOOPING_MODES, MODES, ROUNDING_MODES, check, check_training
from support.random_networks import Network
from support.random_programs import LoopingProgram, RandomProgram, RoundedProgram

BATCH = 500  # seeds in a row that share a process, and so an instruction set
SECONDS_FOR_A_PROGRAM = 120
SECONDS_FOR_PLAIN_PYTHON = 1  # a program that takes longer is replaced
FAILURES_SHOWN = 10
REPORT_EVERY = 5000


def error_of(check, program):
    try:
        check(program)
    except (Exception, pytest.fail.Exception) as error:
        return error


def try_array_program(kind, most_lines, check, seed):
    """None if all is well. Or else the program, less each line that the failure does not need, and the error."""
    rng = random.Random(f"lines {seed}")
    lines = [rng.getrandbits(32) for _ in range(rng.randint(2, most_lines))]
    if not (error := error_of(check, kind(seed, lines))):
        return None
    for line in reversed(lines):
        fewer = [other for other in lines if other != line]
        if type(again := error_of(check, kind(seed, fewer))) is type(error):
            lines, error = fewer, again
    return f"{kind(seed, lines).source}\n{''.join(traceback.format_exception(error, limit=-3))}"


def try_python_program(writer, dynamic, seed):
    def difference(source):
        return twin_runs.compare(source, CALLS, SECONDS_FOR_PLAIN_PYTHON, dynamic=dynamic).difference

    for source in iter(writer(seed).program, None):
        with contextlib.suppress(twin_runs.Endless):
            if not difference(source):
                return None
            source = shortened(source, difference)
            return f"{source}\n{difference(source)}"


def try_nest(check, seed):
    error = error_of(check, seed)
    return error and "".join(traceback.format_exception(error, limit=-3))


def array_trials(kind, modes, most_lines=32):
    return {mode: partial(try_array_program, kind, most_lines, partial(check, mode=mode)) for mode in modes}


def python_trials(writer):
    modes = {"replayed": None, "dynamic": True}
    return {mode: partial(try_python_program, writer, dynamic) for mode, dynamic in modes.items()}


KINDS = {
    "arrays": array_trials(RandomProgram, MODES),
    "rounding": array_trials(RoundedProgram, ROUNDING_MODES),
    "array_loops": array_trials(LoopingProgram, LOOPING_MODES, 10),
    "networks": {"training": partial(try_array_program, Network, 10, check_training)},
    "nests": {
        "replayed": partial(try_nest, random_loops.check),
        "gradient": partial(try_nest, random_loops.check_gradient),
    },
    "statements": python_trials(Writer),
    "loops": python_trials(LoopWriter),
}


def trial_of(seed, kinds):
    trials = [(kind, mode) for kind in kinds for mode in KINDS[kind]]
    return trials[seed % len(trials)]


def switches_of(seed):
    """Each instruction set in turn, and then the fastest without machine code."""
    choices = [{"OPRUNTIME_ISA": name} for name in runnable_instruction_sets()]
    choices.append(choices[-1] | {"OPRUNTIME_MACHINE_CODE": "0"})
    return choices[seed // BATCH % len(choices)]


def work(options):
    """In a process of its own. It prints a line for each seed that it has finished."""
    if options.sanitized:
        poison.install(pytest.MonkeyPatch())
    else:
        resource.setrlimit(resource.RLIMIT_AS, (options.gigabytes << 30,) * 2)
    faulthandler.enable()
    gc.freeze()  # or each full collection would scan every module
    gc.set_threshold(50_000)
    stop = time.monotonic() + 60 * options.minutes
    for seed in range(options.first, options.first + options.count):
        if time.monotonic() > stop:
            break
        faulthandler.dump_traceback_later(SECONDS_FOR_A_PROGRAM, exit=True)
        kind, mode = trial_of(seed, options.kinds)
        with warnings.catch_warnings(record=True, action="ignore") as notices:
            warnings.filterwarnings("always", ".*runs as plain Python")
            warnings.filterwarnings("error", "Out of bound index found")  # as it is from NumPy 2.3 on
            failure = KINDS[kind][mode](seed)
        reason = re.sub(r"(?s).*?in part: |( at | \(|: `).*", "", str(notices[0].message)) if notices else None
        print(json.dumps([seed, failure, reason]), flush=True)


def run_batch(options, stop, seeds):
    """Returns (seed, failure, why it ran as plain Python) for each program that there was time for."""
    outcomes = []
    while (rest := seeds[len(outcomes) :]) and (minutes := (stop - time.monotonic()) / 60) > 0:
        share = ["--work", f"--first={rest[0]}", f"--count={len(rest)}", f"--minutes={minutes}"]
        environment = os.environ | switches_of(rest[0]) | {"OPENBLAS_NUM_THREADS": "1"}  # its threads spin
        if options.sanitized:  # which maps far more than it uses
            environment["ASAN_OPTIONS"] += f":hard_rss_limit_mb={options.gigabytes << 10}"
        done = subprocess.run([sys.executable, *sys.argv, *share], env=environment, capture_output=True, text=True)
        outcomes += map(json.loads, done.stdout.splitlines())
        if done.returncode:
            since = f"it died with status {done.returncode}, in a process that began at seed {rest[0]}"
            outcomes.append([seeds[min(len(outcomes), len(seeds) - 1)], f"{since}\n{done.stderr[:4000]}", None])
    return outcomes


def run(options):
    start, end = time.monotonic(), options.first + options.count
    edges = [options.first, *range(options.first // BATCH * BATCH + BATCH, end, BATCH), end]
    programs, failed, reasons = 0, [], Counter()
    print(f"seeds {options.first} to {end - 1}", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        batch = partial(run_batch, options, start + 60 * options.minutes)
        for outcomes in pool.map(batch, map(range, edges, edges[1:])):
            programs += len(outcomes)
            if programs // REPORT_EVERY > (programs - len(outcomes)) // REPORT_EVERY:
                print(f"{programs} programs so far, {len(failed)} failed", flush=True)
            for seed, failure, reason in outcomes:
                reasons[reason] += 1
                if failure:
                    failed.append(seed)
                if failure and len(failed) <= FAILURES_SHOWN:
                    print(f"\nseed {seed}", *trial_of(seed, options.kinds), switches_of(seed))
                    print(failure[:5000], flush=True)
    del reasons[None]
    for reason, count in reasons.most_common(5):
        print(f"{count} ran in part as plain Python: {reason}")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cost = 1000 * (usage.ru_utime + usage.ru_stime) / max(programs, 1)
    print(f"{programs} programs in {time.monotonic() - start:.0f} s, {cost:.0f} ms of processor time each")
    print(f"{len(failed)} failed", *failed[:100])
    return 1 if failed or not programs else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=random.getrandbits(40), help="the first seed (default: fresh)")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--minutes", type=float, default=60, help="stop after this long")
    parser.add_argument("--gigabytes", type=int, default=6, help="the most memory of each process")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--sanitized", action="store_true", help="for `tox -e sanitize`; it poisons the arena too")
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    return work(options) if options.work else run(options)


if __name__ == "__main__":
    sys.exit(main())
