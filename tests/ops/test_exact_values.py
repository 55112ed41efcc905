"""Results that must be NumPy's to the bit, or that a shortcut would turn into NaN or infinity."""

import math
from fractions import Fraction

import numpy as np
import pytest

import opruntime as rt
from support.arrays import assert_same_bits, to_device, to_host

FLOATS = [np.float16, np.float32, np.float64]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def eagerly(function):
    return lambda *arrays: [np.asarray(result) for result in function(*map(rt.asarray, arrays))]


def check(function, *arrays, device="cpu"):
    ways = [rt.jit, lambda f: rt.jit(f, dynamic=True), eagerly] if device == "cpu" else [rt.jit]
    for way in ways:
        results = to_host(way(function)(*to_device(arrays, device)))
        for place, (got, want) in enumerate(zip(results, function(*arrays), strict=True)):
            assert_same_bits(got, want, f"result {place}")


def test_the_variance_of_one_row_is_zero(xp):
    x = xp.asarray(np.random.default_rng(0).standard_normal((1, 1000)))
    assert rt.jit(lambda x: np.sqrt((x * x).mean(0) - x.mean(0) * x.mean(0)))(x).tolist() == [0] * 1000


@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_that_invites_a_rewrite(dtype, device):
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, 3000)).astype(dtype)
    anywhere = np.frombuffer(rng.bytes(a.nbytes), dtype)

    def rewritten(a, b, c, x):
        contracted = [a * b + c, c - a * b, a * b - c, a**2 - b * b, -(a * c) + b * -0.3, (a + 0.1) + 0.2]
        return [*contracted, x / 3, x / c[0], x / 0.25, x * 0, 0 - x, x + 0, x**-1, 1 / np.sqrt(x), -x / -b]

    check(rewritten, a, b, c, anywhere, device=device)


@pytest.mark.parametrize("divisor", [3, 0.1, 1 - 2**-24, 16777213])
def test_every_float32_fraction_is_divided_exactly(divisor):
    x = np.arange(2**23, 2**24, dtype=np.float32)
    assert_same_bits(rt.jit(lambda x: x / divisor)(x), x / divisor)


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64])
def test_a_sum_starts_from_plus_zero(dtype):
    def sums(x):
        kept = [x.cumsum(), np.add.reduceat(x, [0, 0])]
        return [x.sum(), x.sum(0), x.sum(axis=()), x.mean(), np.nansum(x), np.trace(x), np.tile(x, 50).sum(), *kept]

    check(sums, np.full((1, 1), -0.0, dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_is_taken_in_numpys_order(dtype, device):
    big = np.sqrt(np.finfo(dtype).max) * 4
    seesaw = np.tile(np.array([1 / big, big, big, 1 / big], dtype), (37, 300))
    near_one = np.random.default_rng(0).uniform(0.9, 1.1, (5, 37, 19)).astype(dtype)

    def products(x, y):
        ranges = [x.prod(), x.prod(1), x.T.prod(), x.T.copy().prod(0), x.cumprod(1), np.nanprod(x, 1)]
        orders = [y.prod(axes) for axes in (None, 0, 1, 2, (0, 2), (2, 1))]
        return [*ranges, *orders, x[:, 1:3].prod(1, initial=1 / big), y[:, :0].prod(1), y[:0].prod(1)]

    check(products, seesaw, near_one, device=device)


def test_a_long_product_does_not_overflow_in_its_lanes(xp):
    assert rt.jit(np.prod)(xp.asarray(np.tile(np.float32([4, 0.25]), 5000))) == 1


@pytest.mark.parametrize("wrapped", [lambda f: f, rt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("last", [np.prod, lambda x: np.cumprod(x)[-1]], ids=["prod", "cumprod"])
@pytest.mark.parametrize(
    ("x", "want"),
    [
        ([1e14, 0, 1e14, 1e14, 0, 1e14], [0] * 6),
        ([0, 1e30, 1e30, 1e-30], [1e30, 0, 0, 0]),
        ([1e-30, 1, 1e30, 1e30], [np.inf, 1e30, 1, 1]),
        ([1e-30, 1e-30], [1e-30, 1e-30]),
        ([1e30, 1e30, -1e-35], [-1e-5, -1e-5, np.inf]),
        ([4, 0.25] * 500, [0.25, 4] * 500),
        ([1.4] * 600 + [1 / 1.4] * 600, [1 / 1.4] * 600 + [1.4] * 600),
    ],
)
def test_the_gradient_of_a_product_overflows_only_where_it_must(wrapped, last, x, want):
    np.testing.assert_allclose(wrapped(rt.grad(last))(np.float32(x)), want, rtol=1e-4)


@pytest.mark.parametrize(
    "x",
    [
        [1e-200, 1e-200, 1e-200, 1e300],
        [1e300, 1e300, 1e-300, 1e-300, 1e-305],
        [5e-324, 5e-324, 3.0],
        [1e-200, 1e-200, 0, 1e200, 1e150],
    ],
)
def test_the_gradient_of_a_running_product_that_leaves_the_range_of_float64(x, xp):
    gradient = rt.jit(lambda x, weights: rt.grad(lambda x: (np.cumprod(x) * weights).sum())(x))
    for last, weights in enumerate(np.eye(len(x))):
        others = [math.prod(map(Fraction, x[:at] + x[at + 1 : last + 1])) * (at <= last) for at in range(len(x))]
        want = [float(product) if product < 2**1024 else np.inf for product in others]
        np.testing.assert_allclose(to_host(gradient(xp.asarray(x), xp.asarray(weights))), want, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_sum_of_one_sign_overflows_only_where_numpys_does(dtype, xp):
    """With both signs, whether a partial sum overflows is a matter of order, in NumPy too."""
    sums = rt.jit(lambda x: [x.sum(), x.sum(0).sum(), x.mean() * x.size])
    for share in (0.99, 1.01):
        x = np.full((300, 70), np.finfo(dtype).max / 21000 * share, dtype)
        np.testing.assert_allclose(to_host(sums(xp.asarray(x))), [x.sum()] * 3, rtol=1e-4)


@pytest.mark.parametrize("wrapped", [rt.grad, lambda f: rt.jit(rt.grad(f)), lambda f: rt.grad(rt.jit(f))])
@pytest.mark.parametrize(
    "through_bits",
    [
        lambda x: np.frombuffer(x.tobytes()),
        lambda x: x.view(np.int64).view(np.float64),
        lambda x: x.view(np.uint8).view(np.float64),
        lambda x: x[0].view(np.int64).view(np.float64),
    ],
)
@pytest.mark.filterwarnings("ignore:.*plain Python")
def test_a_gradient_through_bits_is_refused(wrapped, through_bits):
    with pytest.raises(rt.TraceError, match="would lose the gradient"):
        wrapped(lambda x: (x * through_bits(x)).sum())(np.ones(2))
    assert wrapped(lambda x: (x * through_bits(rt.stop_gradient(x))).sum())(np.full(2, 3.0)).tolist() == [3, 3]


def test_the_gradient_of_a_product_on_each_device(xp):
    x = xp.asarray(np.float32([[1e14, 0, 1e14, 1e14, 0], [1, 2, 0, 4, 8]]))
    assert rt.jit(rt.grad(lambda x: x.prod(1).sum()))(x).tolist() == [[0] * 5, [0, 0, 64, 0, 0]]


def test_add_at_keeps_subnormals(xp):
    x, tiny = xp.zeros(2, np.float32), np.float32(2**-140)
    rt.jit(lambda x, values: np.add.at(x, [0, 0, 1], values))(x, xp.asarray([tiny, tiny, 1], np.float32))
    assert x.tolist() == [2 * tiny, 1]
