"""A few rows of a large array are written where they lie, and a run that fails puts them back."""

import contextlib
import signal

import numpy as np
import pytest

import opruntime as rt
from support.arrays import assert_trees_close
from support.rolled import Plain, Rolled, both_ways, rolled


def in_nested_loops(run, table, rows):
    def outer(i):
        def inner(j):
            table[rows[i], j] = table[i - 1, j] + table[i, j - 1]

        run.repeat(0, i, inner)
        table[rows] -= table[i]

    run.count(0, len(rows), outer)


def in_both_branches(run, table, rows):
    def one():
        table[rows] *= 2

    def other():
        table[:3, rows[0] % 4] = 5

    run.count(0, 4, lambda i: run.branch(table[i, 0] > 0, one, other))
    run.branch(table[7, 0] > 0, one, other)


def in_a_loop_in_a_branch(run, table, rows):
    def swap(i):
        first = table[i].copy()
        table[i], table[rows[i]] = table[rows[i]], first

    run.branch(rows[0] > 0, lambda: run.count(0, len(rows), swap) or None)


def beside_an_old_row(run, table, rows):
    first = table[0].copy()

    def add(i):
        table[rows[i] * i] += first

    run.count(0, len(rows), add)
    return first * 2


def before_a_library_call(run, table, rows):
    def invert(i):
        table[rows] += 1
        table[i, :2] = np.linalg.inv(table[:2, :2])[0]

    run.count(0, 3, invert)


def before_a_check(run, table, rows):
    table[5:9, 1] = 3
    table[rows[:2]] -= 1
    return table[(table[5, 1] * rows).astype(int) // 3].sum()


def through_views(run, table, rows):
    def column(j):
        table[1:90, j] += table[1:90, j - 1]
        table[rows[:2]] = table[20:22]
        np.add.at(table[:80].T, rows[j] % 8, table[80:160, 0])

    run.count(0, 8, column)


PROGRAMS = [
    *(in_nested_loops, in_both_branches, in_a_loop_in_a_branch),
    *(beside_an_old_row, before_a_library_call, before_a_check, through_views),
]


def arguments(length=2000):
    return np.random.default_rng(0).normal(size=(length, 8)), np.array([3, 1, 4, 1, 5, 9, -2, 6])


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_is_the_plain_program(program, device):
    assert_trees_close(*both_ways(program, rolled(program, device), arguments(170), device))


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_table_is_never_copied(program):
    table, rows = arguments()
    assert rolled(program).graph(table, rows).arena_size < table.nbytes // 10


def test_a_loop_reads_and_writes_rows_where_they_lie():
    def smooth(run, table, weights):
        def row(i):
            table[i] = 0.5 * table[i - 1] + table[i] * (table[0] @ weights[i])

        run.count(1, len(table), row)

    step, arrays = (
        rt.jit(lambda *given: smooth(Rolled, *given)),
        np.random.default_rng(0).normal(size=(2, 9, 5000)) / 70,
    )
    assert_trees_close(*both_ways(smooth, step, arrays))
    parts = [part for node in step.graph(*[x.copy() for x in arrays]).execution_order for part in node.parts or [node]]
    assert not any({"gather", "scatter"} & {*part.spec.names} or part.is_host for part in parts)


def test_a_product_with_a_slice_that_the_loop_moves():
    def windows(run, x, weights):
        return run.count(0, 9, lambda i, y: (np.tanh(y + x @ weights[i : i + 300].T),), np.zeros((16, 300)))

    arrays = [np.random.default_rng(0).normal(size=shape) / 20 for shape in [(16, 200), (320, 200)]]
    assert_trees_close(*both_ways(windows, rolled(windows), arrays))


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.copy().T, lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2]])
@pytest.mark.parametrize("length", [70, 20000], ids=["all is saved", "parts are saved"])
@pytest.mark.parametrize("program", [*PROGRAMS[:1], *PROGRAMS[2:4], before_a_check])
def test_an_index_error_leaves_what_plain_python_leaves(program, length, layout):
    step = rt.jit(lambda *arrays: program(Rolled, *arrays))
    for bad in (False, True, False, True):
        (ours, rows), (theirs, _) = arguments(length), arguments(length)
        ours, rows[5] = layout(ours), length if bad else 2
        for call in (lambda: step(ours, rows), lambda: program(Plain, theirs, rows)):  # noqa: B023
            with pytest.raises(IndexError) if bad else contextlib.nullcontext():
                call()
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    assert step.cache_info().hits == 1


def test_an_interrupted_loop_leaves_the_array_as_it_was():
    def forever(run, table, limit):
        def add(i):
            table[i % 3, 0] += 1

        run.repeat(0, limit, add)

    def interrupt(number, frame):
        raise TimeoutError

    step, table = rolled(forever), np.zeros((1000, 8))
    step(table, np.array(3))
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(TimeoutError):
            step(table, np.array(2**62))
    finally:
        signal.signal(signal.SIGALRM, before)
    assert table.sum() == 3
