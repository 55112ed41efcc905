"""Live and constant weights, gradients, and the ops that act differently in training."""

import copy
import pickle

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device, to_host
from support.onnx_models import floats, from_torch, onnx, parsed

LINEAR = "(float[n, 3] x) => (float[n, 2] y) { t = Transpose(w) y = MatMul(x, t) }"
plain_and_jitted = pytest.mark.parametrize("wrapped", [lambda f: f, rt.jit], ids=["plain", "jit"])


def linear(**options):
    return rt.onnx.load(parsed(LINEAR, w=floats(2, 3)), **options)


@plain_and_jitted
def test_a_step_trains_the_parameters_in_place(wrapped, device):
    model, x, w = linear(training=True, device=device), floats(4, 3), floats(2, 3)

    @wrapped
    def step(x):
        gradients = rt.grad(lambda: (model(x)[0] ** 2).sum(), wrt=model.parameters)()
        for name, parameter in model.parameters.items():
            parameter -= 0.01 * gradients[name]

    for _ in range(3):
        step(to_device(x, device))
        w -= 0.01 * 2 * (x @ w.T).T @ x
    assert model.parameters["w"].device.startswith(device)
    np.testing.assert_allclose(to_host(model(to_device(x, device))[0]), x @ w.T, rtol=1e-5)


@plain_and_jitted
def test_a_call_sees_parameters_that_are_written_or_replaced(wrapped):
    model, x = linear(training=True), floats(4, 3)
    predict = wrapped(lambda x: model(x)[0])
    predict(x)
    model.parameters["w"][...] = 1
    np.testing.assert_allclose(predict(x), x @ np.ones((3, 2)), rtol=1e-5)
    model.parameters["w"] = rt.asarray(floats(2, 3, seed=1))
    np.testing.assert_allclose(predict(x), x @ floats(2, 3, seed=1).T, rtol=1e-5)
    model.parameters = {"w": floats(2, 3, seed=2)}
    np.testing.assert_allclose(predict(x), x @ floats(2, 3, seed=2).T, rtol=1e-5)
    model.parameters["w"] = floats(3, 3)
    with pytest.raises(ValueError, match=r"'w' must be float32 of shape \(2, 3\)"):
        predict(x)


@plain_and_jitted
def test_for_inference_the_weights_are_constants(wrapped):
    model, x = linear(), floats(4, 3)
    graph = rt.jit(model).graph(x)
    assert (len(graph.inputs), [node.op for node in graph.execution_order]) == (1, ["matmul"])
    gradient = wrapped(rt.grad(lambda x: model(x)[0].sum()))(x)
    np.testing.assert_allclose(gradient, np.ones((4, 2)) @ floats(2, 3), rtol=1e-5)
    with pytest.raises(ValueError, match="read-only"):
        model.parameters["w"][...] = 0
    with pytest.raises(TypeError, match="training=True"):
        model.parameters["w"] = floats(2, 3)
    with pytest.raises(ValueError, match="training=True"):
        wrapped(rt.grad(lambda x: model(x)[0].sum(), wrt=model.parameters))(x)


@plain_and_jitted
@pytest.mark.parametrize(("training", "advice"), [(True, "wrt=model.parameters"), (False, "training=True")])
def test_a_loss_that_is_given_the_parameters_does_not_get_zeros(wrapped, training, advice):
    model, x = linear(training=training), floats(4, 3)
    gradient = rt.grad(lambda parameters: model(x)[0].sum() + parameters["w"].sum())
    for step in (wrapped(lambda: gradient(model.parameters)), lambda: wrapped(gradient)(model.parameters)):
        with pytest.raises(ValueError, match=advice):
            step()


def test_settings_are_not_parameters():
    graph = """(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) {
        a = Resize(x, , scales) b = Pow(a, p) c = Add(b, e) y = Mul(c, w)
    }"""
    constants = {"scales": np.float32([1, 1, 2, 2]), "p": np.float32([2]), "e": np.array(1e-5, np.float32)}
    assert list(rt.onnx.load(parsed(graph, w=floats(4), **constants), training=True).parameters) == ["w"]


def test_scales_initial_states_and_grids_train_only_when_named():
    graph = "(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) { a = Upsample(x, scales) y = Mul(a, w) }"
    proto = parsed(graph, 9, scales=np.float32([1, 1, 2, 2]), w=floats(4))
    assert list(rt.onnx.load(proto, training=True).parameters) == ["w"]
    model = rt.onnx.load(proto, training=True, trainable=["*", "scales"])
    assert list(model.parameters) == ["scales", "w"] and model(floats(1, 1, 2, 2))[0].shape == (1, 1, 4, 4)
    graph = """(float[1, 1, 1] x) => (float[1, 1, 1, 1] y) {
        a = LSTM<hidden_size = 1>(x, w, w, , , h, c) y = GridSample(a, grid)
    }"""
    weights = {"w": floats(1, 4, 1), "h": floats(1, 1, 1), "c": floats(1, 1, 1), "grid": np.float32([[[[0.2, 0.4]]]])}
    assert list(rt.onnx.load(parsed(graph, **weights), training=True).parameters) == ["w"]
    model = rt.onnx.load(parsed(graph, **weights), training=True, trainable=list(weights))
    gradients = rt.grad(lambda: model(floats(1, 1, 1))[0].sum(), wrt=model.parameters)()
    assert [name for name, gradient in gradients.items() if gradient.any()] == list(weights)


@pytest.mark.parametrize(
    ("first", "second"), [("ones, zeros, zeros, ones", "s, b, zeros, ones"), ("s, b, m, v", "b, s, m, v")]
)
def test_statistics_that_were_merged_with_other_tensors_are_each_layers_own(first, second):
    graph = f"""(float[n, 2] x) => (float[n, 2] y) {{
        a = BatchNormalization<momentum = 0.0>(x, {first}) y = BatchNormalization<momentum = 0.0>(a, {second})
    }}"""
    values = {"ones": [1, 1], "zeros": [0, 0], "m": [0, 0], "v": [1, 1], "s": [2, 3], "b": [4, 5]}
    model = rt.onnx.load(parsed(graph, **{name: np.float32(x) for name, x in values.items()}), training=True)
    x = floats(8, 2) * 3 + 5
    (trained,) = model(x)  # without momentum, the statistics are now this batch's
    np.testing.assert_allclose(model.infer(x)[0], trained, atol=1e-4)
    assert len(model.buffers) == 4


@plain_and_jitted
def test_gradients_and_running_statistics_match_pytorch(wrapped):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    nn, x = torch.nn, floats(8, 2, 6, 6)
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 5), nn.LayerNorm(5), nn.LogSoftmax(1)).eval()
    for parameter in network.parameters():
        parameter.data += torch.rand_like(parameter) / 4
    model = rt.onnx.load(from_torch(network, x, do_constant_folding=False), training=True)
    gradients = wrapped(rt.grad(lambda x: model(x)[0][:, 0].sum(), wrt=model.parameters))(x)
    network.train()(torch.from_numpy(x))[:, 0].sum().backward()
    assert gradients.keys() == dict(network.named_parameters()).keys()
    for name, parameter in network.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-4, err_msg=name)
    for layer in (1, 4):
        np.testing.assert_allclose(model.buffers[f"{layer}.running_mean"], network[layer].running_mean, atol=1e-6)
        np.testing.assert_allclose(model.buffers[f"{layer}.running_var"], network[layer].running_var, rtol=1e-2)
    np.testing.assert_allclose(model.infer(x)[0], network.eval()(torch.from_numpy(x)).detach(), atol=1e-2)


@pytest.mark.parametrize("seed", ["", "<seed = 7>"])
def test_dropout_drops_only_in_training_and_afresh(seed):
    proto = parsed(f"(float[n] x) => (float[n] y) {{ y = Dropout{seed}(x, ratio) }}", ratio=np.array(0.25, np.float32))
    x, model = np.ones(4000, np.float32), rt.onnx.load(proto, training=True)
    np.testing.assert_array_equal(rt.onnx.load(proto)(x)[0], x)
    np.testing.assert_array_equal(model.infer(x)[0], x)
    first, second = model(x)[0], model(x)[0]
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], rtol=1e-6)
    assert abs((first == 0).mean() - 0.25) < 0.04 and (first != second).any()
    y, pullback = rt.vjp(lambda x: model(x)[0], x)
    np.testing.assert_array_equal(pullback(x)[0], y)


@pytest.mark.parametrize("training", [False, True])
def test_random_ops_draw_afresh(training):
    graph = """(float[n] p) => (float[n] a, float[n] b, float[n] c) {
        a = Bernoulli(p)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(p)
        c = RandomUniformLike<low = 1.0, high = 2.0>(p)
    }"""
    model, chances = rt.onnx.load(parsed(graph), training=training), np.full(20000, 0.2, np.float32)
    a, b, c = model(chances)
    np.testing.assert_allclose([a.mean(), b.mean(), b.std(), c.min(), c.max()], [0.2, 3, 2, 1, 2], atol=0.08)
    assert (model(chances)[1] != b).any()


def test_loading_overrides_the_mode_that_a_file_was_saved_in():
    torch = pytest.importorskip("torch")
    network, x = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout()), floats(50, 3) + 5
    proto = from_torch(network, x, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    saved = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    wanted = (x - saved["0.running_mean"]) / np.sqrt(saved["0.running_var"] + 1e-5)
    trained = rt.onnx.load(proto, training=True)
    for model in (rt.onnx.load(proto), trained.infer):
        np.testing.assert_allclose(model(x)[0], wanted, rtol=1e-5)
    (y,) = trained(x)
    assert abs(y.mean()) < 0.5 and 0.3 < (y == 0).mean() < 0.7


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_parameters(duplicate):
    model, x = linear(training=True), floats(4, 3)
    (before,) = model(x)
    twin = duplicate(model)
    twin.parameters = {"w": np.zeros((2, 3), np.float32)}
    assert not twin(x)[0].any()
    np.testing.assert_array_equal(model(x)[0], before)


QUANTIZED = {
    "weights": "v = DequantizeLinear(q, s) y = MatMul(x, v)",
    "static": "i = QuantizeLinear(x, s) u = DequantizeLinear(i, s) v = DequantizeLinear(q, s) y = MatMul(u, v)",
    "dynamic": "i, t, z = DynamicQuantizeLinear(x) p = MatMulInteger(i, q, z) f = Cast<to=1>(p) y = Mul(f, t)",
}


def quantized(kind, **options):
    text = f"(float[n, 3] x) => (float[n, 2] y) {{ {QUANTIZED[kind]} }}"
    return rt.onnx.load(parsed(text, q=np.ones((3, 2), np.int8), s=np.array(0.5, np.float32)), **options)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_model_is_not_trained(kind):
    assert quantized(kind)(floats(4, 3))[0].shape == (4, 2)
    with pytest.raises(ValueError, match=r"quantized model cannot be trained.*Linear node.*float model"):
        quantized(kind, training=True)


@plain_and_jitted
@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_gradient_goes_through_quantized_weights_but_not_activations(wrapped, kind):
    model, x = quantized(kind), floats(4, 3)
    gradient = wrapped(rt.grad(lambda x: model(x)[0].sum()))
    if kind == "weights":
        assert gradient(x).tolist() == [[1, 1, 1]] * 4
    else:
        with pytest.raises(ValueError, match="rounding in a quantized model"):
            gradient(x)
    head = wrapped(rt.grad(lambda scale, x: scale * model(x)[0].sum()))
    assert head(np.float32(1), x) == pytest.approx(model(x)[0].sum())


def test_a_resumed_job_has_the_running_statistics_and_the_draws_of_seeded_nodes(tmp_path):
    def job():
        text = "(float[n, 3] x) => (float[n, 3] y) { d = Dropout<seed = 5>(x) y = BatchNormalization(d, s, b, m, v) }"
        model = rt.onnx.load(parsed(text, **{name: np.ones(3, np.float32) for name in "sbmv"}), training=True)
        return model, rt.Trainer(lambda state, x: model(x)[0].max(), model.parameters)

    (model, first), (twin, resumed), batches = job(), job(), [floats(8, 3)] * 3
    first.run(batches)
    first.save(tmp_path / "job")
    resumed.restore(tmp_path / "job")
    losses = first.run(batches)
    assert resumed.run(batches) == losses and len(set(losses)) == 3
    assert twin.buffers["m"].tolist() == model.buffers["m"].tolist() != [1, 1, 1]


@pytest.mark.parametrize("trainable", ["1.*", ["1.weight", "1.bias"], lambda name: name.startswith("1.")])
def test_only_the_chosen_weights_train_as_in_pytorch(trainable, device):
    torch, x = pytest.importorskip("torch"), floats(4, 3)
    module = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2), torch.nn.Linear(2, 1))
    model = rt.onnx.load(from_torch(module, x), training=True, trainable=trainable, device=device)
    gradients = rt.jit(rt.grad(lambda x: (model(x)[0] ** 2).sum(), wrt=model.parameters))(to_device(x, device))
    (module(torch.tensor(x)) ** 2).sum().backward()
    assert list(gradients) == ["1.weight", "1.bias"]
    for name, gradient in gradients.items():
        np.testing.assert_allclose(to_host(gradient), module.get_parameter(name).grad, 1e-4, 1e-6)


def test_a_scalar_trains_only_by_name_and_a_wrong_name_is_refused():
    graph = "(float[3] x) => (float[3] y) { t = Mul(x, scale) y = Add(t, shift) }"
    proto = parsed(graph, scale=np.array(2, np.float32), shift=floats(3))
    assert list(rt.onnx.load(proto, training=True, trainable="s*").parameters) == ["shift"]
    model = rt.onnx.load(proto, training=True, trainable="scale")
    assert rt.grad(lambda: model(np.ones(3, np.float32))[0].sum(), wrt=model.parameters)() == {"scale": 3}
    for options, message in [
        ({"training": True, "trainable": ["shift", "scales"]}, "'scales'.*Nearest: 'scale'"),
        ({"training": True, "trainable": []}, "chooses none"),
        ({"trainable": "shift"}, "needs training=True"),
    ]:
        with pytest.raises(ValueError, match=message):
            rt.onnx.load(proto, **options)


def test_what_the_manual_says_of_pytorchs_exporter():
    torch, x = pytest.importorskip("torch"), floats(2, 3, 4, 4)
    layers = [torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.LayerNorm(4), torch.nn.LayerNorm(4)]
    module = torch.nn.Sequential(*layers)

    def names(**options):
        return set(rt.onnx.load(from_torch(module, x, **options), training=True).parameters)

    assert names().isdisjoint(["1.weight", "3.weight"])
    kept = names(training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    assert kept == dict(module.named_parameters()).keys()
