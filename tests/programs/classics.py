"""Textbook programs, each in the manner of another author. They follow the convention of `everyday`."""

import functools
import itertools
import math
from collections import OrderedDict, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest


def _batches(width, classes=2):
    def feed(i):
        rng, count = np.random.default_rng(i), (16, 16, 11, 7)[i % 4]
        return rng.standard_normal((count, width)), rng.integers(classes, size=count)

    return feed


def _sigmoid(z):
    return 1.0 / (1.0 + np.exp(-z))


def gru_with_a_stack_of_states(rng):
    def step(p, x, y):
        states, cache, grads = [np.zeros((len(x), 4))], [], defaultdict(float)
        for column in x.T:
            joined = np.c_[column, states[-1]]
            keep, new = _sigmoid(joined @ p["keep"]), np.tanh(joined @ p["new"])
            states.append(keep * states[-1] + (1 - keep) * new)
            cache.append((joined, keep, new))
        dh = states.pop() - y[:, None]
        while cache:
            joined, keep, new = cache.pop()
            d = {"keep": dh * (states.pop() - new) * keep * (1 - keep), "new": dh * (1 - keep) * (1 - new**2)}
            for name in d:
                grads[name] += joined.T @ d[name]
            dh = dh * keep + sum(d[name] @ p[name].T for name in d)[:, 1:]
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        for name in p:
            p[name] -= 0.1 * grads[name] * np.minimum(1, 5 / norm)
        return norm

    return step, ({name: rng.standard_normal((5, 4)) for name in ("keep", "new")},), _batches(3)


def adam_with_a_schedule_and_a_history(rng):
    @dataclass
    class Config:
        rate: float = 0.01
        betas: tuple = (0.9, 0.999)
        warmup: int = 3

    class Trainer:
        def __init__(self):
            self.params, self.config = {"w": np.zeros(3, "f4"), "b": np.zeros(1, "f4")}, Config()
            self.state, self.t, self.losses = {}, 0, []

        @property
        def rate(self):
            c = self.config
            return c.rate * (self.t / c.warmup if self.t < c.warmup else (1 + math.cos(math.pi * self.t / 50)) / 2)

        def step(self, x, y):
            assert isinstance(x, np.ndarray) and x.shape[0] == len(y), f"bad batch {x.shape}"
            self.t += 1
            error, (b1, b2) = x @ self.params["w"] + self.params["b"] - y, self.config.betas
            self.losses.append(np.mean(error**2))
            for name, g in {"w": x.T @ error, "b": error.sum(keepdims=True)}.items():
                s = self.state.setdefault(name, {"m": 0, "v": 0})
                s.update(m=b1 * s["m"] + (1 - b1) * g, v=b2 * s["v"] + (1 - b2) * g * g)
                self.params[name] -= self.rate * np.sqrt(1 - b2**self.t) / (1 - b1**self.t) * s["m"] / np.sqrt(s["v"])

    return Trainer.step, (Trainer(),), _batches(3)


def boosted_stumps(rng):
    x = rng.standard_normal((30, 3))
    y, cuts = np.sign(x[:, 0] + x[:, 1]), np.percentile(x, [25, 50, 75], axis=0)

    def step(weights, stumps, t):
        votes = np.where(x[:, None, :] > cuts, 1.0, -1.0)
        errors = np.einsum("n,nij->ij", weights, votes != y[:, None, None])
        i, j = stumps[t] = np.unravel_index(np.argmin(errors), errors.shape)
        weights *= np.exp(-0.5 * np.log(1 / errors[i, j] - 1) * y * votes[:, i, j])
        weights /= weights.sum()

    return step, (rng.dirichlet(np.ones(30)), np.zeros((20, 2), int)), lambda i: (i,)


def ratings_in_a_list(rng):
    def step(users, items, ratings):
        for user, item, rating in ratings:
            p, q = users[user], items[item]
            error = rating - p @ q
            p += 0.05 * error * q
            q += 0.05 * error * p

    return step, (rng.random((6, 3)), rng.random((5, 3))), lambda i: ([(i % 6, i % 5, i / 2), (5 - i % 6, i % 3, 1.0)],)


def mixture_with_scipy_densities(rng):
    stats = pytest.importorskip("scipy.stats")

    def step(means, x, _):
        p = np.array([stats.multivariate_normal.pdf(x, mean) * stats.norm(mean[0], 2).pdf(x[:, 0]) for mean in means])
        p /= p.sum(0)
        means[:] = [np.average(x, axis=0, weights=row) for row in p]

    return step, (rng.standard_normal((2, 2)),), _batches(2)


def convolution_by_index_tables(rng):
    def step(w, x, _):
        images = np.pad(x.reshape(-1, 4, 4), ((0, 0), (1, 1), (1, 1)))
        i = np.repeat(np.arange(3), 3)[:, None] + np.repeat(np.arange(4), 4)
        j = np.tile(np.arange(3), 3)[:, None] + np.tile(np.arange(4), 4)
        columns = images[:, i, j].transpose(1, 2, 0).reshape(9, -1)
        out, dx = w @ columns, np.zeros(images.shape)
        np.add.at(dx, (slice(None), i, j), (w.T @ out).reshape(9, -1, len(x)).transpose(2, 0, 1))
        w -= 1e-4 * out @ columns.T
        return dx[:, 1:-1, 1:-1]

    return step, (rng.standard_normal((2, 9)),), _batches(16)


def sigma_points_through_a_callback(rng):
    def step(x, covariance, z, dt):
        root = np.linalg.cholesky(2 * covariance).T
        swing = lambda v: np.array([v[0] + dt * v[1], v[1] - dt * np.sin(v[0])])  # noqa: E731
        points = np.apply_along_axis(swing, 1, np.array([x + u for u in root] + [x - u for u in root]))
        covariance[:] = np.cov(points.T, bias=True) + 0.01 * np.eye(2)
        x[:] = points.mean(0) + covariance[0] / (covariance[0, 0] + 0.1) * (z - x[0])

    return step, (np.array([1.0, 0.0]), np.eye(2)), lambda i: (math.sin(i), 0.1 + 0.01 * i)


def bodies_as_dataclasses(rng):
    @dataclass
    class Body:
        position: np.ndarray
        velocity: np.ndarray
        mass: float

    def step(bodies, dt):
        for a, b in itertools.combinations(bodies, 2):
            d = b.position - a.position
            a.velocity += dt * b.mass * d / (d.dot(d) + 0.1) ** 1.5
            b.velocity -= dt * a.mass * d / (d.dot(d) + 0.1) ** 1.5
        for body in bodies:
            body.position = body.position + dt * body.velocity
        return sum(np.cross(body.position, body.velocity) * body.mass for body in bodies)

    return step, ([Body(rng.random(3), rng.random(3), 1.0 + i) for i in range(3)],), lambda i: (0.01,)


def lazy_layers_with_a_mode(rng):
    class Layer:
        training = True

    class Dense(Layer):
        w = None

        def __call__(self, x):
            self.w = rng.standard_normal((x.shape[1], 4)) if self.w is None else self.w * 0.99
            return np.tanh(x @ self.w)

    class Mixup(Layer):
        def __call__(self, x):
            share = rng.beta(0.4, 0.4) if self.training else 1.0
            return share * x + (1 - share) * x[rng.permutation(len(x))]

    @contextmanager
    def mode(training):
        before, Layer.training = Layer.training, training
        yield
        Layer.training = before

    def step(layers, training, x, _):
        with mode(training), np.errstate(all="ignore"):
            return functools.reduce(lambda h, layer: layer(h), layers.values(), x)

    return step, (OrderedDict(mix=Mixup(), dense=Dense()),), lambda i: (i % 5 != 4, *_batches(3)(i))
