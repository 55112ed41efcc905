"""Time every row of the op table in tests/ops/table under `rt.jit`, against NumPy. Exits 1 if one is too slow.

A lead is NumPy's best time over ours. Ours leaves out what an empty jitted call on the same arguments costs, since a
step pays that once for all of its ops.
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

SIZES = {"small": (24, 20), "large": (400, 300)}
STRIDES = ("contiguous", "transposed", "gapped")
LEAST_LEAD = 0.9
_NOISE_SECONDS = 1e-6  # a gap that is smaller cannot be told from the cost of the call
_LONGEST_SMALL_SECONDS = 1e-3  # a row that takes longer would not fit in memory at the large size


class Timing(NamedTuple):
    name: str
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
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            for _ in range(3):
                start = time.perf_counter()
                call()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def _time(row: Any, dtype: str, size: str, strides: str) -> Timing | None:
    """None if NumPy refuses the row at this size."""
    sample = partial(row.sample, dtype, SIZES[size], strides)
    theirs, arguments = partial(row.function, *sample()), sample()
    try:
        theirs()
    except (ValueError, TypeError, IndexError, MemoryError):
        return None
    ours = partial(rt.jit(lambda *arguments: row.function(*arguments)), *arguments)
    calls = [theirs, ours, partial(rt.jit(lambda *arguments: None), *arguments)]
    for rounds in (2, 8):  # noise only adds time, so a row that seems short is timed again
        numpy, total, empty = _best_seconds(calls, rounds)
        timing = Timing(f"{row} {dtype} {size} {strides}", numpy, max(total - empty, total / 10))
        if not timing.is_short:
            break
    return timing


def timings(words: Sequence[str] = (), strides: Sequence[str] = STRIDES, dtypes: int = 1) -> Iterator[Timing]:
    """Of the rows whose names hold one of the words, in the first few of their dtypes."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for row in _rows():
            for dtype in row.dtypes[:dtypes] if not words or any(word in row.name for word in words) else ():
                if small := _time(row, dtype, "small", STRIDES[0]):
                    yield small
                    if small.numpy < _LONGEST_SMALL_SECONDS:
                        yield from filter(None, (_time(row, dtype, "large", each) for each in strides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="parts of their names, such as sorting or ufuncs-35")
    parser.add_argument("--strides", nargs="+", choices=STRIDES, default=STRIDES)
    parser.add_argument("--dtypes", type=int, default=1, help="how many of each row's to try")
    parser.add_argument("--all", action="store_true", help="also print the rows that are fast enough")
    options = parser.parse_args()
    print(f"{'row':64} {'NumPy, µs':>10} {'ours, µs':>10} {'lead':>6}")
    found = []
    for timing in timings(options.rows, options.strides, options.dtypes):
        found.append(timing)
        if options.all or timing.is_short:
            print(
                f"{timing.name:64} {timing.numpy * 1e6:10.1f} {timing.ours * 1e6:10.1f} {timing.lead:6.2f}", flush=True
            )
    short = sum(timing.is_short for timing in found)
    print(
        f"{short} of {len(found)} are under {LEAST_LEAD}; the median lead is {np.median([t.lead for t in found]):.2f}"
    )
    sys.exit(bool(short))


if __name__ == "__main__":
    main()
