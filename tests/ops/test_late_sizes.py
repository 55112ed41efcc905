"""Sizes that depend on values: when the host is spared them, and that the results are NumPy's either way."""

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import assert_same, outcome_of
from support.arrays import to_device, to_host

W = np.arange(6.0).reshape(3, 2) / 7


def needs_host(jitted, *arguments):
    return any(node.is_host for node in jitted.graph(*arguments).execution_order)


def samples(rows=70):
    """Some of the elements are positive, then none, then all."""
    x = np.random.default_rng(rows).normal(size=(rows, 3))
    return [x, -abs(x), abs(x), np.where(x > 1.5, x, -1)]


def assert_same_outcome(jitted, function, arguments, device="cpu"):
    got, want = outcome_of(jitted, to_device(arguments, device)), outcome_of(function, to_device(arguments, "cpu"))
    assert type(got.error) is type(want.error)
    assert_same(to_host([got.result, *got.arguments]), [want.result, *want.arguments], scalars=device == "cpu")


def add_where_positive(x):
    x[x > 0] += x[x > 0].mean()


REDUCED = [
    lambda x: x[x > 0].mean(),
    lambda x: (x[x > 0].sum(), x[x > 0].prod(), x[x > 0].std(ddof=1), np.count_nonzero(x[x > 0] > 1, 0)),
    lambda x: np.log(x[x > 0] * (2 * x)[x > 0]).sum() / 3,
    lambda x: x[x[:, 0] > 0].mean(0),
    lambda x: (x[x[:, 0] > 0] * x[0]).max(0, initial=0),
    lambda x: ((x[x > 0] - x[x > 0].mean()) ** 2).sum(),
    lambda x: x.sum() * (2 * len(x[x > 0]) + x[x[:, 0] > 0].size),
    add_where_positive,
]


@pytest.mark.parametrize("function", REDUCED)
def test_a_mask_that_feeds_a_reduction_needs_no_host(function, device):
    jitted = rt.jit(function, strict=True)
    for x in samples():
        assert_same_outcome(jitted, function, (x,), device)
    assert not needs_host(jitted, to_device(x, device)) and jitted.cache_info().traces == 1


def test_an_empty_selection_has_no_maximum(device):
    jitted = rt.jit(lambda x: float(x[x > 0].max()), strict=True)
    some, none, *_ = samples()
    assert jitted(to_device(some, device)) == some.max()
    with pytest.raises(ValueError, match=r"zero-size array to reduction operation (maximum|cupy_max)"):
        jitted(to_device(none, device)), jitted(to_device(none, device))  # a GPU reports it with the next call


@pytest.mark.parametrize("reduce", [np.sum, np.mean, np.var, np.max])
def test_what_a_mask_leaves_out_has_no_part_in_the_gradient(reduce, device):
    def loss(x, scale):
        return reduce(np.sqrt(x[x > 0]) * scale)

    gradient, x = rt.jit(rt.grad(loss, (0, 1)), strict=True), samples()[0]
    of_selected, of_scale = rt.grad(lambda y, scale: reduce(np.sqrt(y) * scale), (0, 1))(x[x > 0], np.array(2.0))
    want = np.zeros_like(x)
    want[x > 0] = of_selected
    arguments = to_device((x, np.array(2.0)), device)
    assert_same(to_host(gradient(*arguments)), (want, of_scale), scalars=False)
    assert not needs_host(gradient, *arguments)


def test_logsumexp_of_an_empty_selection_has_a_gradient(device):
    logsumexp = pytest.importorskip("scipy.special").logsumexp
    gradient = rt.jit(rt.grad(lambda x: np.logaddexp(logsumexp(x[x > 0]), 0)), strict=True)
    for x in samples(5):
        weights = np.exp(x) * (x > 0)
        assert_same(to_host(gradient(to_device(x, device))), weights / (weights.sum() + 1))


def test_masks_in_a_scan_and_in_its_gradient(device):
    def total(x):
        return rt.scan(lambda carry, row: (carry / 2 + np.log(row[row > 0]).sum(), None), x[0, 0] * 0, x)[0]

    both, x = rt.jit(rt.value_and_grad(total), strict=True), samples(9)[0]
    weights = 0.5 ** np.arange(9.0)[::-1, None]
    want = (weights * np.log(np.where(x > 0, x, 1))).sum(), np.where(x > 0, weights / x, 0)
    assert_same(to_host(both(to_device(x, device))), want, scalars=False)
    on_host = [node.op for node in both.graph(to_device(x, device)).execution_order if node.is_host]
    assert set(on_host) <= ({"rt.scan", "repeat"} if device == "cuda" else set())


def clear_some_rows(x, a, b):
    x[a:b] = 0
    x[b::-2] *= 2


ON_THE_CPU = [
    lambda x, a, b: x[a:b].sum(),
    lambda x, a, b: (x[b:a:-3].sum(0), x[a:][:b].mean(), np.cumsum(x[:a, 1]).sum()),
    lambda x, a, b: np.sort(x[a:b], None)[-2:].sum() * len(x[a:b]),
    lambda x, a, b: x[a:b].max(),
    lambda x, a, b: np.tanh(x[x[:, 0] > 0] @ W).sum(0),
    lambda x, a, b: np.median(x[x > 0]) + np.unique(x.round())[1:].sum(),
    lambda x, a, b: x[a:b][x[a:b] > 0].sum() + np.concatenate([x[:a], x[b:]]).std(),
    clear_some_rows,
]
BOUNDS = [(3, 40), (-9, -2), (50, 20), (0, 70), (-100, 100), (69, 2**63 - 1), (-(2**63), 5)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", ON_THE_CPU)
def test_the_cpu_reads_bounded_sizes_itself(function, dynamic):
    def step(x, bounds):
        return function(x, bounds[0], bounds[1])

    jitted = rt.jit(step, strict=True, dynamic=dynamic)
    for turn, bounds in enumerate(BOUNDS):
        x = samples(70 + 50 * turn * dynamic)[turn % 4]
        assert_same_outcome(jitted, step, (x, np.array(bounds)))
    assert not needs_host(jitted, x, np.array(bounds)) and jitted.cache_info().traces == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: (x[a:b] * 2, x[x > 0], np.nonzero(x[:b] > 0), x[a:b, ::-1]),
        lambda x, a, b: (np.arange(a % 9), np.zeros((b % 4, 2)), np.bincount(x[x > 0].astype(int))),
        lambda x, a, b: rt.scan(lambda rows, x: (rows + x[x > 0].sum(), None), x[a:b] + 0, x)[0],
        lambda x, a, b: rt.cond(a < b, np.exp, np.negative, x[a:b]),
    ],
)
def test_a_result_of_a_new_size_is_neither_planned_nor_captured_again(function, monkeypatch):
    def step(x, bounds):
        return function(x, bounds[0], bounds[1])

    jitted = rt.jit(step, strict=True)
    for turn, bounds in enumerate(BOUNDS[:5]):
        assert_same_outcome(jitted, step, (samples()[turn % 4], np.array(bounds)))
        if turn == 1:
            monkeypatch.setattr(rt.Executor, "prepare", None)
    monkeypatch.undo()
    assert "allocate" in str(jitted.profile(samples()[0], np.array(BOUNDS[0])))


def test_a_size_that_a_gradient_assumed_is_checked_on_the_device():
    gradient = rt.jit(rt.grad(lambda x, y, bounds: (x[bounds[0] : bounds[1]] * y).sum()), strict=True)
    x, y = np.ones(6), np.array([1.0, 2.0])
    assert gradient(x, y, np.array([1, 3])).tolist() == [0, 1, 2, 0, 0, 0]
    assert not needs_host(gradient, x, y, np.array([1, 3]))
    assert gradient(x, y, np.array([4, 9])).tolist() == [0, 0, 0, 0, 1, 2]
    assert gradient(x, y, np.array([2, 3])).tolist() == [0, 0, 3, 0, 0, 0]
    with pytest.raises(ValueError, match="broadcast"):
        gradient(x, y, np.array([0, 3]))


@pytest.mark.parametrize("size", [8, 200_000])
def test_a_buffer_with_a_vast_bound_takes_only_its_size(size):
    def step(x):
        return np.sort(x[x > 0][:, None] - x[x > 0], None)[::2].sum()

    jitted = rt.jit(step, dynamic=True, strict=True)
    for x in (np.zeros(size), np.zeros(300_000)):
        x[:5] = np.arange(5.0) ** 2
        assert_same(jitted(x), step(x))
        assert jitted.graph(x).arena_size < 4 * x.nbytes + 4096


def update_rows(table, chosen):
    table[chosen] += 1
    table[~chosen[::-1] & chosen] = 0


def update_by_a_costly_function(table, chosen):
    table[:, 0][chosen] = np.exp(table[:, 0][chosen])


@pytest.mark.parametrize("step", [update_rows, update_by_a_costly_function])
def test_much_work_under_a_mask_is_done_only_where_it_is_true(step):
    arguments = np.ones((4096, 64)), np.arange(4096) % 1000 == 0
    jitted = rt.jit(step, strict=True)
    assert_same_outcome(jitted, step, arguments)
    assert "scatter" in [node.op for node in jitted.graph(*arguments).execution_order]
    assert not needs_host(jitted, *arguments)


@pytest.mark.parametrize(
    "use",
    [
        lambda same, x: same,
        lambda same, x: (x * same, np.array([same, True]), np.where(same, x, 0), x[same], 0.5 * same),
        lambda same, x: (-same, +same, abs(same), same + same, round(same), same.real, same & same, not same),
        lambda same, x: (same is True, type(same), f"{same}", [3, 4][same], {True: 1, False: 0}[same], int(same)),
        lambda same, x: x + 1 if same else x - 1,
    ],
)
@pytest.mark.parametrize("compare", [np.allclose, np.array_equal])
def test_a_comparison_of_whole_arrays_is_a_python_bool(compare, use):
    def step(x, y):
        return use(compare(x, y), x)

    jitted = rt.jit(step, strict=True)
    for y in (np.ones(3), np.zeros(3), np.ones(3)):
        assert repr(jitted(np.ones(3), y)) == repr(step(np.ones(3), y))


def test_returning_allclose_needs_no_host(device):
    jitted, x = rt.jit(lambda x: (x + 1, np.allclose(x, 0)), strict=True), to_device(np.zeros(3), device)
    assert jitted(x)[1] and not needs_host(jitted, x)
