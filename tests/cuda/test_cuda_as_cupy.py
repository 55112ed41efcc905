"""A step on CuPy's arrays does what it does without `jit`, also where CuPy differs from NumPy."""

import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from support.arrays import to_device, to_host
from support.host import positive_definite


def kinds_of(tree):
    return trees.map_leaves(type, tree)


def check(cupy, step, make_arguments, *, replays=True):
    jitted = rt.jit(step, strict=replays)
    for call in range(3):
        plain, traced = (make_arguments(cupy, call) for _ in range(2))
        want, got = (step(*plain), plain), (jitted(*traced), traced)
        assert kinds_of(got) == kinds_of(want)
        for a, b in zip(*(trees.leaves(to_host(tree)) for tree in (got, want)), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
    assert jitted.cache_info().hits or not replays


def vector_and_indices(cupy, call):
    return cupy.asarray(np.arange(4.0) + call), cupy.asarray([1, 7 + call, -6])


def a_sum_is_changed_in_place(a, at):
    s = a.sum()
    u = s
    u += 1
    s[...] *= 2
    return s


def an_element_is_a_view(c, at):
    old = c[0]
    c[0] += 1
    return old * 1


def elements_swap_as_views_do(c, at):
    c[0], c[1] = c[1], c[0]


def iterating_gives_views(c, at):
    for element in c:
        element += 1


def an_element_at_a_computed_index(c, at):
    old = c[at[1]]
    c += 1
    return old


def a_returned_element(c, at):
    c[2] += 1
    return c[2]


def a_loss_is_changed_in_place(c, at):
    loss, _ = rt.value_and_grad(lambda c: (c * c).sum())(c)
    same = loss
    same += 1
    return loss


def reading_wraps(c, at):
    return c[at], c[[5, -9]], c.take(at), np.take(c, at), np.take_along_axis(c, at, 0), c.reshape(2, 2)[at, at]


def writing_wraps(c, at):
    c[at[1:2]] = -1.0
    np.add.at(c, at, 2.0)
    c.put(at[2:], 5.0)


def a_gradient_wraps(c, at):
    return rt.grad(lambda c: (c[at] ** 2).sum())(c)


def its_device(c, at):
    with c.device:
        return c * (1 + c.device.id), c.device == at.device


def numpy_values_stay_numpys(c, at):
    table = np.zeros(3)
    total = table.sum()
    same = total
    same += 1
    return table, total, c * same, isinstance(table, np.ndarray), isinstance(c, np.ndarray)


@pytest.mark.parametrize(
    "step",
    [
        a_sum_is_changed_in_place,
        an_element_is_a_view,
        elements_swap_as_views_do,
        iterating_gives_views,
        an_element_at_a_computed_index,
        a_returned_element,
        a_loss_is_changed_in_place,
        reading_wraps,
        writing_wraps,
        a_gradient_wraps,
        its_device,
        numpy_values_stay_numpys,
    ],
)
def test_a_step_replays_with_cupys_meaning(real_cupy, step):
    check(real_cupy, step, vector_and_indices)


def test_arrays_that_cupy_makes_in_a_step(real_cupy):
    def step(x):
        counts = real_cupy.zeros(3)
        first = counts[0]
        counts += real_cupy.asarray(x)
        return first, counts[real_cupy.arange(5)], x * 2, real_cupy.get_array_module(x) is np

    check(real_cupy, step, lambda _, call: (np.arange(3.0) + call,))


def test_calls_that_only_the_host_can_make(real_cupy):
    @real_cupy.fuse()
    def squared(x):
        return x * x + 1

    def step(c, at):
        with c.device as device:
            on_host = (c + 1).get()
            c.set(on_host[::-1] * 2)
        return squared(c) + device.id, on_host, real_cupy.asnumpy(at), c.device.compute_capability == "", c.data.ptr > 0

    check(real_cupy, step, vector_and_indices, replays=False)


@pytest.mark.parametrize("index", [4, np.int64(4)])
def test_a_plain_integer_does_not_wrap(real_cupy, index):
    for step in (lambda c, i: c[i], rt.jit(lambda c, i: c[i])):
        with pytest.raises(IndexError):
            step(real_cupy.zeros(4), index).get()
            step(real_cupy.zeros(4), index)


@pytest.mark.parametrize("wrap", [lambda function: function, rt.jit], ids=["eager", "jit"])
def test_a_gradient_through_cupys_own_array(real_cupy, wrap):
    on_host = np.arange(6.0).reshape(2, 3) / 4
    x = real_cupy.asarray(on_host)

    def loss(w, x):
        assert isinstance(w, type(x)) and real_cupy.get_array_module(w) is real_cupy.get_array_module(x)
        assert w.device == x.device
        return (x @ w).sum() + x.dot(w).sum() + ((x > w) * w).sum() + (x * w - x / (1 + w)).sum()

    gradient = wrap(rt.grad(loss))(real_cupy.full(3, 0.5), x)
    np.testing.assert_allclose(gradient.get(), rt.grad(loss)(np.full(3, 0.5), on_host))


def test_cupys_operators_take_a_tensor(real_cupy):
    x, w = real_cupy.ones((2, 3)), rt.asarray(real_cupy.arange(3.0))
    assert ((x @ w).tolist(), (x > w).tolist(), (x + w).tolist()) == ([3, 3], [[1, 0, 0]] * 2, [[1, 2, 3]] * 2)


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_numpys_functions_are_not_replaced_by_cupys(cuda, in_a_branch):
    def work(x, weights, counts, at):
        counts = counts.copy()
        np.add.at(counts, at, -0.5)
        return np.cov(x, aweights=weights), counts

    def step(*arrays):
        return rt.cond(arrays[0].sum() > 0, work, work, *arrays) if in_a_branch else work(*arrays)

    arguments = positive_definite(3), np.array([1.0, 2, 5]), np.array([3, 4]), np.array([0, 0, 1])
    for got, want in zip(rt.jit(step, device="cuda")(*arguments), work(*arguments), strict=True):
        np.testing.assert_allclose(got, want, strict=True)


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a)])
def test_a_singular_matrix_is_refused_in_a_library_node(cuda, function):
    gradient = rt.jit(rt.grad(lambda a: function(a).sum()))
    gradient(to_device(positive_definite(2), "cuda"))
    with pytest.raises(np.linalg.LinAlgError):
        gradient(cuda.zeros((2, 2)))


@pytest.mark.parametrize("wrap", [lambda function: function, rt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_optimizers_and_the_loss_scaler_take_cupys_parameters(real_cupy, name, wrap):
    def trained(xp):
        params = {"w": xp.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))}
        optimizer, scaler = getattr(rt.optim, name)(params, lr=0.1), rt.optim.LossScaler(params)

        @wrap
        def step(params):
            scaler.update(optimizer, params, scaler.value_and_grad(lambda p: (p["w"] ** 2).sum())(params)[1])

        for _ in range(3):
            step(params)
        return to_host(params["w"])

    np.testing.assert_allclose(trained(real_cupy), trained(np), rtol=1e-5)


def test_an_array_that_changes_its_shape_in_place_is_seen_to(real_cupy):
    x, total = real_cupy.asarray(np.arange(6.0).reshape(2, 3)), rt.jit(lambda x: x.sum(0))
    assert [total(x).tolist() for _ in range(3)] == [[3, 5, 7]] * 3
    x.shape = (3, 2)
    assert total(x).tolist() == [6, 9]
    assert (total(x[::-1, ::-1]).tolist(), total(x.view(np.int64) * 0).dtype) == ([9, 6], np.int64)
