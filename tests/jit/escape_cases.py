"""Cases in which values leave the step's own lines: for a callback, a handler, a result or another module."""

import enum
import math
import threading
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np

X = np.arange(3.0)
TIMES = range(5)


def callback_sees_variables_as_they_were(jit):
    def step(rows, shift):
        return [np.apply_along_axis(lambda row: np.sort(row * k + shift), 1, rows) for k in range(3)]  # noqa: B023

    f = jit(step)
    return [f(np.eye(3), i / 2) for i in TIMES]


def callback_reads_state_that_the_step_changes(jit):
    class Model:
        def __init__(self):
            self.t, self.w = 0, X.copy()

        def row(self, row):
            return row * self.t + self.w if row[0] > 0 else row

        def step(self, rows):
            self.t += 1
            self.w += 1
            result = np.apply_along_axis(self.row, 1, rows)
            self.w *= 2
            return result

    f, a, b = jit(Model.step), Model(), Model()
    return [f(model, np.eye(3)) for model in (a, a, b, a, b)]


def callback_draws_for_each_row(jit):
    def step(p):
        return [np.apply_along_axis(lambda row: source.choice(3, p=row), 1, p) for source in (rng, np.random)]  # noqa: B023

    np.random.seed(0)
    f, rng = jit(step), np.random.default_rng(0)
    return [f(np.full((4, 3), 1 / 3)) for _ in TIMES]


def vectorized_and_piecewise_functions(jit):
    def step(x, slope):
        leaky = np.vectorize(lambda v: v if v > 0 else slope * v)
        return leaky(x), np.piecewise(x, [x < 0, x >= 0], [lambda v: slope * v, 1])

    f = jit(step)
    return [f(X - 1.5, i / 10) for i in TIMES]


def returned_closure_and_partial(jit):
    def forward(x, k):
        y = np.tanh(x)
        return (lambda g, scale=k: g * (1 - y * y) * scale * k), partial(np.multiply, y)

    f = jit(forward)
    return [(backward(X), times(X)) for backward, times in [f(X + i, i) for i in TIMES]]


def returned_generator_view_and_buffer(jit):
    f = jit(lambda seed: (np.random.default_rng(seed), {"a": X * seed}.values(), bytearray(1)))
    results = [f(seed) for seed in (0, 0, 1, 2, 3)]
    results[0][2][0] = 1
    return [(rng.random(), list(values), buffer[0]) for rng, values, buffer in results]


def scalar_errors_that_the_step_handles(jit):
    def step(x, n):
        try:
            return x * (1 / n) + math.log(n - 1) + x[n]
        except (ZeroDivisionError, ValueError, IndexError):
            return -x

    f = jit(step)
    return [f(np.arange(6.0), n) for n in (2, 3, 4, 0, 1, 5, 0, 9, 1, 2)]


def history_in_an_attribute_and_in_an_argument(jit):
    def step(history, x):
        model.losses.append(x.sum())
        history["rows"].append(x * 2)
        return model.losses[-1]

    f, model, history = jit(step), SimpleNamespace(losses=[]), {"rows": []}
    return [f(history, X + i) for i in TIMES], model.losses, history


def set_that_the_step_adds_to(jit):
    seen = set()
    f = jit(lambda x, key: (seen.add(key), x * len(seen))[1])
    return [(seen.clear(), f(X, "a"), f(X, "b"), sorted(seen)) for _ in TIMES]


def views_of_dicts(jit):
    def step(parameters):
        for p in parameters:
            p *= sum(factors)

    table, weights = {"k": 1.0}, {"w": X.copy()}
    f, factors = jit(step), table.values()
    return [(f(weights.values()), weights["w"].copy()) for table["k"] in (1.0, 2.0, 3.0, 4.0)]


def thread_local_state(jit):
    local = threading.local()
    f = jit(lambda x: x * local.k)
    return [f(X) for local.k in (1.0, 2.0, 3.0)]


def code_that_runs_without_being_named(jit):
    class Kind(enum.Enum):
        PLAIN = 1

        def apply(self, x):
            return x * first.k

    class Layer:
        def __init__(self):
            self.k = second.k

        def clone(self):
            return self.__class__()

    first, second = SimpleNamespace(k=1.0), SimpleNamespace(k=1.0)
    f, layer = jit(lambda x, kind, layer: kind.apply(x) + layer.clone().k), Layer()
    return [f(X, Kind.PLAIN, layer) for first.k, second.k in [(1.0, 1.0), (2.0, 1.0), (2.0, 3.0)]]


def globals_that_are_computed_or_defined_later(jit):
    module = ModuleType("settings_of_a_test")
    exec(
        "def f(x): return x * eval('k%d' % 1)\ndef g(x):\n try: return x * late\n except NameError: return x",
        vars(module),
    )
    f, g = jit(module.f), jit(module.g)
    return [f(X) for module.k1 in (1.0, 2.0)], g(X), [g(X) for module.late in (2.0, 3.0)]


def labels_and_records_that_change_in_place(jit):
    names, records = np.array(["a"]), np.zeros(1, [("k", "f8")])
    f, record = jit(lambda x, record: x * (names[0] == "a") + record["k"]), records[0]
    return [f(X, record) for names[0], records["k"] in [("a", 0), ("a", 1), ("b", 1)]]


def memoised_table_that_changes(jit):
    table = cache(lambda n: np.ones(n))
    f = jit(lambda x: x + table(3))
    return [f(X) for table(3)[0] in TIMES]


def masked_arrays_matrices_and_records_made_inside(jit):
    def step(x):
        rows = np.zeros(3, [("name", "U2"), ("size", float)])
        rows["size"] = x
        return np.ma.masked_greater(x, 3).sum() + rows["size"].max() + (np.asmatrix(x) * np.asmatrix(x).T).item()

    f = jit(step)
    return [f(X + i / 2) for i in TIMES]


def generator_function_that_writes_between_items(jit):
    def running(x):
        for index in range(3):
            x[index] += 1
            yield x.sum()

    f, x = jit(running), X.copy()
    return [(total, x.copy()) for _ in TIMES for total in f(x)]
