"""Draws from NumPy's generators: the same numbers and the same state afterwards, by a kernel where there is one."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Generator, Philox, RandomState

import opruntime as rt
from opruntime.jit import graph_draws

X = np.array([0.1, 0.2, 0.3, 0.4])

SHARED = [
    "r.random((2, 3))",
    "r.random()",
    "r.standard_normal(x.shape)",
    "r.standard_normal()",
    "r.normal(size=3)",
    "r.normal(x * 2, x + 1)",
    "r.normal(1, 0, ())",
    "r.normal(x.sum(), 0.5, (3, 4))",
    "r.normal(x[:, None].astype('f4'), [1, 2, 3])",
    "r.uniform(-1, 1, 5)",
    "r.uniform(-x, float(x.sum()))",
    "r.gumbel(size=4)",
    "r.laplace(x, 2)",
    "r.exponential()",
    "r.exponential(x * 2, (2, 4))",
    "r.poisson(3)",
    "r.poisson(x * 100)",
    "r.binomial(1, 0.8, (3, 3))",
    "r.binomial(60, x * 2.5)",
    "r.binomial(0, 0.0)",
    "r.permutation(7)",
    "r.permutation(x * 2)",
    "r.shuffle(x)",
    "r.choice(9)",
    "r.choice(9, (2, 2))",
    "r.choice(x * 2)",
    "r.choice([3, 5, 8], 4)",
    "r.choice(range(3, 9), 2, replace=False)",
    "r.choice(40, 40, replace=False)",
    "r.choice(20_000, (20, 30), replace=False)",
    "r.choice(4, p=x / x.sum())",
    "r.choice(x, 50, p=(x / x.sum()).astype('f4'))",
    "r.choice(3, 20, p=[0.5, 0, 0.5])",
    "x[r.choice(4, p=x)] * r.random()",
]
NEW = [
    "r.random(5, np.float32)",
    "r.standard_normal(dtype='f4')",
    "r.lognormal(x, 2)",
    "r.gamma(x * 5, 2)",
    "r.beta(0.2, x * 5)",
    "r.integers(10)",
    "r.integers(10, dtype=int)",
    "r.integers(-(2**63), 2**63 - 1, 3, endpoint=True)",
    "r.integers(250, 256, 7, np.uint8)",
    "r.integers(-5, 5, 7, np.int16)",
    "r.integers(x.argmax(), (x * 100).astype(int), dtype='i4')",
    "r.binomial((x * 1000).astype(int), 0.3)",
    "r.choice(x.reshape(1, 4) * 2, 3, axis=1)",
    "r.choice(30, 5, replace=False, shuffle=False)",
    "r.choice(10_001, 10_001, replace=False)",
]
LEGACY = [
    "r.rand()",
    "r.rand(2, 3)",
    "r.randn(3)",
    "r.random_sample(2)",
    "r.randint(10)",
    "r.randint(3, 1 << 40, 5)",
    "r.randint(x.argmax(), size=6, dtype='i1')",
]
WITHOUT_A_KERNEL = [
    "r.wald(1, 2, 3)",
    "r.normal(size=0)",
    "r.choice(['a', 'b'])",
    "r.choice(4, 2, False, x)",
    "r.random(2), r.geometric(0.3), r.random(2)",
    "r.normal(x * 2), r.chisquare(2.0, size=2), r.normal(x * 3)",
    "r.binomial(500, 0.4, 3)",
]
REFUSED = [
    "r.normal(0, -1)",
    "r.normal(0, -0.0, 2)",
    "r.normal(0, x - 0.25)",
    "r.normal(x, size=3)",
    "r.normal(x[None], size=4)",
    "r.uniform(0, x / 0)",
    "r.exponential(-x)",
    "r.poisson(x * 1e20)",
    "r.gamma(x - 0.2)",
    "r.beta(x * 0, 1)",
    "r.binomial(3, x * 3)",
    "r.binomial(3, x * np.nan)",
    "r.binomial(1.5 * x, 0.5)",
    "r.choice(4, p=x * 2)",
    "r.choice(4, p=x * [-1, 2, 1, 1])",
    "r.choice(3, p=x * 1)",
    "r.choice(3, 4, replace=False)",
    "r.choice(0)",
    "r.random(-1)",
    "(r.randint if hasattr(r, 'rand') else r.integers)(x.argmin())",
    "(r.randint if hasattr(r, 'rand') else r.integers)(x.argmax() * 100, dtype='u1')",
]


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (ValueError, TypeError, OverflowError, IndexError) as error:
        return repr(error)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if type(ours) in (list, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def state_of(generator):
    return generator.get_state(legacy=False) if type(generator) is RandomState else generator.bit_generator.state


def compare(step, kind=Generator, bits=PCG64, inputs=(X, X, X), **options):
    """Returns the jitted step."""
    jitted, ours, theirs = rt.jit(step, **options), kind(bits(1)), kind(bits(1))
    for x in inputs:
        own, other = x.copy(), x.copy()
        with np.errstate(all="ignore"):
            assert_same(outcome(jitted, ours, own), outcome(step, theirs, other))
        assert_same(own, other)
        np.testing.assert_equal(state_of(ours), state_of(theirs))
    return jitted


def kernels_in(jitted):
    return sum(node.op == "draw" for executor in jitted._executors() for node in executor.graph.execution_order)


def step_of(expression):
    return eval(f"lambda r, x: ({expression})")


@pytest.mark.parametrize(
    ("kind", "expression"),
    [(Generator, text) for text in SHARED + NEW] + [(RandomState, text) for text in SHARED + LEGACY],
)
def test_a_kernel_draws_numpys_numbers(kind, expression):
    jitted = compare(step_of(expression), kind, strict=True)
    assert kernels_in(jitted)
    assert jitted.cache_info()[:2] == (2, 1)
    assert "node" not in jitted.explain()


@pytest.mark.parametrize("kind", [Generator, RandomState])
@pytest.mark.parametrize("bits", [PCG64, PCG64DXSM, MT19937, Philox, SFC64])
@pytest.mark.parametrize("tail", ["0", "x[r.permutation(4)[:1] // 2]"], ids=["in place", "before a check"])
def test_every_bit_generator(kind, bits, tail):
    assert kernels_in(compare(step_of(f"r.choice(9, 3), r.normal(size=3), r.random(700), {tail}"), kind, bits)) >= 3


@pytest.mark.filterwarnings("ignore:.*plain Python")
@pytest.mark.parametrize("kind", [Generator, RandomState])
@pytest.mark.parametrize("expression", WITHOUT_A_KERNEL + REFUSED)
def test_other_draws_and_errors_are_numpys(kind, expression):
    compare(step_of(f"r.normal(size=1), {expression}"), kind)


def test_the_global_generator_keeps_its_spare_normal():
    def run(step):
        np.random.seed(3)
        return [(step(), np.random.randn(count)) for count in (0, 1, 2, 1)]

    jitted = rt.jit(lambda: np.random.randn(3))
    assert_same(run(jitted), run(jitted.__wrapped__))
    assert kernels_in(jitted)


def test_sizes_and_parameters_that_change_need_no_trace_each():
    jitted, ours, theirs = (
        rt.jit(lambda r, n, s: (r.normal(0, s, n), r.integers(n, size=2))),
        *map(Generator, (PCG64(0), PCG64(0))),
    )
    for n in range(2, 9):
        assert_same(jitted(ours, n, n / 2), jitted.__wrapped__(theirs, n, n / 2))
    assert jitted.cache_info().traces == 2
    with pytest.raises(ValueError, match="scale < 0"):
        jitted(ours, 3, -1.0)


def test_a_missed_guard_or_an_error_midway_draws_once():
    def step(r, x):
        noise = r.normal(size=3)
        gradient = rt.grad(lambda y: (y * y).sum() if y.sum() > 0 else y.sum())(x)
        return noise, gradient, x[(x * 9).astype(int)], r.random(2)

    assert kernels_in(compare(step, RandomState, inputs=[X, X, -X, X * 9, X]))


@pytest.mark.parametrize(
    "expression",
    [
        "x * 2 if r.random() < 2 else x",
        "[x, x, x][r.integers(1)] + r.random(4)",
        "r.permutation(3).tolist()",
        "x[r.integers(2) :][:2] * 2",
        "rt.grad(lambda y: (y * r.random(4) * r.wald(1, 2)).sum())(x)",
    ],
)
def test_numbers_that_python_needs_do_not_end_the_block(expression):
    jitted = compare(step_of(expression), strict=True)
    assert "node" not in jitted.explain()


def scanned(r, x):
    return rt.scan(lambda y, _: (y + r.normal(size=4), r.choice(4, p=x)), x, length=5)


def until_a_six(r, x):
    return rt.while_loop(lambda y: y.max() < 5, lambda y: np.maximum(y, r.choice(6, 4)), x)


def in_one_branch(r, x):
    return rt.cond(r.random(1)[0] < 0.5, lambda: x + r.normal(size=4), lambda: x * 2), r.random(1)


def metropolis(r, x):
    point, chain = 0.0, []
    for _ in range(200):
        proposal = point + r.uniform(-1, 1)
        if r.exponential() > (proposal * proposal - point * point) / 2:
            point = proposal
        chain.append(point)
    return chain


def differentiated(r, x):
    def loss(y):
        y = rt.scan(lambda y, _: (y * r.choice(3, 4), None), y, length=3)[0]
        y = rt.recompute(lambda y: y * r.choice(3, 4))(y)
        return rt.cond(y.sum() >= 0, lambda: y * r.choice(3, 4), lambda: y).sum()

    return rt.grad(loss)(x)


def mapped(r, x):
    return rt.vmap(lambda y: y + r.normal(size=2))(x)


@pytest.mark.parametrize("kind", [Generator, RandomState])
@pytest.mark.parametrize("step", [scanned, until_a_six, in_one_branch, metropolis, differentiated, mapped])
def test_draws_in_subgraphs(kind, step):
    jitted = compare(step, kind, Philox, inputs=[X] * 6, strict=True)
    assert jitted.cache_info()[:2] == (5, 1)
    assert "node" not in jitted.explain()


@pytest.mark.filterwarnings("ignore:.*plain Python")
def test_a_generator_that_a_body_makes_starts_anew_in_each_iteration():
    compare(lambda r, x: rt.scan(lambda y, _: (y, np.random.default_rng(0).random(2)), x, length=3))


@pytest.mark.filterwarnings("ignore:.*plain Python")
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: rt.grad(lambda y: rt.scan(lambda y, _: (f(y), None), y, length=3)[0].sum()),
        lambda f: rt.grad(lambda y: rt.cond(y.sum() > 0, lambda: f(y), lambda: y).sum()),
        lambda f: rt.grad(lambda y: rt.vmap(f)(y[None]).sum()),
        rt.jacrev,
    ],
    ids=["scan", "cond", "vmap", "jacrev"],
)
def test_a_gradient_rule_that_draws_in_a_subgraph(derivative):
    noisy, current = rt.custom_vjp(lambda y: y), [None]
    noisy.defvjp(lambda y: (y, None), lambda _, g: (g * current[0].choice(5, 4),))
    gradient = derivative(noisy)

    def step(r, x):
        current[0] = r
        return gradient(x)

    compare(step)


def test_generators_that_come_to_share_their_state():
    def run(step):
        a, b = PCG64(0), PCG64(1)
        return [step(Generator(a), RandomState(other)) for other in (b, b, a, b, a)]

    jitted = rt.jit(lambda a, b: (a.random(2), b.rand(2), a.random(2)))
    assert_same(run(jitted), run(jitted.__wrapped__))


def test_threads_never_get_the_same_numbers():
    rng, matrix, done = np.random.default_rng(0), np.zeros((200, 200)), threading.Event()
    step = rt.jit(lambda: (rng.random(3), matrix @ matrix, matrix[rng.integers(5, size=1, endpoint=True) * 0]))

    def plainly():
        return np.concatenate([rng.random(3) for _ in iter(lambda: done.wait(1e-4), True)] + [[]])

    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(plainly)
        try:
            ours = np.concatenate([step()[0] for _ in range(200)])
        finally:
            done.set()  # or a failure would wait for the pool for ever
    assert kernels_in(step)
    assert not set(ours) & set(others.result())


def test_a_numpy_that_draws_otherwise_makes_its_own_draws(monkeypatch):
    class Other(graph_draws.rules.Generator):
        normal = graph_draws.rules.Generator.laplace

    monkeypatch.setitem(graph_draws._RULES, Generator, Other)
    monkeypatch.setattr(graph_draws, "_matches_numpy", graph_draws._matches_numpy.__wrapped__)
    assert not kernels_in(compare(step_of("r.normal(size=3)")))


@pytest.mark.parametrize("draw", ["r.random(x.shape)", "r.rayleigh(size=x.shape)"])
def test_draws_in_a_loop_are_not_all_kept(draw):
    def step(r, x, draw=step_of(draw)):  # noqa: B008
        for _ in range(20):
            x = 0.5 * x + draw(r, x)
        return x

    jitted, x = rt.jit(step), np.zeros(500_000)
    tracemalloc.start()
    try:
        jitted(Generator(PCG64(0)), x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + max(executor.graph.arena_size for executor in jitted._executors()) < 12 * x.nbytes


def test_the_check_predicts_draws(monkeypatch):
    monkeypatch.setenv("OPRUNTIME_CHECK", "1")
    assert kernels_in(compare(step_of("r.wald(1, 2, 2), r.normal(x * 2)"), RandomState))
