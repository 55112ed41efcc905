"""Runs a random program in one of opruntime's modes, and demands what NumPy gives."""

from functools import partial
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opruntime as rt
from support.arrays import assert_same_bits, to_device, to_host
from support.random_programs import ERRORS, LoopingProgram, RoundedProgram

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


def unfused(function):
    step = rt.jit(function)

    def run(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OPRUNTIME_FUSE", "0")
            return step(*arguments)

    return run


MODES = {
    "replayed": rt.jit,
    "walked": lambda f: rt.jit(f, replay=False),
    "dynamic": partial(rt.jit, dynamic=True),
    "hidden": with_hidden_arguments,
    "on tensors": lambda f: eagerly(rt.jit(f)),
    "unfused": unfused,
    "eager": eagerly,
}
ROUNDING_MODES = ["replayed", "dynamic", "hidden", "eager"]
LOOPING_MODES = ["replayed", "dynamic"]


def overlaps(arrays):
    return [np.shares_memory(a, b) for a, b in combinations(arrays, 2)]


def is_identical(got, want):
    """The usual outcome, which this finds far sooner than `numpy.testing` does."""
    return type(got) is type(want) is np.ndarray and all(
        describe(got) == describe(want) for describe in (np.result_type, np.shape, np.ndarray.tobytes)
    )


def assert_same_whole_numbers(got, want, message=""):
    """Sizes other than the first call's can make sums that are too large for float32 to hold exactly."""
    largest = np.abs(want).max(initial=0) if np.result_type(want) == np.float32 else 0
    if 2**24 < largest < np.inf:
        assert_allclose(got, want, rtol=0, atol=1e-6 * largest, err_msg=message, strict=True)
    else:
        assert_array_equal(got, want, message, strict=True)


def check(program, mode, device="cpu"):
    # On CuPy's arrays a step would follow CuPy, so a jitted one gets NumPy's.
    function = MODES[mode](program.function, **{} if device == "cpu" or mode == "eager" else {"device": device})
    # Which zero a maximum or a matrix product gives is open.
    compare = assert_same_bits if isinstance(program, RoundedProgram) else assert_same_whole_numbers
    for call in range(len(program.sizes)):
        theirs, ours = program.arguments(call), program.arguments(call)
        if device != "cpu" and mode == "eager":
            ours = to_device(ours, device)
        try:
            wanted = program.function(*theirs)
        except ERRORS:
            assert call or isinstance(program, LoopingProgram), "it was written for the first call and turn"
            if device != "cpu":  # a GPU may report a bad index only at a later call
                continue
            with pytest.raises(ERRORS):
                function(*ours)
            for got, expected in zip(ours, theirs, strict=True):
                compare(got, expected, "after the error")
            continue
        results = to_host(function(*ours))
        for got, expected in zip([*results, *to_host(ours)], [*wanted, *theirs], strict=True):
            if not is_identical(got, expected):
                compare(got, expected)
        if device == "cpu":
            assert overlaps([*results, *ours[:3]]) == overlaps([*wanted, *theirs[:3]])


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
