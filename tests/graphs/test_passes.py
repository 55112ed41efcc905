"""What the passes save, as counts of launches and bytes, and that they keep the meaning."""

import numpy as np
import pytest

import opruntime as rt


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def ops(function, *arguments):
    """The launches of a function that is also checked against NumPy."""
    graph = rt.jit(function).graph(*arguments)
    ours, theirs = ([a.copy() for a in arguments] for _ in range(2))
    np.testing.assert_allclose(rt.jit(function)(*ours), function(*theirs), rtol=1e-4, atol=1e-5)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    return [node.op for node in graph.execution_order], graph.arena_size


def test_constants_are_folded():
    assert ops(lambda x: x + np.exp(np.arange(4, dtype=np.float32)).cumsum(), floats(4)) == (["add"], 0)


def test_dead_and_common_work_is_dropped():
    def step(x):
        np.sort(x)
        return rt.stop_gradient(x) @ x * (x @ x)

    assert ops(step, floats(4, 4))[0] == ["matmul", "multiply"]


def test_an_elementwise_chain_is_one_launch_through_broadcasts_and_views():
    launched, arena = ops(lambda x, b: np.tanh((x * 2 + b).reshape(6, 2, 4).T + 1).T, floats(6, 8), floats(8))
    assert (len(launched), arena) == (1, 0)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("function", [softmax, layer_norm, lambda x: x.argmax(-1)])
def test_row_reductions_make_one_pass(function):
    launched, arena = ops(function, floats(3, 5, 50))
    assert (len(launched), arena) == (1, 0)


def test_many_updates_are_one_launch_in_place():
    def step(*arrays):
        for w, v in zip(arrays[::2], arrays[1::2], strict=True):
            v *= 0.9
            v += w * w
            w -= 0.1 * v
        return 0

    launched, arena = ops(step, floats(3, 4), floats(3, 4), floats(7), floats(7), floats(2, 2), floats(2, 2))
    assert (len(launched), arena) == (1, 0)


def test_stores_that_share_only_earlier_work_share_a_loop():
    def step(w, mean, square):
        new_mean, new_square = 0.9 * mean + w, 0.9 * square * square + w * w
        change = new_mean / np.sqrt(new_square)
        mean[...], square[...] = new_mean, new_square
        w -= change
        return 0

    launched, arena = ops(step, floats(3, 40), floats(3, 40), floats(3, 40))
    assert (len(launched), arena) == (1, 0)


@pytest.mark.parametrize("key", [lambda i: i, lambda i: (i, 0), lambda i: (slice(None), i), lambda i: slice(5, 9)])
def test_an_indexed_update_never_copies_the_table(key):
    def step(table, i):
        table[key(i)] -= 1
        return 0

    table = floats(300, 300)
    assert ops(step, table, np.array([3, 7]))[1] < table.nbytes // 20


def test_bias_and_rectifier_ride_on_the_product():
    assert ops(lambda x, w, b: np.maximum(x @ w + b, 0), floats(2, 5, 4), floats(4, 3), floats(3)) == (["matmul"], 0)


def test_a_sum_of_products_accumulates_in_place():
    launched = ops(
        lambda x, w, h, u, b: x @ w + h @ u + b, floats(5, 4), floats(4, 3), floats(5, 2), floats(2, 3), floats(3)
    )
    assert launched == (["matmul", "matmul"], 0)


def test_parts_are_computed_straight_into_a_concatenation():
    launched, arena = ops(lambda x: np.concatenate([np.exp(x), x * 2], axis=1), floats(5, 4))
    assert (len(launched), arena) == (1, 0)


def test_empty_outputs_and_sums_over_no_axes_launch_nothing():
    assert ops(lambda x: np.exp(x) @ x.T, floats(0, 3))[0] == []
    assert ops(lambda x: x.sum(axis=()) + 1, floats(3))[0] == ["add"]


def test_fusion_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("OPRUNTIME_FUSE", "0")
    assert ops(softmax, floats(3, 5))[0] == ["max", "subtract", "exp", "sum", "divide"]


def test_a_long_chain_meets_no_recursion_limit():
    def step(x):
        for _ in range(3000):
            x = x[::-1] + 1
        return x

    assert rt.jit(step)(np.zeros(2)).tolist() == [3000, 3000]


def test_a_product_is_written_straight_into_a_joined_layout():
    def join_heads(weights, values, w):
        return (weights @ values).swapaxes(0, 1).reshape(5, -1) @ w

    assert ops(join_heads, floats(3, 5, 5), floats(3, 5, 4), floats(12, 2))[0] == ["matmul", "matmul"]


def test_cheap_values_are_recomputed_and_not_stored():
    def step(x, w):
        a = x * 3
        b = a * x + 1
        return (np.tanh(b) @ w) * a * b

    x = floats(64, 64)
    assert ops(step, x / 4, floats(64, 64) / 8)[1] < 2.1 * x.nbytes


def recurrent_sum(xs, h, w, start):
    total = start
    for x in xs:
        h = np.tanh(h @ w + x)
        total = total + h.T @ x
    return total


def overwritten_between_steps(xs, h, w, total):
    for x in xs:
        total += h.T @ x
        h[0] = x[1]
        x[1:] = h[1:] @ w
    return total


def read_between_steps(xs, h, w, start):
    total = start @ w
    for t, x in enumerate(xs):
        total = total + h.T @ x
        h = np.tanh(x @ total) if t == 4 else h * 0.5
    return total


def one_operand_again_and_again(xs, h, w, start):
    g = h @ w
    first = sum((g.T @ np.tanh(x) for x in xs), start)
    return first + sum(np.tanh(x).T @ np.tanh(x) for x in xs[::-1])


@pytest.mark.parametrize(
    "step", [recurrent_sum, overwritten_between_steps, read_between_steps, one_operand_again_and_again]
)
def test_accumulated_products_keep_their_meaning(step):
    launched, _ = ops(step, floats(10, 3, 4), floats(3, 4), floats(4, 4) / 2, floats(4, 4))
    if step is recurrent_sum:
        assert launched.count("matmul") == 10 + 1


def test_an_update_before_an_assumption_stays_out_of_the_callers_memory():
    def step(x):
        positives = x[x > 0]
        x[1:] += 10
        count = 1 if len(positives) > 1 else 0
        x[...] = x[...]
        return count

    jitted = rt.jit(step)
    for values in ([1.0, 2.0], [1.0, -2.0], [1.0, 2.0]):
        ours, theirs = np.array(values), np.array(values)
        assert (jitted(ours), ours.tolist()) == (step(theirs), theirs.tolist())


def into_a_librarys_second_result(a, b, c):
    product = a @ b
    _, vectors = np.linalg.eigh(np.diag(c[0]))
    vectors[2:] = product
    return vectors


def beside_rows_that_are_counted_later(a, b, c):
    product = a @ b
    return np.concatenate([product, c[c[:, 0] > 0]])


def at_an_offset_that_is_found_later(a, b, c):
    product, joined = a @ b, np.zeros((60, 4), np.float32)
    start = len(c[c[:, 0] > 0])
    joined[start:][:2] = product
    return joined


@pytest.mark.parametrize(
    "step", [into_a_librarys_second_result, beside_rows_that_are_counted_later, at_an_offset_that_is_found_later]
)
def test_a_product_waits_for_a_target_that_is_not_ready(step):
    ops(step, floats(2, 3), floats(3, 4), floats(50, 4))


@pytest.mark.parametrize(
    "risk, error",
    [(lambda y, i: y[i], IndexError), (lambda y, i: np.linalg.inv(np.diag(y) * (i < 2)), np.linalg.LinAlgError)],
)
def test_a_write_that_follows_an_error_does_not_happen(risk, error):
    @rt.jit
    def step(x, y, index):
        changed = x.copy()
        changed[0] = 7
        result = risk(y, index)
        x[...] = changed
        return result

    x = np.zeros(3)
    step(x.copy(), np.ones(2), np.array([0]))
    with pytest.raises(error):
        step(x, np.ones(2), np.array([9]))
    assert x.tolist() == [0, 0, 0]


@pytest.mark.parametrize("addend_shape", [(1,), (6, 1), (1, 4), (4,), (6, 4)])
def test_an_addend_stretches_over_a_product_that_was_reshaped_and_back(addend_shape):
    ops(lambda a, b, c: (a @ b).reshape(2, 3, 4).reshape(6, 4) + c, floats(6, 5), floats(5, 4), floats(*addend_shape))


@pytest.mark.parametrize(
    "view, error",
    [
        (lambda x, rank: x[(None,) * (rank - 1)], IndexError),
        (lambda x, rank: x.reshape((1,) * (rank - 1) + x.shape), ValueError),
        (lambda x, rank: np.expand_dims(x + 0, tuple(range(rank - 1))), ValueError),
    ],
)
def test_a_view_has_no_more_axes_than_numpy_allows(view, error):
    x, step = floats(3), rt.jit(view)
    np.testing.assert_array_equal(step(x, 64), view(x, 64), strict=True)
    for rank in (65, 200):
        with pytest.raises(error):
            rt.jit(view)(x, rank)
