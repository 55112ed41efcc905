"""Random programs against NumPy. RANDOM_PROGRAMS sets how many each test tries, and makes the seed random."""

import os
from itertools import chain

import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st

import opruntime as rt
from support import random_loops
from support.arrays import assert_same_bits
from support.random_checks import MODES, ROUNDING_MODES, check, check_training
from support.random_networks import Network
from support.random_programs import RandomProgram, RoundedProgram

# Before 2.3, NumPy only warns of a bad index where the result is empty.
# A call whose empty selection makes conv2d raise leaves that op to the host for the calls after it.
pytestmark = pytest.mark.filterwarnings("ignore:.*traced", "ignore:.*in part. conv2d", "error:Out of bound index found")


def programs(count, kind=RandomProgram, most_lines=40):
    chosen = os.environ.get("RANDOM_PROGRAMS")
    options = settings(
        max_examples=int(chosen or count),
        derandomize=not chosen,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    seeds = st.integers(0, 2**32)
    lines = st.tuples(*[st.lists(seeds, max_size=most_lines // 4)] * 4).map(lambda blocks: [*chain(*blocks)])
    return lambda test: options(given(program=st.builds(kind, seeds, lines))(test))


def quick_only_replayed(modes):
    return [pytest.param(mode, marks=() if mode == "replayed" else pytest.mark.slow) for mode in modes]


@pytest.mark.parametrize("mode", quick_only_replayed(MODES))
@programs(70)
def test_on_the_cpu(mode, program):
    note(program.source)
    check(program, mode)


@pytest.mark.parametrize("mode", ["replayed", "dynamic", "eager"])
@programs(6)
def test_on_the_gpu(cuda, mode, program):
    note(program.source)
    check(program, mode, "cuda")


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("mode", quick_only_replayed(ROUNDING_MODES))
@programs(60, RoundedProgram)
def test_rounding_on_the_cpu(mode, program):
    note(program.source)
    check(program, mode)


@pytest.mark.filterwarnings("ignore:.*encountered in")
@programs(8, RoundedProgram)
def test_rounding_on_the_gpu(cuda, program):
    note(program.source)
    check(program, "replayed", "cuda")


@programs(40, Network, most_lines=12)
def test_training_on_the_cpu(program):
    note(program.source)
    check_training(program)


@programs(30, Network, most_lines=12)
def test_machine_code_and_the_interpreter_give_the_same_bits(monkeypatch, program):
    note(program.source)
    results = []
    for switch in "01":
        monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", switch)
        step = rt.jit(rt.value_and_grad(program.loss))
        runs = [step(program.parameters(0), *program.batch(size)) for size in program.batches]
        results.append([array for loss, gradients in runs for array in (loss, *gradients)])
    for interpreted, emitted in zip(*results, strict=True):
        assert_same_bits(emitted, interpreted)


@programs(4, Network, most_lines=12)
def test_training_on_the_gpu(cuda, program):
    note(program.source)
    check_training(program, "cuda")


def seeds(count):
    return range(int(os.environ.get("RANDOM_PROGRAMS", count)))


@pytest.mark.parametrize("seed", seeds(40))
def test_nests_of_loops_on_the_cpu(monkeypatch, seed):
    monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", str(seed % 4))
    random_loops.check(seed)


@pytest.mark.parametrize("seed", seeds(3))
def test_nests_of_loops_on_the_gpu(cuda, seed):
    random_loops.check(seed, "cuda")


@pytest.mark.parametrize("seed", seeds(12))
def test_gradients_of_nests_of_loops_on_the_cpu(seed):
    random_loops.check_gradient(seed)


@pytest.mark.parametrize("seed", seeds(2))
def test_gradients_of_nests_of_loops_on_the_gpu(cuda, seed):
    random_loops.check_gradient(seed, "cuda")
