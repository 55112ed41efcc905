"""Random steps in ordinary Python, with and without `rt.jit`.

RANDOM_PROGRAMS sets how many of each kind, and FIRST_SEED where they start; without that they start at a random seed.
"""

import contextlib
import os
import random
from unittest import mock

import pytest

from opruntime.jit.rolling.tracer import RollingTracer
from support.python_loops import LoopWriter
from support.python_programs import CALLS, Writer, shortened
from support.twin_runs import compare

FIRST_SEED = random.SystemRandom().getrandbits(40) if "RANDOM_PROGRAMS" in os.environ else 0
FIRST_SEED = int(os.environ.get("FIRST_SEED", FIRST_SEED))


def outcome_of(source, seed):
    """For odd seeds even the shortest loops roll."""
    eagerly = mock.patch.multiple(
        RollingTracer, fewest_iterations=3, _least_work=lambda *given: 0 if given[-1] > 1 else 1e9
    )
    with eagerly if seed % 2 else contextlib.nullcontext():
        return compare(source, CALLS, dynamic=True if seed % 8 in (0, 1) else None)


@pytest.mark.parametrize(("writer", "programs"), [(Writer, 200), (LoopWriter, 60)], ids=["statements", "loops"])
def test_a_jitted_step_does_all_that_the_plain_one_does_and_nothing_else(writer, programs):
    programs, replays = int(os.environ.get("RANDOM_PROGRAMS", programs)), 0
    for seed in range(FIRST_SEED, FIRST_SEED + programs):
        outcome = outcome_of(source := writer(seed).program(), seed)
        if outcome.difference:
            source = shortened(source, lambda shorter, seed=seed: outcome_of(shorter, seed).difference)
            pytest.fail(f"seed {seed}\n{source}\n{outcome_of(source, seed).difference}", pytrace=False)
        replays += outcome.replays
    share = replays / (programs * CALLS)
    print(f"{programs} programs from seed {FIRST_SEED}: {share:.0%} of the calls replayed without tracing")
    assert share > 0.3 or programs < 50, "plain Python would pass too"
