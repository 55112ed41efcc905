"""What the op table cannot say: gradients at ties and kinks, other libraries' ufuncs and dtypes, and graph sizes."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.ops.elementwise.special import SCIPY_SPECIAL
from support.arrays import to_device, to_host


def run(device, function, *arguments):
    return to_host(rt.jit(function)(*to_device(arguments, device)))


def launched(function, *arguments):
    return [node.op.partition("(")[0] for node in rt.jit(function).graph(*arguments).execution_order]


KINKS = {
    "maximum": (lambda x: np.maximum(x, 0), [-1, 0, 1], [0, 0.5, 1]),
    "clip": (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "abs": (abs, [-1, 0, 1], [-1, 0, 1]),
    "max": (np.max, [3, 1, 3], [0.5, 0, 0.5]),
    "norm": (np.linalg.norm, [0, 0], [0, 0]),
    "3-norm": (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
    "max norm": (lambda x: np.linalg.norm(x, np.inf), [-2, 2, 1], [-0.5, 0.5, 0]),
    "std": (np.std, [2, 2], [0, 0]),
    "power": (lambda x: x**0 + x**2 + x**1, [0], [1]),
    "exponent": (lambda x: 0.0**x, [0, 2], [0, 0]),
    "prod with a zero": (np.prod, [2, 0, 3], [0, 6, 0]),
    "prod with zeros": (np.prod, [0, 0, 3], [0, 0, 0]),
    "cumprod": (np.cumprod, [2, 0, 3], [1, 8, 0]),
    "running maximum": (np.maximum.accumulate, [1, 3, 3, 2], [1, 1, 2, 0]),
    "masked ufunc": (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), [0, 2], [0, -0.25]),
    "nanmean": (np.nanmean, [1, np.nan, 3], [0.5, 0, 0.5]),
    "nanvar": (np.nanvar, [1, np.nan, 3], [-1, 0, 1]),
    "logaddexp": (lambda x: np.logaddexp(0, x), [-1000, 0, 1000], [0, 0.5, 1]),
    "sinc": (np.sinc, [0], [0]),
}


def test_gradients_at_ties_and_kinks(device):
    def gradients(points):
        return {name: rt.grad(lambda x, f=f: f(x).sum())(points[name]) for name, (f, _, _) in KINKS.items()}

    found = run(device, gradients, {name: np.array(point, float) for name, (_, point, _) in KINKS.items()})
    for name, (_, _, expected) in KINKS.items():
        np.testing.assert_allclose(found[name], expected, atol=1e-15, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float64", 1e-12)])
def test_scipy_ufuncs_keep_their_relative_precision(device, dtype, tolerance):
    special = pytest.importorskip("scipy.special")
    x = np.array([-np.inf, -800, -11, -3, -1, -1e-5, 0, 1e-9, 0.3, 0.9, 1, 2.5, 8, 800, np.inf, np.nan], dtype)

    def every(x):
        ufuncs = {name: getattr(special, name) for name in SCIPY_SPECIAL}
        return {name: ufunc(*[x[:, None], x][-ufunc.nin :]) for name, ufunc in ufuncs.items()}

    found = run(device, every, x)
    for name, expected in every(x).items():
        np.testing.assert_allclose(found[name], expected, tolerance, err_msg=name, strict=True)
    assert set(launched(every, x)) == {"fused"}


@pytest.mark.parametrize("name", SCIPY_SPECIAL)
def test_scipy_ufuncs_have_gradients(name):
    ufunc = getattr(pytest.importorskip("scipy.special"), name)
    x, step = np.array([0.1, 0.5, 0.8]) if name in ("logit", "xlogy", "xlog1py") else np.array([-3.0, 0, 0.7]), 1e-6

    def function(x):
        return ufunc(*[x] * ufunc.nin)

    expected = (function(x + step) - function(x - step)) / (2 * step)
    np.testing.assert_allclose(rt.jit(rt.grad(lambda x: function(x).sum()))(x), expected, 1e-5, 1e-9)


def test_bfloat16_computes_in_float32_and_rounds_once():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = np.linspace(-2, 2, 12).reshape(3, 4).astype(bfloat16)

    def step(x):
        return (
            x * x,
            np.exp(x),
            x**2,
            x > 0,
            x * 0.5,
            np.where(x > 0, x, -x),
            x.max(0),
            x.argmax(1),
            x.astype(np.float16),
        )

    for got, want in zip(rt.jit(step)(x), step(x), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
    ones = np.ones((2, 512), bfloat16)  # a running sum in bfloat16 would stop at 256
    totals = rt.jit(lambda x: (x.sum(1)[0], x.mean() * x.shape[1], (x @ x.T)[0, 0], x.cumsum(1)[0, -1]))(ones)
    assert [float(total) for total in totals] == [512] * 4


def test_a_real_array_takes_traced_updates():
    total, largest = np.ones(3), np.zeros(3)

    @rt.jit
    def step(x):
        running = total
        running += x
        np.maximum(largest, x, out=largest)

    step(np.array([1.0, 5, 2]))
    step(np.array([3.0, 1, 2]))
    assert (total.tolist(), largest.tolist()) == ([5, 7, 5], [3, 5, 2])


def test_a_negative_integer_exponent_leaves_what_numpy_leaves():
    @rt.jit
    def step(x, exponents):
        x **= exponents

    x = np.array([2, 3])
    step(x, np.array([1, 2]))
    with pytest.raises(ValueError, match="negative integer powers"):
        step(x, np.array([2, -1]))
    assert x.tolist() == [4, 9]


def test_an_operand_that_opts_out_of_ufuncs_gets_the_operator():
    class Scale:
        __array_ufunc__ = None

        def __rmul__(self, other):
            return other + other

    assert rt.jit(lambda x: x * Scale())(np.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: a + b, r"add: .*\(8, 3\) and \(4, 5\)"),
        (lambda a, b: a @ b, r"matmul: .*\(8, 3\) and \(4, 5\)"),
        (lambda a, b: a.dot(b), r"dot: .*\(8, 3\) and \(4, 5\)"),
        (lambda a, b: np.einsum("ij,jk", a, b), r"einsum: .*\(8, 3\) and \(4, 5\)"),
    ],
)
def test_a_tensors_shape_error_names_the_op_both_shapes_and_the_line(function, message):
    with pytest.raises(ValueError, match=f"{message}.*test_arithmetic.py"):
        function(rt.asarray(np.ones((8, 3))), rt.asarray(np.ones((4, 5))))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: x @ w, ["matmul"]),
        (lambda x, w: np.einsum("bij,jk->bik", x, w), ["matmul"]),
        (lambda x, w: np.einsum("bij,bkj->bik", x, x), ["matmul"]),
        (lambda x, w: x.argmax(-1), ["fused"]),
        (lambda x, w: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True), ["fused"]),
    ],
)
def test_composite_functions_launch_few_kernels(function, expected):
    assert launched(function, np.ones((4, 8, 16)), np.ones((16, 16))) == expected
