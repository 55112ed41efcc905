from itertools import product

import numpy as np
import pytest

import opruntime as rt
from opruntime.ir.kernel import KernelSpec
from opruntime.tracing._eager import layout_of
from support.cpu_kernels import Guards, refer, run_spec

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdFD"]
COMBINERS = ["add", "multiply", "maximum", "minimum"]
# The shape of x, how many of its axes are indexed, the shape of the indices, and x's order and steps in memory.
SELECTIONS = [
    ((9,), 1, (30,), None, None),
    ((9, 21), 1, (4, 5), None, None),
    ((9, 3, 7), 1, (), None, None),
    ((5, 6), 2, (40,), (1, 0), (-1, 2)),
    ((4, 3, 2, 3, 5), 2, (11,), (4, 0, 2, 1, 3), (1, 1, -1, 2, 1)),
    ((3, 4, 5), 3, (23,), (2, 0, 1), None),
    ((4, 0), 1, (3,), None, None),
    ((4, 3), 1, (0,), None, None),
]
THREADED_SELECTION = ((50, 530), 1, (300,), None, None)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def sample(rng, shape, dtype):
    """Values with ties, extremes, and whatever special values the dtype has."""
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.choice(np.array([limits.min, limits.max, limits.max // 3, 0, 1, 2, 3, 77], dtype), shape)
    pool = [*[-2, -1, -0.5, -0.0, 0.0, 0.5, 1, 2] * 6, np.nan, -np.nan, np.inf, -np.inf]
    values = np.array(rng.choice(pool, shape), dtype)
    if dtype.kind == "c":
        values.imag = rng.choice(pool, shape)
    return values


def run(guards, op, inputs, output, *attributes):
    run_spec(KernelSpec(op, [refer(x) for x in inputs], [refer(output)], attributes), guards)


def selections(dtype):
    rng = np.random.default_rng(0)
    for shape, indexed, index_shape, order, steps in SELECTIONS + [THREADED_SELECTION] * (dtype == np.float32):
        guards = Guards()
        x = guards.copy(sample(rng, shape, dtype), order, steps)
        indices = tuple(guards.copy(rng.integers(size, size=index_shape)) for size in shape[:indexed])
        yield guards, x, indices, guards.copy(sample(rng, index_shape + shape[indexed:], dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gather(dtype):
    for _, x, indices, _ in selections(dtype):
        assert rt.jit(lambda x, indices: x[indices], strict=True)(x, indices).tobytes() == x[indices].tobytes()


def test_gathers_join_the_loop_that_uses_them():
    rng = np.random.default_rng(0)
    users, items = rng.integers(-3, 4, (2, 50, 24)).astype(np.float32)
    i, j = rng.integers(-50, 50, (2, 3000))
    scores = rt.jit(lambda users, items, i, j: (users[i] * items[j]).sum(axis=1))
    np.testing.assert_array_equal(scores(users, items, i, j), (users[i] * items[j]).sum(axis=1))
    assert scores.graph(users, items, i, j).arena_size == 0


def permute_in_place(x, i):
    x[...] = x[i]


def gather_a_new_value(x, i):
    y = x * 2
    return y[i] + y


def gather_between_writes(x, i):
    x += 1
    picked = x[i]
    x *= 3
    return picked + x


def gather_from_one_row(x, i):
    return (x[:1] + 1)[i * 0] + x


def follow_pointers(x, i):
    i[...] = i[i]
    return x[i[i]]


@pytest.mark.parametrize("shape", [(5000,), (300, 20)])
@pytest.mark.parametrize(
    "function", [permute_in_place, gather_a_new_value, gather_between_writes, gather_from_one_row, follow_pointers]
)
def test_a_gather_sees_its_whole_table_as_it_was(function, shape):
    rng = np.random.default_rng(0)
    theirs = [rng.random(shape), rng.permutation(shape[0])]
    ours = [array.copy() for array in theirs]
    np.testing.assert_equal([rt.jit(function, strict=True)(*ours), ours], [function(*theirs), theirs])


def test_a_bad_index_into_an_empty_table_reads_nothing():
    total = rt.jit(lambda x, mask, i: (x[mask][i] * 2).sum())
    x, i = np.ones(4), np.zeros(3, int)
    assert total(x, np.ones(4, bool), i) == 6
    with pytest.raises(IndexError):
        total(x, np.zeros(4, bool), i)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("combine", [None, *COMBINERS])
def test_scatter(dtype, combine):
    for guards, x, indices, values in selections(dtype):
        expected = x.copy()
        if combine:
            getattr(np, combine).at(expected, indices, values)
        else:
            expected[indices] = values
        run(guards, "scatter", [values, *indices], x, combine)
        np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("combine", COMBINERS)
def test_scan(dtype, combine):
    rng, guards = np.random.default_rng(0), Guards()
    for shape in [(1,), (3, 0), (2, 3, 9), (701, 12)]:
        x = guards.copy(sample(rng, shape, dtype))
        out = guards.copy(np.zeros_like(x))
        run(guards, "scan", [x], out, combine)
        np.testing.assert_array_equal(out, getattr(np, combine).accumulate(x, axis=-1, dtype=dtype))


@pytest.mark.parametrize("combine", ["add", "multiply"])
def test_every_float16_rounds_as_in_numpy(combine):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.stack([every, np.random.default_rng(0).permutation(every)], axis=1)
    out = np.empty_like(x)
    run(Guards(), "scan", [x], out, combine)
    np.testing.assert_array_equal(out[:, 1], getattr(np, combine)(x[:, 0], x[:, 1]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_argsort(dtype):
    rng, guards = np.random.default_rng(0), Guards()
    for shape in [(1,), (3, 0), (2, 3, 40), (5, 700)]:
        x, out = guards.copy(sample(rng, shape, dtype)), guards.copy(np.zeros(shape, np.int64))
        run(guards, "argsort", [x], out)
        np.testing.assert_array_equal(out, np.argsort(x, kind="stable"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(dtype, side):
    rng, guards = np.random.default_rng(0), Guards()
    for length, drops_nans in product([0, 1, 2, 7, 64, 65, 300], [False, True]):
        entries = np.sort(sample(rng, length, dtype))
        table = guards.copy(entries[entries == entries] if drops_nans else entries)
        x = guards.copy(np.concatenate([sample(rng, 421, dtype), entries]))
        out = guards.copy(np.zeros(x.shape, np.int64))
        run(guards, "searchsorted", [table, x], out, side == "right")
        np.testing.assert_array_equal(out, np.searchsorted(table, x, side))


def test_offsets_beyond_32_bits():
    x = np.zeros((2**16 + 1, 2**16), np.uint8)  # only the pages that are touched take memory
    rows, columns = np.array([2**16, 1]), np.array([7, 7])
    run(Guards(), "scatter", [np.array([5, 6], np.uint8), rows, columns], x, "add")
    out = rt.jit(lambda x, rows, columns: x[rows, columns], strict=True)(x, rows, columns)
    assert out.tolist() == [x[-1, 7], x[1, 7]] == [5, 6]


def test_a_dtype_without_a_kernel_is_refused():
    with pytest.raises(TypeError, match="argsort: the CPU has no kernel for datetime64"):
        run(Guards(), "argsort", [np.zeros(3, "M8[s]")], np.empty(3, np.int64))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3)], ids=str)
def test_an_empty_array_is_not_read_as_a_broadcast_element(shape):
    """The sanitizers see the read itself."""
    empty = np.zeros(shape, np.int32)
    assert layout_of(empty).strides[shape.index(0)] != 0
    assert rt.asarray(empty).sum() == 0
