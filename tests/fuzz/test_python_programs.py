"""Random steps in ordinary Python, with and without `rt.jit`. RANDOM_PROGRAMS sets how many, from a random seed on."""

import os
import random

import pytest

from support.python_programs import CALLS, random_program, shortened
from support.twin_runs import compare

PROGRAMS = int(os.environ.get("RANDOM_PROGRAMS", 200))
FIRST_SEED = random.SystemRandom().getrandbits(40) if "RANDOM_PROGRAMS" in os.environ else 0


def outcome_of(source, seed):
    return compare(source, CALLS, dynamic=True if seed % 4 == 0 else None)


def test_a_jitted_step_does_all_that_the_plain_one_does_and_nothing_else():
    replays = 0
    for seed in range(FIRST_SEED, FIRST_SEED + PROGRAMS):
        outcome = outcome_of(source := random_program(seed), seed)
        if outcome.difference:
            source = shortened(source, lambda shorter, seed=seed: outcome_of(shorter, seed).difference)
            pytest.fail(f"seed {seed}\n{source}\n{outcome_of(source, seed).difference}", pytrace=False)
        replays += outcome.replays
    share = replays / (PROGRAMS * CALLS)
    print(f"{PROGRAMS} programs from seed {FIRST_SEED}: {share:.0%} of the calls replayed without tracing")
    assert share > 0.3, "plain Python would pass too"
