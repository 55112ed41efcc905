"""`jit` as a decorator, its methods, and its switches."""

import copy
import gc
import inspect
import pickle
import sys
import weakref

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_host
from support.outcomes import outcome

X = np.arange(3.0)


@rt.jit
def double(x, factor=2):
    """Twice x."""
    return x * factor


class Model:
    def __init__(self):
        self.w = np.ones(3)

    @rt.jit(replay=False)
    def step(self, x):
        self.w -= x
        return self.w.sum()

    @rt.jit
    @staticmethod
    def negate(x):
        return -x


def test_it_looks_like_the_function():
    assert (double.__name__, double.__doc__, double.__module__) == ("double", "Twice x.", __name__)
    assert list(inspect.signature(double).parameters) == ["x", "factor"]


def test_it_can_be_copied_and_pickled():
    assert copy.deepcopy(double) is double
    assert pickle.loads(pickle.dumps(rt.jit(np.negative)))(X).tolist() == [0, -1, -2]


def test_a_method_has_the_same_methods():
    model = Model()
    assert model.step(X) == 0 and model.step.cache_info().traces >= 1
    assert [node.runtime_info.output_shape(0) for node in model.step.graph(X).inputs] == [(3,), (3,)]
    assert model.negate(X)[1] == -1


@pytest.mark.parametrize(
    ("options", "error"), [({"device": "gpu"}, ValueError), ({"device": 0}, ValueError), ({"dynamic": 1}, TypeError)]
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(error, match=next(iter(options))):
        rt.jit(np.negative, **options)


def test_a_wrong_argument_count_is_pythons_own_error():
    with pytest.raises(TypeError, match="missing 1 required"):
        double()


def test_counts():
    f = rt.jit(lambda x: x + 1)
    for n in (2, 2, 3, 4, 5, 4):
        f(np.ones(n))
    assert f.cache_info()._asdict() == {"hits": 4, "traces": 2, "resizes": 2, "size": 2}
    f.cache_clear()
    assert f.cache_info() == (0, 0, 0, 0)


def test_explain_names_the_argument_and_the_host_nodes():
    f = rt.jit(lambda params, mode: np.linalg.svd(params["w"])[1] if mode == "svd" else params["w"].sum())
    f({"w": np.eye(2)}, "sum")
    f({"w": np.eye(2)}, "svd")
    f({"w": np.eye(2, dtype=np.float32)}, "svd")
    text = f.explain()
    assert "trace 1: the first call" in text and "mode was 'sum', and is now 'svd'" in text
    assert "params['w'] was a numpy float64 array" in text
    assert f"host node: linalg.svd (at {__file__}" in text


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(sys.modules[type(double).__module__], "MOST_BLOCKS", 4)
    f = rt.jit(lambda x: x + 1)
    assert [f(np.ones((2,) * rank)).ndim for rank in range(1, 8)] == list(range(1, 8))
    assert f.cache_info().size == 4


def test_graph_and_profile_change_nothing(xp):
    def step(w, state):
        w[::2] += 1
        state["t"] += 1
        return w.sum()

    f, w, state = rt.jit(step), xp.zeros((4, 3))[:, ::2], {"t": 0}
    graph = f.graph(w, state)
    assert "sum" in str(f.profile(w, state))
    assert (float(w.sum()), state, f.cache_info()) == (0, {"t": 0}, (0, 0, 0, 0))
    assert to_host(rt.Executor(graph).run(w)) == [4]


def test_a_graph_lists_its_arguments_in_order_even_if_unused():
    tree = {"a": [np.ones(1), np.ones(2)], "b": np.ones(3)}
    graph = rt.jit(lambda tree, x: X.sum() + x).graph(tree, np.ones(4))
    assert [node.runtime_info.output_shape(0) for node in graph.inputs] == [(1,), (2,), (3,), (4,), (3,)]


def test_the_switch_that_disables_it(monkeypatch):
    monkeypatch.setenv("OPRUNTIME_DISABLE", "1")
    f = rt.jit(lambda x: float(x.sum()))
    assert f(X) == 3 and f.cache_info().traces == 0


def plain_arithmetic(model, x, n):
    return model.step(x) * n, x


def with_a_host_node(model, x, n):
    return str(model.step(x)), x * n


def with_a_branch(model, x, n):
    return x if model.step(x) * n > -5 else -x


def with_a_fallback(model, x, n):
    return list(locals()), model.step(x)


def with_an_error(model, x, n):
    return x[int(model.step(x)) - 9]


@pytest.mark.filterwarnings("ignore:.*runs as plain Python")
@pytest.mark.parametrize("step", [plain_arithmetic, with_a_host_node, with_a_branch, with_a_fallback, with_an_error])
def test_no_argument_or_result_is_kept_alive(step):
    f = rt.jit(step)
    for n in range(4):
        model, x = Model(), np.ones(3)
        references = [weakref.ref(item) for item in (model, model.w, x)]
        outcome(f, model, x, n)
        del model, x
        gc.collect()
        assert [reference() for reference in references] == [None] * 3


def test_no_pytorch_batch_is_kept_alive():
    torch = pytest.importorskip("torch")
    f, references = rt.jit(lambda batch: batch.numpy().sum() * 2), []
    for n in range(5):
        references.append(weakref.ref(batch := torch.full((3,), float(n))))
        assert f(batch) == 6 * n
    del batch
    assert [reference() for reference in references] == [None] * 5


def test_a_dropped_function_is_freed():
    def make():
        f = rt.jit(lambda x: x * f.scale)
        f.scale = 2
        assert f(X)[1] == 2
        return weakref.ref(f)

    reference = make()
    gc.collect()
    assert reference() is None


class TestDevices:
    def test_results_are_of_the_arguments_kind(self, cuda):
        f = rt.jit(lambda w, x: ((w * x).sum(), w * x))
        assert [type(result) for result in f(cuda.ones(3), X)] == [cuda.ndarray] * 2
        assert [type(result) for result in rt.jit(f, device="cuda")(X, X)] == [np.float64, np.ndarray]

    def test_hidden_state_chooses_the_device(self, cuda):
        weights = [cuda.ones(3)] * 100
        assert to_host(rt.jit(lambda x: x + weights[50])(X)).tolist() == [1, 2, 3]

    def test_cupy_arrays_are_refused_on_the_cpu(self, cuda):
        with pytest.raises(rt.DeviceError, match="x is on cuda:0"):
            rt.jit(lambda x: x + 1, device="cpu")(cuda.ones(3))


class TestTensors:
    def test_tensors_in_give_tensors_out(self, device):
        def step(state, x):
            state["w"] -= x
            state["last"] = x * 2
            return x.sum(), x[1:]

        f, state = rt.jit(step), {"w": rt.asarray(np.zeros(3), device)}
        for _ in range(3):
            total, tail = f(state, x := rt.asarray(X.copy(), device))
        tail += 1
        assert {type(item) for item in (total, tail, *state.values())} == {rt.Tensor}
        assert (state["w"].tolist(), state["last"].tolist(), x.tolist()) == ([0, -3, -6], [0, 2, 4], [0, 2, 3])

    def test_batches_sliced_from_one_tensor(self):
        data, f = rt.asarray(np.arange(40.0)), rt.jit(lambda batch: batch.sum())
        assert [float(f(data[i : 2 * i])) for i in range(2, 12)] == [sum(range(i, 2 * i)) for i in range(2, 12)]
        assert f.cache_info().traces == 2

    def test_a_tensor_reached_by_no_name_is_live(self):
        w = rt.asarray(np.ones(3))
        supply = iter(lambda: [w], None)

        def step(x):
            (found,) = next(supply)
            found *= 2
            return x * found

        f = rt.jit(step)
        assert f(X)[1] == 2
        w += 1
        assert (f(X)[1], w.tolist()) == (6, [6, 6, 6])

    def test_autocast_is_part_of_the_key(self):
        f, m = rt.jit(lambda m: m @ m), np.full((2, 2), 1.0001, np.float32)
        exact = f(m)
        with rt.autocast(np.float16):
            assert f(m)[0, 0] == 2 != exact[0, 0]
