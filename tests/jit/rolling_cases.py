"""Loops of `n` iterations. Each case takes `xs`, of shape (n, 4), and `w`, of shape (4, 4)."""

import itertools
import math
from collections import namedtuple
from types import SimpleNamespace

import numpy as np

import opruntime as rt

ROLLED, UNROLLED = {}, {}
State = namedtuple("State", "h c")


def rolled(case):
    ROLLED[case.__name__] = case
    return case


def unrolled(case):
    UNROLLED[case.__name__] = case
    return case


def cell(h, x, w):
    return np.tanh(h @ w + x) * 0.9 + 0.1 * h


@rolled
def over_a_range(xs, w):
    h = np.zeros(4)
    for t in range(len(xs)):
        h = cell(h, xs[t], w)
    return h, t


@rolled
def over_rows_and_back(xs, w):
    h = c = np.zeros(4)
    for x in xs:
        h, c = cell(h, x, w), c + h
    for x in reversed(xs):
        c = cell(c, x, w)
    return h, c, x


@rolled
def over_zip_and_enumerate(xs, w):
    total = 0
    for t, (x, y) in enumerate(zip(xs, xs[2:], strict=False), 3):
        total += cell(x, y, w).sum() / t
    return total, t


@rolled
def with_steps(xs, w):
    h = np.ones(4)
    for t in range(len(xs) - 1, 0, -2):
        h = cell(h, xs[t] - xs[t - 1] + xs[-t], w)
    for t in reversed(range(1, len(xs), 3)):
        h = cell(h, xs[t // 2] * xs[(t * 7) % len(xs)], w)
    return h


@rolled
def a_while_with_a_counter(xs, w):
    h, t = np.zeros(4), 0
    while t < len(xs):
        h = cell(cell(h, xs[t], w), xs[t], w.T)
        t += 1
    return h, t


@rolled
def batches_from_a_generator(xs, w):
    def batches(size):
        for start in range(0, len(xs), size):
            yield xs[start : start + size]

    for batch in batches(3):
        w = w - 0.01 * batch.T @ np.tanh(batch @ w) / len(batch) - 0.01 * np.sign(w) * np.abs(batch).mean()
    return w


@rolled
def a_sum_of_a_generator_expression(xs, w):
    return sum(cell(x, x, w) for x in xs)


@rolled
def writes_by_the_counter(xs, w):
    hs = np.zeros_like(xs)
    for t in range(1, len(xs)):
        hs[t] = cell(hs[t - 1], xs[t], w)
        xs[t - 1] *= 0.5
        w -= 0.001 * np.outer(hs[t], xs[t])
    return hs


@rolled
def windows_read_and_written(xs, w):
    out = np.zeros_like(xs)
    for t in range(len(xs) - 3):
        out[t : t + 4] += np.tanh(xs[t : t + 4] @ w) * xs[t : t + 4, 1:2]
    return out


@rolled
def a_triangle(xs, w):
    a = xs @ xs.T
    for i in range(1, len(a)):
        for j in range(1, i):
            a[i, j] = 0.5 * a[i, j] + 0.25 * (a[i - 1, j] + a[i, j - 1])
    return a


@rolled
def cholesky(xs, w):
    a = xs @ xs.T + np.eye(len(xs))
    lower = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            s = 0.0
            for k in range(j):
                s += lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(a[i, i] - s) if i == j else (a[i, j] - s) / lower[j, j]
    return lower


@rolled
def bounds_from_an_array(xs, w):
    starts, sums = np.cumsum(xs[:, 0] > 0), np.zeros(len(xs))
    for i in range(len(xs) - 2):
        s = 0.0
        for p in range(starts[i], starts[i + 2]):
            s += xs[p, 1] * w[0, 0]
        sums[i] = s + xs[starts[i] : starts[i + 2]].sum()
    return sums


@rolled
def appends(xs, w):
    hs, pairs, losses = [np.zeros(4)], [], []
    for t, x in enumerate(xs):
        hs.append(cell(hs[-1], x, w))
        pairs.append((t, "h", x * 2))
        losses.append(float(hs[-1].sum()))
    return np.stack(hs, axis=1), np.concatenate(hs), np.mean(losses), len(hs), hs[3], hs[-1], hs, pairs, losses


@rolled
def a_comprehension(xs, w):
    return np.array([cell(x, x, w).sum() for x in xs]), np.vstack([cell(x, -x, w) for x in xs])


@rolled
def forward_and_backward_by_hand(xs, w):
    hs, h = [], np.zeros(4)
    for x in xs:
        h = cell(h, x, w)
        hs.append(h)
    h += 1
    dw, dh = np.zeros_like(w), np.ones(4)
    for t in reversed(range(1, len(hs))):
        dz = dh * (1 - hs[t] ** 2)
        dw += np.outer(hs[t - 1], dz)
        dh = w @ dz * 0.5
    return dw, sum(hs)


@rolled
def appends_from_nested_loops(xs, w):
    losses = []
    for _ in range(len(xs) // 4):
        for x in xs:
            w = w - 0.001 * np.outer(x, cell(x, x, w))
            losses.append((w * w).sum())
    return np.array(losses), losses


@rolled
def records_of_a_history(xs, w):
    history = []
    for t, x in enumerate(xs):
        w = w - 0.01 * np.outer(x, cell(x, x, w))
        history.append({"step": t, "size": np.abs(w).sum()})
    return history


@rolled
def trees_and_attributes(xs, w):
    state, params, model = State(np.zeros(4), np.ones(4)), {"w": w, "b": np.zeros(4)}, SimpleNamespace(t=0, rate=1.0)
    for x in xs:
        state = State(cell(state.h, x, params["w"]) + params["b"], state.h)
        params = {name: value * 0.99 for name, value in params.items()}
        model.t += 2
        model.rate *= 0.9
        model.cache = x, state.h / (1 - 0.9**model.t) * math.sqrt(model.rate)
    return tuple(state), params, vars(model)


@rolled
def a_variable_of_a_closure(xs, w):
    h = np.zeros(4)

    def step(x):
        nonlocal h
        h = cell(h, x, w)

    for x in xs:
        step(x)
    return h


@rolled
def branches_on_values(xs, w):
    h, count, best, where = np.zeros(4), 0, -np.inf, -1
    for t, x in enumerate(xs):
        g = cell(h, x, w)
        if (norm := np.sqrt(g @ g)) > 1:
            g = g / norm
            count += 1
        elif x[0] < 0 and not t % 3:
            continue
        h = h + 0.1 * g
        if x[1] > best:
            best, where = x[1], t
        assert norm >= 0, f"{norm}"
    return h, count, best, where


@rolled
def branches_in_a_helper(xs, w):
    def leaky(v):
        if v > 0:
            return v
        return 0.1 * v

    top = 0
    for i in range(len(xs)):
        for j in range(4):
            xs[i, j] = leaky(xs[i, j]) + max(0, w[j, 0]) + min(xs[i, 0], xs[i - 1, 1])
            top = max(top, xs[i, j])
    return top


@rolled
def a_warm_up(xs, w):
    h = None
    for t, x in enumerate(xs):
        h = x * 2 if h is None else cell(h, x, w)
        if t < len(xs) // 2:
            h = h * (t / len(xs))
    return h


@rolled
def the_previous_row(xs, w):
    total, previous, older = np.zeros(4), xs[0], xs[0]
    for x in xs:
        total = total + cell(previous, x - older, w)
        older, previous = previous, x
    older += 1
    return total, previous


@rolled
def a_gradient_around(xs, w):
    def loss(w):
        hs = [np.zeros(4)]
        for t in range(len(xs)):
            hs.append(cell(hs[-1], xs[t], w))
        return (np.stack(hs) ** 2).mean() + hs[-1].sum()

    return np.asarray(rt.grad(loss)(w))


@rolled
def gradients_within(xs, w):
    for x in xs:
        w = w - 0.1 * np.asarray(rt.grad(lambda w, x: cell(x, x, w).sum())(w, x))
    return w


@rolled
def a_vmap_around(xs, w):
    def last(h):
        for x in xs:
            h = cell(h, x, w)
        return h

    return np.asarray(rt.vmap(last)(w))


@rolled
def slices_of_a_list(xs, w):
    hs = [np.zeros(4)]
    for x in xs:
        hs.append(cell(hs[-1], x, w))
    return np.stack(hs[1:]), np.stack(hs[::-1]), hs[:-2], hs[-3:], hs[5:2], np.hstack(hs[-500:500])


@rolled
def a_cache_for_the_backward_pass(xs, w):
    h, caches = np.zeros(4), []
    first = h
    for x in xs:
        caches.append((x, h, (h := cell(h, x, w)), w))
    xs[5] = first[0] = 7
    caches[9][2][:] = 3
    dw, dh = np.zeros_like(w), np.ones(4)
    for x, before, after, weights in reversed(caches):
        dz = dh * (1 - after**2) * 0.1 + x
        dw += np.outer(before, dz)
        dh = weights @ dz * 0.5
    return dw, caches


@rolled
def a_list_of_lists(xs, w):
    table = [[cell(x, y, w).sum() for y in xs] for x in xs]
    return np.array(table), table


@rolled
def appends_on_some_runs(xs, w):
    picked, log = [], []
    for t, x in enumerate(xs):
        if (h := cell(x, x, w))[0] > 0:
            picked.append(h * 2)
            if t % 3 == 0:
                log.append((t, float(h[1])))
    return picked, log


@rolled
def a_break(xs, w):
    h, found = np.zeros(4), -1
    for t, x in enumerate(xs):
        h = cell(h, x, w)
        if x[0] > 1.5:
            found = t
            break
        h = h * 0.9
    return h, t, found


@rolled
def a_while_on_a_value(xs, w):
    h, time, steps = np.ones(4), 0.0, 0
    while time < len(xs) / 100:
        h, time, steps = cell(h, xs[0], w), time + 0.01 + abs(h[0]) / 1000, steps + 1
        if steps > 1000:
            break
    return h, steps


@rolled
def an_insertion_sort(xs, w):
    a = xs[:, 0]
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key


@rolled
def a_break_in_an_inner_loop(xs, w):
    counts = np.zeros(len(xs), int)
    for i, (a, b) in enumerate(xs[:, :2] / 2):
        x = y = 0.0
        for n in range(10):  # noqa: B007
            x, y = x * x - y * y + a, 2 * x * y + b
            if x * x + y * y > 4:
                break
        counts[i] = n
    return counts


@rolled
def over_a_grid(xs, w):
    for i, j in np.ndindex(xs.shape):
        xs[i, j] = xs[i, j] * i - j
    for i, j in itertools.product(range(1, len(xs), 2), range(3, 0, -1)):
        xs[i, j] += xs[i - 1, j - 1]


TOKENS = [index * 7 % 4 for index in range(200)]


@rolled
def a_list_of_ints_from_outside(xs, w):
    h = np.zeros(4)
    for t in range(len(xs)):
        h = cell(h, w[TOKENS[t]], w) + TOKENS[t + 1]
    return h


@rolled
def a_while_with_a_continue(xs, w):
    h, t = np.zeros(4), 0
    while t < len(xs):
        t += 1
        if xs[t - 1, 0] < 0:
            continue
        h = cell(h, xs[t - 1], w)
        if xs[t - 1, 1] > 1.7:
            break
    return h, t


@rolled
def a_break_from_a_zip(xs, w):
    h = np.zeros(4)
    for x, y in zip(xs, xs[2:], strict=False):
        h = cell(h, x, w)
        if x[0] > y[0] + 3:
            break
    return h


@rolled
def wide_ints_and_powers(xs, w):
    seed, total, digest, length = 1, 0, 0, 0.0
    for t, x in enumerate(xs):
        seed = (seed * 1103515245 + 12345) % 2**31
        total += seed * (t % 5) // -3
        digest = (digest * 31 + int(x[0] * 100)) % 1_000_000_007
        length += (float(cell(x, x, w)[0]) ** 2 + seed / 2**31) ** 0.5
    return seed, total, digest, length


@rolled
def a_last_array_whose_size_goes_by_the_counter(xs, w):
    prefix = None
    for t in range(len(xs)):
        prefix = cell(xs[: t + 1], xs[t], w)
    return prefix


@unrolled
def items_whose_size_goes_by_the_counter(xs, w):
    return [cell(xs[: t + 1], xs[t], w) for t in range(len(xs))]


@unrolled
def what_a_zip_does_at_its_end(xs, w):
    numbers = iter(range(100))
    for number, x in zip(numbers, xs, strict=False):
        w += cell(x, x, w) / (number + 1)
        if x[0] > 100:
            break
    try:
        for x, y in zip(xs, xs[2:], strict=True):
            w += cell(x, y, w)
            if x[0] > 100:
                break
    except ValueError:
        return next(numbers)


@unrolled
def two_arrays_that_may_stay_one(xs, w):
    a = b = w * 2
    for x in xs:
        if x[0] > 100:
            a = cell(a, x, w)
        if x[1] > 100:
            b = cell(b, x, w)
    print(end="")
    a += 1
    return b


def _kept(first, other, xs, w):
    found = first
    for x in xs:
        if cell(x, x, w)[0] > 100:
            found = other(x)
    return found


@unrolled
def the_memory_of_an_array_that_is_kept(xs, w):
    return np.shares_memory(first := w[0] * 2, _kept(first, np.negative, xs, w))


@unrolled
def the_identity_of_a_tuple_that_is_kept(xs, w):
    return (first := (w[0, 0], 0)) is _kept(first, lambda x: (x[0], 1), xs, w)


@unrolled
def the_identity_of_an_item_in_a_slice(xs, w):
    hs = [cell(x, x, w) for x in xs]
    return hs[1:][-1] is hs[-1]


@unrolled
def a_list_that_an_inner_loop_may_leave_alone(xs, w):
    for t, x in enumerate(xs):
        own = first = [x[0]]
        for _ in range(t % 2 * 5):
            own = [own[0] + 1]
        own[0] *= 2
        w += cell(x, x, w) * first[0] / 100


@unrolled
def a_new_set_in_each_item(xs, w):
    items = [(cell(x, x, w), {1}) for x in xs]
    items[0][1].add(2)
    return items


@rt.custom_vjp
def with_scaled_gradient(x, scale):
    return x * 1


with_scaled_gradient.defvjp(lambda x, scale: (x * 1, scale), lambda scale, cotangent: (cotangent * scale, None))


@unrolled
def a_gradient_rule_that_needs_the_counter(xs, w):
    def loss(w):
        h = w[0]
        for t, x in enumerate(xs):
            h = with_scaled_gradient(cell(h, x, w), 1 + t / 10)
        return h.sum()

    return np.asarray(rt.grad(loss)(w))


@unrolled
def a_break_past_an_else(xs, w):
    for t, x in enumerate(xs):
        w += cell(x, x, w) / (t + 1)
        if x[0] > 1.9:
            break
    else:
        t = -1
    return t


@unrolled
def one_array_appended_each_time(xs, w):
    history = []
    for x in xs:
        w[0] += cell(x, x, w)
        history.append(w)
    return history


@unrolled
def buffers_that_change_places(xs, w):
    a, b = xs[0], xs[1]
    for x in xs[2:]:
        b[:] = cell(a, x, w)
        a, b = b, a
    return a, b


@unrolled
def a_write_to_what_is_replaced(xs, w):
    h = first = np.zeros(4)
    for x in xs:
        h += x
        h = cell(h, x, w)
    return h, first


@unrolled
def an_argument_that_may_come_back(xs, w):
    h = xs[0]
    for x in xs:
        if x[0] > 100:
            h = cell(h, x, w)
    h += 1
    return h


@unrolled
def ints_that_outgrow_int64(xs, w):
    n = 1
    for x in xs:
        n = n * 1_000_003 + 1
        w = w * 0.5 + cell(x, x, w) * (n % 7)
    return n, w


@unrolled
def a_division_by_zero_midway(xs, w):
    try:
        for t, x in enumerate(xs):
            w += cell(x, x, w) * (1 / (t % 40 - 33))
    except ZeroDivisionError:
        return t


@unrolled
def an_exception_midway(xs, w):
    xs[30, 0] = 1000
    try:
        for t, x in enumerate(xs):
            w += cell(x, x, w)
            if x[0] > 100:
                raise ValueError(t)
    except ValueError as error:
        return error.args


@unrolled
def an_index_out_of_bounds_midway(xs, w):
    try:
        for t in range(2 * len(xs)):
            w += cell(xs[t], xs[t], w)
    except IndexError:
        return t
