import random
import sys

import numpy as np
import pytest
from numpy.random import randn

import opruntime as rt
from support.arrays import to_device, to_host
from support.host import assert_same, floats


def history(make_step, jit, sizes, device="cpu"):
    """The results of several calls, and the next number of each generator."""
    np.random.seed(1)
    random.seed(2)
    rng = np.random.default_rng(3)
    step = jit(make_step(rng))
    inputs = [to_device(floats(n, 2, dtype=np.float32), device) for n in sizes]
    return [(step(x), x) for x in inputs], np.random.rand(), random.random(), rng.random()


def filled(rng, x):
    rng.random(out=x, dtype=np.float32)


def seeded_inside(x):
    np.random.seed(x.shape[0])
    generators = np.random.default_rng(x.shape[0]), np.random.RandomState(4), np.random.Generator(np.random.Philox(5))
    return [x + generator.normal(size=2) for generator in (np.random, *generators)]


def window(x):
    start = np.random.randint(x.shape[0] - 1)
    return x[start : start + 2] * 2


STEPS = {
    "dropout": lambda rng: lambda x: x * (np.random.rand(*x.shape) > 0.5),
    "imported name": lambda rng: lambda x: x + randn(2),
    "generator": lambda rng: lambda x: x + rng.standard_normal(x.shape, np.float32) * rng.integers(9),
    "bound method": lambda rng: lambda x, draw=rng.uniform: x + draw(-1, 1, x.shape),
    "traced parameters": lambda rng: lambda x: (rng.normal(x, 1), rng.normal(x[:, :1], np.abs(x[0])), rng.poisson(3)),
    "choice": lambda rng: lambda x: (rng.choice(x, 3), np.random.choice(x.shape[0], size=2, replace=False)),
    "unused draws count": lambda rng: lambda x: [rng.random(3), rng.random(3), x + rng.random(2)][2],
    "python floats are weak": lambda rng: lambda x: x * rng.random() * np.random.uniform() * random.gauss(0, 1),
    "python ints": lambda rng: window,
    "permutation": lambda rng: lambda x: (x[rng.permutation(x.shape[0])], np.random.permutation(x)),
    "shuffle": lambda rng: lambda x: (rng.shuffle(x), np.random.shuffle(x[:, 0]), rng.shuffle(x, axis=1)),
    "out": lambda rng: lambda x: filled(rng, x),
    "seeded inside": lambda rng: seeded_inside,
    "into a library node": lambda rng: lambda x: np.linalg.eigvalsh(rng.random((2, 2)) + x[:2]),
    "in a branch": lambda rng: lambda x: rt.cond(x[0, 0] > 0, lambda: x + rng.random(2), lambda: x + np.zeros(2)),
}
SIZES = (3, 3, 3, 4, 5, 6, 7, 8)


def plain(step):
    return step


@pytest.mark.parametrize("name", STEPS)
def test_draws_follow_numpys_stream(name):
    steps = []
    got = history(STEPS[name], lambda step: steps.append(rt.jit(step)) or steps[0], SIZES)
    assert_same(got, history(STEPS[name], plain, SIZES))
    assert steps[0].cache_info().traces <= 2


@pytest.mark.parametrize("name", ["dropout", "shuffle"])
def test_on_each_device(name, device):
    assert_same(history(STEPS[name], rt.jit, SIZES[:3], device), history(STEPS[name], plain, SIZES[:3]))


def test_traced_parameters_with_the_kernels_on_each_device(device):
    make_step = STEPS["traced parameters"]
    assert_same(history(make_step, rt.jit(device=device), SIZES[:3]), history(make_step, plain, SIZES[:3]))


def test_a_branch_on_a_drawn_number_keeps_the_stream():
    def make_step(rng):
        return lambda x: (x[::-1] if rng.random() < 0.5 else x) * random.choice([1, 2]) + rng.random(2)

    assert_same(history(make_step, rt.jit, [3] * 8), history(make_step, plain, [3] * 8))


def test_a_generator_as_an_argument():
    jitted = rt.jit(lambda x, rng: x + rng.random(2))
    mine, theirs = ([np.random.default_rng(seed) for seed in range(2)] for _ in range(2))
    for index in (0, 0, 1, 0, 1):
        assert_same(jitted(floats(2), mine[index]), floats(2) + theirs[index].random(2))


def test_a_generator_without_a_seed_is_fresh():
    jitted = rt.jit(lambda x: x + np.random.default_rng().random(2))
    assert len({jitted(floats(2))[0] for _ in range(4)}) == 4


def test_the_devices_own_draws_are_fresh_and_follow_its_stream(device, xp, request):
    if device == "cuda":
        request.getfixturevalue("real_cupy")

    def step(x):
        return x + xp.random.randn(*x.shape)

    def results(function):
        xp.random.seed(5)
        return to_host([function(to_device(floats(4), device)) for _ in range(4)])

    assert_same(results(rt.jit(step)), results(step))


def shuffled_list(shuffle):
    shuffle(order := [0, 1, 2])
    return order


def rewound(rng):
    before, first = rng.bit_generator.state, rng.random()
    rng.bit_generator.state = before
    return first


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: shuffled_list(random.shuffle),
        lambda rng: shuffled_list(np.random.shuffle),
        lambda rng: random.sample(range(9), 2),
        lambda rng: str(rng.choice(["a", "b", "c"])),
        lambda rng: (np.random.rand(), np.random.get_state()[2]),
        lambda rng: rng.spawn(1)[0].random(),
        rewound,
        lambda rng: sys.modules["scipy.sparse"].random(2, 2, 1.0).toarray(),
        lambda rng: sys.modules["scipy.stats"].norm.rvs(size=2),
    ],
)
def test_draws_that_the_host_makes_keep_their_place_in_the_stream(draw):
    def make_step(rng):
        return lambda x: (x + rng.random(2) + np.random.rand(), draw(rng), x * rng.random() * np.random.rand(2))

    pytest.importorskip("scipy.stats")
    assert_same(history(make_step, rt.jit(strict=True), [3] * 5), history(make_step, plain, [3] * 5))
