"""Programs, as in `everyday`, whose state lies in objects, closures and configuration."""

import math
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
from numpy import exp, zeros

from programs.feeds import streams


class _Parameter:
    __slots__ = ("__dict__", "grad", "value")

    def __init__(self, value):
        self.value, self.grad = value, None


class _Module:
    training = True

    def __call__(self, x):
        return self.forward(x)

    def parameters(self):
        for item in vars(self).values():
            if isinstance(item, _Parameter):
                yield item
            elif isinstance(item, list):
                for child in item:
                    yield from child.parameters()


class _Linear(_Module):
    def __init__(self, rng, rows, cols):
        self.weight, self.bias = _Parameter(0.5 * rng.standard_normal((rows, cols))), _Parameter(zeros(cols))

    def forward(self, x):
        self.cache = (x,)
        return x @ self.weight.value + self.bias.value

    def backward(self, grad):
        (x,) = self.cache
        del self.cache
        self.weight.grad, self.bias.grad = x.T @ grad, grad.sum(0)
        return grad @ self.weight.value.T


class _Sigmoid(_Module):
    def forward(self, x):
        self.out = 1 / (1 + exp(-x))
        return self.out

    def backward(self, grad):
        return grad * self.out * (1 - self.out)


class _Sequential(_Module):
    def __init__(self, *layers):
        self.layers = list(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def backward(self, grad):
        for layer in self.layers[::-1]:
            grad = layer.backward(grad)


class _Adam:
    betas = (0.9, 0.999)

    def __init__(self, parameters):
        self.parameters, self.moments, self.t = list(parameters), {}, 0

    @property
    def rate(self):
        return 0.05 * 0.5 * (1 + math.cos(math.pi * min(self.t, 1000) / 1000))

    def step(self):
        self.t += 1
        first, second = self.betas
        for p in self.parameters:
            m, v = self.moments.setdefault(id(p), [np.zeros_like(p.value), np.zeros_like(p.value)])
            m += (1 - first) * (p.grad - m)
            v += (1 - second) * (p.grad**2 - v)
            p.value -= self.rate * math.sqrt(1 - second**self.t) / (1 - first**self.t) * m / (np.sqrt(v) + 1e-8)


def small_framework(rng):
    model = _Sequential(_Linear(rng, 3, 7), _Sigmoid(), _Linear(rng, 7, 2))
    optimiser, stream = _Adam(model.parameters()), streams(rng)

    def step(x, y):
        error = model(x) - y
        model.backward(2 * error / len(x))
        optimiser.step()
        return np.mean(error**2), [p.value.copy() for p in model.parameters()], optimiser.t

    def feed(i):
        x = stream(i).standard_normal((9 + i, 3))
        return x, np.sin(x[:, :2])

    return step, (), feed


@dataclass
class _Embeddings:
    centre: np.ndarray
    context: np.ndarray
    seen: int = 0
    running: dict = field(default_factory=lambda: {"loss": 0.0})


def word2vec(rng):
    V, D, N = 20, 6, 10
    config, stream = SimpleNamespace(rate=0.5, decay=1e-3), streams(rng)
    state = _Embeddings(0.1 * rng.standard_normal((V, D)), 0.1 * rng.standard_normal((V, D)))

    def step(state, words, neighbours, labels):
        u, v = state.centre[words], state.context[neighbours]
        p = 1 / (1 + np.exp(-np.einsum("nd,nkd->nk", u, v)))
        rate = config.rate / (1 + config.decay * state.seen)
        np.subtract.at(state.centre, words, rate * np.einsum("nk,nkd->nd", p - labels, v))
        np.subtract.at(state.context, neighbours, rate * (p - labels)[..., None] * u[:, None])
        state.seen += len(words)
        loss = -np.log(np.where(labels, p, 1 - p)).mean()
        state.running["loss"] = 0.9 * state.running["loss"] + 0.1 * loss
        return loss

    def feed(i):
        r = stream(i)
        config.rate = 0.5 if i < 3 else 0.25
        return r.integers(V, size=N), r.integers(V, size=(N, 3)), np.tile([True, False, False], (N, 1))

    return step, (state,), feed


_Mixture = namedtuple("_Mixture", "weights means variances")


def gaussian_mixture(rng):
    mixture, stream = _Mixture(np.full(3, 1 / 3), rng.standard_normal((3, 2)), np.ones((3, 2))), streams(rng)

    def step(x):
        nonlocal mixture
        z = (x[:, None] - mixture.means) ** 2 / mixture.variances + np.log(2 * np.pi * mixture.variances)
        joint = np.log(mixture.weights) - 0.5 * z.sum(-1)
        total = np.logaddexp.reduce(joint, axis=1, keepdims=True)
        r = np.exp(joint - total)
        mass = r.sum(0)[:, None]
        means = r.T @ x / mass
        mixture = mixture._replace(weights=mass[:, 0] / len(x), means=means, variances=r.T @ x**2 / mass - means**2)
        return total.mean(), mixture

    return step, (), lambda i: (stream(i).standard_normal((40, 2)) + 3 * (np.arange(40) % 3)[:, None],)


def q_learning(rng):
    table, stream = rng.random((6, 3)), streams(rng)
    recent, visits = deque([np.float64(0)] * 3, maxlen=3), defaultdict(lambda: np.zeros(6, int))

    def step(q, s, a, reward, after, done, *, discount=0.9):
        target = reward + (0 if done else discount * q[after].max())
        error = target - q[s, a]
        q[s, a] += 0.1 * error
        visits["from"][s] += 1
        recent.append(abs(error))
        return sum(recent) / len(recent), q[after].argmax(), visits["from"].copy()

    def feed(i):
        r = stream(i)
        return int(r.integers(6)), r.integers(3), r.random(), int(r.integers(6)), i % 4 == 3

    return step, (table,), feed


def flat_parameters(rng):
    flat, stream = 0.3 * rng.standard_normal(4 * 5 + 5), streams(rng)
    views = OrderedDict(W=flat[:20].reshape(4, 5), b=flat[20:])

    def step(flat, x, y):
        error = np.tanh(x @ views["W"] + views["b"]) - y
        gradient = np.concatenate([(x.T @ error).ravel(), error.sum(0)])
        flat -= 0.05 * gradient * np.minimum(1, 2 / np.linalg.norm(gradient))
        return {name: np.abs(view).max() for name, view in views.items()}

    return step, (flat,), lambda i: (stream(i).standard_normal((8, 4)), stream(i).random((8, 5)))


def ring_buffer(rng):
    agent, stream = SimpleNamespace(memory=np.zeros((5, 3)), position=0, filled=0), streams(rng)

    def step(agent, observation):
        agent.memory[agent.position] = observation
        agent.position = (agent.position + 1) % len(agent.memory)
        agent.filled = min(agent.filled + 1, len(agent.memory))
        return agent.memory[: agent.filled].mean(axis=0)

    return step, (agent,), lambda i: (stream(i).standard_normal(3),)
