"""The passes that save launches: small products as loops, and independent chains side by side."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends.cuda.kernel import BLOCK
from support.arrays import to_device, to_host

pytestmark = pytest.mark.usefixtures("cuda")


def whole_numbers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


def check(function, *arrays):
    """That it gives NumPy's results and writes. Returns the ops that its nodes are."""
    jitted, given = rt.jit(function), to_device(arrays, "cuda")
    np.testing.assert_equal(to_host((jitted(*given), given)), (function(*arrays), arrays))
    return [node.spec.op for node in jitted.graph(*given).execution_order]


def test_small_products_of_any_layout_share_a_launch_with_what_follows():
    def products(a, b, q, k, v):
        heads = q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1)
        return np.maximum(a @ b + v[:7], 0), b.T @ a.T, a[::-1, ::2] @ b[::2], heads, v @ v, a @ v[:37]

    assert check(products, *whole_numbers((5, 37), (37, 7), (2, 5, 3, 6), (2, 4, 3, 6), (9001,))) == ["fused"]


def test_a_product_is_finished_before_its_operand_is_overwritten():
    def update(w, x):
        w -= x.T @ (x @ w)
        x[...] = x @ w

    check(update, *whole_numbers((20, 20), (30, 20)))


def test_a_large_product_goes_to_cublas_and_its_bias_to_the_next_loop():
    ops = check(lambda x, w, b: abs(x @ w + b), *whole_numbers((40, 2000), (2000, 40), (40,)))
    assert ops == ["matmul", "fused"]


def test_independent_chains_advance_side_by_side():
    def centre(*arrays):
        for x in arrays:
            x -= x.max(0)[::-1].copy()[::-1] * x.min(1).sum()

    shapes = [(3 + n, 9 - n) for n in range(4)]
    assert check(centre, *whole_numbers(*shapes)) == check(centre, *whole_numbers(shapes[0]))


def test_a_write_after_a_failed_check_stays_after_it(cuda):
    @rt.jit
    def step(count, total, table, at):
        count += 1
        total += table.take(at + count.astype(int).sum(), mode="raise")

    count, total = cuda.zeros(2), cuda.zeros(3)
    step(count, total, cuda.ones(4), cuda.arange(3))
    assert total.tolist() == [0, 0, 0]
    with pytest.raises(IndexError):
        step(count, total, cuda.ones(4), cuda.arange(3))


@pytest.mark.parametrize("across_rows", [False, True])
def test_every_geometry_is_one_that_a_team_can_have(across_rows):
    from opruntime.backends.cuda.loops import choose_geometry

    sizes = [1, 2, 3, 31, 33, 500, 4097, 2**20 + 1, 2**33]
    for rows, units, passes in [(rows, units, passes) for rows in sizes for units in [0, *sizes] for passes in (1, 3)]:
        lanes, pitch, splits, row_blocks = choose_geometry(rows, units, across_rows, passes)
        assert BLOCK % lanes == 0 and pitch in (1, BLOCK // lanes)
        assert row_blocks * (BLOCK // lanes) >= rows
        assert rows * units > 2**37 or rows > 2**31 or row_blocks * splits < 2**31
