"""`rt.scan`, and the gradients of loops."""

import numpy as np
import pytest

import opruntime as rt
from support.arrays import assert_trees_close, to_device
from support.differences import check_gradients

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


def plain_scan(f, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = f(carry, x)
        ys.append(np.copy(y))
    return carry, np.stack(ys[::-1] if reverse else ys)


def rnn(w, h, xs, scan=rt.scan, reverse=False):
    def cell(h, x):
        h = np.tanh(h @ w + x)
        return h, (h * h).sum(-1)

    return scan(cell, h, xs, reverse=reverse)


def rnn_loss(w, h, xs, scan=rt.scan):
    h, ys = rnn(w, h, xs, scan)
    return h.sum() + (ys * ys).sum()


def loops_in(function, *arguments):
    nodes = function.graph(*arguments).execution_order
    return sum(part.spec.names == ["repeat"] for node in nodes for part in node.parts or [node])


@pytest.mark.parametrize("reverse", [False, True])
def test_it_is_the_plain_loop(strictly, device, reverse):
    arguments = normal(3, 3), normal(2, 3), normal(5, 2, 3)
    got = strictly(lambda *given: rnn(*given, reverse=reverse))(*to_device(arguments, device))
    assert_trees_close(got, rnn(*arguments, plain_scan, reverse))


def test_trees_numbers_and_a_length_alone(strictly):
    def run(xs):
        def f(carry, x):
            total, count = carry["total"] + x["a"] * x["b"][0].sum(), carry["count"] + 1
            return {"total": total, "count": count}, (total, None, {"count": count})

        return rt.scan(f, {"total": 0.0, "count": 0}, xs), rt.scan(lambda c, _: (c * 2, c), xs["a"], None, length=3)

    a, b = np.arange(4, dtype=np.float32), np.ones((4, 2), np.float32)
    (carry, (totals, nothing, counts)), (last, powers) = strictly(run)({"a": a, "b": [b]})
    assert (carry["total"], carry["count"], nothing, totals.dtype) == (12, 4, None, np.float32)
    assert_trees_close(
        [totals, counts["count"], last, powers],
        [[0, 2, 6, 12] * a[1:2], np.arange(1, 5), a * 8, np.outer([1, 2, 4], a)],
    )


class Stack:
    def __init__(self, weights):
        self.weights, self.depth = weights, 2

    def __call__(self, x):
        for _ in range(self.depth):
            x = np.tanh(x @ self.weights)
        return x


def test_objects_are_carried_and_scanned_over(strictly):
    def train(model, x):
        gradient = rt.grad(lambda model: model(x).sum())(model)
        return rt.tree.map(lambda p, g: p - g / 10, model, gradient), None

    def run(model, layers, xs):
        return rt.scan(train, model, xs)[0], rt.scan(lambda x, layer: (layer(x), None), xs, layers)[0]

    weights, xs = normal(2, 3, 3), normal(2, 3)
    want = train(train(Stack(weights[0]), xs[0])[0], xs[1])[0], Stack(weights[1])(Stack(weights[0])(xs))
    got = strictly(run)(Stack(weights[0]), Stack(weights), xs)
    assert got[0].depth == 2
    assert_trees_close(got, want)


def test_a_new_length_needs_no_new_trace():
    step = rt.jit(rt.grad(rnn_loss, (0, 1, 2)), dynamic=True, strict=True)
    w, h = normal(3, 3), normal(2, 3)
    for length in (5, 9, 40):
        xs = normal(length, 2, 3)
        assert_trees_close(step(w, h, xs), rt.grad(rnn_loss, (0, 1, 2))(w, h, xs, plain_scan))
    assert step.cache_info().traces == 1
    assert loops_in(step, w, h, xs) == 2


def test_no_iterations(strictly):
    h = normal(2, 3)
    last, ys = strictly(rnn)(normal(3, 3), h, normal(0, 2, 3))
    assert ys.shape == (0, 2)
    assert_trees_close(last, h)


def test_writes_to_the_carry_the_rows_and_outer_arrays(strictly):
    def run(xs, total, table, scan=rt.scan):
        def f(carry, x):
            total, i = carry
            total += x
            x *= 2
            table[i] = total
            return (total, i + 1), total

        return scan(f, (total, 0), xs)[1]

    arguments = normal(4, 3), normal(3), normal(4, 3)
    got, want = ([x.copy() for x in arguments] for _ in range(2))
    assert_trees_close([strictly(run)(*got), got], [run(*want, plain_scan), want])
    check_gradients(run, *arguments)


def nested(w, xs):
    def outer(h, block):
        h, ys = rnn(w, h, block)
        return h, ys.sum(0)

    return rt.scan(outer, np.zeros((2, 3)), xs)


def with_a_branch(w, xs):
    return rt.scan(lambda h, x: (rt.cond(x[0] > 0, lambda: np.sin(h * w), lambda: h + x * w), h), np.ones(3), xs)


def with_a_mask(w, xs):
    return rt.scan(lambda h, x: (h + (x[x > 0] ** 2).sum() * w, h), w * 1, xs)


def with_a_library_call(w, xs):
    return rt.scan(lambda h, x: (np.linalg.solve(w + 4 * np.eye(3), h * x), h), np.ones(3), xs)


def recomputed(w, xs):
    def outer(h, block):
        h, ys = rt.recompute(rnn)(w, h, block)
        return h, ys.sum(0)

    return rt.recompute(lambda: rt.scan(outer, np.zeros((2, 3)), xs))()


def until_small(w, x):
    return rt.while_loop(
        lambda s: s[0] > 0.05, lambda s: (s[0] * 0.5, np.tanh(s[1] @ w) * s[0] + x), (x[0] ** 2 + 1, x)
    )


def while_in_scan(w, xs):
    return rt.scan(lambda h, x: until_small(w, h + x)[::-1], np.zeros(3), xs)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (rnn, [(3, 3), (2, 3), (4, 2, 3)]),
        (lambda w, h, xs: rnn(w, h, xs, reverse=True), [(3, 3), (2, 3), (4, 2, 3)]),
        (nested, [(3, 3), (2, 3, 2, 3)]),
        (with_a_branch, [(3,), (5, 3)]),
        (with_a_mask, [(3,), (5, 3)]),
        (with_a_library_call, [(3, 3), (4, 3)]),
        (recomputed, [(3, 3), (2, 3, 2, 3)]),
        (until_small, [(3, 3), (3,)]),
        (while_in_scan, [(3, 3), (3, 3)]),
    ],
    ids=lambda item: getattr(item, "__name__", ""),
)
def test_gradients_to_second_order(function, shapes):
    check_gradients(function, *[normal(*shape) for shape in shapes], strict=True)


def test_gradients_on_the_gpu(cuda):
    check_gradients(rnn, normal(3, 3), normal(2, 3), normal(4, 2, 3), device="cuda", strict=True)
    check_gradients(until_small, normal(3, 3), normal(3), device="cuda", strict=True)


def test_a_third_derivative():
    def fifth_power(x):
        return rt.scan(lambda c, _: (c * x, None), x, None, length=4)[0]

    assert rt.jit(rt.grad(rt.grad(rt.grad(fifth_power))), strict=True)(np.float64(2)) == 5 * 4 * 3 * 2**2


def test_a_carry_that_the_loss_ignores_brings_no_nan(strictly):
    def loss(xs):
        return rt.scan(lambda c, x: ((c[0] + x, c[1] + np.sqrt(x)), None), (0.0, 0.0), xs)[0][0]

    assert_trees_close(strictly(rt.grad(loss))(np.arange(3.0)), np.ones(3))


def test_a_constant_has_a_gradient_too():
    def step(xs):
        through_loop = rt.grad(lambda w: rt.scan(lambda c, x: (c + x * w.sum(), None), 0.0, xs)[0])(np.ones(2))
        return through_loop, rt.grad(lambda w: rt.cond(xs[1] > 0, lambda: (w * xs[2]).sum(), lambda: xs[0]))(np.ones(2))

    assert_trees_close(rt.jit(step, strict=True)(np.arange(4.0)), (np.full(2, 6), np.full(2, 2)))


def test_custom_rules_hold_to_any_order():
    @rt.custom_vjp
    def odd(x):
        return np.sin(x)

    odd.defvjp(lambda x: (odd(x), (x, odd(x))), lambda kept, g: (g * kept[0] * kept[1],))

    def loss(x):
        return rt.scan(lambda c, k: (rt.cond(k > 0, odd, lambda c: odd(c + x), c), None), 0.5, np.arange(3.0))[0]

    def plain(x):
        return odd(odd(odd(0.5 + x)))

    x = np.float64(0.3)
    for derivative in (rt.grad, lambda f: rt.grad(rt.grad(f))):
        assert_trees_close(rt.jit(derivative(loss), strict=True)(x), derivative(plain)(x))


def test_the_backward_pass_sees_the_forward_draws():
    def loss(x):
        return rt.scan(lambda c, _: (c * rt.random.uniform((3,), dtype=np.float64), None), x, None, length=4)[0].sum()

    value, gradient = rt.jit(rt.value_and_grad(loss), strict=True)(np.ones(3))
    assert_trees_close(value, gradient.sum())


@pytest.mark.filterwarnings("ignore:.*changes an object from outside")
def test_numpy_draws_and_effects_happen_in_each_iteration(mode):
    def run(x, rng, log):
        return rt.scan(lambda c, _: (c + rng.normal(), log.append(1)), x, None, length=3)[0]

    log = []
    assert_trees_close(
        mode(run)(np.zeros(1), np.random.default_rng(1), log), np.random.default_rng(1).normal(size=(3, 1)).sum(0)
    )
    assert log == [1, 1, 1]


def arena_bytes(function, *arguments):
    step = rt.jit(function, strict=True)
    step(*arguments)
    return step.graph(*arguments).arena_size


def test_only_what_the_gradient_reads_is_stacked():
    def filled(xs):
        table = np.zeros_like(xs)

        def f(i, x):
            table[i] = np.tanh(table[i - 1] + x)
            return i + 1, None

        rt.scan(f, 0, xs)
        return table.sum()

    xs = normal(200, 50)
    assert arena_bytes(rt.grad(filled), xs) < 5 * xs.nbytes


def test_recompute_keeps_only_the_outer_carries():
    def loss(w, xs, wrap):
        inner = wrap(lambda h, block: (rt.scan(lambda h, x: (np.tanh(h @ w + x), None), h, block)[0], None))
        return rt.scan(inner, np.zeros((64, 32)), xs)[0].sum()

    w, xs = normal(32, 32), normal(20, 20, 32)
    sizes = [arena_bytes(lambda w, xs: rt.grad(loss)(w, xs, wrap), w, xs) for wrap in (lambda f: f, rt.recompute)]  # noqa: B023
    assert sizes[1] < sizes[0] / 5


def test_a_jitted_scan_under_eager_gradients():
    arguments = normal(3, 3), normal(2, 3), normal(4, 2, 3)
    check_gradients(rt.jit(rnn), *arguments)
    assert_trees_close(rt.grad(rt.jit(rnn_loss))(*arguments), rt.grad(rnn_loss)(*arguments))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: rt.scan(lambda c, x: (c, x), 0, (np.ones(2), np.ones(3))),
            ValueError,
            r"xs\[0\] has 2, xs\[1\] has 3",
        ),
        (lambda: rt.scan(lambda c, x: (c, x), 0, np.ones(2), length=3), ValueError, "length has 3"),
        (lambda: rt.scan(lambda c, x: (c, x), 0), ValueError, "or a length"),
        (lambda: rt.scan(lambda c, x: (c, x), 0, length=-1), ValueError, "not negative"),
        (lambda: rt.scan(lambda c, x: (c, x), 0, [1.0]), TypeError, "must be an array"),
        (lambda: rt.scan(lambda c, x: c, 0, np.ones(2)), TypeError, "must return a pair"),
        (lambda: rt.scan(lambda c, x: (c, "a"), 0, np.ones(2)), TypeError, "y is a str"),
    ],
)
def test_mistakes_are_named(mode, call, error, message):
    with pytest.raises(error, match=message):
        mode(call)()


def test_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    w, h, path = normal(3, 3), normal(2, 3), tmp_path / "scan.onnx"

    def model(xs):
        return *rnn(w, h, xs), rt.grad(rnn_loss, 2)(w, h, xs)

    rt.onnx.export(model, (normal(4, 2, 3),), path)
    session = onnxruntime.InferenceSession(path)
    for length in (4, 7):
        xs = normal(length, 2, 3)
        assert_trees_close(session.run(None, {"xs": xs}), model(xs))
