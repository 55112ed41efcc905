"""Time every row of the op table in tests/ops/table under `rt.jit`, against NumPy. Exits 1 if one is too slow.

A lead is NumPy's best time over ours. Ours leaves out what an empty jitted call on the same arguments costs, since a
step pays that once for all of its ops. Noise only adds time, so the rows that seem short are timed again at the end.
With OMP_NUM_THREADS=1 both sides have one core, and other work on the machine matters least.
"""

import argparse
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opruntime as rt

SIZES = {"small": (24, 20), "large": (400, 300), "tall": (40_000, 3)}
STRIDES = ("contiguous", "transposed", "gapped")
LEAST_LEAD = 0.9
_NOISE_SECONDS = 1e-6  # a gap that is smaller cannot be told from the cost of the call
# A row that is slow or has a large array at these sizes might not fit in memory at the full ones.
_TRIAL_SIZES = {"large": SIZES["small"], "tall": (500, 3)}
_LONGEST_TRIAL_SECONDS, _MOST_TRIAL_ELEMENTS = 1e-3, 100_000
_LONGEST_ROUND_SECONDS = 0.005


class Case(NamedTuple):
    row: Any
    dtype: str
    size: str
    strides: str

    def __str__(self) -> str:
        return " ".join(map(str, self))


class Timing(NamedTuple):
    case: Case
    numpy: float
    ours: float

    @property
    def lead(self) -> float:
        return self.numpy / self.ours

    @property
    def is_short(self) -> bool:
        return self.lead < LEAST_LEAD and self.ours - self.numpy > _NOISE_SECONDS


def _rows() -> list[Any]:
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    return [row for row in importlib.import_module("ops.table").all_rows() if row.raises is None]


def _best_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """In turns. The first call of a turn finds the caches cold."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            for _ in range(3):
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
                best[index] = min(best[index], seconds)
                if seconds > _LONGEST_ROUND_SECONDS:
                    break
    return best


def _in_numpy(row: Any, *variant: Any) -> partial[Any] | None:
    """None if NumPy refuses the row at this size."""
    call = partial(row.function, *row.sample(*variant))
    try:
        call()
    except (ValueError, TypeError, IndexError, ArithmeticError, MemoryError):
        return None
    return call


def _time(case: Case, rounds: int) -> Timing | None:
    row, variant = case.row, (case.dtype, SIZES[case.size], case.strides)
    if (theirs := _in_numpy(row, *variant)) is None:
        return None
    arguments = theirs.args
    ours = partial(rt.jit(lambda *arguments: row.function(*arguments)), *arguments)
    numpy, total, empty = _best_seconds([theirs, ours, partial(rt.jit(lambda *arguments: None), *arguments)], rounds)
    return Timing(case, numpy, max(total - empty, total / 10))


def _fits(row: Any, dtype: str, size: str) -> bool:
    if size not in _TRIAL_SIZES:
        return True
    trial = _in_numpy(row, dtype, _TRIAL_SIZES[size])
    if trial is None or any(
        getattr(x, "size", 0) > _MOST_TRIAL_ELEMENTS for x in rt.tree.leaves([trial.args, trial()])
    ):
        return False
    return _best_seconds([trial], 1)[0] < _LONGEST_TRIAL_SECONDS


def _cases(options: argparse.Namespace) -> Iterator[Case]:
    """Only the large size meets every kind of strides."""
    for row in _rows():
        if options.rows and not any(word in row.name for word in options.rows):
            continue
        for dtype in [dtype for dtype in options.dtypes if dtype in row.dtypes] if options.dtypes else row.dtypes[:1]:
            for size in filter(partial(_fits, row, dtype), options.sizes):
                yield from [Case(row, dtype, size, each) for each in options.strides[: None if size == "large" else 1]]


def _timed_again(first: Timing) -> Timing:
    second = _time(first.case, 8) or first
    return Timing(first.case, min(first.numpy, second.numpy), min(first.ours, second.ours))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="parts of their names, such as sorting or ufuncs-35")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--strides", nargs="+", choices=STRIDES, default=STRIDES)
    parser.add_argument("--dtypes", nargs="+", help="for the rows that have them, in place of each row's first")
    parser.add_argument("--all", action="store_true", help="also print the rows that are fast enough")
    options = parser.parse_args()
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found = [timing for case in _cases(options) if (timing := _time(case, 2))]
        for _ in range(2):
            found = [_timed_again(timing) if timing.is_short else timing for timing in found]
    print(f"{'row':64} {'NumPy, µs':>10} {'ours, µs':>10} {'lead':>6}")
    for timing in found:
        if options.all or timing.is_short:
            print(f"{timing.case!s:64} {timing.numpy * 1e6:10.1f} {timing.ours * 1e6:10.1f} {timing.lead:6.2f}")
    short, median = sum(timing.is_short for timing in found), np.median([timing.lead for timing in found])
    print(f"{short} of {len(found)} are under {LEAST_LEAD}; the median lead is {median:.2f}")
    sys.exit(bool(short))


if __name__ == "__main__":
    main()
