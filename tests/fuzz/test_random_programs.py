"""Random programs against NumPy. RANDOM_PROGRAMS sets how many each test tries, and makes the seed random."""

import os
from itertools import chain

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from support.arrays import to_device, to_host
from support.random_programs import Program

import opruntime as rt

pytestmark = pytest.mark.filterwarnings("ignore:.*traced")


def eagerly(function):
    def run(*arguments):
        return [np.asarray(result) for result in function(*map(rt.asarray, arguments[:-1]), arguments[-1])]

    return run


MODES = {
    "replayed": rt.jit,
    "walked": lambda f: rt.jit(f, replay=False),
    "dynamic": lambda f: rt.jit(f, dynamic=True),
    "unfused": rt.jit,
    "eager": eagerly,
}


def check(program, mode, device="cpu"):
    function = MODES[mode](program.function)
    for call in range(len(program.sizes)):
        theirs, ours = program.arguments(call), program.arguments(call)
        if device != "cpu":
            ours = to_device(ours, device)
        try:
            wanted = program.function(*theirs)
        except (ValueError, IndexError):
            if device != "cpu":  # a GPU may report a bad index only at a later call
                continue
            with pytest.raises((ValueError, IndexError)):
                function(*ours)
            continue
        results = to_host(function(*ours))
        for got, expected in zip([*results, *to_host(ours)], [*wanted, *theirs], strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


def programs(count):
    chosen = os.environ.get("RANDOM_PROGRAMS")
    options = settings(
        max_examples=int(chosen or count),
        derandomize=not chosen,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    seeds = st.integers(0, 2**32)
    lines = st.tuples(*[st.lists(seeds, max_size=10)] * 4).map(lambda blocks: [*chain(*blocks)])
    return lambda test: options(given(program=st.builds(Program, seeds, lines))(test))


@pytest.mark.parametrize("mode", MODES)
@programs(120)
def test_on_the_cpu(mode, monkeypatch, program):
    monkeypatch.setenv("OPRUNTIME_FUSE", "0" if mode == "unfused" else "1")
    note(program.source)
    check(program, mode)


@programs(12)
def test_on_the_gpu(cuda, program):
    program.alias = None  # moving the arguments to the device would part them
    note(program.source)
    check(program, "replayed", "cuda")
