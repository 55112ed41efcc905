"""Each instruction of a fused loop, for each dtype, against NumPy."""

import itertools
import math
import warnings

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends.base import Fault
from opruntime.ir.kernel import Level
from support.loops import LoopBuilder

DTYPES = [np.dtype(code) for code in "?bhilBHILefdFD"]
FLOATS = [np.float32, np.float64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 7.25, 1e-40, 1e-310, 1e30, -1e30, np.inf, -np.inf, np.nan]
UFUNCS = sorted(
    {
        ufunc.__name__
        for ufunc in vars(np).values()
        if isinstance(ufunc, np.ufunc) and ufunc.nout == 1 and not ufunc.signature
    }
    - {"isnat"}
)


def samples(dtype):
    with np.errstate(all="ignore"):
        if dtype.kind == "f":
            return np.array(SPECIAL).astype(dtype)
    if dtype.kind == "c":
        return np.array([0, 1, -1j, 0.5 + 2j, -3 + 0.25j], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    return np.append(np.array([0, 1, 2, 3, -1, -5, 7]).astype(dtype), np.array([np.iinfo(dtype).max], dtype))


def assert_same_zeros(builder):
    for actual, expected in builder.outputs:
        if actual.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", UFUNCS)
def test_every_loop_of_every_ufunc(name):
    signatures = [types.split("->")[0] for types in getattr(np, name).types]
    tried = [codes for codes in dict.fromkeys(signatures) if all(np.dtype(code) in DTYPES for code in codes)]
    assert tried
    for codes in tried:
        columns = [grid.ravel() for grid in np.meshgrid(*[samples(np.dtype(code)) for code in codes])]
        if name == "power" and columns[1].dtype.kind == "i":
            columns[1] = np.maximum(columns[1], 0)
        builder = LoopBuilder(columns[0].shape)
        result = builder.store(builder.apply(name, *map(builder.input, columns)))
        builder.check(rtol=4 * np.finfo(result.dtype).eps if result.dtype.kind in "fc" else 0)
        if name not in ("maximum", "minimum", "fmax", "fmin"):  # between 0.0 and -0.0, NumPy's choice varies
            assert_same_zeros(builder)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(source):
    values = np.resize(samples(source), 37)
    whole = np.resize(np.array([0, 1, 2.75, 100.5]), 37).astype(source)  # NumPy leaves the rest undefined
    builder = LoopBuilder(values.shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        for target in DTYPES:
            builder.store(
                builder.cast(builder.input(whole if source.kind in "fc" and target.kind in "iu" else values), target)
            )
    builder.check()
    assert_same_zeros(builder)


def test_casts_round_once():
    bits = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    bits[:3] = [2**63 + 2**39 + 1, 2**63 + 2**39, 2**53 + 2**29 + 1]
    bits[1000:] >>= np.arange(2000, dtype=np.uint64) % 64
    builder = LoopBuilder(bits.shape)
    for target in FLOATS:
        builder.store(builder.cast(builder.input(bits), target))
    builder.store(builder.cast(builder.input(bits.astype(np.uint32).view(np.float32)), np.float16))
    builder.store(builder.cast(builder.input(bits.astype(np.uint16).view(np.float16)), np.float32))
    builder.check()


def test_bfloat16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    values = np.random.default_rng(0).integers(2**32, size=1003, dtype=np.uint32).view(np.float32)
    values[:4] = [np.nan, np.inf, 1 + 2**-8, 1 + 3 * 2**-8]
    builder = LoopBuilder(values.shape)
    rounded = builder.cast(builder.input(values), bfloat16)
    counts = builder.cast(builder.iota([1]), bfloat16)
    chosen = builder.apply("where", builder.input(np.arange(1003) % 3 == 0), counts, builder.literal(bfloat16(-2.5)))
    for term in (rounded, chosen):
        builder.store(builder.cast(term, np.float64))
    builder.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_where_and_reductions(dtype):
    rng = np.random.default_rng(0)
    for shape, order in itertools.product([(5, 7), (70, 3)], [(0, 1), (1, 0)]):
        builder = LoopBuilder(shape, 1)
        x, y = (builder.input(rng.integers(3, size=shape).astype(dtype), order) for _ in range(2))
        builder.store(builder.apply("where", builder.input(rng.random(shape) < 0.5), x, y))
        for ufunc in ("add", "multiply", "maximum", "minimum"):
            builder.store(builder.reduce(ufunc, x), Level.ROW)
        builder.column_sum(y)
        builder.check()


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
@pytest.mark.parametrize("exponent", [-5, -4, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4])
def test_powers_with_a_literal_exponent(dtype, exponent):
    values = samples(np.dtype(dtype))
    if exponent == 0.5:  # NumPy's own answers for these depend on its version
        values = values[~(np.signbit(values) & ((values == 0) | np.isinf(values)))]
    builder = LoopBuilder(values.shape)
    builder.store(builder.apply("power", builder.input(values), exponent))
    builder.check(rtol=4 * np.finfo(dtype).eps)
    assert_same_zeros(builder)


@pytest.mark.parametrize("dtype", FLOATS)
def test_division_by_a_scalar_or_a_row_is_exact(dtype):
    rng = np.random.default_rng(0)
    divisors = np.concatenate([samples(np.dtype(dtype)), rng.normal(size=100).astype(dtype)])[:, None]
    for special in (False, True):
        values = rng.normal(size=(len(divisors), 200)).astype(dtype)
        with np.errstate(over="ignore"):
            values[:, :2] = divisors * np.array([1, 6], dtype)
        if special:
            values[:, 100 : 100 + len(SPECIAL)] = samples(np.dtype(dtype))
        builder = LoopBuilder(values.shape, 1)
        x = builder.input(values)
        for divisor in (builder.input(divisors), 3, 0.25, 0, -np.inf):
            builder.store(builder.apply("divide", x, divisor))
        builder.check()
        assert_same_zeros(builder)


@pytest.mark.parametrize("dtype", [np.float16, *FLOATS])
def test_a_product_is_rounded_before_it_is_added(dtype):
    values = np.random.default_rng(0).normal(size=(3, 1001)).astype(dtype)
    builder = LoopBuilder([1001])
    a, b, c = map(builder.input, values)
    builder.store(builder.apply("add", builder.apply("multiply", a, b), c))
    builder.store(builder.apply("subtract", c, builder.apply("multiply", a, a)))
    builder.store(builder.apply("add", builder.apply("multiply", a, c), builder.apply("sqrt", b)))
    builder.check()


def exact_erf(values):
    return np.array([math.erf(value) for value in values.tolist()], np.longdouble)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "most_ulp"), [("exp", 2), ("expm1", 2.5), ("log", 1.5), ("log1p", 2), ("tanh", 3), ("erf", 2.5)]
)
def test_elementary_functions_are_accurate_everywhere(dtype, name, most_ulp):
    rng = np.random.default_rng(0)
    limits = np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(20000 * limits.bits // 8), dtype)
    edges = np.log([limits.max, limits.tiny, limits.smallest_subnormal]) + rng.uniform(-1, 1, (1000, 3))
    usual = [rng.uniform(-scale, scale, 10000) for scale in (0.5, 2, 10, 100)]
    values = np.concatenate([anywhere[~np.isnan(anywhere)], samples(limits.dtype), edges.ravel(), *usual], dtype=dtype)
    with np.errstate(all="ignore"):
        exact = exact_erf(values) if name == "erf" else getattr(np, name)(values.astype(np.longdouble))
        builder = LoopBuilder(values.shape)
        actual = builder.store(builder.add(name, [builder.input(values)], rounded := exact.astype(dtype)))
    builder.run()
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    with np.errstate(over="ignore"):
        assert (abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= most_ulp
    assert_same_zeros(builder)


def philox(key, counter):
    key, low, high = (key ^ key >> 32) % 2**32, counter % 2**32, counter >> 32
    for _ in range(10):
        product = 0xD256D193 * low
        low, high, key = product >> 32 ^ key ^ high, product % 2**32, (key + 0x9E3779B9) % 2**32
    return high << 32 | low


@pytest.mark.parametrize("key_count", [1, 77])
def test_random_bits(key_count):
    assert philox(0, 0) == 0x6CD10DF2_FF1DAE59  # from Random123's known answers
    keys, counters = (
        np.random.default_rng(size).integers(2**64, size=size, dtype=np.uint64) for size in (key_count, 77)
    )
    expected = np.array([philox(int(key), int(counter)) for key, counter in np.broadcast(keys, counters)], np.uint64)
    builder = LoopBuilder([77])
    builder.store(builder.add("random_bits", [builder.input(keys), builder.input(counters)], expected))
    builder.check()


@pytest.mark.parametrize("count", [20, 200000])
def test_check_index_wraps_and_reports_the_first_fault(count):
    indices = np.arange(count) % 10 - 5
    builder = LoopBuilder([count])
    array = builder.guards.copy(indices)
    checked = builder.store(builder.add("check_index", [builder.load(array), builder.size(5)], indices % 5, detail=3))
    builder.check()
    array[[7, -1]] = [-6, 5]
    with pytest.raises(Fault) as caught:
        builder.run()
    assert caught.value.args == (3, -6, 5)
    assert checked[7] == 0


def test_no_floating_point_flag_reaches_numpy():
    builder = LoopBuilder([40])
    builder.store(builder.apply("divide", builder.input(np.arange(40.0)), 0))
    builder.store(builder.apply("floor_divide", builder.input(np.arange(40)), 0))
    with np.errstate(all="raise"):
        for operation in (lambda: np.ones(3) + 1, lambda: np.float64(1) * 2, lambda: np.ones(3).astype(np.float32)):
            builder.run()
            assert np.all(operation() >= 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_scalar_power_has_numpys_bits_as_it_underflows(dtype):
    step = rt.jit(lambda x, y: x**y)
    for base in (1e-30, 0.5, 0.9, 0.999, 1, 1.1, -0.5, 0, np.nan):
        for exponent in (*np.geomspace(1, 2e6, 150).round(), np.inf, -5000, np.nan):
            x, y = np.array(base, dtype), np.array(exponent, dtype)
            with np.errstate(all="ignore"):
                np.testing.assert_equal(step(x, y), np.power(x[None], y[None])[0])
