"""Models written as plain classes: their gradients, optimisers, files and jobs."""

import logging
import types
from functools import partial

import numpy as np
import pytest
import scipy.sparse

import opruntime as rt
from support.arrays import to_host

plain_and_jitted = pytest.mark.parametrize("transform", [lambda f: f, rt.jit], ids=["plain", "jit"])
X = np.random.default_rng(1).standard_normal((5, 3))


class Linear:
    __slots__ = ("b", "w", "x")

    def __init__(self, rng, xp):
        self.w, self.b, self.x = xp.asarray(rng.standard_normal((3, 3))), xp.zeros(3), None

    def __call__(self, x):
        self.x = x  # as for a backward pass by hand
        return x @ self.w + self.b


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


class Net:
    def __init__(self, seed=0, xp=np):
        rng = np.random.default_rng(seed)
        self.layers = [Linear(rng, xp), np.tanh, Scale(0.5), Linear(rng, xp)]
        self.tied, self.gain, self.unused = self.layers[0].w, xp.ones(()), xp.ones(2)
        self.order, self.root, self.dtype, self.name = xp.arange(3)[::-1].copy(), np.sqrt(2.0), np.float32, "net"
        self.mean, self.calls, self.options = xp.zeros(3), 0, {"act": np.sin, "depth": 2}
        self.head, self.owner = self.project, types.SimpleNamespace(net=self)

    def project(self, x):
        return x @ self.tied * self.gain

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        self.calls += 1
        self.mean = 0.5 * self.mean + x.mean(0)
        return self.head(x)[:, self.order] / self.root


def loss(net, x):
    return ((net(x) - x) ** 2).mean()


def step(net, optimizer, x):
    value, grads = rt.value_and_grad(loss)(net, x)
    optimizer.update(net, rt.optim.clip_by_global_norm(rt.distributed.mean(grads), 0.5))
    return value


def weights(net):
    return [net.layers[0].w, net.layers[0].b, net.layers[3].w, net.layers[3].b, net.gain, net.unused]


@plain_and_jitted
def test_training_matches_pytorch(transform, xp):
    torch, net, x = pytest.importorskip("torch"), Net(xp=xp), xp.asarray(X)
    w, b, v, c, gain, _ = theirs = [torch.tensor(array, requires_grad=True) for array in weights(Net())]
    ours, reference = rt.optim.AdamW(net, 0.1), torch.optim.AdamW(theirs, 0.1)
    take, mean = transform(step), 0
    for _ in range(5):
        reference.zero_grad()
        hidden = ((torch.tensor(X) @ w + b).tanh() * 0.5) @ v + c
        wanted, mean = (((hidden @ w * gain).flip(1) / 2**0.5 - torch.tensor(X)) ** 2).mean(), mean / 2 + hidden.mean(0)
        wanted.backward()
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        reference.step()
        assert float(take(net, ours, x)) == pytest.approx(wanted.item())
    for found, wanted in zip([*weights(net), net.mean], [*theirs, mean], strict=True):
        assert type(found) is xp.ndarray
        np.testing.assert_allclose(to_host(found), wanted.detach(), 1e-9)
    assert (net.calls, net.tied is net.layers[0].w, net.layers[0].x is x) == (5, True, True)


@plain_and_jitted
def test_a_gradient_is_an_object_of_the_same_class(transform):
    net = Net()
    net.layers[3].b.flags.writeable = False
    grads, (inputs, zeros) = transform(rt.grad(lambda n, p: loss(n, p[0]), (0, 1)))(net, (X, X + 1))
    assert (type(grads), type(grads.layers[0]), grads.tied is grads.layers[0].w) == (Net, Linear, True)
    assert [grads.unused, grads.order, grads.root, grads.calls, grads.layers[2], grads.layers[3].b] == [None] * 6
    assert inputs.all() and zeros.tolist() == np.zeros_like(X).tolist()


@plain_and_jitted
def test_second_order_and_tensors(transform):
    model = Scale(np.array([2.0]))
    curvature = rt.grad(lambda m: rt.grad(lambda m: (m(m(m(1.0)))).sum())(m).factor.sum())
    assert transform(curvature)(model).factor.tolist() == [12]
    model = Scale(rt.asarray(np.array([2.0])))
    assert transform(
        rt.grad(lambda: (model(3.0) * rt.stop_gradient(model)(1.0)).sum(), wrt=model)
    )().factor.tolist() == [6]


class Tanh:
    def __call__(self, x):
        self.y = np.tanh(x)
        return self.y


class Caching:
    def __init__(self):
        self.cache, self.seen, self.activation, self.w = {}, [], Tanh(), np.ones(3)

    def __call__(self, x):
        self.cache["z"] = x @ self.w
        self.seen.append(self.cache["z"])
        return self.activation(self.cache["z"]).sum()


@plain_and_jitted
def test_parts_that_hold_no_array_until_the_forward_pass(transform):
    net, gradient = Caching(), transform(rt.grad(lambda net, x: net(x)))
    for calls in (1, 2, 3):
        np.testing.assert_allclose(gradient(net, X).w, X.T @ np.cosh(X.sum(1)) ** -2)
        assert len(net.seen) == calls
        np.testing.assert_allclose([net.cache["z"], net.seen[-1], np.arctanh(net.activation.y)], [X.sum(1)] * 3)


def test_a_way_around_the_gradient_is_refused():
    net = Net()
    with pytest.raises(ValueError, match="by another name"):
        rt.grad(lambda _: loss(net, X))(net)
    for head in (lambda x: net.project(x), partial(np.dot, b=net.tied), rt.jit(net.project)):
        net.head = head
        with pytest.raises(TypeError, match=r"net\.head\) holds on to the object"):
            rt.grad(loss)(net, X)
    with pytest.raises(TypeError, match="Scale"):
        rt.grad(lambda model: model(1.0))(Scale(2.0))


def test_files(tmp_path):
    path, net = tmp_path / "net", Net()
    net.log, net.history = logging.getLogger(), [1.0, 2.0]
    net(X)
    rt.save(path, net)
    assert rt.load(path).layers[3].w.tolist() == net.layers[3].w.tolist()
    like = Net(1)
    loaded = rt.load(path, like=like)
    assert (type(loaded), loaded.calls, loaded.history, loaded.tied is loaded.layers[0].w) == (Net, 1, [1, 2], True)
    assert (loaded(X).tolist(), like.calls, loaded.options["act"]) == (net(X).tolist(), 0, np.sin)
    like.gain = np.ones(2)
    with pytest.raises(ValueError, match=r"tree\.gain is float64 of shape \(\) in the file"):
        rt.load(path, like=like)
    np.savez(tmp_path / "linear.npz", w=np.eye(3), b=np.ones(3))
    assert rt.load(tmp_path / "linear.npz", like=Net().layers[0])(X).tolist() == (X + 1).tolist()
    with pytest.raises(TypeError, match=r"tree\.factor is a .*csr.*cannot be saved"):
        rt.save(path, Scale(scipy.sparse.csr_array(X)))


class Momentum:
    """As users write one: its state appears at the first step."""

    def __init__(self, net):
        self.net, self.velocity = net, {}

    def update(self, grads):
        self.velocity["gain"] = 0.9 * self.velocity.get("gain", 0) + grads.gain
        self.net.gain -= 0.1 * self.velocity["gain"]


def test_a_job_resumes_and_rolls_back(tmp_path, device):
    def both(state, x):
        state["own"].update(rt.grad(loss)(state["net"], x))
        return step(state["net"], state["adam"], x)

    def job(seed):
        net = Net(seed)
        return rt.Trainer(both, {"net": net, "adam": rt.optim.Adam(net), "own": Momentum(net)}, device=device)

    first, resumed = job(0), job(1)
    first.save(tmp_path / "start")
    early = first.run([X, X[:2]])
    first.save(tmp_path / "later")
    resumed.restore(tmp_path / "later")
    assert resumed.run([X] * 3) == pytest.approx(first.run([X] * 3), 1e-12)
    assert resumed.state["net"].calls == first.state["net"].calls == 10
    first.restore(tmp_path / "start")
    assert first.run([X, X[:2]]) == pytest.approx(early, 1e-12)


def test_a_model_that_holds_its_optimiser_is_a_state():
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.optimizer = rt.optim.Adam(self, 0.1)

        def step(self, x):
            return step(self, self.optimizer, x)

    model, net = Model(), Net()
    optimizer = rt.optim.Adam(net, 0.1)
    assert rt.Trainer(Model.step, model).run([X] * 4) == pytest.approx([step(net, optimizer, X) for _ in range(4)])
    np.testing.assert_allclose(model.tied, net.tied)


@plain_and_jitted
def test_a_list_of_layers_with_one_unused_and_loss_scaling(transform):
    layers = [Linear(np.random.default_rng(0), np), Scale(2.0), Scale(np.ones(1))]
    optimizer, scaler, before = rt.optim.SGD(layers, 1.0), rt.optim.LossScaler(layers), layers[0].w.copy()

    @transform
    def take():
        _, grads = scaler.value_and_grad(lambda layers: layers[1](layers[0](X)).sum())(layers)
        scaler.update(optimizer, layers, rt.optim.clip_by_global_norm(grads, 1e9))

    take()
    np.testing.assert_allclose(layers[0].w, before - 2 * X.sum(0)[:, None])


def test_adam_finds_each_parameters_count_in_an_object_with_settings():
    class Model:
        def __init__(self):
            self.activation, self.bias, self.depth, self.weight = "tanh", np.ones(2), 2, np.ones(2)

    def train(model, optimizer):
        optimizer.update(model, rt.grad(lambda m: (m.weight * m.bias).sum())(model))

    models = [Model(), Model()]
    for model, take in zip(models, [train, rt.jit(train, strict=True)], strict=True):
        optimizer = rt.optim.Adam(model, 0.1)
        optimizer.step_count[...], optimizer.skipped[...] = 9, [0, 8]
        take(model, optimizer)
    np.testing.assert_allclose([models[1].bias, models[1].weight], [models[0].bias, models[0].weight])
