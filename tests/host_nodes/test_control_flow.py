import argparse
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest

import opruntime as rt
from support.arrays import to_device
from support.host import assert_same, check, finite_differences, floats
from support.outcomes import check_case

CHANGES = "changes an object from outside"
SIGNS = [(floats(3) ** 2 * sign,) for sign in (1, -1, -2, 2, 3)]


def trees_and_closures(x):
    scale = np.abs(x).sum()
    return rt.cond(
        x[0] > 0,
        lambda a, b: {"y": a * scale, "n": 1, "tag": "same", "rest": (b["z"], None)},
        lambda a, b: {"y": a - np.arange(3.0), "n": np.int64(2), "tag": "same", "rest": (b["z"][::-1], None)},
        x,
        {"z": x + 1},
    )


def nested(x):
    return rt.cond(x[0] > 0, lambda: rt.cond(x.sum() > 3, lambda: x * 2, lambda: x * 3), lambda: -x)


def writes(x):
    local = np.ones(3)

    def update():
        x[1:] -= 5
        local[0] = x[1]

    rt.cond(x[0] > 0, update, lambda: None)
    return local + x


def newton(x):
    target = np.abs(x) + 1
    return rt.while_loop(
        lambda s: np.abs(s[1] ** 2 - target).max() > 1e-12,
        lambda s: (s[0] + 1, (s[1] + target / s[1]) / 2),
        (0, target),
    )


def loop_writes(x):
    log = np.zeros(4)

    def body(state):
        state["x"] *= 2
        log[state["i"]] = state["x"][0]
        return {"i": state["i"] + 1, "x": state["x"]}

    rt.while_loop(lambda state: state["i"] < 2 + (x[0] > 0), body, {"i": 0, "x": x})
    return log


def loops_and_branches(x):
    def outer(state):
        inner = rt.while_loop(lambda y: y < 9, lambda y: rt.cond(x[0] > 0, lambda: y + 2, lambda: y * 3), state[1] + 1)
        return state[0] + 1, inner / 4

    return rt.while_loop(lambda state: state[0] < 3, outer, (0, np.abs(x[1])))


@pytest.mark.parametrize("step", [trees_and_closures, nested, writes, newton, loop_writes, loops_and_branches])
def test_same_as_python_in_one_trace(step, device):
    assert check(step, *SIGNS, device=device).cache_info().traces == 1


def test_a_swap_and_a_loop_of_no_iterations():
    def step(x, iterations):
        return rt.while_loop(lambda s: s[0] < iterations, lambda s: (s[0] + 1, s[2], s[1] + s[2]), (0, x, x))

    check(step, *[(floats(2), np.array(iterations)) for iterations in (3, 0, 1, 6)])


def test_python_numbers_do_not_promote():
    def step(x):
        total = rt.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + x.sum() / (s[0] + 1)), (0, 0.0))[1]
        return total, rt.cond(x[0] > 9, lambda: 0.0, lambda: total)

    check(step, (floats(3, dtype=np.float32),))


def test_sizes_and_scalars_that_change(device):
    def step(x, rate):
        y = rt.cond(x[0, 0] > 0, lambda: x.T * rate / x.shape[0], lambda: np.ones((2, x.shape[0])))
        return rt.while_loop(lambda y: np.abs(y).sum() > rate, lambda y: y / 2, y)

    assert check(step, *[(floats(n, 2), 0.1 * n) for n in range(3, 10)], device=device).cache_info().traces <= 2


def test_sizes_that_depend_on_values_inside_and_outside():
    def step(x):
        kept = x[x > 0]
        return rt.cond(x[0] > 0, lambda: kept * x[x < 0].sum(), lambda: kept + 1)

    assert check(step, *[(floats(9, n)[:, 0].copy(),) for n in range(1, 7)]).cache_info().traces == 1


def test_only_the_taken_branch_runs():
    def step(a, index):
        inverse = rt.cond(np.linalg.det(a) != 0, np.linalg.inv, np.zeros_like, a)
        return inverse, rt.cond(index < 2, lambda: a[index], lambda: a[0])

    check(step, *[(np.eye(2) * scale, np.array(index)) for scale, index in ((0.0, 7), (2.0, 1), (0.0, 9))])


def test_a_library_node_on_the_result():
    check(lambda x: np.fft.fft(newton(nested(x))[1]), *SIGNS)


def test_hidden_state_in_a_branch():
    table, total = floats(3), np.zeros(3)

    def add(x):
        total[...] += x * table

    step = rt.jit(lambda x: rt.cond(x[0] > 0, add, lambda x: None, x))
    for (x,) in SIGNS:
        step(x)
    assert_same(total, sum(x * table for (x,) in SIGNS if x[0] > 0))


def piecewise(x):
    w = np.sin(x)
    y, z = rt.cond(x[0] > 0, lambda a: (a**3 * w, w.sum()), lambda a: (nested(-a) * a, np.float64(2)), x)
    return (y * z).sum()


@pytest.mark.parametrize("order", [1, 2, 3])
def test_cond_has_gradients(order):
    loss = piecewise
    for _ in range(order - 1):
        loss = (lambda inner: lambda x: np.sin(0.1 * rt.grad(inner)(x)).sum())(loss)
    jitted = rt.jit(rt.grad(loss))
    for (x,) in SIGNS[:2]:
        np.testing.assert_allclose(jitted(x), finite_differences(loss, x), rtol=1e-5, atol=1e-7)


def test_the_branch_not_taken_adds_no_nan_to_a_gradient(device):
    gradient = rt.jit(rt.grad(lambda x: rt.cond(x > 0, np.sqrt, lambda x: 2 * x, x)))
    assert_same([gradient(to_device(np.array(x), device)) for x in (4.0, -1.0)], [np.array(0.25), np.array(2.0)])


def write_and_replace(y):
    y += 1
    return y * 2


def leak(x):
    kept = []
    rt.cond(x[0] > 0, lambda: kept.append(x + 1), lambda: None)
    return kept[0] * 2


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda x: rt.cond(x > 0, lambda: x, lambda: -x), ValueError, r"shape \(3,\)"),
        (lambda x: rt.cond(x[0] > 0, x, -x), TypeError, "functions"),
        (lambda x: rt.cond(x[0] > 0, lambda: x, lambda: x[:2]), TypeError, r"\(3,\) and float64 of shape \(2,\)"),
        (lambda x: rt.cond(x[0] > 0, lambda: x, lambda: (x, x)), TypeError, "structure"),
        (lambda x: rt.cond(x[0] > 0, lambda: x[x > 0], lambda: x), rt.TraceError, "depends on values"),
        (lambda x: rt.while_loop(lambda y: y[0] < 9, lambda y: y > 0, x), TypeError, "float64.*bool"),
        (lambda x: rt.while_loop(lambda y: y[0] < 9, lambda y: y[1:], x), TypeError, r"\(3,\).*\(2,\)"),
        (lambda x: rt.while_loop(lambda y: y[0] < 9, write_and_replace, x), rt.TraceError, "in place"),
        (leak, rt.TraceError, CHANGES),
    ],
)
def test_what_is_not_one_graph(step, error, message):
    with pytest.raises(error, match=message):
        rt.jit(step).graph(floats(3))


@pytest.mark.parametrize("target", ["count", "owner.t", "owner.rows", "owner.seen", "table", "local"])
@pytest.mark.parametrize("in_loop", [False, True])
def test_a_branch_or_a_body_that_rebinds_outer_state_runs_as_plain_python(target, in_loop):
    def case(jit):
        count, table = 0, dict.fromkeys(range(50), 0)
        owner = SimpleNamespace(t=0, rows=[], seen=set())

        def step(x):
            local = {"y": x}

            def change():
                nonlocal count
                count += target == "count"
                owner.t += target == "owner.t"
                owner.rows.extend([1] * (target == "owner.rows"))
                owner.seen.update([1] * (target == "owner.seen"))
                table[3] += target == "table"
                local["y"] = x * 2 if target == "local" else x

            if in_loop:
                return rt.while_loop(lambda y: y[0] < 9, lambda y: change() or y + 1, x), local
            return rt.cond(x[0] > 0, change, lambda: None), local

        f = jit(step)
        return [f(x) for (x,) in SIGNS], count, owner.t, owner.rows, list(owner.seen), table[3]

    with pytest.warns(RuntimeWarning, match=f"{CHANGES}.*test_control_flow.py"):
        check_case(case, rt.jit)


@pytest.mark.parametrize("jit", [lambda step: step, rt.jit])
def test_a_body_may_rebind_the_items_of_its_carry(jit):
    def body(carry):
        carry["i"] += 1
        carry["rows"][0] = carry["rows"][0] * 2
        return carry

    def step(init):
        last = rt.while_loop(lambda carry: carry["i"] < 3, body, init)
        return last["rows"][0] + rt.scan(lambda carry, _: (body(carry), None), init, length=2)[0]["rows"][0]

    init = {"i": np.int64(0), "rows": [np.ones(1)]}
    assert jit(step)(init) == 12 and init == {"i": 0, "rows": [1]}


def test_gradient_transforms_inside_a_branch():
    @rt.custom_vjp
    def clipped(x):
        return x * 2

    clipped.defvjp(lambda x: (x * 2, None), lambda _, cotangent: (np.clip(cotangent, -0.5, 0.5),))

    def inside(x):
        slope = rt.grad(lambda x: np.sin(x).sum())(x)
        return clipped(x) * rt.stop_gradient(x) + slope + rt.recompute(np.tanh)(x) + rt.jit(np.exp)(x)

    def loss(x):
        return rt.cond(x[0] > 0, inside, np.negative, x).sum()

    check(rt.grad(loss), *SIGNS)
    for (x,) in SIGNS:
        assert_same(rt.grad(rt.jit(loss))(x), rt.grad(loss)(x))


def test_a_gradient_through_writes_in_a_branch():
    def loss(x):
        y = x * x
        rt.cond(x[0] > 0, lambda: np.multiply(y[1:], x[0], out=y[1:])[0] * 0, lambda: 0.0)
        return np.sin(y).sum()

    check(rt.grad(loss), *SIGNS)


def test_live_tensors_and_draws_in_a_loop():
    def history(jit):
        total, rng = rt.asarray(np.zeros(2)), np.random.default_rng(0)

        def body(iteration):
            total[...] += rng.random(2) * rng.random()
            return iteration + 1

        step = jit(lambda iterations: rt.while_loop(lambda iteration: iteration < iterations, body, 0))
        return [int(step(np.array(iterations))) for iterations in (2, 0, 3)], np.asarray(total), rng.random()

    assert_same(history(rt.jit), history(lambda step: step))


def test_an_index_fault_in_a_branch_writes_nothing(device):
    def step(x, index):
        picked = rt.cond(index > 0, lambda: x.take(index, mode="raise"), lambda: x[0])
        x += picked

    jitted, x = rt.jit(step), to_device(np.ones(3), device)
    with pytest.raises(IndexError):
        jitted(x, to_device(np.array(5), device))
    assert_same(x, np.ones(3))
    jitted(x, to_device(np.array(1), device))
    assert_same(x, np.full(3, 2.0))


def _counting_routes(counts):
    class Counter:
        def __init__(self):
            counts["n"] += 1

    class Tools:
        @staticmethod
        def count():
            counts["n"] += 1

    def by_default(counts=counts):
        counts["n"] += 1

    def by_attribute():
        by_attribute.n += 1

    by_attribute.n, options, table = 0, argparse.Namespace(n=0), UserDict(n=0)
    return {
        "constructor": lambda: Counter() and None,
        "static method": lambda: Tools.count(),
        "default": by_default,
        "function attribute": by_attribute,
        "argparse": lambda: setattr(options, "n", 1),
        "UserDict": lambda: table.update(n=1),
    }


@pytest.mark.parametrize("route", _counting_routes({}))
def test_a_branch_that_rebinds_is_noticed_by_any_route(route):
    count = _counting_routes({"n": 0})[route]
    with pytest.raises(rt.TraceError, match=CHANGES):
        rt.jit(lambda x: rt.cond(x[0] > 0, count, lambda: None), strict=True)(floats(3))


def test_a_body_that_takes_from_the_steps_iterator():
    def step(x):
        sizes = iter(range(9))
        return rt.while_loop(lambda y: y.sum() < 9, lambda y: y + next(sizes), x)

    with pytest.warns(RuntimeWarning, match="plain Python"):
        check(step, *SIGNS)


def test_branches_with_results_of_two_shapes_run_as_plain_python():
    with pytest.warns(RuntimeWarning, match="the results of the two branches differ"):
        check(lambda x: rt.cond(x[0] > 0, lambda: x, lambda: x[:2]) * 2, *SIGNS)
