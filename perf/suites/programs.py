"""Everyday NumPy programs, replayed, beside the same programs in plain NumPy."""

import importlib
import sys
from collections.abc import Callable, Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import opruntime as rt
from harness import Figure, seconds_each

FEEDS = 24


def _runner(program: Any, wrap: Callable[[Any], Any]) -> tuple[Callable[[], Any], Any, tuple[Any, ...]]:
    step, state, feed = program(np.random.default_rng(7))
    step, calls = wrap(step), [(*state, *feed(i)) for i in range(FEEDS)]
    for arguments in calls:
        step(*arguments)
    upcoming = cycle(calls)
    return lambda: step(*next(upcoming)), step, calls[0]


def measure() -> Iterator[Figure]:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    cases_in = importlib.import_module("support.outcomes").cases_in
    np.seterr(all="ignore")
    for program in cases_in(importlib.import_module("programs.everyday")):
        (plain, _, _), (replayed, step, arguments) = _runner(program, lambda f: f), _runner(program, rt.jit)
        has_library_nodes = any(
            node.is_host and node.op not in ("read_size", "assume", "allocate")
            for node in step.graph(*arguments).execution_order
        )
        before, after = seconds_each(plain, replayed)
        name = f"{program.__name__}: {before * 1e6:.0f} µs in NumPy over {after * 1e6:.1f} µs"
        yield Figure(name, before / after, "x", at_least=1 if has_library_nodes else 3)
