"""Whole programs and small cases give what they give without `jit`, on each device."""

import copy
from functools import partial

import numpy as np
import pytest

import opruntime as rt
from programs import classics, everyday, replay_cases, stateful
from support.arrays import to_device
from support.outcomes import assert_same, cases_in, check_case

PROGRAMS = cases_in(everyday) + cases_in(stateful)


def history(program, wrap, calls=8, move=lambda tree: tree):
    step, state, feed = program(np.random.default_rng(7))
    step, state = wrap(step), move(state)
    # Results are kept uncopied, so that a replay that overwrites an earlier one shows.
    return step, [(step(*state, *move(feed(i))), copy.deepcopy(state)) for i in range(calls)]


def check_program(program, jit, **options):
    _, want = history(program, lambda step: step, options.get("calls", 8))
    step, got = history(program, jit, **options)
    assert_same(got, want, single="float32" in repr(want))
    return step


@pytest.mark.parametrize("program", PROGRAMS)
class TestPrograms:
    def test_replayed_and_soon_no_longer_traced(self, program):
        assert check_program(program, rt.jit, calls=20).cache_info().traces <= 6

    def test_walked(self, program):
        check_program(program, rt.jit(replay=False))

    def test_dynamic_from_the_start(self, program):
        check_program(program, rt.jit(dynamic=True), calls=4)


@pytest.mark.parametrize("program", cases_in(classics))
def test_classic_program(program):
    assert check_program(program, rt.jit, calls=12).cache_info().traces <= 5


# That one's closure has views of the NumPy array that is moved.
@pytest.mark.parametrize("program", [program for program in PROGRAMS if program is not stateful.flat_parameters])
def test_program_on_cupy_arrays(program, real_cupy):
    check_program(program, rt.jit, calls=4, move=partial(to_device, device="cuda"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_program_on_the_gpu_with_numpy_arrays(program, cuda):
    check_program(program, rt.jit(device="cuda"), calls=4)


@pytest.mark.parametrize("case", cases_in(replay_cases))
class TestCases:
    def test_replayed(self, case, device):
        if device == "cuda" and case is replay_cases.index_goes_out_of_range:
            pytest.skip("a GPU reports the fault at the next call")
        check_case(case, rt.jit(device=device))

    def test_walked(self, case):
        check_case(case, rt.jit(replay=False))
