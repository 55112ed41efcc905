"""Rare options and awkward values, on the CPU. Each call must return, write or raise what NumPy's does."""

import operator

import numpy as np
import pytest

import opruntime as rt
from opruntime.tracing.tensor import as_tensor
from ops.comparing import assert_same_outcome, outcome_of
from ops.rows import Array, Row

X, BYTES = Array(3, 4), Array(4, dtype="uint8")
LARGE = np.array([2**53 + 1, -(2**62) - 1, 2**63 - 1])
PAST_THE_DTYPE = OverflowError if np.lib.NumpyVersion(np.__version__) >= "2.6.0" else None  # in `at` and `outer`

ROWS = [
    Row(lambda x: (np.quantile(x, 1), np.quantile(x, [0, 1])), LARGE),
    Row(lambda x, y: (np.isin(x, y), np.setdiff1d(x, y)), np.uint64([2**63 + 5, 2**53 + 1, 2**53]), LARGE),
    Row(lambda x: np.var(x, dtype=int), Array(5, low=0, high=9)),
    Row(lambda x: np.var(x, dtype=float), Array(5, dtype="complex128")),
    Row(lambda x: (np.add.at(x, [0, 0], -1), np.multiply.at(x, [1], 300)), BYTES, raises=PAST_THE_DTYPE),
    Row(lambda x: np.tile(np.broadcast_to(x, (0, 4)), 2).fill(1), BYTES, raises=ValueError),
    Row(lambda x: np.add.outer(300, x), BYTES, raises=PAST_THE_DTYPE),
    Row(lambda x, y: np.linspace(x, y, 3), np.array([np.inf, 1, 2]), np.array([np.inf, 1, 4])),
    Row(lambda x: (np.add.at(x, [0, 0], 1), np.subtract.at(x, [1], 2**62)), np.uint64([2**63 + 5, 2**63 + 5])),
    Row(lambda x: (np.add.at(x, [0], np.uint64(1)), np.maximum.at(x, [1], 1)), np.uint64([2**63 + 5, 2**53 + 1])),
    Row(lambda x: (np.var(x, mean=0), np.std(x, mean=x[:1]), np.nanvar(x, mean=1)), np.int8([100, -100, 7])),
    Row(lambda x: (np.var(x, mean=0), np.var(x, mean=0.5), np.var(x, mean=x[0])), LARGE),
    Row(lambda x: (np.var(x, mean=np.zeros(1)), np.var(x, mean=2**40), np.nanvar(x, mean=np.zeros(1))), X),
    Row(
        lambda x, out: (np.mean(x, 1, out=out[0]), np.var(x, 1, out=out[1])),
        np.full((2, 3), 100.5),
        np.int8([[0] * 2] * 2),
    ),
    Row(lambda x, out: np.mean(x, 1, out=out), np.float32([[6e4, 6e4]]), np.float16([0])),
    Row(lambda x, out: np.mean(x, 1, out=out), np.array([[0.75, 0.75, 1.25]]), np.array([0])),
    Row(lambda x: np.pad(x, 1, constant_values=-1), BYTES),
    Row(lambda x: np.pad(x, 1, constant_values=np.nan), LARGE, raises=ValueError),
    Row(lambda x: np.pad(x, 1, constant_values=300), Array(4, dtype="int8"), raises=OverflowError),
    Row(lambda x: (x.flat == x[0, 0], x.flat != 0, x.flat < x.T.flat, x.flat >= 0, x == b"a"), X),
    Row(lambda x: (np.nanmax(x, where=x > 9, initial=np.nan), np.nanmin(x, 0, where=x > 0, initial=1)), X),
    Row(lambda x: np.asarray(x.view(type=np.matrix) * x.view(type=np.matrix)), Array(3, 3)),
    Row(lambda x: np.nan_to_num(x, copy=False), np.array(np.nan)),
    Row(lambda x: np.argmax(x, 1, np.zeros(3)), X, raises=TypeError),
    Row(lambda x: np.copyto(x, 1, where=[1, 0, 1, 0]), X),
    Row(lambda x: (np.full(4, x[:1]), np.full_like(x[0], x[:1])), X),
    Row(lambda x: np.correlate(x[0], x[1], 2), X),
    Row(lambda x: x[1 :: 2**70] + 1, X),
    Row(lambda x: np.nanmean(x, dtype=int), X, raises=TypeError),
    Row(lambda x: np.concatenate([x, x.astype(float)], casting="no"), X, raises=TypeError),
    Row(lambda x: np.clip(x, 0, 1, min=0), X, raises=ValueError),
    Row(lambda x: np.outer(x[0], x[0], np.zeros((4, 4), int)), X, raises=TypeError),
    Row(lambda x: np.round(x, 0, np.zeros((3, 4), int)), X, raises=TypeError),
    Row(lambda x, values: np.putmask(x, x > 0, values), BYTES, Array(2), raises=TypeError),
    Row(lambda x, values: np.place(x, x > 0, values), BYTES, Array(2), raises=TypeError),
    Row(lambda x: np.interp(x * 1j, [0, 1], [0, 1]), X, raises=TypeError),
    Row(lambda x: np.partition(x, 0, kind="stable"), X, raises=ValueError),
    Row(lambda x: np.interp(x, [1], [5], left=3, right=4), np.array([np.nan, 0, 1, 2])),
    Row(lambda x, weights: np.bincount(x, weights, 3), np.zeros(0, int), np.zeros(0)),
    Row(lambda x, y: np.intersect1d(x, y, assume_unique=True), np.array([3, 1, 1, 2, 2]), np.array([2.0, 5, 5, 3])),
    Row(lambda x: np.arange(200, 203, dtype="int8") + x[0], BYTES, raises=OverflowError),
    Row(lambda x: np.arange(x[0], x[1], dtype="int8"), np.array([127, 129]), raises=OverflowError),
    Row(lambda x: np.arange(-1, len(x), dtype="uint64"), BYTES, raises=OverflowError),
    Row(lambda x: [np.arange(x[i], x[i + 1], dtype="int8") for i in range(4)], np.array([0, 300, 127, 128, 0])),
    Row(lambda x: np.sum(x[:0], initial=None), X, raises=ValueError),
    Row(lambda x: np.nanprod(x, initial=None, where=x > 0), X, raises=ValueError),
    Row(lambda x: (x.sum(initial=None), np.add.reduce(x[:0], 1, initial=None), x.max(initial=None)), X),
    Row(lambda x: np.isposinf(x * 1j), X, raises=TypeError),
    Row(lambda x: np.isneginf(x * 1j), X, raises=TypeError),
    Row(lambda x: np.cov(x[:1], x[1:2, :3], rowvar=False), X, raises=ValueError),
    Row(lambda x: (np.cov(x[0], x[1:2], rowvar=False), np.corrcoef(x[:1], rowvar=False)), X),
]
if np.lib.NumpyVersion(np.__version__) >= "2.2.0":  # earlier ones take bins of no width
    ROWS.append(Row(lambda x: np.histogram(x, 4), np.array([1, 1 + 2e-16]), raises=ValueError))
if np.lib.NumpyVersion(np.__version__) >= "2.3.0":  # earlier ones only warn of a bad index if the result is empty
    ROWS.append(Row(lambda x, i: x[i, 4:] + 1, X, np.array([0, 3]), raises=IndexError))
if np.lib.NumpyVersion(np.__version__) < "2.5.0":  # later ones take no vectors of two components
    ROWS.append(Row(lambda x, y: (np.cross(x, y), np.cross(y, x)), np.array([np.inf, 2]), np.array([1.0, 2, 3])))


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_corner_matches_numpy(row):
    want = outcome_of(row.function, row.sample())
    assert isinstance(want.error, row.raises or type(None))
    assert_same_outcome(outcome_of(rt.jit(row.function), row.sample()), want, row)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_half_power_keeps_the_signs_that_numpy_keeps(dtype):
    def roots(x):
        return np.hstack([x**0.5, x[0] ** 0.5, x[1] ** 0.5, np.power(x, 0.5), operator.ipow(x.copy(), 0.5)])

    x = np.array([-np.inf, -0.0, 4], dtype)
    with np.errstate(invalid="ignore"):
        found, expected = rt.jit(roots, strict=True)(x), roots(x)
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.full_like(x, np.nan, int),
        lambda x: np.full_like(x, 300.0, "int8"),
        lambda x: np.repeat(x, 2.0),
        lambda x: np.repeat(x, [2.5, 1.0]),
        lambda x: x == object(),
        lambda x: object() != x,
    ],
)
def test_an_eager_tensor_takes_the_arguments_that_an_array_takes(function):
    x = np.arange(2.0)
    np.testing.assert_array_equal(np.asarray(function(as_tensor(x))), function(x), strict=True)


def test_put_along_no_axis_writes_to_an_array_that_is_not_contiguous():
    x = np.zeros((2, 3))
    rt.jit(lambda x: np.put_along_axis(x.T, np.array([1, 2]), 7, None))(x)
    assert x.tolist() == [[0, 7, 0], [7, 0, 0]]


def test_requiring_an_argument_to_own_its_data():
    f, x = rt.jit(lambda x: np.require(x, requirements="O")), np.ones(3)
    assert f(x) is x and f(np.ones(4)[1:]).flags.owndata and f(x) is x


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="ndmax is new in NumPy 2.4")
def test_ndmax_limits_the_axes():
    assert rt.jit(lambda x: np.array([x], ndmax=2))(np.ones(3)).shape == (1, 3)
    with pytest.raises(ValueError, match="maximum number of dimension"):
        rt.jit(lambda x: np.array([x], ndmax=1))(np.ones(3))


@pytest.mark.parametrize("length", [7, 40, 300])
def test_a_partition_has_numpys_order_and_ties(length):
    def nearest(x):
        return np.argpartition(x, 3)[:, :3], np.partition(x, 3), np.argpartition(x[0][x[0] < 9], 1)

    x = np.random.default_rng(0).integers(5, size=(4, length)).astype(float)
    for found, expected in zip(rt.jit(nearest, strict=True)(x), nearest(x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_large_histogram_takes_no_memory_for_each_sample():
    x, counts = np.random.default_rng(0).random(2_000_000), rt.jit(lambda x: np.histogram(x, 100)[0], strict=True)
    np.testing.assert_array_equal(counts(x), np.histogram(x, 100)[0])
    assert "host node" in counts.explain() and counts.cache_info().size == 0


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("way", ["jit", "eager"])
@pytest.mark.parametrize(
    "statement",
    [
        "x[0] = v",
        "x[1:] = v",
        "x[i] = v",
        "x[:2] = [v, 1]",
        "x.fill(v)",
        "x[:] = np.pad(x[2:], 1, constant_values=v)",
        "x[[0]] = v",
        "x[x == 0] = v",
        "x[:] = v[...]",
    ],  # these wrap around
)
@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        (np.float32([1, 127.9, -128.9, 128, -129]), np.int8),
        (np.int64([1, 2**31 - 1, -(2**31), 2**31, -(2**31) - 1]), np.int32),
        (np.uint64([1, 2**63 - 1, 2**63]), np.int64),
        (np.float64([1, -(2.0**63), 2.0**63, np.nan, np.inf]), np.int64),
    ],
    ids=["float32", "int64", "uint64", "float64"],
)
def test_a_scalar_has_to_fit_the_signed_integers_that_it_is_assigned_to(numbers, dtype, statement, way):
    scope = {"np": np}
    exec(f"def step(x, numbers, i):\n    v, i = numbers[0], i[0]\n    {statement}", scope)
    plain = scope["step"]
    ours = rt.jit(plain) if way == "jit" else lambda *arrays: plain(*map(rt.asarray, arrays))

    def outcome(step, at):
        try:
            step(x := np.zeros(3, dtype), numbers[at:][:1], np.array([1]))
        except (OverflowError, ValueError) as error:
            return type(error)
        return x.tolist() if abs(float(numbers[at])) < 2**40 else "any"

    assert [outcome(ours, at) for at in range(len(numbers))] == [outcome(plain, at) for at in range(len(numbers))]
