"""A step on `np.matrix` does what the plain one does, and the common operations need no host node."""

import numpy as np
import pytest

import opruntime as rt
from support.twin_runs import compare

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

NATIVE = """a * b | x * a | a * 2 | x[0] * a | row * a | row.T * row | a + x | x - a | 1 / (a + 9) | -a
a > x | x <= a | a == b | a != 1 | a.T | a.A | a.A1 | a.transpose() | a.copy() | a[0] | a[:, 1] | a[1, 2] | a[1:]
a[0, 1:] | a[:, x.argmax()] | a[[0, 1], [1, 2]] | a.sum() | a.sum(axis=0) | a.max(1) | np.sum(a, axis=1) | np.abs(a)
np.multiply(a, x) | np.dot(a, x) | np.asarray(np.dot(np.transpose(row), row)) | np.array(a) | np.shape(a)
np.where(a > 1, a, 0) | np.zeros_like(a) | np.diag(a)
(len(a), a.shape, a.size, a.ndim, a.dtype, type(a), a.__class__, isinstance(a, np.ndarray)) | np.asmatrix(a) is a
np.asmatrix([1, x[0]]) | np.matrix(x) | np.asmatrix(3) | b.__iadd__(a) | a.__isub__(x) | a.__setitem__((0, 1), x[0])"""
OTHERS = """a * x | a**2 | a @ b | bool(a) | list(a) | 1 in a | a.ravel() | a.argmax(0) | a[None] | a[a > 1]
np.matrix("1 2") | f"{a}" | a.__imul__(b) | x.__iadd__(row) | a + [1, 2, 3] | a + np.ones((2, 3, 3))
np.concatenate([a, b]) | a.sum(0, np.float32) | a.__setitem__((slice(None), 0), row.T) | a.__setitem__(0, row)
a.reshape(9) | a.reshape(1, 3, 3) | a.flatten("F") | a.__setitem__((..., 0), x) | a.__setitem__(a > 1, 0)
x.__setitem__(..., row)
setattr(b, "shape", (1, 9)) | {a: 1} | copy.copy(a) | a == None | hasattr(a, "absent") | float(row * row.T)
np.asmatrix(np.ones((1, 2, 3))) | a[3] | np.add(a, a, a) | a + row.A[:, :2]"""
PROGRAM = """
a = np.asmatrix(np.arange(9.0).reshape(3, 3) % 4)
def step(x):
    row, b = np.asmatrix(x), a + 1
    return {}, row, b
def arguments(call):
    return (np.array([call, 1.0, 2]),)
"""


def expressions(text):
    return text.replace("\n", " | ").split(" | ")


@pytest.mark.parametrize("expression", expressions(NATIVE) + expressions(OTHERS))
def test_it_gives_what_numpy_gives(expression):
    assert compare(PROGRAM.format(expression), calls=3).difference is None


def test_the_common_operations_are_one_graph():
    exec(PROGRAM.format(", ".join(expressions(NATIVE))), scope := {"np": np})
    step = rt.jit(scope["step"])
    step(np.ones(3))
    assert "node" not in step.explain()


def test_a_long_loop_carries_one():
    def fit(x, y):
        data, labels, w = np.asmatrix(x), np.asmatrix(y).T, np.ones((2, 1))
        for _ in range(200):
            w = w + 0.01 * data.T * (labels - 1 / (1 + np.exp(-(data * w))))
        return w

    x, y = np.arange(8.0).reshape(4, 2) / 8, np.array([0.0, 1, 0, 1])
    step = rt.jit(fit, strict=True)
    assert type(step(x, y)) is np.matrix and len(step.graph(x, y).execution_order) < 100
    np.testing.assert_allclose(step(x, y), fit(x, y))
