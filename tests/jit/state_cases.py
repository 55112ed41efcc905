"""Cases of state that a step reaches, changes or leaves alone. Each returns what it saw under the `jit` it is given."""

import array
import copy
import enum
import heapq
import importlib
import operator
import random
import sys
import types
import weakref
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, wraps

import numpy as np

X = np.arange(3.0)
TIMES = range(5)
RATE, COUNT = 1.0, 0


def _module(source):
    module = types.ModuleType("settings_of_a_test")
    exec(source, vars(module))
    return module


def _scaled(x):
    return x * RATE


def global_read_by_a_helper(jit):
    global RATE
    f, seen = jit(lambda x: _scaled(x) + 1), []
    for RATE in (1.0, 2.0, 2, X, X[::-1], np.float32(3)):  # noqa: B007
        seen.append(f(X))
    return seen


def global_rebound_by_the_step(jit):
    def step(x):
        global COUNT
        COUNT += 2
        return x * COUNT

    global COUNT
    f, COUNT = jit(step), 0
    return [(f(X), COUNT) for _ in TIMES]


def global_made_by_the_step(jit):
    module = _module("def step(x):\n    global last\n    last = x + 1")
    f = jit(module.step)
    return [(f(X + i), module.last) for i in TIMES], sorted(vars(module))


def module_attribute(jit):
    settings = _module("rate = 1.0\ncalls = 0\ndef shift(x): return x + rate")

    def step(x):
        settings.calls += 1
        return settings.shift(x) * settings.rate

    f, seen = jit(step), []
    for settings.rate in (1.0, 2.0, 3.0, 3.0):
        seen.append((f(X), settings.calls))
    return seen


def module_imported_inside_the_step(jit):
    def step(x):
        from settings_of_a_test import rate

        return x * rate

    settings = sys.modules["settings_of_a_test"] = _module("rate = 1.0")
    try:
        f = jit(step)
        return [f(X) for settings.rate in (1.0, 2.0, 3.0)]
    finally:
        del sys.modules["settings_of_a_test"]


def cell_shared_by_two_closures(jit):
    total = 0.0

    def add(x):
        nonlocal total
        total = total + x.sum()

    f = jit(lambda x: (add(x), total * 2)[1])
    return [(f(X), total) for _ in TIMES]


def fresh_closure_on_each_call(jit):
    f = jit(lambda function, x: function(x))
    return [f((lambda k: lambda x: x * k)(X + i), X) for i in TIMES]


def defaults_and_partials(jit):
    w, b = np.ones(3), np.zeros(3)

    def affine(x, scale=w, *, shift=b, power):
        return (x * (scale + 1) + shift / 2) ** power

    f, g, seen = jit(partial(affine, power=2)), jit(partial(affine, w, power=1)), []
    for _ in TIMES:
        w += 1
        b -= 1
        seen.append((f(X), g()))
    return seen


def helper_is_replaced(jit):
    f, seen = jit(lambda x: activation(x)), []
    for activation in (np.tanh, np.exp, lambda x: -x, lambda x: 2 * x, np.tanh):  # noqa: B007
        seen.append(f(X))
    return seen


def decorated_helper(jit):
    def doubled(function):
        @wraps(function)
        def wrapper(*arguments):
            wrapper.calls += 1
            return 2 * function(*arguments)

        wrapper.calls = 0
        return wrapper

    helper = doubled(lambda x: x * rate)
    f, seen = jit(lambda x: helper(x)), []
    for rate in (1.0, 2.0, 3.0):  # noqa: B007
        seen.append((f(X), helper.calls))
    return seen


def memoised_table(jit):
    table = lru_cache(lambda n: np.arange(n) * 2.0)
    f = jit(lambda x: x + table(3))
    return f(X), f(X.astype(np.float32)), np.asarray(table(3))


def class_attributes(jit):
    class Base:
        calls, scale = 0, 1.0

        @classmethod
        def count(cls):
            Base.calls += 1

        @staticmethod
        def shift():
            return Base.scale * 10

        def apply(self, x):
            return x * self.scale

    class Child(Base):
        def apply(self, x):
            self.count()
            return super().apply(x) + self.shift()

    child, seen = Child(), []
    f = jit(child.apply)
    for Base.scale in (1.0, 2.0, 3.0):
        seen.append((f(X), Base.calls))
    child.scale = -1.0
    seen.append(f(X))
    Base.apply = lambda self, x: x
    return seen, f(X)


def method_overridden_later(jit):
    class Base:
        def value(self):
            return 1

    class Child(Base):
        pass

    f, child = jit(lambda x, model: x * model.value()), Child()
    first = f(X, child)
    Child.value = lambda self: 2
    return first, f(X, child)


def jitted_method_of_two_objects(jit):
    class Counter:
        def __init__(self, step):
            self.step, self.total = step, np.zeros(3)

        @jit
        def add(self, x, *, sign=1):
            self.total += sign * self.step * x
            return self

    a, b = Counter(1.0), Counter(10.0)
    return [(a.add(X) is a, b.add(x=X, sign=-1) is b) for _ in TIMES], a.total, b.total


def attribute_made_on_first_use(jit):
    class Momentum:
        def update(self, g):
            if not hasattr(self, "v"):
                self.v = np.zeros_like(g)
            self.v = 0.9 * self.v + g
            return self.v

    f, first, second = jit(Momentum.update), Momentum(), Momentum()
    return [f(owner, X) is owner.v for owner in (first, first, first, second, first, second)], first, second


def attribute_stored_by_a_method_found_later(jit):
    class Clock:
        t = 0

        def tick(self):
            self.t = 5

    class Model:
        def __init__(self):
            self.t, self.parts = 0, [Clock()] * 40

        def step(self, x):
            self.parts[7].__class__.tick(self)
            return x * self.t

    model, seen = Model(), []
    f = jit(model.step)
    for _ in TIMES:
        model.t = 0
        seen.append((f(X), model.t))
    return seen


def computed_attribute_names(jit):
    net = types.SimpleNamespace(w0=X.copy(), w1=X + 1, k0=1, k1=2)

    def step(x):
        for i in range(2):
            setattr(net, f"w{i}", getattr(net, f"w{i}") * getattr(net, f"k{i}") + x)

    f = jit(step)
    return [(f(X), copy.deepcopy(net)) for net.k0 in (1, 2, 3, 4)]


def slots_properties_and_operators(jit):
    class Vector:
        __slots__ = ("items", "spare")

        def __init__(self, items):
            self.items = items

        def __add__(self, other):
            return Vector(self.items + other.items * gain)

        @property
        def norm(self):
            return np.sqrt((self.items**2).sum())

    def step(a, b):
        a.spare = a + b
        a.items = a.spare.items
        return a.norm

    f, a, seen = jit(step), Vector(X), []
    for gain in (1, 2, 3, 4):  # noqa: B007
        seen.append((f(a, Vector(X)), a.items, a.spare.items is a.items))
    return seen


def cached_property_and_weak_reference(jit):
    class Data:
        @cached_property
        def mean(self):
            return self.rows.mean()

    data = Data()
    data.rows, reference = X.copy(), weakref.ref(data)
    f = jit(lambda x: x * reference().rows - reference().mean)
    return [(f(X), data.mean, np.add(data.rows, 1, out=data.rows).copy()) for _ in TIMES]


def frozen_dataclass_in_and_out(jit):
    @dataclass(frozen=True, slots=False)
    class State:
        w: np.ndarray
        t: int = 0

    f, state = jit(lambda s: replace(s, w=s.w * 2, t=s.t + 1)), State(X)
    return [state := f(state) for _ in TIMES]


def deep_copy_inside_the_step(jit):
    model = types.SimpleNamespace(w=X.copy(), layers=[{"b": X + 1}])

    def step():
        before = copy.deepcopy(model)
        model.w += 1
        return before

    f = jit(step)
    return [f() for _ in TIMES]


def dict_entries_come_and_go(jit):
    def step(d):
        d["new"] = d.pop("old") + 1
        d["old"] = d.pop("new") * 2
        d.setdefault("count", 0)
        d["count"] += 1

    f, d = jit(step), {"old": X, "other": "text"}
    return [(f(d), dict(d)) for _ in TIMES]


def dict_subclasses(jit):
    class Bag(dict):
        __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__

    def step(bag, ordered, user):
        bag.w = bag.w * user["k"] + next(iter(ordered.values()))
        ordered.move_to_end(next(iter(ordered)))
        user["k"] += 1

    f, state = jit(step), (Bag(w=X), OrderedDict(a=X, b=-X), UserDict(k=1))
    return [(f(*state), state[0].w, list(state[1]), state[2]["k"]) for _ in TIMES]


def list_changed_in_place(jit):
    def step(window, pair, x):
        window.append(x * 2)
        del window[0]
        pair[0], pair[1] = pair[1], pair[0] + 1
        return sum(window)

    f, window, pair = jit(step), [X, X], [X, 2 * X]
    return [(f(window, pair, X + i), window[:], pair[:]) for i in TIMES]


def list_used_as_a_stack(jit):
    stack = []

    def step(x):
        stack.extend([x + 1, x + 2])
        return stack.pop() * stack.pop()

    f = jit(step)
    return [(f(X + i), len(stack)) for i in TIMES]


def log_that_the_step_reads(jit):
    log = deque()

    def step(x):
        log.append(x.sum())
        return log[0] + len(log)

    f = jit(step)
    return [f(X + i) for i in TIMES], list(log)


def large_containers(jit):
    rows, table, ids = [X + i for i in range(50)], {i: float(i) for i in range(50)}, tuple(range(50))

    def step():
        rows[3] = rows[3] + rows[-1] * table[7] + table.get(99, 0) + ids[4]
        return np.stack(rows).sum() + len(table) + sum(ids), type(rows), type(table) is dict, [0.0] + rows[:2]  # noqa: RUF005

    f, seen = jit(step), []
    for i in TIMES:
        table[7], table[97 + i] = i, 1.0
        seen.append((f(), rows[3]))
    return seen


def state_keyed_by_object(jit):
    class Layer:
        pass

    a, b = Layer(), Layer()
    gains = {a: 2.0}
    f = jit(lambda layer, x: x * gains.get(layer, 1.0))
    return [f(layer, X) for layer in (b, a, b, a)]


def objects_compared_by_identity(jit):
    class Mode:
        pass

    train, test = Mode(), Mode()
    f, g = jit(lambda mode: X * (mode is train)), jit(lambda a, b: a + (a is b))
    return [f(mode) for mode in (test, train, test)], g(X, X + 0), g(X, X)


def one_object_passed_twice(jit):
    def step(a, b):
        a.t += 1
        b.t += 1

    f, a, b = jit(step), types.SimpleNamespace(t=0), types.SimpleNamespace(t=0)
    return [(f(*pair), a.t, b.t) for pair in [(a, b), (a, b), (a, b), (a, a), (a, a), (b, a)]]


def flags_text_and_sets(jit):
    class Kind(enum.Enum):
        SUM, MAX = 1, 2

    frozen, weights, options = set(), array.array("d", [1.0]), {"sign": "+"}
    view = types.MappingProxyType(options)

    def step(x, kind, rows):
        y = x[rows].sum() if kind is Kind.SUM else x[rows].max()
        return y * weights[0] * ("w" not in frozen) * (1 if view["sign"] == "+" else -1)

    f = jit(step)
    seen = [f(X, kind, rows) for kind in Kind for rows in (slice(2), slice(1, 3), ..., [0, 2])]
    for change in (lambda: weights.insert(0, 3), lambda: options.update(sign="-"), lambda: frozen.add("w")):
        change()
        seen.append(f(X, Kind.MAX, [0, 2]))
    return seen


def bound_method_of_an_array(jit):
    w = np.ones(3)
    dot = w.dot
    f = jit(lambda x: dot(x))
    return [(f(X), np.add(w, 1, out=w).copy()) for _ in TIMES]


def array_reached_by_no_name(jit):
    w = np.ones(3)
    supply = iter(lambda: [w], None)

    def step(x):
        (found,) = next(supply)
        found += x
        return x * found

    f = jit(step)
    return [(f(X), w.copy()) for _ in TIMES]


def numpy_scalars_where_python_needs_them(jit):
    f = jit(lambda x, n, on: (sum(x * i for i in range(n)) if on else x[:n], np.zeros(n)))
    return [f(X, np.int64(n), np.bool_(on)) for n, on in [(2, 1), (3, 1), (2, 0), (1, 0), (2, 1)]]


def jitted_function_inside_another(jit):
    inner = jit(lambda x: x * rate)
    outer, seen = jit(lambda x: inner(inner(x))), []
    for rate in (1.0, 2.0, 3.0):  # noqa: B007
        seen.append((inner(X), outer(X)))
    return seen


def small_tables_where_python_needs_them(jit):
    depths, tableau = np.array([1, 2]), np.array([0.0, 0.5])
    f = jit(lambda x: [sum(x * float(c) for c in tableau if c != 0) * k for k in range(depths[1])])
    first = f(X), f(X)
    depths[1], tableau[0] = 3, 0.25
    return first, f(X)


def library_calls_back_into_code_that_reads_state(jit):
    w = np.ones(3)
    f = jit(lambda m: np.apply_along_axis(lambda row: np.sort(row * w), 1, m))
    return [(f(np.eye(3)), np.add(w, X, out=w).copy()) for _ in TIMES]


def lists_that_compiled_code_changes(jit):
    def step(x):
        state.log.append(1)
        heapq.heappush(state.best, 1.0)
        return x * heapq.heappop(state.best) * heapq.heappop(large)

    f, state, large = jit(step), types.SimpleNamespace(best=[5.0], log=[]), [float(i) for i in range(40)]
    return [(f(X), state.best[:]) for state.best[0] in (0.0, 2.0, 3.0)], large


def deques_of_different_limits(jit):
    def step(recent, x):
        recent.append(x.sum())
        return np.mean(recent)

    f = jit(step)
    return [f(deque([1.0, 2.0], limit), X) for limit in (2, 3, 2)]


def attributes_that_the_step_does_not_name(jit):
    class Layer:
        def __str__(self):
            return self.label

        def scaled(self):
            return self.a

    get, call, layer = operator.attrgetter("b"), operator.methodcaller("scaled"), Layer()
    f = jit(lambda x: x * call(layer) + get(layer) + len(str(layer)))
    return [f(X) for layer.a, layer.b, layer.label in [(1, 1, "a"), (2, 1, "a"), (2, 2, "a"), (2, 2, "ab")]]


def attributes_that_appear_later(jit):
    class Layer:
        pass

    layer, module = Layer(), _module("")
    f = jit(lambda x: x * getattr(layer, "scale", 1) + hasattr(module, "shift"))
    return f(X), [f(X) for Layer.scale in (2, 3)], [f(X) for module.shift in (1,)]


def attributes_of_an_enums_member(jit):
    member = enum.Enum("Mode", "TRAIN", module=__name__).TRAIN
    f = jit(lambda x: x * member.rate)
    return [f(X) for member.rate in (1.0, 2.0, 3.0)]


def module_found_by_its_name(jit):
    module = sys.modules[__name__]
    f = jit(lambda x: x * importlib.import_module(__name__).FOUND_LATE)
    g = jit(lambda x: x * sys.modules[__name__].FOUND_LATE)
    return [(f(X), g(X)) for module.FOUND_LATE in (1.0, 2.0, 3.0)]


def object_that_changes_its_class(jit):
    class Warm:
        def step(self, x):
            self.__class__ = Cold
            return x

    class Cold:
        def step(self, x):
            self.__class__ = Warm
            return -x

    f, phase = jit(lambda x: phase.step(x)), Warm()
    return [f(X) for _ in range(4)]


def type_as_a_value(jit):
    f = jit(lambda x, t, kind: x * (list(map(type, [t])) == [int]) + (type(kind) is type) + len(str(type[kind])))
    return [f(X, t, float) for t in range(3)]


def collections_that_the_step_makes(jit):
    f = jit(lambda x: (UserDict(doubled=x * 2), UserList([1])))
    results = [f(X + i) for i in range(3)]
    results[0][1].append(2)
    return [(dict(table), list(row)) for table, row in results]


def seeds_spawned_in_the_step(jit):
    seeds = np.random.SeedSequence(0)
    f = jit(lambda x: x + np.random.default_rng(seeds.spawn(1)[0]).random())
    return [f(X) for _ in range(3)]


def schedule_that_extends_itself(jit):
    def step(x):
        rate = rates[-1] * 0.9
        rates.append(rate)
        return x * rate

    f, rates = jit(step), [1.0]
    return [f(X) for _ in TIMES], rates


def end_of_a_growing_list(jit):
    def step(x):
        was_empty = not history
        history.append(x.sum())
        return was_empty, len(history), history[-3:], history[-4:-1], history[-2:-3], history[-2:0] if was_empty else 0

    f, history = jit(step), []
    return [f(X + i) for i in range(7)], history


def history_that_has_a_plain_name_too(jit):
    def step(x):
        assert history is model.history
        model.history.append(x.sum())

    f, model = jit(step), types.SimpleNamespace(history=(history := []))
    return [f(X + i) for i in TIMES], history


def buffers_kept_by_shape(jit):
    def step(x):
        if (x.shape, x.dtype) not in totals:
            totals[x.shape, x.dtype] = np.zeros(x.shape)
        totals[x.shape, x.dtype] += x

    f, totals = jit(step), {}
    return [f(np.ones(n)) for n in (2, 3, 2, 3, 4, 2, 4)], [shape for shape, _ in totals], list(totals.values())


def memo_that_outlives_a_trace(jit):
    scale = lru_cache(lambda n: 1 / n)
    f, g = jit(lambda x: x * scale(len(x))), jit(lambda x: x + scale(len(x)))
    return [step(np.ones(n)) for step in (f, g) for n in (2, 3, 4, 3)]


def memoised_singletons(jit):
    def step(x):
        settings().steps += 1
        options()["total"] += x
        return x * settings().rate * options()["k"]

    settings = lru_cache(lambda: types.SimpleNamespace(steps=0, rate=1.0))
    options = lru_cache(lambda: {"k": 1, "total": np.zeros(3)})
    f = jit(step)
    first = f(X)
    return first, [f(X) for settings().rate, options()["k"] in [(2.0, 1), (2.0, 3), (4.0, 4)]], settings(), options()


def numbers_inside_opaque_results(jit):
    f = jit(lambda t: (frozenset([t]), ValueError(t), operator.itemgetter(t)))
    g = jit(lambda t: defaultdict(lambda: t))
    return [(list(members), error.args, get("abcde"), g(t)[0]) for t in TIMES for members, error, get in [f(t)]]


def subclasses_of_partial_and_of_a_generator(jit):
    class Negated(partial):
        def __call__(self, x):
            return -super().__call__(x) * self.k

    class Dice(random.Random):
        pass

    add, dice = Negated(np.add, X), Dice(0)
    add.k = 2
    f = jit(lambda x: add(x) * dice.random())
    return [f(X) for _ in range(3)]
