"""What the step drops is finalised before its next operation."""

import itertools

import numpy as np
import pytest

import opruntime as rt


def guarded(log):
    try:
        yield from itertools.accumulate([1, 2])
    finally:
        log.append("closed")


class Resource:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("closed")


def left_by_break(log):
    for _ in guarded(log):
        break


def in_enumerate(log):
    for _ in enumerate(guarded(log)):
        break


def longer_in_zip(log):
    for _ in zip(guarded(log), [0], strict=False):
        pass


def in_another_generator(log):
    for _ in (2 * k for k in guarded(log)):
        return


def left_by_an_exception(log):
    try:
        for k in guarded(log):
            [][k]
    except IndexError:
        log.append("caught")


def reassigned(log):
    source = guarded(log)
    next(source)
    source = None
    log.append(source)


def at_a_return(log):
    resources = [Resource(log)]
    log.append(len(resources))


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
@pytest.mark.parametrize(
    "drop",
    [left_by_break, in_enumerate, longer_in_zip, in_another_generator, left_by_an_exception, reassigned, at_a_return],
)
def test_a_finaliser_runs_where_it_does_in_plain_python(drop):
    def step(x, log):
        drop(log)
        log.append((len(log), x.sum()))

    jitted, log, expected = rt.jit(step), [], []
    for _ in range(6):
        jitted(np.ones(2), log)
        step(np.ones(2), expected)
    assert log == expected and log.count("closed") == 6
    assert jitted.cache_info().traces <= 3


def test_a_generator_that_lives_on_costs_no_further_host_node():
    def batch():
        return next(source)

    def first_of(items):
        return next(items)

    def endless():
        try:
            yield from itertools.repeat(np.ones(2))
        finally:
            pass

    source, gradient = endless(), rt.grad(lambda x: (x * x).sum())
    step = rt.jit(lambda: gradient(first_of(source)) + batch(), strict=True)
    assert [step().tolist() for _ in range(3)] == [[3, 3]] * 3
    assert "a finaliser" not in step.explain()
