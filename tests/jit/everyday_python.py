"""Training steps with the Python that real ones have in them. All must replay. See `state_cases` for the form."""

import io
import logging
import math
import queue
import random
import weakref
from collections import deque
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

CALLS = 36


def _data(calls=CALLS):
    rng = np.random.default_rng(11)
    features = [rng.normal(0, scale, (6, 4)) for scale in rng.choice([0.3, 2.0], calls)]
    return [(x, (x.sum(axis=1) > 0).astype(float)) for x in features]


class _Classifier:
    def __init__(self):
        self.w, self.t = np.full(4, 0.1), 0

    def gradient(self, x, y):
        return x.T @ (1 / (1 + np.exp(-x @ self.w)) - y)

    def update(self, x, y):
        self.t += 1
        self.w -= 0.05 * self.gradient(x, y)
        return np.logaddexp(0, (1 - 2 * y) * (x @ self.w)).mean()


def _trained(jit, step, **state):
    """The results of `step(model, x, y)` on each batch, and the model afterwards."""
    f, model = jit(step), _Classifier()
    vars(model).update(state)
    return [f(model, x, y) for x, y in _data()], model


def printing_now_and_then(jit):
    def step(model, x, y):
        loss = model.update(x, y)
        if model.t % 4 == 1:
            print(f"{model.t:3} {loss:.5f}", "%.2e" % model.w.max(), model.w.round(2), sep=" | ")  # noqa: UP031

    return _trained(jit, step)


def logging_writing_and_queueing(jit):
    def step(model, x, y):
        loss = model.update(x, y)
        logger.warning("step %d: %.5f", model.t, loss)
        file.write("{},{:.5f}\n".format(model.t, loss))  # noqa: UP032
        results.put((model.t, loss))

    logger, file, results = logging.Logger("steps"), io.StringIO(), queue.SimpleQueue()
    logger.addHandler(logging.StreamHandler(file))
    return _trained(jit, step), file.getvalue(), [results.get_nowait() for _ in range(CALLS)]


def a_progress_bar(jit):
    def step(model, x, y):
        bar.set_postfix(loss=f"{model.update(x, y):.3f}", refresh=False)
        bar.update()

    with pytest.importorskip("tqdm").tqdm(file=io.StringIO()) as bar:
        return _trained(jit, step), bar.n, bar.postfix


def python_numbers_from_arrays(jit):
    def step(model, x, y):
        loss = model.update(x, y)
        history.append([float(loss), int(y.sum()), model.w[1].item(), model.w.tolist(), math.exp(loss)])
        return min(loss, 0.5), max(model.w), f"{loss:.3f}", round(float(loss), 2), np.allclose(x, 0)

    history = []
    return _trained(jit, step), history


def clipping_and_an_assertion(jit):
    def step(model, x, y):
        g = model.gradient(x, y)
        length = np.sqrt(g @ g)
        assert not np.isnan(length)
        if length > 1:
            g = g / length
        model.w -= 0.1 * g

    return _trained(jit, step)


def patience_and_an_early_exit(jit):
    def step(model, x, y):
        loss = model.update(x, y)
        if loss >= model.lowest:
            model.waited += 1
            return "worse"
        model.lowest, model.waited, model.best = loss, 0, model.w.copy()
        return "better"

    return _trained(jit, step, lowest=np.inf, waited=0)


def a_line_search(jit):
    def step(model, x, y):
        def cost(w):
            return ((x @ w - y) ** 2).sum()

        g, rate = x.T @ (x @ model.w - y), 1.0
        while cost(model.w - rate * g) > cost(model.w):
            rate /= 2
        model.w -= rate * g
        return rate

    return _trained(jit, step)


def exploring_or_exploiting(jit):
    def step(model, x, y):
        choice = int(np.argmax(x[0] * model.w)) if rng.random() > 0.25 else int(rng.integers(4))
        model.w[choice] += 0.1 * (y[0] - model.w[choice])
        return ["north", "east", "south", "west"][choice]

    rng = np.random.default_rng(1)
    return _trained(jit, step), rng.random()


def batches_from_an_iterator(jit):
    model, batches, numbers = _Classifier(), iter(_data()), count(10)
    f = jit(lambda: model.update(*next(batches)) * next(numbers))
    return [f() for _ in range(CALLS)], model


def batches_by_a_cursor(jit):
    model, batches = _Classifier(), _data()
    f = jit(lambda: model.update(*batches[model.t]))
    return [f() for _ in range(CALLS)], model


def batches_that_are_also_within_reach(jit):
    model, batches = _Classifier(), _data(CALLS // 2)
    f = jit(lambda x, y: model.update(x, y) * len(batches))
    return [f(*batch) for batch in batches + batches], model


def a_window_of_recent_batches(jit):
    def step(model, x, y):
        recent.append((x, y))
        return model.update(*recent[0]) if len(recent) >= 3 else None

    recent = deque(maxlen=5)
    return _trained(jit, step), list(recent)


def tokens_that_grow(jit):
    embedding, positions = np.random.default_rng(2).normal(size=(2, 50, 3))
    f, tokens = jit(lambda tokens: embedding @ (embedding[tokens] * positions[range(len(tokens))]).mean(0)), [7, 3]
    while len(tokens) < CALLS + 2:
        tokens.append(int(np.argmin(f(tokens))))
    return tokens


def a_graph_of_nodes_that_is_left_behind(jit):
    class Node:
        def __init__(self, value, parent=None, slope=None):
            self.value, self.parent, self.slope = value, parent, slope
            if parent is not None:
                parent.child = weakref.ref(self)

        def backward(self, cotangent):
            return cotangent if self.parent is None else self.parent.backward(self.slope(cotangent))

    def step(model, x, y):
        leaf = Node(model.w)
        product = Node(x @ leaf.value, leaf, lambda g: x.T @ g)
        nodes[:] = leaf, Node(np.tanh(product.value), product, lambda g: g / np.cosh(product.value) ** 2)
        model.w = model.w - 0.1 * nodes[1].backward(nodes[1].value - y)

    nodes = []
    return _trained(jit, step), nodes[0].child().child() is nodes[1], nodes[1].backward(np.ones(6))


def layers_in_an_array_of_objects(jit):
    def step(model, x, y):
        layers[...] -= 0.1 * np.array([x.sum(axis=0), y], dtype=object)
        return layers[0] @ model.w

    layers = np.array([np.zeros(4), np.zeros(6)], dtype=object)
    return _trained(jit, step), list(layers)


def rarer_spellings_of_numpy(jit):
    def step(model, x, y, kind=type):
        scratch = np.ndarray(len(y))
        scratch[:] = np.array(y, copy=None) + np.asarray(x, copy=True)[:, 0]
        np.testing.assert_array_less(y, 2)
        return {np.ndarray: np.sum}[kind(scratch)](scratch)

    return _trained(jit, step)


def sampling_and_shuffling_lists(jit):
    def step(model, x, y):
        dice.shuffle(order)
        rows = dice.sample(order, 3)
        return model.update(x[rows], y[rows])

    dice, order = random.Random(0), list(range(6))
    return _trained(jit, step), order, dice.random()


def blas_and_a_sparse_matrix_that_changes(jit):
    blas, sparse = pytest.importorskip("scipy.linalg.blas"), pytest.importorskip("scipy.sparse")

    def step(model, x, y):
        neighbours.data *= 0.98
        return model.update(neighbours @ x, y) + blas.ddot(model.w, model.w)

    neighbours = sparse.csr_array(np.tri(6))
    return _trained(jit, step), neighbours.data


def a_data_frame_that_changes(jit):
    frame = pytest.importorskip("pandas").DataFrame({"weight": np.ones(6)})
    f = jit(lambda x: frame["weight"].to_numpy() @ x)
    return [f(x) for frame.loc[0, "weight"], (x, _) in enumerate(_data())]


def an_estimator_that_is_refitted(jit):
    estimator = pytest.importorskip("sklearn.linear_model").Ridge()
    f = jit(lambda x: (x @ estimator.coef_, estimator.predict(x)))
    return [f(x) for x, y in _data() if estimator.fit(x, y)]


def gradients_by_autograd(jit):
    autograd = pytest.importorskip("autograd")
    gradient = autograd.grad(lambda w, x: autograd.numpy.log1p((x @ w) ** 2).sum())
    return _trained(jit, lambda model, x, y: np.subtract(model.w, gradient(model.w, x) / 99, out=model.w).sum())


def a_whole_epoch_with_a_report(jit):
    def epoch(model, batches):
        totals = SimpleNamespace(loss=0.0)
        for x, y in batches:
            totals.loss += model.update(x, y)
        print(f"mean loss {totals.loss / len(batches):.4f}")

    f, model = jit(epoch), _Classifier()
    return [f(model, _data(3)) for _ in range(CALLS)], model
