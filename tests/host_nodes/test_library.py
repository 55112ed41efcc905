import numpy as np
import pytest

import opruntime as rt
from opruntime import trees
from support.arrays import to_device
from support.host import assert_same, check, finite_differences, floats, positive_definite

CALLS = {
    "solve": lambda a: np.linalg.solve(a, a[0]) + 1,
    "namedtuple": lambda a: np.linalg.slogdet(a.T),
    "field of a result": lambda a: np.linalg.eigh(a, UPLO="U").eigenvalues,
    "one array twice": lambda a: np.linalg.solve(a, a),
    "list argument": lambda a: np.linalg.solve(a[:2, :2], [a[0, 0], 1.0]),
    "scalar results": lambda a: (np.linalg.matrix_rank(a), np.linalg.cond(a)),
    "several results": lambda a: np.linalg.lstsq(a[:, :2], a[0]),
    "view of a temporary": lambda a: np.real_if_close(np.fft.ifft(np.fft.fft(a[0]))),
    "callback": lambda a: np.apply_along_axis(lambda row: row[:2] + np.ones(2), 1, a),
    "constant operand": lambda a: np.polyfit(np.arange(3.0), a[0], 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_same_as_numpy(name, device):
    jitted = rt.jit(CALLS[name], device=device)  # on CuPy's arrays, the functions would be CuPy's
    for shift in range(3):
        matrix = positive_definite(3) + shift * np.eye(3)
        assert_same(jitted(matrix), CALLS[name](matrix))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "callback"])
def test_as_nodes_of_one_graph_under_a_gradient(name, device):
    def step(a):
        return rt.grad(lambda s: (s * s, CALLS[name](a)), has_aux=True)(a[0, 0])[1]

    calls = [(positive_definite(3) + i * np.eye(3),) for i in range(3)]
    jitted = check(step, *calls, device=device, plain=CALLS[name], strict=True)
    (executor,) = jitted._executors()
    assert any(node.is_host or node.op.startswith("linalg.") for node in executor.graph.execution_order)
    assert "host node" not in jitted.explain()


@pytest.mark.parametrize("name", [name for name in CALLS if "view" not in name])
def test_eager(name):
    results = CALLS[name](rt.asarray(positive_definite(3)))
    assert_same(trees.map_leaves(np.asarray, results), CALLS[name](positive_definite(3)))


def test_shapes_that_follow_the_inputs_need_no_new_trace(device):
    calls = [(positive_definite(n), floats(n, 3)) for n in (2, 4, 5, 6, 7)]
    assert check(lambda a, b: np.linalg.solve(a, b) * b, *calls, device=device).cache_info().traces <= 2


def test_shapes_that_do_not_follow_the_inputs():
    def step(x, total):
        total += 1
        return np.abs(np.fft.rfft(x, n=2 * x.shape[0])).sum(), np.fft.rfft(x)

    assert check(step, *[(floats(n), np.zeros(1)) for n in range(4, 14)]).cache_info().traces <= 3


def test_shapes_that_depend_on_values():
    calls = [(np.arange(6), np.arange(6) + shift) for shift in (1, 2, 3, 9, 0)]
    assert check(lambda a, b: np.intersect1d(a, b) * 2, *calls).cache_info().traces <= 2


def test_a_call_on_constants_is_folded():
    jitted = check(lambda x: x @ np.linalg.inv(2 * np.eye(3)), (floats(3),))
    assert not any(node.is_host for node in jitted.graph(floats(3)).execution_order)


def test_out_and_written_arguments():
    def step(x, spectrum, index):
        assert np.fft.fft(x, out=spectrum) is spectrum
        np.fft.ifft(x, None, -1, None, spectrum[::-1])
        np.hypot.at(x, index, 2.0)

    check(step, *[(floats(4) + i, np.zeros(4, complex), np.array([0, 0, i])) for i in range(3)])


def test_a_failure_keeps_the_writes_before_it_and_the_function_stays_usable():
    def step(a, count):
        count += 1
        return np.linalg.inv(a)

    jitted, count = rt.jit(step), np.zeros(1)
    jitted(np.eye(2), count)
    with pytest.raises(np.linalg.LinAlgError):
        jitted(np.zeros((2, 2)), count)
    assert_same((jitted(2 * np.eye(2), count), count), (np.eye(2) / 2, np.array([3.0])))


def tail(x):
    """A library function that returns a view."""
    return np.real_if_close(x)


def write_under_a_view(x):
    base = x + 1
    view = tail(base)
    base += 1
    return view


@pytest.mark.parametrize("step", [tail, write_under_a_view])
def test_a_view_that_a_node_cannot_follow_is_not_one_graph(step):
    with pytest.raises(rt.TraceError, match="view"):
        rt.jit(step).graph(floats(3) + 0j)


def test_results_that_are_views_or_text():
    def step(x):
        base = x + 1
        view = np.trim_zeros(base)
        base += 1
        return view, np.array2string(base, precision=3)

    check(step, *[(floats(3) + i,) for i in range(3)], strict=True)


def test_scipy_functions():
    special, linalg, signal = (pytest.importorskip(f"scipy.{name}") for name in ("special", "linalg", "signal"))
    softmax = special.softmax

    def step(a):
        factors = linalg.lu_factor(a, overwrite_a=False)
        return (
            (softmax(a, axis=1), special.log_softmax(a), special.logsumexp(a, axis=0), special.logsumexp(a, b=a * a)),
            (special.gammaln(a * a), linalg.solve(a, a[0], assume_a="pos"), linalg.lu_solve(factors, a[1])),
            signal.convolve2d(a, np.ones((2, 2)), mode="same"),
        )

    check(step, *[(positive_definite(3) + i,) for i in range(3)])
    assert_same(rt.jit(rt.grad(lambda x: special.logsumexp(x)))(floats(4)), special.softmax(floats(4)))


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
def test_scipys_filters_of_a_plane_are_native(name, mode):
    function, rng = getattr(pytest.importorskip("scipy.signal"), name), np.random.default_rng(0)
    for shape, dtype in [((3, 3), np.float64), ((2, 4), np.float32), ((5, 1), np.float64)]:
        image, kernel = rng.integers(9, size=(6, 5)).astype(dtype).T, rng.integers(9, size=shape).astype(np.float32)
        step = rt.jit(lambda *arrays: function(*arrays, mode))
        assert_same(step(image, kernel), function(image, kernel, mode))
        assert "node" not in step.explain()


def symmetric(a):
    return (a + np.swapaxes(a, -1, -2)) / 2


LOSSES = {
    "solve": lambda a: np.linalg.solve(a, a[0, 0] ** 2),
    "solve with a broadcast": lambda a: np.linalg.solve(a[0], a[:, :, :1] ** 2),
    "inv": np.linalg.inv,
    "cholesky": lambda a: np.linalg.cholesky(symmetric(a)),
    "upper cholesky": lambda a: np.linalg.cholesky(symmetric(a), upper=True),
    "det": lambda a: np.linalg.det(a) / 20,
    "slogdet": lambda a: np.linalg.slogdet(a)[1],
}


@pytest.mark.parametrize("wrap", [rt.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("name", LOSSES)
def test_gradients_of_first_and_second_order(name, wrap):
    def first(a):
        return np.sin(LOSSES[name](a)).sum()

    def second(a):
        return np.sin(rt.grad(first)(a)).sum()

    a = positive_definite(2, 2) + 0.1 * floats(2, 2, 2)
    for loss in (first, second):
        np.testing.assert_allclose(wrap(rt.grad(loss))(a), finite_differences(loss, a), atol=1e-6)


def test_a_gradient_on_each_device(device):
    a = positive_definite(3)
    assert_same(rt.jit(rt.grad(lambda a: np.linalg.slogdet(a)[1]))(to_device(a, device)), np.linalg.inv(a).T)


def test_a_library_node_without_a_gradient_is_named():
    with pytest.raises(NotImplementedError, match=r"linalg\.eigvals has no gradient"):
        rt.jit(rt.grad(lambda a: np.linalg.eigvals(a).real.sum()))(positive_definite(2))
