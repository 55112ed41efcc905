"""What indexing costs: which graphs need the host, a copy or a new trace."""

import warnings

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import assert_same
from support.arrays import to_device, to_host


def needs_host(step, *arguments):
    return any(node.is_host for node in rt.jit(step).graph(*arguments).execution_order)


def scale_negatives(x, counts):
    x[x < 0] *= 0.1


def clear_rows(x, counts):
    x[counts > 2] = 0


def move_centres(x, counts):
    hit = counts > 0
    x[hit] += (1 - counts[hit, None] * x[hit]) / counts[hit, None]


@pytest.mark.parametrize("step", [scale_negatives, clear_rows, move_centres])
def test_elementwise_updates_under_a_mask_need_no_host(step):
    assert not needs_host(step, np.ones((4, 3)), np.arange(4))


def test_a_selection_that_is_returned_needs_the_host():
    assert needs_host(lambda x: x[x > 0], np.ones(4))


def test_a_constant_mask_has_a_static_size():
    assert rt.jit(lambda x: x[np.arange(4) > 9])(np.ones(4)).shape == (0,)
    assert not needs_host(lambda x: x[np.arange(4) % 2 == 0], np.ones(4))


@pytest.mark.parametrize(
    "key", [lambda i: i, lambda i: i[0], lambda i: (i, 0), lambda i: (slice(None, 2), i), lambda i: (..., i[0])]
)
def test_an_indexed_update_does_not_copy_the_table(key):
    def step(table, i):
        table[key(i)] -= 1

    table = np.ones((4096, 64))
    assert rt.jit(step).graph(table, np.arange(3)).arena_size < table.nbytes // 20


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 2] * x[x > 2] + 1,
        lambda x: (np.nonzero(x > 2), np.argwhere(x > 2)),
        lambda x: np.unique(x[x > 2], return_index=True, return_inverse=True, return_counts=True),
        lambda x: np.bincount(x[x > 2]),
        lambda x: np.repeat(x, x > 2),
        lambda x: np.sort(x[x > 2])[::-1][:2] + 0,
        lambda x: x[x > 2][1:] - x[x > 2][:-1],
        lambda x: np.concatenate([x[x > 2], x[x < 1]]).reshape(-1, 1),
    ],
)
def test_one_trace_serves_every_count(function, device):
    jitted = rt.jit(function)
    for x in ([5, 3, 5, 0], [0, 1, 2, 0], [0, 7, 0, 0], [9, 8, 7, 6], [2, 2, 2, 2]):
        assert_same(to_host(jitted(to_device(np.array(x), device))), function(np.array(x)))
    assert jitted.cache_info().traces == 1


def test_bincount_outgrows_its_minimum_length_and_writes_once(device):
    def step(calls, labels):
        calls += 1
        return np.bincount(labels, minlength=3)

    jitted, calls = rt.jit(step), to_device(np.array(0), device)
    batches = [np.array(labels) for labels in ([0, 2], [1, 1], [0, 4], [2, 2], [6, 0], [0, 0])]
    for labels in batches:
        assert_same(to_host(jitted(calls, to_device(labels, device))), np.bincount(labels, minlength=3))
    assert int(calls) == len(batches) and jitted.cache_info().traces <= 2


def test_bincount_within_its_minimum_length_needs_no_host():
    assert not needs_host(lambda labels: np.bincount(labels, minlength=4), np.arange(3))


def test_a_counter_indexes_an_element_without_a_resize():
    def step(log, count):
        log[count] = count

    jitted, log = rt.jit(step, dynamic=True), np.zeros(20)
    for count in range(2, 20):
        jitted(log, count)
    assert log.tolist() == [0, 0, *range(2, 20)] and jitted.cache_info().resizes == 0
    with pytest.raises(IndexError, match="index 20 is out of bounds"):
        jitted(log, 20)


@pytest.mark.parametrize("flatten", [np.ravel, lambda x: x.reshape(-1)])
def test_flattening_becomes_a_view_at_the_sizes_where_it_does_in_numpy(flatten):
    def step(x, width):
        flatten(x[:, :width])[1] = 1

    jitted = rt.jit(step, dynamic=True)
    for width in (2, 3, 4, 1, 2, 4):
        got, want = np.zeros((3, 4)), np.zeros((3, 4))
        jitted(got, width)
        step(want, width)
        assert_same(got, want)


def test_the_shape_of_an_argument_can_be_assigned():
    def step(x):
        x.shape = (2, 2)

    f, arrays = rt.jit(step), [np.ones(4), np.ones(4)]
    assert [f(x) or x.shape for x in arrays] == [(2, 2)] * 2


def test_as_strided_may_reach_beyond_an_argument():
    f = rt.jit(lambda x: np.lib.stride_tricks.as_strided(x, (5,), (8,)) + 1)
    assert [f(np.arange(n, 9.0)[:4])[-1] for n in range(3)] == [5, 6, 7]


def test_an_array_assigned_to_one_element_fares_as_in_this_numpy():
    def assign(x, one):
        x[0, 1] = one
        return x

    for function in (assign, rt.jit(assign)):
        with warnings.catch_warnings(action="error"), pytest.raises((ValueError, DeprecationWarning)):
            function(np.zeros((2, 2)), np.ones(1))


def test_questions_about_memory():
    x = rt.asarray(np.arange(4.0))
    assert np.shares_memory(x, x[1:]) and not np.shares_memory(x, x + 0) and not hasattr(x, "base")
    assert (x.tobytes(), np.array2string(x)) == (np.arange(4.0).tobytes(), "[0. 1. 2. 3.]")
    for question in (lambda a, b: a.base, lambda a, b: a.flags.owndata, lambda a, b: np.shares_memory(a, b)):
        f, whole = rt.jit(question), np.ones(2)
        assert all(f(*pair) is question(*pair) for pair in [(whole, whole + 1), (whole[:], whole), (whole, whole[:])])


def test_a_plain_write_to_overlapping_windows():
    def step(x):
        np.lib.stride_tricks.sliding_window_view(x, 2, writeable=True)[...] += 1

    f, mine, theirs = rt.jit(step), np.ones(4), np.ones(4)
    for _ in range(2):
        f(mine), step(theirs)
    assert mine.tolist() == theirs.tolist()


def test_a_returned_row_is_the_callers_and_keeps_its_gradient():
    pick, table = rt.jit(lambda table, i: table[i]), np.zeros((3, 2))
    for i in (0, -1):
        pick(table, np.int64(i))[:] += 1
    assert table.tolist() == [[1, 1], [0, 0], [1, 1]]
    assert rt.grad(lambda table: pick(table, np.int64(1)).sum())(table).tolist() == [[0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("order", "CF")
def test_a_long_chain_of_views_stays_short_and_still_a_view(order):
    def step(x):
        for turn in range(200):
            x = x.T[::-1] if turn % 50 else x[None, 1:][0]
            assert len(getattr(x, "_path", ())) < 30
        x *= x
        return x

    want = np.arange(56.0).reshape(7, 8).copy(order)
    eager, jitted = want.copy("K"), want.copy("K")
    gradient = rt.grad(lambda x: step(x + 0).sum())(want)
    start, result = want.copy(), step(want)
    assert_same([np.asarray(step(rt.asarray(eager))), rt.jit(step)(jitted), eager, jitted], [result] * 2 + [want] * 2)
    assert_same(gradient, np.where(want != start, 2 * start, 0))


def test_a_masked_update_in_a_branch_keeps_nan_out_of_the_gradient():
    def root_of_positives(x):
        x = x * 1
        x[x > 0] = np.sqrt(x[x > 0])
        return x.sum()

    gradient = rt.jit(rt.grad(lambda x: rt.cond(x[0] < 9, root_of_positives, np.sum, x)))
    assert gradient(np.array([-1.0, 4.0])).tolist() == [1, 0.25]


def test_a_long_sort_has_numpys_values_and_a_gradient_in_a_branch():
    x, weights = np.random.default_rng(0).normal(size=(2, 40, 30))

    def loss(x):
        return rt.cond(x[0, 0] < 9, lambda x: (np.sort(x, 0) * weights).sum(), np.sum, x)

    for gradient in (rt.jit(rt.grad(loss)), rt.grad(rt.jit(loss))):
        assert_same(gradient(x), np.take_along_axis(weights, x.argsort(0).argsort(0), 0))
    x[3] = np.nan
    assert_same([rt.jit(np.sort)(x, 0), np.asarray(np.sort(rt.asarray(x)))], [np.sort(x, 0), np.sort(x)])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float32", "float64"])
def test_numpys_own_routines_decide_ties_with_no_host(dtype):
    def step(x):
        return np.sort(x), x.argsort(), x.argsort(0, stable=True), x.argmax(), x.argmin(1), np.sort(x, 0, stable=True)

    x = np.random.default_rng(0).integers(9, size=(40, 300)).astype(dtype)
    if x.dtype.kind == "f":
        x[3, 200:203] = np.nan, -0.0, np.nan
    assert_same(rt.jit(step)(x), step(x))
    assert not needs_host(step, x)


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 1000])
def test_the_positions_of_a_mask_of_any_density_and_any_true_byte(size):
    for density in (0, 0.03, 0.5, 1):
        rng = np.random.default_rng(size)
        mask = (rng.choice(np.uint8([1, 2, 128, 255]), size) * (rng.random(size) < density)).view(bool)
        assert_same(rt.jit(np.flatnonzero)(mask), np.flatnonzero(mask))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.einsum("abc,cd->dba", x, x[0].T),
        lambda x: np.einsum("abc,abd->abcd", x, x, optimize=True),
        lambda x: x[..., None] @ x[..., None, :],
        lambda x: np.fft.fft(x, axis=1),
        lambda x: np.subtract.outer(x, x[0, 0]),
        lambda x: np.cumulative_sum(x, axis=1, include_initial=True),
        lambda x: np.argwhere(x > 0),
        lambda x: np.unwrap(x) + np.i0(x),
    ],
)
def test_a_result_of_transposed_operands_lies_as_numpys_does(function):
    x = np.random.default_rng(0).normal(size=(3, 4, 5)).transpose(1, 0, 2)
    assert rt.jit(function)(x).strides == function(rt.asarray(x)).strides == function(x).strides


@pytest.mark.parametrize("rows", [0, 2])
def test_an_index_is_not_checked_beside_an_empty_one(rows):
    arguments = np.ones((rows, 0)), np.full((3, 1), 7)
    assert rt.jit(np.take_along_axis)(*arguments, 0).shape == np.take_along_axis(*arguments, 0).shape == (3, 0)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32])
def test_a_histogram_counts_what_lies_on_an_edge_as_numpy_does(dtype, device):
    def step(x):
        return np.histogram(x, 70, (-3, 4.7)), np.histogram(x[:-3], 49), np.histogram(x, [-1, 0, 0, 0.1, 4])

    edges = np.concatenate([np.linspace(-3, 4.7, 71), np.linspace(-4, 6, 50)]).astype(dtype)
    beside = [np.nextafter(edges, edges + side) for side in (-1, 1)] if dtype != np.int32 else []
    x = np.concatenate([edges, *beside, [np.nan, np.inf, -np.inf] if beside else [0] * 3]).astype(dtype)
    assert_same(to_host(rt.jit(step)(to_device(x, device))), step(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: (np.searchsorted(np.sort(x[0]), x), np.searchsorted(np.sort(x[0]), x, "right")),
        lambda x, i: (np.isin(x, x[:2]), np.isin(x[:9], x[0]), np.add.reduceat(i, [0, 5, 2])),
        lambda x, i: (np.roll(x, i[0, 0], 0), np.roll(x, -i.sum()), np.repeat(x, i[0], 1)),
        lambda x, i: [np.count_nonzero(x > 0, axis) * np.int64(1) for axis in (None, 0, 1)],
        lambda x, i: (np.count_nonzero(x != 99, keepdims=True), (x.T > 0).sum(0), (x[::2, ::3] > 0).sum(1)),
        lambda x, i: (np.fmax(x, x[:, :1]), np.ldexp(x[:, :1], i), np.clip(i.astype("u1"), 2, 5)),
        lambda x, i: ((x.ravel() > 0) | (x[0, 0] > 9), (i > 2) & (x[:, :1] > 0)),
        lambda x, i: [(x > 0).astype(dtype) for dtype in "bBi"] + [i.astype("B").astype(dtype) for dtype in "id"],
        lambda x, i: [(y := i.astype(dtype).reshape(2, 3, 10, -1)[:, ::-1]) @ y.mT[..., ::2] for dtype in "?BiFD"],
    ],
)
def test_paths_that_only_large_arrays_take(function):
    rng = np.random.default_rng(0)
    x, i = rng.normal(size=(60, 333)).round(1).astype(np.float32), rng.integers(7, size=(60, 333), dtype=np.int32)
    x[:, 7::50] = np.nan
    assert_same(rt.jit(function, strict=True)(x, i), function(x, i))
