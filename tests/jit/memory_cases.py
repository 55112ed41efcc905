"""Cases of arguments and results that share memory, or lie in it oddly. See `state_cases`."""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np

TIMES = range(4)


def _grid():
    return np.arange(24.0).reshape(4, 6)


def _bump(a, b):
    a += 10
    b *= 2
    return a.sum(), b.sum()


def one_array_passed_twice(jit):
    f, a, b = jit(_bump), np.ones(3), np.ones(3)
    return [f(*pair) for pair in [(a, b), (a, a), (a, b), (b, b), (a, a[:])]], a, b


def overlap_that_moves(jit):
    f, z = jit(_bump), np.arange(30.0)
    return [f(z[i : i + 5], z[j : j + 5]) for i, j in [(0, 1), (0, 2), (3, 0), (4, 6), (0, 20), (7, 3), (1, 1)]], z


def overlap_with_other_strides(jit):
    f, m = jit(_bump), _grid()
    return [(f(m[:, ::2], m[:, 1::2]), f(m[::-1], m.T), f(m[1], m[:, 2])) for _ in TIMES], m


def argument_overlaps_hidden_state(jit):
    w = np.arange(6.0)

    def step(part):
        part += w.sum()
        return w[::2], w.max()

    f = jit(step)
    return [(f(part)[1], np.shares_memory(f(part)[0], w)) for part in (np.ones(2), w[:2], w[3:5], np.ones(2))], w


def three_arguments_overlap_in_a_chain(jit):
    def step(a, b, c):
        a += 1
        c += b[0]
        return b.sum()

    f, z = jit(step), np.arange(9.0)
    return [f(z[:3], z[2:6], z[5:]) for _ in TIMES], z


def written_with_any_strides(jit):
    def step(m):
        m[0] += m[-1]

    f, m = jit(step), _grid()
    return [f(view) for view in (m, m.T, m[::-1], m[:, ::-2], m[1:3, 2:5], m[:, :2], m[:, :3], m[:, :4])], m


def strides_that_change_with_the_shape(jit):
    f = jit(lambda x: (x * 2).sum(0))
    grids = [np.arange(4.0 * n).reshape(4, n) for n in range(3, 9)]
    return [f(view) for grid in grids for view in (grid, grid[:, :-1], grid.T, grid[::2, ::-1])]


def memory_order_of_results(jit):
    f = jit(lambda x: (x + 1, x.T * 2, np.ascontiguousarray(x.T), x.copy(order="F")))
    return [[result.strides for result in f(m)] for m in (_grid(), _grid().T) for _ in TIMES]


def views_of_one_result_share_memory(jit):
    def step(x):
        y = x.T * 2
        return y, y[1:, ::-1], y.T, y

    f, seen = jit(step), []
    for n in (3, 4, 5, 6):
        whole, part, turned, again = f(_grid()[:, :n])
        part += 100
        seen.append((whole, turned, again is whole))
    return seen


def views_of_an_argument(jit):
    f, seen = jit(lambda x, k: (x[k:].T, x.reshape(-1)[::2], x[...], np.broadcast_to(x[0], x.shape))), []
    for k in TIMES:
        x = _grid()
        views = f(x, k)
        x += 1
        seen.append((views, [view.flags.writeable for view in views], views[2] is x))
    return seen


def view_whose_length_is_found_late(jit):
    f, seen = jit(lambda x: x[: (x > 2).sum()]), []
    for i in TIMES:
        x = np.arange(5.0) + i
        f(x)[:] = -1
        seen.append(x)
    return seen


def kinds_of_scalar(jit):
    f = jit(lambda x, s, k: (x.sum(), x[0], x[0, ...], np.asarray(x.max()), s, s + 1, k, k / 2, x.shape, "text", None))
    return [f(np.ones(n), np.float32(n), n) for n in (2, 3, 4, 5)]


def zero_dimensional_arguments(jit):
    def step(array, scalar):
        array += 1
        scalar += 1
        return array, scalar

    f, array, scalar = jit(step), np.array(0.0), np.float64(0)
    return [(f(array, scalar)[0] is array, f(array, scalar)[1]) for _ in TIMES], array, scalar


def constants_are_fresh_on_each_call(jit):
    f, seen = jit(lambda: (np.zeros(3), np.linspace(0, 1, 3) * 2, [1], {"a": []}, np.array(["text"]).size)), []
    for _ in TIMES:
        zeros, line, items, table, _ = results = f()
        zeros += 1
        line += 1
        items.append(2)
        table["a"].append(3)
        seen.append(results)
    return seen


_Pair = namedtuple("_Pair", "first second")


def structured_results(jit):
    def step(state, x):
        shared = [x + 1]
        loop = SimpleNamespace(value=x * 2)
        loop.itself = loop
        return state, _Pair(shared, shared), loop, {x.ndim: x}

    f, seen = jit(step), []
    for i in TIMES:
        state, x = {"w": np.ones(2)}, np.full(2, i)
        same, pair, loop, table = f(state, x)
        seen.append((same is state, pair, pair.first is pair.second, loop.value, loop.itself is loop, table[1] is x))
    return seen


def value_needed_while_tracing_depends_on_an_overlap(jit):
    def step(a, b):
        a[:] = 1
        return b[b > 0].reshape(2, 2)

    f = jit(step)
    return [f(z[:4], z[:6]) for z in np.zeros((3, 8))]
