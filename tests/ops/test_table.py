"""Every row of the op table under `rt.jit`, against NumPy."""

from contextlib import contextmanager

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import Outcome, assert_same_outcome, outcome_of
from ops.rows import COMPLEX, EMPTY_SIZES, OTHER_SIZES, SIZES, STRIDES, UNIT_SIZES, Array, N, Row
from ops.table import all_rows, families
from support import simulated, stand_in
from support.arrays import to_host

ROWS_IN_A_GPU_GRAPH = 24


def jitted(function, **options):
    return rt.jit(lambda *arguments: function(*arguments), **options)


@contextmanager
def noting(*facts):
    try:
        yield
    except Exception as error:
        error.add_note(f"in {facts}")
        raise


def check(row, function, **variant):
    with noting(row, variant):
        want = outcome_of(row.function, row.sample(**variant))
        assert_same_outcome(outcome_of(function, row.sample(**variant)), want, row)
    return want


def check_static(row):
    outcomes = [check(row, jitted(row.function, dynamic=False), **variant) for variant in row.variants()]
    assert any(outcome.error is None for outcome in outcomes[:-1]), f"NumPy refuses it: {outcomes[0].error!r}"


def check_dynamic(row):
    function = jitted(row.function, dynamic=True)
    for sizes in (SIZES, OTHER_SIZES):
        check(row, function, sizes=sizes)
    assert row.specialises or function.cache_info().traces <= 1, function.explain()
    for sizes in (UNIT_SIZES, EMPTY_SIZES):
        check(row, function, sizes=sizes)


@pytest.mark.parametrize("row", [row for row in all_rows() if not row.raises], ids=repr)
def test_row_matches_numpy(row):
    check_static(row)
    check_dynamic(row)


@pytest.mark.parametrize("row", [row for row in all_rows() if row.raises], ids=repr)
def test_invalid_input_raises_as_in_numpy(row):
    for dynamic in (False, True):
        assert isinstance(check(row, jitted(row.function, dynamic=dynamic)).error, row.raises)


def gpu_batches():
    for family, rows in families().items():
        rows = [row for row in rows if row.cuda and not row.raises and set(row.dtypes) - set(COMPLEX)]
        for start in range(0, len(rows), ROWS_IN_A_GPU_GRAPH):
            yield pytest.param(rows[start : start + ROWS_IN_A_GPU_GRAPH], id=f"{family}-{start}")


def gpu_variant(row, turn):
    """One dtype and one kind of strides for each row, in rotation, since each new kernel is compiled."""
    dtypes = [dtype for dtype in row.dtypes if dtype not in COMPLEX]
    options = [{"dtype": dtypes[turn % len(dtypes)], "strides": list(STRIDES)[turn % len(STRIDES)]}]
    options += [{"dtype": dtype} for dtype in dtypes]
    return next(option for option in options if outcome_of(row.function, row.sample(**option)).error is None)


def check_on_gpu(cases, *, dynamic):
    """Run the (row, variant) pairs as one step. On CuPy's arrays it would follow CuPy, so it gets NumPy's."""
    functions = [row.function for row, _ in cases]

    def step(samples):
        return [function(*sample) for function, sample in zip(functions, samples, strict=True)]

    function = rt.jit(step, device="cuda", dynamic=dynamic)
    for sizes in (SIZES, OTHER_SIZES) if dynamic else (SIZES,):
        samples = [row.sample(sizes=sizes, **variant) for row, variant in cases]
        results = to_host(function(samples))
        for (row, variant), sample, result in zip(cases, samples, results, strict=True):
            with noting(row, variant, sizes):
                want = outcome_of(row.function, row.sample(sizes=sizes, **variant))
                assert_same_outcome(Outcome(to_host(sample), result), want, row, on_host=False)


@pytest.mark.parametrize("rows", list(gpu_batches()))
def test_rows_match_numpy_on_the_gpu(cuda, rows):
    """Compiling is slow, so the simulator gives a row either static or dynamic sizes, and the stand-in the other."""
    for shift, dynamic in enumerate((False, True)):
        cases = [(row, gpu_variant(row, turn + shift)) for turn, row in enumerate(rows)]
        if simulated.is_installed() or stand_in.is_installed():
            cases = cases[(shift + simulated.is_installed()) % 2 :: 2]
        check_on_gpu(cases, dynamic=dynamic)


def _scales_in_place(x):
    x *= 2
    return x / 2


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x * 1.001,
        lambda x: x.astype(np.float64),
        lambda x: x[None].copy(),
        lambda x: x,
        lambda x: np.broadcast_to(x + 0, x.shape),
        _scales_in_place,
    ],
    ids=["value", "dtype", "shape", "view", "read-only", "write"],
)
def test_the_comparison_rejects_a_slightly_wrong_function(wrong):
    row = Row(np.copy, Array(N, 3))
    check(row, np.copy)
    with pytest.raises(AssertionError):
        check(row, wrong)
