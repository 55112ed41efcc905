"""Results that must be NumPy's to the bit, or that a shortcut would turn into NaN or infinity."""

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


def test_the_gradient_of_a_product_on_each_device(xp):
    x = xp.asarray(np.float32([[1e14, 0, 1e14, 1e14, 0], [1, 2, 0, 4, 8]]))
    assert rt.jit(rt.grad(lambda x: x.prod(1).sum()))(x).tolist() == [[0] * 5, [0, 0, 64, 0, 0]]


def test_add_at_keeps_subnormals(xp):
    x, tiny = xp.zeros(2, np.float32), np.float32(2**-140)
    rt.jit(lambda x, values: np.add.at(x, [0, 0, 1], values))(x, xp.asarray([tiny, tiny, 1], np.float32))
    assert x.tolist() == [2 * tiny, 1]
