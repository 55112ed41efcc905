"""Random programs against NumPy. RANDOM_PROGRAMS sets how many each test tries, and makes the seed random."""

import os
from functools import partial
from itertools import chain, combinations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import opruntime as rt
from support.arrays import assert_same_bits, to_device, to_host
from support.random_networks import Network
from support.random_programs import ERRORS, RandomProgram, RoundedProgram

# Before 2.3, NumPy only warns of a bad index where the result is empty.
pytestmark = pytest.mark.filterwarnings("ignore:.*traced", "error:Out of bound index found")

STEPS = (1e-8, -1e-8)  # so short that they all but never cross a rectifier's kink


def eagerly(function):
    def run(*arguments):
        return [np.asarray(result) for result in function(*map(rt.asarray, arguments[:-1]), arguments[-1])]

    return run


def with_hidden_arguments(function):
    model = SimpleNamespace()
    step = rt.jit(lambda index: function(*model.arrays, index, model.t))

    def run(*arguments):
        *model.arrays, index, model.t = arguments
        return step(index)

    return run


MODES = {
    "replayed": rt.jit,
    "walked": lambda f: rt.jit(f, replay=False),
    "dynamic": partial(rt.jit, dynamic=True),
    "hidden": with_hidden_arguments,
    "on tensors": lambda f: eagerly(rt.jit(f)),
    "unfused": rt.jit,
    "eager": eagerly,
}


def overlaps(arrays):
    return [np.shares_memory(a, b) for a, b in combinations(arrays, 2)]


def check(program, mode, device="cpu"):
    # On CuPy's arrays a step would follow CuPy, so a jitted one gets NumPy's.
    function = MODES[mode](program.function, **{} if device == "cpu" or mode == "eager" else {"device": device})
    # Which zero a maximum or a matrix product gives is open.
    compare = assert_same_bits if isinstance(program, RoundedProgram) else partial(assert_array_equal, strict=True)
    for call in range(len(program.sizes)):
        theirs, ours = program.arguments(call), program.arguments(call)
        if device != "cpu" and mode == "eager":
            ours = to_device(ours, device)
        try:
            wanted = program.function(*theirs)
        except ERRORS:
            assert call, "the first call is the one that the program was written for"
            if device != "cpu":  # a GPU may report a bad index only at a later call
                continue
            with pytest.raises(ERRORS):
                function(*ours)
            for got, *earlier in zip(ours, *program.states_before_the_error(call), strict=False):
                assert np.any([got == state for state in earlier], axis=0).all(), "a write after the error happened"
            continue
        results = to_host(function(*ours))
        for got, expected in zip([*results, *to_host(ours)], [*wanted, *theirs], strict=True):
            compare(got, expected)
        if device == "cpu":
            assert overlaps([*results, *ours[:3]]) == overlaps([*wanted, *theirs[:3]])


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


@pytest.mark.parametrize("mode", MODES)
@programs(70)
def test_on_the_cpu(mode, monkeypatch, program):
    monkeypatch.setenv("OPRUNTIME_FUSE", "0" if mode == "unfused" else "1")
    note(program.source)
    check(program, mode)


@pytest.mark.parametrize("mode", ["replayed", "dynamic", "eager"])
@programs(6)
def test_on_the_gpu(cuda, mode, program):
    note(program.source)
    check(program, mode, "cuda")


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("mode", ["replayed", "dynamic", "hidden", "eager"])
@programs(60, RoundedProgram)
def test_rounding_on_the_cpu(mode, program):
    note(program.source)
    check(program, mode)


@pytest.mark.filterwarnings("ignore:.*encountered in")
@programs(8, RoundedProgram)
def test_rounding_on_the_gpu(cuda, program):
    note(program.source)
    check(program, "replayed", "cuda")


def check_training(network, device="cpu"):
    """A step's loss against NumPy's, and its update against NumPy's slope in a random direction."""

    @rt.jit
    def step(params, *batch):
        loss, gradients = rt.value_and_grad(network.loss)(params, *batch)
        for parameter, gradient in zip(params, gradients, strict=True):
            parameter -= gradient
        return loss

    before, direction = network.parameters(0), network.parameters(1)
    for batch in map(network.batch, network.batches):
        params = to_device([parameter.copy() for parameter in before], device)
        assert float(step(params, *to_device(batch, device))) == pytest.approx(network.loss(before, *batch), abs=1e-9)
        slope = sum(((old - new) * d).sum() for old, new, d in zip(before, to_host(params), direction, strict=True))
        up, down = (network.loss([p + h * d for p, d in zip(before, direction, strict=True)], *batch) for h in STEPS)
        assert slope == pytest.approx((up - down) / (2 * STEPS[0]), rel=1e-4, abs=1e-6)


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
