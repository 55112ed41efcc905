"""What cannot be replayed runs as plain Python with one warning, or raises `TraceError` under `strict`."""

import inspect
import math
import random
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt
from support.outcomes import assert_same

X = np.arange(3.0)


def returned_generator(state, x):
    state.w += x
    return (2 * item for item in state.w)  # here


def frame_reader(state, x):
    state.w += x
    return [eval("x.sum()")]  # here


def own_variables(state, x):
    state.w += x
    return list(locals())  # here


def _halves(x):
    x += (yield x / 2) or 1


def generator_that_receives(state, x):
    state.w += x
    return list(_halves(state.w))


CONSTRUCTS = {
    returned_generator: "a generator that outlives",
    frame_reader: r"eval\(\), which reads the frame",
    own_variables: r"locals\(\)",
}


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return next((first + index, line.strip()) for index, line in enumerate(lines) if "# here" in line)


def history(step):
    state = SimpleNamespace(w=np.zeros(3))
    return [list(step(state, X + i)) for i in range(5)], state


@pytest.mark.parametrize("step", CONSTRUCTS)
def test_one_warning_quotes_the_line_and_names_the_construct(step):
    f, (number, text) = rt.jit(step), marked_line(step)
    with pytest.warns(RuntimeWarning, match=f"{step.__name__} runs as plain Python.*{CONSTRUCTS[step]}") as caught:
        assert_same(history(f), history(step))
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, number)]
    assert text in str(caught[0].message) and text in f.explain() and f.cache_info().hits == 0


@pytest.mark.parametrize("step", CONSTRUCTS)
def test_strict_raises_on_every_call_and_writes_nothing(step):
    f, state = rt.jit(step, strict=True), SimpleNamespace(w=np.zeros(3))
    for _ in range(20):
        with pytest.raises(rt.TraceError, match=rf"{CONSTRUCTS[step]}.*test_fallback\.py, line {marked_line(step)[0]}"):
            f(state, X)
    assert not state.w.any()


def test_strict_puts_back_what_the_call_wrote_before_its_host_nodes():
    class State:
        __slots__ = ("__dict__", "slot")
        made = 0

    def step(x):
        nonlocal count
        count, State.made, State.new, state.slot, state.t = count + 1, 1, 1, 1, state.t + 1
        state.losses.append(state.rng.normal() + state.dice.random())
        state.w += x
        print(end="")
        state.w *= 2
        state.table[1, count] = 0
        return frame_reader(state, x)

    count, state = 0, State()
    vars(state).update(w=np.ones(3), t=0, losses=[], table={}, rng=np.random.default_rng(0), dice=random.Random(0))
    f = rt.jit(step, strict=True)
    for _ in range(3):
        with pytest.raises(rt.TraceError, match="eval"):
            f(X)
    assert (count, State.made, state.t, state.losses, state.table, list(state.w)) == (0, 0, 0, [], {}, [1, 1, 1])
    assert not hasattr(State, "new") and not hasattr(state, "slot")
    assert (state.rng.random(), state.dice.random()) == (np.random.default_rng(0).random(), random.Random(0).random())


def test_a_raise_in_a_branch_that_is_not_taken_is_named():
    def refuse():
        raise KeyError("negative")  # here

    with pytest.warns(RuntimeWarning, match=f"a raise of KeyError.*negative.*line {marked_line(refuse)[0]}"):
        assert rt.jit(lambda x: rt.cond(x[0] < 0, refuse, lambda: x))(X) is X


def test_a_fault_in_the_tracer_costs_only_the_replay(monkeypatch):
    f = rt.jit(lambda x: x + 1)
    monkeypatch.setattr(sys.modules[type(f).__module__], "trace_block", None)
    with pytest.warns(RuntimeWarning, match="a fault in opruntime, TypeError"):
        assert f(X)[2] == 3


def test_the_step_cannot_catch_a_strict_refusal():
    def step(state, x):
        try:
            print(end="")
            return frame_reader(state, x)
        except Exception:
            return None

    with pytest.raises(rt.TraceError, match="eval"):
        rt.jit(step, strict=True)(SimpleNamespace(w=np.zeros(3)), X)


def test_strict_allows_host_nodes_and_the_steps_own_exceptions(capsys):
    @rt.jit(strict=True)
    def step(x):
        print(x.sum())
        if x[0] > 0:
            raise KeyError("mine")

    step(X)
    with pytest.raises(KeyError, match="mine"):
        step(X + 1)
    assert capsys.readouterr().out == "3.0\n6.0\n"


def test_explain_lists_every_reason_and_only_the_first_warns():
    def step(state, x):
        print(end="")
        return frame_reader(state, x) + own_variables(state, x) + generator_that_receives(state, x)

    f = rt.jit(step)
    with pytest.warns(RuntimeWarning) as caught:
        assert_same(history(f), history(step))
    assert len(caught) == 1
    assert [part in f.explain() for part in ("host node: print", "eval()", "locals()", "value of a `yield`")] == [
        True
    ] * 4


def ranks():
    return [np.ones((1,) * rank) for rank in range(1, 60)]


def test_a_function_that_keeps_missing_stops_tracing():
    f = rt.jit(lambda x: x + 1)
    with pytest.warns(RuntimeWarning, match="traced 12 times, and now x was a numpy float64 array") as caught:
        assert [f(x).shape for x in ranks()] == [x.shape for x in ranks()]
    assert [warning.filename for warning in caught] == [__file__]
    assert f(X)[2] == f(X)[2] == 3 and f.cache_info() == (0, 12, 0, 0)
    f.cache_clear()
    assert f(X)[2] == f(X)[2] == 3 and f.cache_info() == (1, 1, 0, 1)


def test_strict_raises_where_it_would_stop_tracing_and_keeps_its_graphs():
    f = rt.jit(lambda x: x + 1, strict=True)
    with pytest.raises(rt.TraceError, match="traced 12 times"):
        list(map(f, ranks()))
    assert f(ranks()[0]) == 2 and f.cache_info().hits == 1


def test_replays_earn_more_traces():
    f = rt.jit(lambda x: x + 1)
    with warnings.catch_warnings(action="error"):
        for x in ranks()[:24]:
            for _ in range(30):
                f(x)
    assert f.cache_info().traces == 24


def test_a_step_that_is_all_host_calls_gives_up():
    def step(items):
        return [next(items) for _ in range(100)]

    f, items = rt.jit(step), iter(range(1000))
    with pytest.warns(RuntimeWarning, match="gains nothing"):
        assert [item for _ in range(10) for item in f(items)] == list(range(1000))
    assert f.cache_info().size == 0


def test_a_loop_that_hands_each_number_to_the_host_gives_up():
    def step(x):
        total = 0
        for item in x:
            total += math.erf(item) if len(str(item)) > 3 else 0
        return total

    f, x = rt.jit(step), np.arange(60) / 4
    with pytest.warns(RuntimeWarning, match="gains nothing"):
        assert [f(x + k) for k in range(6)] == [step(x + k) for k in range(6)]


def test_python_with_little_array_work_is_traced_only_a_few_times():
    def step(key):
        return len([str(k) for k in range(3000)]) + len(key)

    f = rt.jit(step, dynamic=False)
    with pytest.warns(RuntimeWarning, match="it has been traced"):
        assert [f("a" * k) for k in range(10)] == list(range(3000, 3010))
    assert f.cache_info().traces <= 5


def test_a_loop_over_many_unlike_layers_with_a_host_node_in_each_replays():
    layers = [np.ones((1,) * rank) for rank in range(1, 30)]

    @rt.jit(strict=True)
    def step(x):
        for layer in layers:
            print(end="")
            x = x + layer.sum()
        return x

    assert [step(X)[0] for _ in range(3)] == [29] * 3 and step.cache_info().hits == 2


def test_a_step_with_more_ops_than_a_graph_may_have(monkeypatch):
    def step(x):
        for _ in [None] * 3000:
            x = x + 1
        return x

    monkeypatch.setattr("opruntime.primitives.dispatch.Recorder.most_nodes", 1000)
    f = rt.jit(step)
    with warnings.catch_warnings(action="ignore"):
        assert [f(X)[0] for _ in range(3)] == [3000] * 3
    with pytest.raises(rt.TraceError, match="more than 1,000 ops"):
        f.graph(X)
