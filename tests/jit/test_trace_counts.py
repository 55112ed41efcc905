"""What does and does not cost a new trace."""

import json
import math
import os
import textwrap
import time
import warnings
from collections import Counter, OrderedDict
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opruntime as rt
from support.outcomes import assert_same

X = np.arange(3.0)


def traces(function, calls, **options):
    f = rt.jit(function, **options)
    for arguments in calls:
        assert_same(f(*arguments), function(*arguments))
    return f.cache_info().traces


def steps_per_call(f):
    return len(f._start.blocks[0].check.steps)


@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (True, 1), (False, 6)])
def test_sizes_and_scalars(dynamic, count):
    calls = [(np.ones((n, 3)), 0.5**n, n) for n in range(4, 10)]
    assert traces(lambda x, rate, t: x.sum(0) * rate / len(x) + 0.9**t, calls, dynamic=dynamic) == count


def test_sizes_zero_and_one_get_graphs_of_their_own():
    calls = [(np.ones(m), np.ones(n)) for m, n in [(2, 2), (3, 3), (1, 3), (3, 1), (0, 0), (5, 5), (1, 4), (0, 0)]]
    assert traces(lambda a, b: a + b, calls) == 5


def test_a_branch_keeps_a_graph_for_each_side():
    assert traces(lambda x, t: x * t if t % 2 else x - t, [(X, t) for t in range(20)]) == 3


def test_a_stride_that_changes_becomes_a_run_time_value():
    assert traces(lambda x: x * 2, [(np.ones((4, n))[:, :-1],) for n in range(4, 12)]) == 2


def test_read_only_overlaps_cost_nothing():
    text = np.arange(100)
    windows = sliding_window_view(text, 8)
    assert traces(lambda a, b: a * b + text[:8], [(windows[i], windows[2 * i + 1]) for i in range(12)]) == 1


def test_written_overlaps_that_move():
    def step(a, b):
        a += b

    f, mine, theirs = rt.jit(step), np.ones(40), np.ones(40)
    for i in range(12):
        f(mine[i : i + 20], mine[13:33])
        step(theirs[i : i + 20], theirs[13:33])
    assert (mine == theirs).all() and f.cache_info().traces == 1


def test_a_scalar_that_cannot_be_dynamic_falls_back_and_leaves_the_others_dynamic():
    calls = [(X, 1 + i // 5, 0.1 * i) for i in range(10)]
    assert traces(lambda x, n, rate: x * len(json.dumps(n * 9)) * rate, calls) == 3


def test_python_can_read_what_follows_from_scalars_alone():
    def step(x, rate):
        return x[: int(np.ceil(np.sqrt(x.size)))] * (2 if np.exp(rate) > 2 else math.sqrt(rate))

    assert traces(step, [(np.ones(n), rate) for n, rate in [(4, 0.1), (9, 1.0), (9, 1.0), (10, 0.2)]]) == 3


def test_a_reshape_that_is_a_view_for_one_size_only():
    def step(x):
        part = (x * 1)[1:, ::2]
        part.T.reshape(-1)[0] = -1
        return part

    assert traces(step, [(np.ones((n, 5)),) for n in (3, 4, 2, 5, 2, 6)]) == 3


def test_errors_of_dynamic_values_are_pythons_and_numpys():
    f = rt.jit(lambda x, y, k: (x + y) * (1 / k))
    for n in (2, 3, 4):
        f(np.ones(n), np.ones(n), n)
    with pytest.raises(ZeroDivisionError):
        f(X, X, 0)
    with pytest.raises(ValueError, match=r"\(3,\).*\(5,\)"):
        f(X, np.ones(5), 1)
    before = f.cache_info()
    assert f(np.ones(7), np.ones(7), 8)[0] == 0.25 and f.cache_info().hits == before.hits + 1 and before.size == 2


def test_a_branch_on_a_size_found_late():
    assert traces(lambda x: x.sum() if x[x > 1].size > 1 else x.max(), [(X + i % 2,) for i in range(8)]) == 2


def test_unused_data_costs_nothing_on_each_call():
    def step(x):
        return x * world.rows[5][0] + world.tables["scale"] + world.prices[-1]

    def guard_length(count):
        world.rows, world.prices = [X] * count, [1.0] * count
        world.tables, world.unnamed = {"scale": 2, **dict.fromkeys(range(count), X)}, [X.copy() for _ in range(count)]
        f = rt.jit(step)
        f(X)
        world.prices.append(1.0)
        world.rows[6] = world.tables["other"] = None
        assert_same(f(X), step(X))
        assert f.cache_info().traces == 1
        return steps_per_call(f)

    world = SimpleNamespace()
    assert guard_length(100) == guard_length(10_000)


@pytest.mark.parametrize("kind", [set, Counter, OrderedDict.fromkeys, lambda ids: bytearray(len(ids))])
def test_large_data_of_other_kinds_is_checked_only_once_it_is_used(kind):
    def step(x, use):
        return x * use(world.data) if use else x

    f, world = rt.jit(step), SimpleNamespace(data=kind(range(2000)))
    f(X, None)
    world.data = kind(range(3000))
    f(X, None)
    assert f.cache_info().traces == 1
    for use in (len, lambda data: type(data) is set, lambda data: 25 in data, lambda data: sum(data)):
        for size in (2000, 3000):
            g, world.data = rt.jit(step), kind(range(size))
            assert_same(g(X, use), step(X, use))
    g(X, len)
    world.data.clear()
    assert not g(X, len).any()


def test_many_small_unused_lists_are_not_checked():
    rows = [[[1.0] * 20 for _ in range(20)] for _ in range(20)]
    f = rt.jit(lambda x: x * rows[19][19][19])
    f(X)
    assert steps_per_call(f) < 40
    rows[19][19][19] = 2.0
    assert f(X)[1] == 2


def test_an_entry_that_changes_but_is_never_read():
    calls = [({"x": X, "name": f"batch {i}", "sizes": [0] * i},) for i in range(10)]
    assert traces(lambda batch: batch["x"] * 2, calls) == 1


def test_a_log_is_appended_to_on_every_call():
    def step(x):
        log.append(("ran", x.shape[0]))
        return x + 1

    f, log = rt.jit(step), []
    for n in (2, 2, 3, 4, 5):
        f(np.ones(n))
        log.append("called")
    assert [entry for entry in log if entry != "called"] == [("ran", n) for n in (2, 2, 3, 4, 5)]
    assert type(log[-2][1]) is int and f.cache_info().traces == 2


def test_a_log_that_grows_by_addition():
    def step(x):
        owner.log += [1]
        return x + 1

    f, owner = rt.jit(step), SimpleNamespace(log=[])
    for _ in range(10):
        f(X)
    assert owner.log == [1] * 10 and f.cache_info().traces == 1


def test_a_new_generator_on_each_call():
    def step(x, rng):
        return x + rng.normal(size=3) * rng.random()

    f = rt.jit(step)
    for seed in range(6):
        ours, theirs = np.random.default_rng(seed), np.random.default_rng(seed)
        assert_same((f(X, ours), ours.random()), (step(X, theirs), theirs.random()))
    assert f.cache_info().traces == 1


def test_the_whole_part_of_a_float_keeps_one_graph():
    assert traces(lambda x, t: x * 0.5 ** int(t / 10), [(X, t) for t in range(20)]) == 2


def test_arithmetic_on_a_drawn_float_needs_no_host():
    graph = rt.jit(lambda x: x * (1 - np.random.rand() / 2)).graph(X)
    assert not any(node.is_host for node in graph.execution_order)


@pytest.mark.parametrize(("unused", "bad"), [(lambda t: math.log(t), -1.0), (lambda t: 2.0**t, 1e9), (round, math.nan)])
def test_arithmetic_whose_result_is_not_used_still_raises(unused, bad):
    def step(w, t):
        unused(t)
        w += 1

    f, w = rt.jit(step), np.zeros(1)
    for t in (1.0, 2.0, 3.0):
        f(w, t)
    with pytest.raises((ValueError, OverflowError)):
        f(w, bad)
    f(w, 4.0)
    assert w == 4 and f.cache_info().traces == 2


def test_the_line_that_needs_a_changing_number_is_named():
    f = rt.jit(step := lambda x, t: sum([x] * t))
    for t in range(1, 4):
        f(X, t)
    assert f.explain().endswith(f"(at {__file__}, line {step.__code__.co_firstlineno})")


def test_the_end_of_a_growing_history_needs_no_more_traces():
    losses = []

    @rt.jit
    def step(x):
        losses.append(x.sum())
        return np.mean(losses[-3:]) - losses[-2] if len(losses) > 1 else 0.0

    assert [step(np.full(1, i, float)) for i in range(30)][2:] == [0] * 28
    assert len(losses) == 30 and step.cache_info().traces <= 4


def test_equal_values_of_the_standard_library_share_a_trace():
    f = rt.jit(lambda x, share, path: x * float(share) * len(path.name))
    assert [f(np.ones(1), Fraction(1, n), Path("ab"))[0] for n in (2, 2, 4, 4)] == [1, 1, 0.5, 0.5]
    assert f.cache_info().traces == 2


def test_state_that_is_written_and_never_read_costs_no_second_trace():
    class Layer:
        def forward(self, x):
            self.x, self.y = x, np.tanh(x)
            return self.y

    f, layer = rt.jit(Layer.forward), Layer()
    assert all(f(layer, X + i) is layer.y for i in range(4)) and f.cache_info().traces == 1


def test_one_entry_of_a_large_dict_is_written_at_no_cost_for_the_others():
    def guard_length(count):
        table = dict.fromkeys(range(count), X.copy())
        f = rt.jit(lambda x: table.__setitem__(3, table[3] + x))
        f(X), f(X)
        assert table[3].tolist() == [0, 3, 6] and f.cache_info().traces == 1
        return steps_per_call(f) + len(f._start.blocks[0].finish.steps)

    assert guard_length(100) == guard_length(10_000)


@pytest.mark.parametrize("is_loop", [True, False])
def test_a_branch_for_each_of_k_layers_needs_about_2k_graphs(is_loop):
    layers = 10
    body = "    if x[{0}] > 0:\n        w[{0}] += np.tanh(x).sum()\n    else:\n        w[{0}] -= np.exp(x).max()\n"
    source = "".join(map(body.format, range(layers)))
    if is_loop:
        source = f"    for k in range({layers}):\n" + textwrap.indent(body.format("k"), "    ")
    exec("def step(w, x):\n" + source, scope := {"np": np})
    f, mine, theirs = rt.jit(scope["step"], strict=True), np.zeros(layers), np.zeros(layers)
    for x in np.random.default_rng(0).standard_normal((200, layers)):
        f(mine, x), scope["step"](theirs, x)
    assert_same(mine, theirs)
    assert f.cache_info().size <= 2 * layers + 1 and f.cache_info().hits >= 185


def test_arithmetic_on_an_array_of_objects_is_part_of_the_graph():
    model = SimpleNamespace(parameters=np.array([np.ones(3), np.ones(2)], dtype=object))

    @rt.jit
    def step(x):
        model.parameters -= 0.5 * np.array([x, x[1:]], dtype=object)

    for _ in range(4):
        step(np.arange(3.0))
    assert [part.tolist() for part in model.parameters] == [[1, -1, -3], [-1, -3]]
    assert step.cache_info().traces == 1 and "host" not in step.explain()


def test_a_step_is_traced_inside_an_installed_decorator_that_calls_the_host_first():
    @rt.jit
    @mock.patch.dict(os.environ, TRACED="1")
    def step(x):
        return np.tanh(x) + len(os.environ["TRACED"])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert step(np.zeros(2)).tolist() == [1, 1]
    assert step.cache_info().size > 0 and "TRACED" not in os.environ


def test_a_rare_call_that_gains_nothing_does_not_end_the_replay():
    @rt.jit
    def step(x, is_reported):
        for _ in range(100 * is_reported):
            time.monotonic()
        return x + 1

    for call in range(400):
        step(np.zeros(2), call % 50 == 0)
    assert step.cache_info().hits > 390


def test_scipy_and_numpys_generators_take_the_arrays_of_a_step_on_the_gpu(cuda):
    stats, rng = pytest.importorskip("scipy.stats"), np.random.default_rng(0)
    step = rt.jit(lambda x: stats.norm.logpdf(x + 1) + rng.normal(2 * x))
    for twin in [np.random.default_rng(0)] * 3:
        expected = stats.norm.logpdf(np.arange(3.0) + 1) + twin.normal(2 * np.arange(3.0))
        np.testing.assert_allclose(step(cuda.arange(3.0)).get(), expected)


def test_rows_are_written_in_place_between_index_checks(xp):
    def step(users, items, pair):
        users[pair[0]] -= items[pair[1]]
        items[(pair[1] + 1) % 50] -= users[pair[0]]

    f, tables = rt.jit(step), [xp.ones((5000, 8)), xp.ones((5000, 8))]
    f(*tables, xp.asarray([1, 2]))
    assert "host" not in f.explain() and f.graph(*tables, xp.asarray([1, 2])).arena_size < 4096
    assert [float(table.sum()) for table in tables] == [39992, 40000]


def test_a_bad_index_keeps_the_rows_written_before_it():
    def step(table, rows):
        table[rows[0]] += 1
        table[rows[1]] += 1

    f, table = rt.jit(step), np.zeros((5000, 8))
    f(table, np.array([0, 1]))
    with pytest.raises(IndexError, match="5000"):
        f(table, np.array([0, 5000]))
    assert table[:3, 0].tolist() == [2, 1, 0]


def test_token_ids_in_a_list_need_two_traces_and_no_resize():
    table = np.arange(40.0).reshape(20, 2)

    def step(ids):
        hot = np.zeros((20, 1))
        hot[ids[0]] = 1
        return table[ids[1]] + table[ids[2]] * table[ids[3]] + hot.T @ table, table[ids[4]]

    f, ids = rt.jit(step), [0] * 5
    for call in range(15):
        ids[call % 5] = call + 1
        (found, row), (expected, _) = f(ids), step(ids)
        assert (found == expected).all() and np.shares_memory(row, table[ids[4]])
    assert f.cache_info()[1:3] == (2, 0)
