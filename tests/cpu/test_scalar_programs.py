"""Small loops run as one scalar program, whose machine code and whose interpreter both give NumPy's bits."""

import errno
import threading
import time

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends.cpu.loops import machine_code
from support.arrays import assert_same_bits, assert_trees_close
from support.rolled import Rolled, both_ways, rolled

DTYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "float32", "float64"]
UNARY = [
    *("negative", "absolute", "square", "sqrt", "reciprocal", "sign", "floor", "ceil", "rint", "trunc", "invert"),
    *("logical_not", "isnan", "isinf"),
]
BINARY = [
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "maximum", "minimum", "copysign"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and", "logical_or"),
    *("logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"),
]


@pytest.fixture(autouse=True, params=["machine code", "interpreted"])
def form(request, monkeypatch):
    monkeypatch.setenv("OPRUNTIME_MACHINE_CODE", str(int(request.param == "machine code")))


def corners(dtype):
    if dtype == "bool":
        return np.array([0, 1, 2], np.uint8).view(bool)
    if "float" in dtype:
        return np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.7, 1e-40, 3e38, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([*np.array([0, 1, -1, 2, 7, -7, 8, 33, 64]).astype(dtype), limits.min, limits.max], dtype)


def is_one_program(step, *arrays):
    ops = [node.spec.op for node in step.graph(*arrays).execution_order]
    return ops.count("program") == 1 and "jump" not in ops


def check_by_element(functions, *arrays):
    """Each function is applied to one element at a time."""

    def program(run, *arrays):
        results = [np.empty_like(function(*arrays)) for function in functions]

        def body(i):
            for result, function in zip(results, functions, strict=True):
                result[i] = function(*[array[i] for array in arrays])

        run.count(0, len(arrays[0]), body)
        return results

    step = rolled(program)
    with np.errstate(all="ignore"):
        assert is_one_program(step, *arrays)
        for function, got in zip(functions, step(*arrays), strict=True):
            want = function(*arrays)
            if function in (np.maximum, np.minimum):  # which of two zeros NumPy takes varies with the processor
                got, want = got + got.dtype.type(0), want + want.dtype.type(0)
            assert_same_bits(got, want, str(function))


def with_loops_for(names, dtype):
    ufuncs = [getattr(np, name) for name in names]
    return [ufunc for ufunc in ufuncs if any(np.dtype(loop[0]) == dtype for loop in ufunc.types)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_ufuncs(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype)))
    refused = {"bool": ("negative", "subtract")}.get(dtype, () if "float" in dtype else ("reciprocal",))
    check_by_element(with_loops_for([name for name in UNARY if name not in refused], dtype), x)
    check_by_element(with_loops_for([name for name in BINARY if name not in refused], dtype), x, y)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64"])
def test_integers_with_constants(dtype):
    functions = [lambda x, n=n: x // n + 3 * (x % n) for n in (1, 4, 7, *(-1, -4) * (dtype != "uint32"))]
    check_by_element(
        [*functions, lambda x: x << 3, lambda x: x >> 3, lambda x: x << 40, lambda x: 5 - x], corners(dtype)
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts(dtype):
    x = np.array([0, -0.0, 1, 0.5, 2.5, 100.9], dtype) if "float" in dtype else corners(dtype)
    check_by_element([lambda x, target=target: x.astype(target) for target in DTYPES], x)


@pytest.mark.parametrize("tested", ["int32", "float32", "float64"])
def test_a_choice_of_any_dtype_by_a_test_of_any(tested):
    x, y = (grid.ravel() for grid in np.meshgrid(corners(tested), corners(tested)))
    functions = [
        lambda x, y, relation=relation, dtype=dtype: np.where(relation(x, y), dtype(3), dtype(-5))
        for relation in (np.less, np.less_equal, np.equal, np.not_equal)
        for dtype in (np.int64, np.float32, np.float64)
    ]
    check_by_element(functions, x, y)


def smoothing(run, a):
    def row(i):
        def element(j):
            a[i, j] = 0.5 * a[i, j] + 0.25 * (a[i - 1, j] + a[i, j - 1])

        run.repeat(0, i, element)

    run.count(0, len(a), row)


def tiny_and_large_arrays(run, a):
    def iteration(i, small, total):
        small = np.sin(small @ a[:2, :2]) + a[i, :2] ** 2 + (small[:, None] * a[:2, :2]).sum(0)
        a[i] += np.tanh(a @ a[i - 1])
        return small / np.abs(small).max(), total + a[i].astype(np.float16).sum(dtype=float) * np.abs(small * 1j)[0]

    return run.count(0, len(a), iteration, a[0, :2].copy(), a[0, 0])


@pytest.mark.parametrize("program", [smoothing, tiny_and_large_arrays])
def test_a_nest_of_loops_is_one_program(program):
    step = rolled(program)
    for size in (9, 30):
        a = np.random.default_rng(size).normal(size=(size, size)) / size
        assert_trees_close(*both_ways(program, step, [a]))
        assert is_one_program(step, a)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_the_c_library(dtype):
    ufuncs = [np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.cbrt, np.sin, np.cos, np.tan, np.sinh]
    ufuncs += [np.cosh, np.tanh, np.arcsin, np.arccos, np.arctan, np.arcsinh, np.arccosh, np.arctanh]
    ufuncs += [np.power, np.hypot, np.arctan2]

    def program(run, x, y):
        results = np.zeros((len(ufuncs), len(x)), dtype)

        def body(i):
            for row, ufunc in enumerate(ufuncs):
                results[row, i] = ufunc(*[x[i], y[i]][: ufunc.nin])

        run.count(0, len(x), body)
        return results

    arrays = [grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype))]
    with np.errstate(all="ignore"):
        got, want = rolled(program)(*arrays), [ufunc(*arrays[: ufunc.nin]) for ufunc in ufuncs]
    np.testing.assert_allclose(got, want, rtol=4 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def of_each_length(run, x, y):
    totals = np.zeros((len(x), 4))

    def body(n):
        totals[n] = x[:n].sum(), x[:n] @ y[::-1][:n] + 1, (x[: n + 1] * np.arange(len(x))[: n + 1]).max(), y[n:].min()
        y[:n] = np.where(x[:n] > 0, y[:n] - x[n], -y[:n])

    run.count(0, len(x), body)
    return totals


def test_a_computed_length_may_be_zero_short_or_long():
    x, y = np.random.default_rng(0).integers(-9, 9, (2, 150)).astype(float)
    step = rolled(of_each_length)
    assert_trees_close(*both_ways(of_each_length, step, [x, y]))
    assert is_one_program(step, x, y)


def with_what_the_last_iteration_stored(a, b, c):
    for i in range(1, len(a)):
        for j in range(2, len(a)):
            b[i] += a[i, j]
            a[i, j] = a[i, j - 1] - a[i, j - 2] + a[i - 1, j]
        for j in range(len(a) - 2, -1, -1):
            c[j] = c[j + 1] * 0.5 + b[j]
            b[j] = b[j + 1] - 1
            b[0] += 1
        for j in range(1, len(a)):
            if a[i, j] > 0:
                c[j] = c[j - 1] + 1
            b[j] = b[j - 1]
            b[j] = b[j] * 0.5 + b[j - 1]


def test_an_iteration_reads_what_the_last_one_stored():
    rng = np.random.default_rng(0)
    ours = [rng.normal(size=(40, 40)), rng.normal(size=40), rng.normal(size=40)]
    theirs, step = [x.copy() for x in ours], rt.jit(with_what_the_last_iteration_stored, strict=True)
    step(*ours)
    with_what_the_last_iteration_stored(*theirs)
    for got, want in zip(ours, theirs, strict=True):
        assert_same_bits(got, want)
    assert any(node.parts for node in step.graph(*ours).execution_order)


def by_neighbouring_elements(a, b, c, shift):
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] = np.sqrt(abs(a[i - 1, j] * b[j] - a[i, j])) / c[0] - np.maximum(b[j - 1], -b[i])
    for j in range(len(b)):
        last = b[j] = np.where(b[j] < c[j], b[j] * 2, c[j])
        c[j] += b[j]
    for j in range(len(b) - 9):
        c[j + shift] = c[j] + 1
    for j in range(len(b) - 9):
        b[j + 8] = b[j] * 0.5
    for j in range(len(b) - 9):
        b[j + 3] = b[j] + c[j]
    for j in range(len(b)):
        terms = [b[j] * k for k in range(15)]  # more than there are registers
        c[j] = sum(terms) * sum(terms[::-1])
    return last


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_independent_iterations_give_the_same_bits_in_vectors(dtype):
    rng, step = np.random.default_rng(0), rt.jit(by_neighbouring_elements, strict=True)
    for length, shift in [(130, 0), (131, 1), (132, 3), (133, 4), (135, 7), (136, 8), (137, 9)]:
        ours = [rng.normal(size=shape).astype(dtype) for shape in ((17, length), length, length)]
        theirs = [x.copy() for x in ours]
        assert_same_bits(step(*ours, shift), by_neighbouring_elements(*theirs, shift))
        for got, want in zip(ours, theirs, strict=True):
            assert_same_bits(got, want)


def test_it_runs_where_executable_memory_is_refused(monkeypatch):
    def refuse(code):
        raise OSError(errno.EACCES, "executable memory was refused")

    monkeypatch.setattr(machine_code, "load", refuse)
    (_, (got,)), (_, (want,)) = both_ways(smoothing, rolled(smoothing), [np.arange(49, dtype="f").reshape(7, 7) / 3])
    assert_same_bits(got, want)


def test_a_bad_index_is_reported_with_its_size():
    step = rolled(lambda run, x, n: run.repeat(0, n, lambda i, total: (total + x[-i],), x[0]))
    assert step(np.ones(4), np.array(5)) == (6,)
    with pytest.raises(IndexError, match="index -5 is out of bounds for axis 0 with size 4"):
        step(np.ones(4), np.array(6))


def test_other_threads_run_during_a_loop_that_used_to_be_brief():
    step = rt.jit(lambda n: Rolled.repeat(0, n, lambda i, x: (np.sqrt(x + 1),), np.float64(0)))
    for _ in range(10):
        step(np.array(1))
    ticks, done = [], threading.Event()
    thread = threading.Thread(
        target=lambda: [ticks.append(time.monotonic()) for _ in iter(lambda: done.wait(0.001), True)]
    )
    thread.start()
    count = 10**6
    try:
        while True:
            start = time.monotonic()
            step(np.array(count := 2 * count))
            if (end := time.monotonic()) - start > 0.15:
                break
    finally:
        done.set()
        thread.join()
    assert any(start + 0.03 < tick < end - 0.03 for tick in ticks)
