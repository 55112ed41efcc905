"""Random chains of masks and of slices with computed bounds. Their buffers lie at upper bounds, which must hold."""

import os
import random

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import assert_same, outcome_of

FIRST_SEED, COUNT = int(os.environ.get("FIRST_SEED", "0")), int(os.environ.get("RANDOM_PROGRAMS", "20"))
# Each keeps an array of rows with three columns.
STEPS = (
    "x[{bound}:{bound}]",
    "x[{bound}:{bound}:{step}] * 2",
    "x[x[:, {column}] > i[{place}] / 20]",
    "np.concatenate([x, x[{bound}:] + 1])",
    "np.sort(x, 0)",
    "np.cumsum(x, 0) / 9",
    "np.diff(x, axis=0)",
    "np.tile(x, (2, 1))",
    "x @ (x.T @ x / 99)",
    "x - x.sum(0) / (len(x) + 1)",
    "np.pad(x, ((1, 2), (0, 0)))",
    "np.roll(x, i[{place}], 0)",
    "np.repeat(x, x[:, 0] > 0, 0)",
    "assigned(x, slice({bound}, {bound}, {step}))",
    "assigned(x, x > 1)",
)
ENDS = ("x", "x.sum(0)", "x.max()", "(x.size, x[-2:])")


def assigned(x, key):
    x = x + 0
    x[key] *= -0.5
    return x


class _Choices(dict):
    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, name):
        place = self.rng.randrange(4)
        bounds = [None, 1, -2, f"i[{place}]", f"i[{place}]", f"i[{place}] + 5", "len(x) // 2", "len(x) - 3"]
        return self.rng.choice({"bound": bounds, "step": [2, 3, -1, -2], "column": [0, 2], "place": [place]}[name])


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + COUNT))
def test_a_chain_of_selections_matches_numpy(seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    lines = [f"x = {step.format_map(_Choices(rng))}" for step in rng.choices(STEPS, k=rng.randint(2, 6))]
    source, scope = "\n    ".join(["def step(x, i):", *lines, f"return {rng.choice(ENDS)}"]), dict(globals())
    exec(source, scope)
    jitted = rt.jit(scope["step"], dynamic=seed % 2 == 1, strict=True)
    for call in range(6):
        arguments = numbers.normal(size=(20 + 9 * call * (seed % 2), 3)), numbers.integers(-25, 25, 4)
        got, want = (outcome_of(function, arguments) for function in (jitted, scope["step"]))
        assert type(got.error) is type(want.error), source
        assert_same(got.result, want.result, 1000, where=source)
