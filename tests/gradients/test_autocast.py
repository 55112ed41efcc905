"""Matrix products in half precision, and all else as it was."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opruntime as rt
from support.arrays import to_host

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(8, 16)).astype(np.float32), RNG.normal(size=(16, 8)).astype(np.float32)


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return np.float16 if request.param == "float16" else pytest.importorskip("ml_dtypes").bfloat16


def rounded(x, half):
    return x.astype(half).astype(np.float32)


def test_products_round_their_operands(mode, device, half):
    @mode
    def products(a, b):
        with rt.autocast(half):
            low = a @ b, np.dot(a, b), np.einsum("ij,jk", a, b), (a[None] @ b[None])[0]
            with rt.autocast(None):
                return low, a @ b

    low, exact = products(rt.asarray(A, device), rt.asarray(B, device))
    for result in low:
        assert result.dtype == np.float32
        assert_allclose(result.tolist(), rounded(A, half) @ rounded(B, half), atol=1e-5)
    assert_allclose(exact.tolist(), A @ B, atol=1e-5)


@pytest.mark.parametrize(("rows", "inner"), [(1, 1), (1, 8), (8, 1)])
def test_thin_products_round_as_the_others_do(mode, half, rows, inner):
    a, b = A[:rows, :inner], B[:inner, :rows]
    with rt.autocast(half):
        assert_allclose(mode(np.matmul)(rt.asarray(a), b), rounded(a, half) @ rounded(b, half), atol=1e-6)


def test_other_ops_and_dtypes_are_left_alone(mode, half):
    others = mode(lambda a, whole, wide: (a.sum(0), np.exp(a), whole @ whole.T, wide @ wide.T))
    arguments = [rt.asarray(x) for x in (A, (A * 1000).astype(int), A.astype(float))]
    with rt.autocast(half):
        results = others(*arguments)
    for got, want in zip(results, others(*arguments), strict=True):
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


def test_losses_and_gradients_stay_float32(mode, xp, half):
    def loss(w, x):
        return (np.tanh(x @ w / 4) ** 2).mean()

    w, x = xp.asarray(B), xp.asarray(A)
    value, gradient = to_host(mode(rt.value_and_grad(rt.autocast(half)(loss)))(w, x))
    exact = rt.grad(loss)(B, A)
    assert (value.dtype, gradient.dtype, w.tolist()) == (np.float32, np.float32, B.tolist())
    assert 1e-5 < np.linalg.norm(gradient - exact) / np.linalg.norm(exact) < 2e-2


def test_a_weight_may_be_used_many_times(mode, xp, half):
    @rt.autocast(half)
    def loss(w, x):
        return sum((x @ w).sum() for x in (x * 2048, x, x * 2, x * 5, x * 8))

    gradient = mode(rt.grad(loss))(xp.ones((2, 2), np.float32), xp.eye(2, dtype=np.float32))
    assert gradient.tolist() == [[2064] * 2] * 2  # in half precision, the small terms would be lost


def test_gradients_of_half_arrays_are_summed_in_float32(mode, xp, half):
    def loss(x, index):
        return (x * x).sum() + x[index].sum() + np.broadcast_to(x[1:], (4096, 1)).sum() + x.max()

    gradient = to_host(mode(rt.grad(loss))(xp.asarray(np.array([32, 16], half)), xp.zeros(4096, int)))
    assert (gradient.dtype, gradient.tolist()) == (half, [4160, 4128])


def test_a_jitted_function_follows_the_block_it_is_called_in(half):
    product = rt.jit(np.matmul)
    for _ in range(2):
        assert_allclose(product(A, B), A @ B, atol=1e-5)
        with rt.autocast(half):
            assert_allclose(product(A, B), rounded(A, half) @ rounded(B, half), atol=1e-5)
    assert product.cache_info().traces == 2


def test_one_block_serves_many_times(mode, half):
    block = rt.autocast(half)

    @mode
    def products(a):
        with block, block:
            first = a @ B
        return first, block(np.matmul)(a, B), a @ B

    for _ in range(2):
        low = rounded(A, half) @ rounded(B, half)
        assert_allclose(products(rt.asarray(A)), [low, low, A @ B], atol=1e-5)


def test_the_gpu_multiplies_halves(cuda, half):
    graph = rt.jit(rt.grad(rt.autocast(half)(lambda a, b: np.tanh(a @ b).sum()), (0, 1)), device="cuda").graph(A, B)
    products = [node.runtime_info for node in graph.execution_order if node.op == "matmul"]
    assert [[info.input_device_address(side).dtype for side in (0, 1)] for info in products] == [[half, half]] * 3


@pytest.mark.parametrize("dtype", [np.float32, int, "float8"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match="autocast: dtype must be float16, bfloat16 or"):
        rt.autocast(dtype)


def test_ctrl_c_at_the_end_of_a_block_leaves_it_off():
    """Python delivers a pending Ctrl-C on entering a function, so `__exit__` may never start."""

    def interrupt(frame, event, argument):
        if event == "call":
            raise KeyboardInterrupt

    a = rt.asarray(np.full((2, 2), 1.0001, np.float32))
    with pytest.raises(KeyboardInterrupt):
        with rt.autocast(np.float16):
            sys.setprofile(interrupt)
        (lambda: None)()
    assert (a @ a)[0, 0] > 2


@pytest.mark.parametrize("wrap", [lambda function: function, rt.jit], ids=["eager", "jit"])
def test_tf32_rounds_the_products_in_its_block_on_a_gpu_and_no_others(device, xp, wrap):
    fine = np.float32(1 + 2**-15)  # which TF32 rounds to 1

    def loss(w, x, turned_on):
        with rt.autocast("tf32" if turned_on else None):
            inside = x @ w
        return inside[0, 0] + (x @ w.T)[1, 1]

    w, x = xp.asarray(np.eye(160, dtype=np.float32)), xp.asarray(np.full((160, 160), fine))
    step = wrap(rt.value_and_grad(loss))
    for turned_on in (True, False):
        total, gradient = step(w, x, turned_on)
        inside = np.float32(1) if turned_on and device == "cuda" else fine
        assert (float(total), float(gradient[2, 0]), float(gradient[1, 2])) == (inside + fine, inside, fine)
