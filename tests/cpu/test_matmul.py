import itertools
import random
import weakref

import numpy as np
import pytest

from opruntime.backends import get_device
from opruntime.backends.cpu.memory import Slabs
from opruntime.ir.kernel import Home, KernelSpec
from support.cpu_kernels import Guards, record, refer, run_spec

DTYPES = [np.float32, np.float64]
ROWS, COLUMNS = (0, 1), (1, 0)
ORDERS = list(itertools.product([ROWS, COLUMNS], repeat=3))


def whole_numbers(rng, shape, dtype):
    """Their sums are exact in any order, so results can be compared exactly."""
    return rng.integers(-4, 5, shape, np.int8).astype(dtype)


def multiply(guards, a, b, c, addend=None, relu=False, home=Home.INPUT):
    expected = a @ b if addend is None else a @ b + addend
    inputs = [refer(a), refer(b, home)] + ([] if addend is None else [refer(np.broadcast_to(addend, c.shape))])
    run_spec(KernelSpec("matmul", inputs, [refer(c)], (relu,)), guards)
    return np.maximum(expected, 0) if relu else expected


def check(rows, depth, columns, dtype, orders=(ROWS,) * 3, addend=None, relu=False, steps=None, home=Home.INPUT):
    rng, guards = np.random.default_rng(0), Guards()
    a = guards.copy(whole_numbers(rng, (rows, depth), dtype), orders[0], steps)
    b = guards.copy(whole_numbers(rng, (depth, columns), dtype), orders[1], steps)
    c = guards.copy(whole_numbers(rng, (rows, columns), dtype), orders[2])
    addends = {
        None: lambda: None,
        "itself": lambda: c,
        "row": lambda: guards.copy(whole_numbers(rng, columns, dtype)),
        "column": lambda: guards.copy(whole_numbers(rng, (rows, 1), dtype)),
        "strided": lambda: guards.copy(whole_numbers(rng, c.shape, dtype), COLUMNS, (-2, 3)),
    }
    expected = multiply(guards, a, b, c, addends[addend](), relu, home)
    assert np.array_equal(c, expected), (rows, depth, columns, orders)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("depth", [5, 530], ids=["small", "blocked"])
def test_every_tile_shape_and_edge(depth, dtype):
    for rows, columns in itertools.product(
        [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 20], [1, 3, 8, 10, 16, 23, 32, 45, 50, 64, 88]
    ):
        check(rows, depth, columns, dtype, addend="row")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes",
    [
        (16, 32, 3),
        (50, 37, 88),
        (1, 1, 1),
        (1, 4500, 1),
        (1, 70, 301),
        (3, 4200, 21),
        (301, 70, 1),
        (90, 1, 70),
        (9, 3001, 16),  # threads share out the depth
        (7, 300, 530),  # and here the columns
        (70, 600, 290),  # several blocks each way
        (301, 128, 256),  # several tasks for each thread
        (1, 403, 701),  # b is streamed
        (7, 1001, 333),
        (11, 1900, 901),
        (3, 9, 40000),  # in several runs of columns
        (5, 40001, 5),  # dot products of several rows
        (14, 2500, 75),
        (200, 3, 1),  # narrow rows
        (131, 8, 4),
        (9001, 2, 7),
        (5, 0, 70),
        (0, 4, 5),
    ],
    ids=str,
)
def test_transposed_operands(sizes, dtype):
    for orders, addend in zip(ORDERS, itertools.cycle([None, "itself", "row"])):
        check(*sizes, dtype, orders, addend, relu=addend == "itself")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(130, 33), (140, 201), (260, 530), (1100, 50)], ids=str)
def test_a_matrix_times_its_own_transpose(shape, dtype):
    rng = np.random.default_rng(0)
    for x_order, c_order in itertools.product([ROWS, COLUMNS], repeat=2):
        guards = Guards()
        x = guards.copy(whole_numbers(rng, shape, dtype), x_order)
        c = guards.copy(np.full(shape[1:] * 2, np.nan, dtype), c_order)
        np.testing.assert_array_equal(c, multiply(guards, x.T, x, c, relu=x_order == c_order))
    np.testing.assert_array_equal(c, multiply(guards, x.T, x, c, whole_numbers(rng, shape[1], dtype)))


@pytest.mark.parametrize("rows", [1, 5])
def test_a_streamed_product_has_the_same_bits_at_any_alignment_and_counts_an_infinity_once(rows):
    rng = np.random.default_rng(0)
    a, b = rng.random((rows, 403), np.float32), rng.random((403, 704), np.float32)
    b[396, 3] = np.inf
    results, memory = np.empty((4, rows, 704), np.float32), np.empty(b.size + 16, np.float32)
    for offset, c in zip((0, 1, 4, 11), results, strict=True):
        moved = memory[offset:][: b.size].reshape(b.shape)
        moved[...] = b
        np.testing.assert_allclose(c, multiply(Guards(), a, moved, c), rtol=1e-5)
    assert (results == results[0]).all()


@pytest.mark.parametrize(
    "sizes", [(8, 8, 8), (3, 5, 2), (4, 17, 9), (6, 0, 3), (19, 21, 16), (3, 3, 3), (7, 6, 75)], ids=str
)
def test_stacks_of_tiny_products(sizes):
    rng, (rows, depth, columns) = np.random.default_rng(0), sizes
    for orders in itertools.product([(0, 1, 2, 3), (1, 0, 3, 2)], repeat=3):
        guards, shapes = Guards(), [(7, 101, rows, depth), (7, 101, depth, columns), (7, 101, rows, columns)]
        a, b, c = (guards.copy(whole_numbers(rng, s, np.float32), o) for s, o in zip(shapes, orders, strict=True))
        np.testing.assert_array_equal(c, multiply(guards, a, b, c, c))


def test_a_replay_sees_new_contents_of_the_operand_that_it_packs():
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (1000, 100), np.float32), whole_numbers(rng, (90, 100), np.float32).T
    c = np.empty((1000, 90), np.float32)
    (module,) = get_device("cpu").kernels([KernelSpec("matmul", [refer(a), refer(b)], [refer(c)], (False,))])
    tape = record(module)
    for _ in range(3):
        b += 1
        tape()
        np.testing.assert_array_equal(c, a @ b)


def test_random_sizes_and_layouts():
    choose = random.Random(0).choice
    sizes = [*range(1, 20), 31, 33, 47, 49, 65, 97, 130, 257, 300]
    for _ in range(200):
        addend, home = choose([None, "itself", "row", "column", "strided"]), choose([Home.INPUT, Home.CONSTANT])
        shape = [choose(sizes) for _ in range(3)]
        check(*shape, choose(DTYPES), choose(ORDERS), addend, choose([False, True]), home=home)


@pytest.mark.parametrize("addend", [None, "itself", "row", "column", "strided"])
@pytest.mark.parametrize("relu", [False, True])
def test_addends_and_relu(addend, relu):
    for sizes in [(13, 9, 70), (8, 600, 67), (2, 40, 19), (4, 0, 3), (150, 5, 3), (150, 2, 1)]:
        for orders in [(ROWS, ROWS, ROWS), (ROWS, COLUMNS, ROWS), (COLUMNS, ROWS, COLUMNS)]:
            check(*sizes, np.float32, orders, addend, relu)


@pytest.mark.parametrize("steps", [(2, 1), (-1, 1), (1, -1), (3, -2)])
def test_strided_and_reversed_operands(steps):
    for sizes, orders in itertools.product([(29, 40, 70), (1, 70, 9)], ORDERS[::2]):
        check(*sizes, np.float32, orders, steps=steps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", [ROWS, COLUMNS])
def test_constant_weights(dtype, order):
    for sizes in [(1, 70, 90), (16, 384, 520), (130, 600, 300), (40, 30, 67), (4, 2000, 64), (5, 9, 3)]:
        check(*sizes, dtype, (ROWS, order, ROWS), "row", home=Home.CONSTANT)


def test_constant_weights_are_packed_once():
    weights = np.ones((70, 90), np.float32)
    specs = [
        KernelSpec("matmul", [refer(a), refer(weights, Home.CONSTANT)], [refer(a @ weights)], (False,))
        for a in (np.ones((3, 70), np.float32), np.ones((8, 70), np.float32))
    ]
    first, second = get_device("cpu").kernels(specs)
    assert first.keep_alive is not None
    assert first.keep_alive is second.keep_alive


def test_packed_weights_lie_apart_and_free_their_slab():
    slabs, size = Slabs(), (3 << 20) + 4
    pieces = [slabs.allocate(size) for _ in range(7)]
    assert all(piece.size == size and piece.ctypes.data % 64 == 0 for piece in pieces)
    assert not any(np.may_share_memory(*pair) for pair in itertools.combinations(pieces, 2))
    last_slab = weakref.ref(pieces[-1].base)
    del pieces
    assert last_slab() is None


@pytest.mark.parametrize("batch", [(1,), (3,), (2, 5), (3, 1, 4), (2, 0)], ids=str)
@pytest.mark.parametrize("shared", ["neither", "a", "b", "constant b"])
def test_batches(batch, shared):
    rng = np.random.default_rng(0)
    rank = len(batch)
    heads_inside = (rank, *range(rank), rank + 1)
    by_columns = (*range(rank), rank + 1, rank)
    for order in [None, heads_inside, by_columns]:
        guards = Guards()
        a = guards.copy(whole_numbers(rng, (*batch, 35, 30), np.float32), order)
        b = guards.copy(whole_numbers(rng, (*batch, 30, 70), np.float32), order)
        c = guards.copy(np.zeros((*batch, 35, 70), np.float32), order)
        if shared == "a":
            a = np.broadcast_to(whole_numbers(rng, (35, 30), np.float32), a.shape)
        elif shared != "neither":
            b = np.broadcast_to(whole_numbers(rng, (30, 70), np.float32), b.shape)
        home = Home.CONSTANT if shared == "constant b" else Home.INPUT
        expected = multiply(guards, a, b, c, whole_numbers(rng, 70, np.float32), home=home)
        np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("columns", [1, 5, 64])
def test_nan_and_infinity_pass_through_relu(columns):
    a, b = np.ones((7, 40), np.float32), np.ones((40, columns), np.float32)
    a[:4, 39] = np.nan, np.inf, -np.inf, -100
    c = np.empty((7, columns), np.float32)
    with np.errstate(invalid="ignore"):
        multiply(Guards(), a, b, c, relu=True)
    np.testing.assert_array_equal(c.T, [[np.nan, np.inf, 0, 0, 40, 40, 40]] * columns)


@pytest.mark.parametrize("sizes", [(1, 1_000_000, 1), (8, 100_000, 8), (100, 300, 100)], ids=str)
def test_long_sums_are_accurate_and_repeatable(sizes):
    rows, depth, columns = sizes
    rng = np.random.default_rng(0)
    a, b = rng.random((rows, depth), np.float32), rng.random((depth, columns), np.float32)
    results = np.empty((4, rows, columns), np.float32)
    for c in results:
        multiply(Guards(), a, b, c)
    np.testing.assert_allclose(results[0], a.astype(float) @ b.astype(float), rtol=3e-6)
    assert (results == results[0]).all()
