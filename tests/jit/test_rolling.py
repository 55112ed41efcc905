"""Plain loops that are traced for one iteration, and not for each."""

import copy

import numpy as np
import pytest

import opruntime as rt
from jit.rolling_cases import ROLLED, UNROLLED, cell


def arguments(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 4)), rng.normal(size=(4, 4)) / 2


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray | np.generic | float):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-12, strict=True)
    else:
        assert found == expected


def check(case, step, given):
    own = copy.deepcopy(given)
    assert_same((step(*own), own), (case(*given), given))


def kernels(case, n):
    return len(rt.jit(case).graph(*arguments(n)).execution_order)


@pytest.mark.parametrize("case", ROLLED.values(), ids=ROLLED)
def test_a_loop_rolls(case):
    step = rt.jit(case, strict=True)
    for seed in range(2):
        check(case, step, arguments(67, seed))
    assert step.cache_info()[:2] == (1, 1)
    assert kernels(case, 127) <= kernels(case, 67)


@pytest.mark.parametrize("case", UNROLLED.values(), ids=UNROLLED)
def test_a_loop_that_cannot_roll_is_right(case):
    step = rt.jit(case)
    for seed in range(3):
        check(case, step, arguments(48, seed))


@pytest.mark.parametrize(
    "name",
    ["over_a_range", "over_rows_and_back", "writes_by_the_counter", "a_triangle", "appends", "a_gradient_around"],
)
def test_a_new_length_needs_no_trace(name):
    step = rt.jit(ROLLED[name], strict=True)
    for n in (20, 21, 9, 50, 33, 12):
        check(ROLLED[name], step, arguments(n))
    assert step.cache_info().traces == 2


def test_the_items_of_a_list_are_the_arrays_that_variables_hold():
    def step(xs, w):
        hs, h = [], np.zeros(4)
        for x in xs:
            h = cell(h, x, w)
            hs.append(h)
        return hs, h

    hs, h = rt.jit(step, strict=True)(*arguments(64))
    assert hs[-1] is h
    before = hs[4].copy()
    hs[5][:] = 0
    np.testing.assert_array_equal(hs[4], before)


def test_they_still_are_when_the_length_changes():
    def step(xs, w):
        hs = [h := w * 2]
        for x in xs:
            hs.append(h := cell(h, x, w))
        return hs[2:], hs[::-1], list(hs), h

    jitted = rt.jit(step, strict=True)
    for n in (64, 65, 66):
        part, back, hs, h = jitted(*arguments(n))
        assert hs[-1] is back[0] is part[-1] is h
        assert hs[5] is back[-6] is part[3]


def test_branches_that_keep_parting_are_not_traced_for_every_path():
    source = "def step(xs):\n    for x in xs:\n        x *= 2\n"
    source += "        if x[0] > 0:\n            if x[1] > 1:\n                continue\n" * 40 + "        x += 1\n"
    exec(source, scope := {})
    check(scope["step"], rt.jit(scope["step"]), arguments(20)[:1])


def test_a_long_list_is_not_converted_for_a_few_of_its_items():
    tokens = [index % 4 for index in range(5000)]

    def step(xs, w):
        h = np.zeros(4)
        for t in range(len(xs)):
            h = cell(h, w[tokens[t]], w)
        return h

    assert kernels(step, 1000) < 50 < kernels(step, 60)


def test_a_while_writes_to_an_array_that_it_reads_by_another_name():
    def step(xs, first, w):
        t = 0
        while t < xs[1] @ xs[1] + 20:
            xs[0], t = t, t + 1
            w = cell(w, first / 100, w)
        return w

    jitted = rt.jit(step)
    for seed in range(2):
        (xs, w), (own, _) = arguments(2, seed), arguments(2, seed)
        assert_same(jitted(own, own[0], w), step(xs, xs[0], w))


def test_the_check_passes_on_an_exception_that_comes_after_a_rolled_loop(monkeypatch):
    def step(xs, w):
        for x in xs:
            w = cell(w, x, w)
        print(end="")
        raise KeyError

    monkeypatch.setenv("OPRUNTIME_CHECK", "1")
    with pytest.raises(KeyError), pytest.warns(RuntimeWarning, match="cannot check"):
        rt.jit(step)(*arguments(64))


def test_a_loop_overwrites_an_entry_of_an_outside_dict_whose_key_varies():
    def step(xs, w, table, key):
        table[key] = None
        for x in xs:
            table[key] = w = cell(w, x, w)

    jitted = rt.jit(step)
    for key in range(4):
        check(step, jitted, (*arguments(64), {}, key))


class Model:
    def __init__(self):
        self.w, self.steps, self.losses, self.rng = np.eye(4), 0, [], np.random.default_rng(0)

    def fit(self, xs):
        for x in xs:
            self.last = cell(x, self.rng.normal(size=4), self.w)
            self.w = self.w - 0.01 * np.outer(x, self.last) / (1 + self.steps)
            self.steps += 1
            self.losses.append(float(self.last @ self.last))


def test_attributes_lists_and_draws_from_outside():
    plain, jitted, (xs, _) = Model(), Model(), arguments(200)
    fit = rt.jit(jitted.fit, strict=True)
    for _ in range(4):
        plain.fit(xs)
        fit(xs)
        assert_same(*[{**vars(model), "rng": model.rng.bit_generator.state} for model in (jitted, plain)])
    assert fit.cache_info().hits >= 2
    assert all(len(executor.graph.execution_order) < 50 for executor in fit._executors())


def test_a_long_loop_that_cannot_roll_is_not_unrolled():
    def step(xs, w):
        a, b = xs[0], xs[1]
        for _ in range(3000):
            b[:] = cell(a, a, w)
            a, b = b, a

    jitted = rt.jit(step)
    check(step, jitted, arguments(2))
    assert "host node: next" in jitted.explain()


def test_a_long_loop_rolls_on_any_device(xp):
    def step(x):
        states = []
        for t in range(1500):
            x = xp.sin(x) * 0.5 + xp.cos(x) * 0.25 + t / 1500
            states.append(x.sum())
        return x, xp.stack(states)

    x = xp.arange(4.0)
    for found, expected in zip(rt.jit(step, strict=True)(x), step(x), strict=True):
        assert type(found) is type(expected)
        np.testing.assert_allclose(found.tolist(), expected.tolist())
    assert len(rt.jit(step).graph(x).execution_order) < 50


def test_explain_says_why_a_loop_did_not_roll_and_where_python_computes():
    def by_key(xs, w):
        hs = {-1: np.zeros(4)}
        for t in range(len(xs)):
            hs[t] = cell(hs[t - 1], xs[t], w)
        return hs[t]

    def share(xs, w):
        count = 0
        for x in xs:
            count += 1 if cell(x, x, w)[0] > 0 else 0
        return count / len(xs)

    for step, line, note in ((by_key, 2, "loop not rolled"), (share, 4, "depends on values")):
        check(step, jitted := rt.jit(step), arguments(64))
        assert f"{note} (at {__file__}, line {step.__code__.co_firstlineno + line})" in jitted.explain()


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_list_gains_one_view_or_a_new_one_in_each_iteration(is_fresh):
    def step(xs, w):
        views, turned = [], w.T
        for x in xs:
            w += cell(x, x, w)
            views.append(w.T if is_fresh else turned)
        return views

    f = rt.jit(step)
    assert len(set(map(id, f(*arguments(60))))) == (60 if is_fresh else 1)
    assert ("not rolled" in f.explain()) == is_fresh
