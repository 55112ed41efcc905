"""What `rt.onnx.export` makes of a call: names, dimensions, weights, control flow, refusals and files."""

import os
import signal
from dataclasses import dataclass

import numpy as np
import pytest

import opruntime as rt
from opruntime import trees


def sample(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def agrees(model, function, *arguments):
    arrays = [leaf for leaf in trees.leaves(arguments) if isinstance(leaf, np.ndarray | np.generic)]
    for got, want in zip(model(*arrays), trees.leaves(function(*arguments)), strict=True):
        np.testing.assert_allclose(got, np.asarray(want), rtol=1e-4, atol=1e-5, strict=True)


class Net:
    def __init__(self, wrap=np.asarray):
        self.W, self.b, self.unused = wrap(sample(4, 3)), wrap(sample(3)), wrap(sample(9))

    def __call__(self, x):
        self.last_input = x
        return np.maximum(x @ self.W + self.b, 0)


@pytest.mark.parametrize("rows", [1, 4, 5])
@pytest.mark.parametrize("wrap", [np.asarray, rt.asarray])
@pytest.mark.parametrize("jit", [False, True])
def test_the_batch_axis_stays_free_and_weights_become_initializers(exported, rows, wrap, jit):
    net = Net(wrap)
    model = exported(rt.jit(net) if jit else net, sample(rows, 4))
    assert (model.inputs, model.outputs) == ({"x": ["x_dim0", 4]}, {"output": ["x_dim0", 3]})
    assert model.ops == ["MatMul", "Add", "Relu"]
    assert sorted(tensor.name.split(".")[-1] for tensor in model.graph.initializer) == ["W", "b"]
    assert not hasattr(net, "last_input")
    for other in (0, 1, 7):
        agrees(model, net, sample(other, 4))


def test_a_model_on_the_gpu(exported, cuda):
    agrees(exported(Net(cuda.asarray), cuda.asarray(sample(2, 4))), Net(), sample(5, 4))


def test_a_static_jit_gives_a_static_model(exported):
    assert exported(rt.jit(Net(), dynamic=False), sample(5, 4)).inputs == {"x": [5, 4]}


def test_nested_arguments_and_results_are_named_by_their_paths(exported):
    @dataclass
    class Batch:
        x: np.ndarray
        power: int

    def step(params, batch, scale):
        y = batch.x @ params["layers"][0] * scale
        return {"y": y**batch.power, "stats": (y.mean(), len(y), None), "scale": scale}

    model = exported(step, {"layers": [sample(4, 4)]}, Batch(sample(4, 4), 2), np.float32(2))
    assert list(model.inputs) == ["params.layers.0", "batch.x", "scale"]
    assert list(model.outputs)[:3] == ["y", "stats.0", "stats.1"]
    w, x = sample(3, 2), sample(5, 3)
    y, _, count, scale = model(w, x, np.float32(3))
    np.testing.assert_allclose(y, (x @ w * 3) ** 2, rtol=1e-5)
    assert (count, scale) == (5, 3)


def test_one_array_given_twice_by_keyword_is_two_inputs(exported):
    x = sample(3, 2).T
    model = exported(lambda a, *, b: (a - b, a, a), a=x, b=x)
    agrees(model, lambda a, b: (a - b, a, a), sample(4, 5), np.ones((4, 5), "float32"))


def test_attention_at_another_batch_size_and_length(exported):
    table, positions, w = sample(11, 8), sample(16, 8), sample(8, 24)

    def attend(ids, mask):
        batch, length = ids.shape
        x = (table[ids] + positions[:length]) @ w
        q, k, v = (part.reshape(batch, length, 2, 4).transpose(0, 2, 1, 3) for part in np.split(x, 3, -1))
        scores = np.where(mask[:, None, None, :], q @ k.swapaxes(-1, -2), -1e9) / length**0.5
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3).reshape(batch, length, -1)

    def inputs(*shape):
        return np.random.default_rng(0).integers(-11, 11, shape), sample(*shape) > -1

    model = exported(attend, *inputs(1, 5))
    assert list(model.inputs.values()) == [["ids_dim0", "ids_dim1"]] * 2
    for shape in ((3, 1), (2, 16)):
        agrees(model, attend, *inputs(*shape))
    with pytest.raises(Exception, match="out of data bounds"):
        model(np.full((1, 2), -12), np.ones((1, 2), bool))


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (lambda x: x.T, ["Transpose"]),
        (lambda x: x[:, ::-1], ["Slice"]),
        (lambda x: x[:, None], ["Unsqueeze"]),
        (lambda x: x.ravel(), ["Reshape"]),
        (lambda x: np.concatenate([x, -x, x], 1), ["Neg", "Concat"]),
        (lambda x: np.pad(x, 1), ["Pad"]),
    ],
)
def test_views_come_out_as_the_op_that_a_person_would_write(exported, function, ops):
    assert exported(rt.jit(function, dynamic=False), sample(3, 4)).ops == ops


def test_sizes_that_python_reads_are_declared(exported):
    def summed(x):
        return sum(x[:, t] for t in range(x.shape[1])) * round(x.shape[2] / 2)

    assert exported(summed, sample(2, 3, 4)).inputs == {"x": ["x_dim0", 3, 4]}
    w = sample(12, 2)
    assert exported(lambda x: x.reshape(len(x), -1) @ w, sample(1, 3, 4)).inputs == {"x": ["x_dim0", 3, 4]}


def test_what_a_shape_cannot_declare_is_checked_in_each_run(exported):
    def branching(x, y):
        return (x + y).mean() if len(x) > 3 else x.sum(), y

    model = exported(branching, sample(5), sample(5))
    agrees(model, branching, sample(9), sample(9))
    with pytest.raises(Exception, match=r"exported for inputs where \(x_dim0 > 3\) is True"):
        model.session.run(["output.1"], {"x": sample(2), "y": sample(2)})
    with pytest.raises(Exception, match="y_dim0 must equal x_dim0"):
        model(sample(4), sample(1))


def test_gradients(exported):
    def loss(params, ids, y):
        hidden = np.tanh(params["table"][ids].mean(1) @ params["w"])
        return np.mean((hidden[:, 1:] - y) ** 2)

    def inputs(rows):
        return {"table": sample(7, 4), "w": sample(4, 3)}, np.arange(rows * 3).reshape(rows, 3) % 7, sample(rows, 2)

    gradient = rt.value_and_grad(loss)
    agrees(exported(gradient, *inputs(5)), gradient, *inputs(9))


def test_branches_loops_and_sizes_that_depend_on_values(exported):
    w = sample(3)

    def shrink(x):
        def halve(carry):
            x, iterations = carry
            return rt.cond(
                iterations % 2 == 0, lambda: x / 2, lambda: x * 0.9 + w[iterations % 3] / len(x) / 99
            ), iterations + 1

        x, iterations = rt.while_loop(lambda carry: np.abs(carry[0]).max() > 1, halve, (x, 0))
        return x[x > 0], iterations

    model = exported(shrink, sample(4, 3, dtype="float64"))
    assert "Loop" in model.ops
    for scale in (0.01, 50):
        agrees(model, rt.jit(shrink), sample(6, 2, dtype="float64") * scale)


def test_every_cause_of_a_refusal_is_listed_and_nothing_changes(path):
    state = {"total": np.zeros(3), "last": np.zeros(3)}

    def step(x, z):
        x += 1
        state["total"] += x
        state["last"] = state["last"] + x
        return np.linalg.inv(np.diag(x)), np.random.rand(3), state["total"] + state["last"], z * z, "text"

    path.write_bytes(b"old")
    x, draws = np.ones(3), np.random.get_state()[1:3]
    with pytest.raises(rt.TraceError) as caught:
        rt.onnx.export(step, (x, np.ones(2, complex)), path)
    for cause in ("argument x", "['total']", "['last']", "linalg.inv", "rand", "complex128", "a str", __file__):
        assert cause in str(caught.value)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]
    np.testing.assert_equal((x, state["total"], np.random.get_state()[1:3]), (1, 0, draws))


def test_a_change_through_another_view_is_refused(path):
    memory = np.zeros(4)
    written, shifted = memory[:3], memory[1:]

    def through_memory(x):
        written[:] = x
        return shifted * 2

    with pytest.raises(rt.TraceError, match="reads and changes shifted"):
        rt.onnx.export(through_memory, (np.ones(3),), path)


def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        rt.onnx.export(np.negative, (np.ones(3),), path)


def test_a_counter_is_refused(path):
    class Counting:
        t = 0

        def step(self, x):
            self.t += 1
            return x * self.t

    counting = Counting()
    counting.t = 3
    with pytest.raises(rt.TraceError, match="changes a Python number"):
        rt.onnx.export(counting.step, sample(2), path)


class Stateful:
    calls = 0

    def __init__(self):
        self.is_on, self.total, self.table, self.seen, self.window = True, None, {}, [], [np.zeros(2)]
        self.rows = [None]

    def counts_from_its_class(self, x):
        self.calls += 1
        return x * self.calls

    def alternates(self, x):
        self.is_on = not self.is_on
        return x if self.is_on else -x

    def starts_from_none(self, x):
        self.total = x if self.total is None else self.total + x
        return self.total

    def adds_a_key(self, x):
        self.table["total"] = self.table.get("total", 0) + x
        return self.table["total"]

    def keeps_every_input(self, x):
        self.seen.append(x)
        return np.concatenate(self.seen)

    def slides(self, x):
        self.window.append(x)
        return self.window.pop(0) + x

    def leaves_nothing_that_it_reads(self, x):
        was_on, self.is_on = self.is_on, False
        self.window.append(x * 2)
        self.seen.append(x)
        self.total = self.window.pop() + self.is_on
        self.is_on, self.rows[0] = was_on, x
        return self.total


@pytest.mark.parametrize(
    "name", ["counts_from_its_class", "alternates", "starts_from_none", "adds_a_key", "keeps_every_input", "slides"]
)
def test_state_that_the_next_call_would_read_is_refused(path, name):
    with pytest.raises(rt.TraceError, match="reads and changes"):
        rt.onnx.export(getattr(Stateful(), name), sample(2), path)


def test_state_that_is_put_back_or_never_read_is_no_obstacle(exported):
    step = Stateful().leaves_nothing_that_it_reads
    agrees(exported(step, sample(2)), step, sample(5))


def test_the_gradient_of_a_model_that_keeps_its_input(exported):
    net = Net()
    net.last_input = None

    def slope(x):
        return rt.grad(lambda net: net(x).sum())(net).W

    agrees(exported(slope, sample(2, 4)), slope, sample(5, 4))


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        rt.onnx.export(Net(), (sample(2, 4),), path)
    assert path.read_bytes() == b"old" and os.listdir(path.parent) == [path.name]


def test_large_weights_go_to_a_file_beside_the_model(exported, path, monkeypatch):
    monkeypatch.setattr("opruntime.onnx.exporting.files.MOST_EMBEDDED_BYTES", 1000)
    first, second = sample(33, 40), sample(50, 40).T
    model = exported(lambda x: x @ first @ second, sample(2, 33))
    assert sorted(os.listdir(path.parent)) == ["model.onnx", "model.onnx.data"] and path.stat().st_size < 1000
    agrees(model, lambda x: x @ first @ second, sample(5, 33))


def test_a_python_branch_on_a_value_is_refused(path):
    with pytest.raises(rt.TraceError, match=r"Python reads a value.*test_export\.py"):
        rt.onnx.export(lambda x: x + 1 if x[0] > 0 else x, (np.ones(2),), path)


def test_a_timeout_is_no_reason_to_trace_again(monkeypatch, path):
    from opruntime.onnx.exporting import tracing

    def time_out(number, frame):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise TimeoutError

    def interrupted(*arguments, attempt=tracing._attempt):
        signal.raise_signal(signal.SIGUSR1)
        return attempt(*arguments)

    monkeypatch.setattr(tracing, "_attempt", interrupted)
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            rt.onnx.export(lambda x: x * 2, (sample(2, 3),), path)
    finally:
        signal.signal(signal.SIGUSR1, before)
