"""`rt.random`: its distributions, and its state under replay, recomputation and seeding."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_host

DRAWS = {
    "uniform": lambda shape, **where: rt.random.uniform(shape, low=-1, high=3, **where),
    "uniform64": lambda shape, **where: rt.random.uniform(shape, dtype=np.float64, **where),
    "normal": lambda shape, **where: rt.random.normal(shape, mean=2, std=3, **where),
    "normal64": lambda shape, **where: rt.random.normal(shape, dtype=np.float64, **where),
    "bernoulli": lambda shape, **where: rt.random.bernoulli(shape, p=0.3, **where),
    "integers": lambda shape, **where: rt.random.integers(shape, low=-3, high=9, dtype=np.int32, **where),
    "permutation": lambda shape, **where: rt.random.permutation(shape[0], **where),
}


def every_draw(x, **where):
    return {name: draw(x.shape, **where) for name, draw in DRAWS.items()}


def test_a_seed_gives_the_same_numbers_with_and_without_jit(xp, device):
    x, jitted = xp.zeros((9, 7), np.float32), rt.jit(every_draw, device=device)
    rt.random.seed(5)
    wanted = [every_draw(x) for _ in range(2)]
    for function in (jitted, jitted, lambda x: every_draw(x, device=device)):
        rt.random.seed(5)
        for expected in wanted:
            for name, found in function(x).items():
                assert type(found) is xp.ndarray
                assert found.dtype == expected[name].dtype
                np.testing.assert_allclose(to_host(found), expected[name], 1e-5, 1e-5, err_msg=name)
    assert jitted.cache_info().traces == 1
    assert not any(np.array_equal(wanted[0][name], wanted[1][name]) for name in DRAWS)


def test_a_seed_means_the_same_in_every_release():
    rt.random.seed(0)
    assert rt.random.integers(4, high=1000).tolist() == [169, 751, 584, 423]


@pytest.mark.parametrize(
    ("name", "law", "parameters"),
    [
        ("uniform", "uniform", (-1, 4)),
        ("uniform64", "uniform", ()),
        ("normal", "norm", (2, 3)),
        ("normal64", "norm", ()),
    ],
)
def test_continuous_distributions(name, law, parameters):
    stats = pytest.importorskip("scipy.stats")
    rt.random.seed(1)
    first, second = DRAWS[name]((50_000,)), DRAWS[name]((50_000,))
    assert stats.kstest(first, getattr(stats, law)(*parameters).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02


def test_discrete_distributions():
    rt.random.seed(2)
    assert DRAWS["bernoulli"]((100_000,)).mean() == pytest.approx(0.3, abs=0.006)
    assert not rt.random.bernoulli(1000, p=0).any()
    assert rt.random.bernoulli(1000, p=1).all()
    values, counts = np.unique(DRAWS["integers"]((120_000,)), return_counts=True)
    assert values.tolist() == list(range(-3, 9))
    np.testing.assert_allclose(counts, 10_000, rtol=0.04)
    assert sorted(rt.random.permutation(100)) == list(range(100))
    assert (rt.random.integers(1000, low=-(2**63), high=2**63) < 0).mean() == pytest.approx(0.5, abs=0.06)


def test_half_precision_stays_below_one():
    assert 0.99 < rt.random.uniform(100_000, dtype=np.float16).max() < 1


def test_scalars_and_array_parameters():
    assert type(rt.random.uniform()) is type(rt.jit(rt.random.uniform)()) is np.float32
    assert rt.random.normal((0, 3)).shape == (0, 3)
    assert rt.random.bernoulli((2, 2), p=np.array([0.0, 1.0])).tolist() == [[False, True]] * 2
    assert rt.random.bernoulli(p=np.array([0.0, 1.0])).tolist() == [False, True]
    assert rt.jit(lambda std: rt.random.normal(mean=np.zeros((2, 1)), std=std))(np.ones(3)).shape == (2, 3)
    rt.random.normal(3)[...] = 0  # it belongs to the caller
    gradient = rt.grad(lambda mean: rt.random.normal((5, 2), mean=mean).sum())(np.zeros(2, np.float32))
    assert gradient.tolist() == [5, 5]


def test_sizes_and_probabilities_that_change_need_no_more_traces():
    def step(x, p):
        return x * rt.random.bernoulli(x.shape, p=p) + rt.random.integers(x.shape, high=x.shape[0])

    jitted = rt.jit(step, dynamic=True)
    for rows, p in [(4, 0.5), (9, 0.1), (33, 0.9)]:
        results = []
        for function in (step, jitted):
            rt.random.seed(rows)
            results.append(function(np.full((rows, 3), 0.5), p))
        np.testing.assert_array_equal(*results)
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize("transform", [lambda f: f, rt.jit], ids=["eager", "jit"])
def test_recompute_sees_the_same_mask_twice(xp, transform):
    masked = rt.recompute(lambda x: x * x * rt.random.bernoulli(x.shape))

    def loss(x):
        y = masked(x) + 10 * masked(x)
        return y.sum(), y

    step = transform(rt.grad(loss, has_aux=True))
    for _ in range(3):
        gradient, y = map(to_host, step(xp.ones(200, np.float32)))
        assert set(y) == {0, 1, 10, 11}
        np.testing.assert_array_equal(gradient, 2 * y)


def test_looking_at_a_graph_draws_nothing():
    draw = rt.jit(lambda: rt.random.uniform(4))
    rt.random.seed(3)
    wanted = draw()
    rt.random.seed(3)
    draw.graph(), draw.profile()
    np.testing.assert_array_equal(draw(), wanted)


def test_draws_in_a_loop_and_a_seed_in_a_step():
    def step():
        rt.random.seed(4)
        _, total = rt.while_loop(
            lambda carry: carry[0] < 3,
            lambda carry: (carry[0] + 1, carry[1] + rt.random.uniform(5)),
            (np.int64(0), np.zeros(5, np.float32)),
        )
        return total + rt.random.uniform(5)

    rt.random.seed(4)
    wanted = sum(rt.random.uniform(5) for _ in range(4))
    jitted = rt.jit(step)
    for _ in range(2):
        np.testing.assert_allclose(jitted(), wanted, 1e-6)


def test_the_first_use_may_be_in_a_trace_and_unseeded_runs_differ():
    script = "import opruntime as rt; f = rt.jit(lambda: rt.random.integers(high=2**60)); print(f(), f(), f())"
    outputs = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert len(set(" ".join(outputs).split())) == 6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rt.random.uniform(3, dtype=int), TypeError, "floating-point"),
        (lambda: rt.random.uniform(-1), ValueError, "negative"),
        (lambda: rt.random.uniform(1, high=np.ones(3)), ValueError, "broadcast"),
        (lambda: rt.random.normal(3, std=-1), ValueError, "std"),
        (lambda: rt.random.bernoulli(3, p=1.5), ValueError, "between 0 and 1"),
        (lambda: rt.random.integers(3, low=4, high=4), ValueError, "less than high"),
        (lambda: rt.random.integers(3, high=257, dtype=np.uint8), ValueError, "0 to 255"),
        (lambda: rt.random.bernoulli(0.5), TypeError, "first argument is the shape"),
        (lambda: rt.random.permutation(np.arange(3)), TypeError, "must be a number"),
        (lambda: rt.random.seed(0.5), TypeError, "integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def draw_in_child(draw):
    reader, writer = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: writer.send(draw()))
    child.start()
    assert reader.poll(60)
    child.join()
    return reader.recv()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_a_stream_of_its_own_that_the_seed_fixes():
    jitted = rt.jit(lambda: rt.random.uniform(dtype=float))
    jitted()

    def draws(seed):
        rt.random.seed(seed)
        children = [draw_in_child(jitted), draw_in_child(jitted), draw_in_child(lambda: draw_in_child(jitted))]
        return [*children, jitted()]

    first = draws(0)
    assert first == draws(0)
    assert len({*first, *draws(1)}) == 8
    rt.random.seed(0)
    assert jitted() == first[-1]
