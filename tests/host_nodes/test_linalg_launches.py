"""The functions of `np.linalg` that run inside the CPU's replay, with NumPy's bits and errors."""

import numpy as np
import pytest

import opruntime as rt

CALLS = [
    "solve(a, a[..., :2] * 2)",
    "solve(a.mT, a.astype('f8')[..., ::-1])",
    "solve(a.reshape(-1, *a.shape[-2:])[0], np.ones(a.shape[-1], a.dtype))",
    "inv(a[..., ::-1, :])",
    "cholesky(a)",
    "det(a * 2)",
    "slogdet(-a)[0]",
    "slogdet(a).logabsdet",
]


def positive_definite(shape, dtype=float):
    a = np.random.default_rng(0).normal(size=shape)
    return (a @ a.mT + np.eye(shape[-1])).astype(dtype)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("stack", "dtype"), [((), "f8"), ((), "f4"), ((2,), "f8")])
def test_numpys_bits_with_no_host_node(call, stack, dtype):
    step = eval(f"lambda a: np.linalg.{call}")
    jitted = rt.jit(step, strict=True)
    for size in (3, 3, 4, 7):
        a = positive_definite((*stack, size, size), dtype)
        assert type(jitted(a)) is type(step(a))
        np.testing.assert_array_equal(jitted(a), step(a), strict=True)
    assert "node" not in jitted.explain()


def test_a_square_right_side_is_no_stack_of_vectors():
    a, b = positive_definite((3, 3, 3)), positive_definite((3, 3))
    np.testing.assert_array_equal(rt.jit(lambda a, b: np.linalg.solve(a, b))(a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0])])
def test_a_failure_comes_between_the_writes_around_it(function):
    @rt.jit
    def step(a, counts):
        counts[0] += 1
        result = function(a * 2)
        counts[1] += 1
        return result

    counts = np.zeros(2)
    step(np.eye(2), counts)
    with pytest.raises(np.linalg.LinAlgError):
        step(np.zeros((2, 2)), counts)
    assert counts.tolist() == [2, 1]


def test_an_invalid_operation_before_it_is_no_failure():
    graph = rt.jit(lambda a: (np.sqrt(-a), np.linalg.inv(a))).graph(np.eye(2))
    np.testing.assert_array_equal(rt.Executor(graph).run(np.eye(2))[1], np.eye(2))
