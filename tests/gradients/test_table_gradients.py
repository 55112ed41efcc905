"""Every differentiable row of the op table against finite differences."""

import numpy as np
import pytest

import opruntime as rt
from ops.table import all_rows
from support.differences import check_gradients


@pytest.mark.parametrize("row", [row for row in all_rows() if row.grad and not row.raises], ids=repr)
def test_row_passes_finite_differences(row):
    check_gradients(row.function, *row.sample("float64"))


def sine_with_rule(rule):
    sine = rt.custom_vjp(np.sin)
    sine.defvjp(lambda x: (np.sin(x), x), lambda x, g: (g * rule(x),))
    return sine


@pytest.mark.parametrize(
    ("rule", "order"),
    [
        (lambda x: np.cos(x) * 1.0001, "first order"),
        (lambda x: np.cos(x) + 1e-3 * (np.arange(6) == 4), "first order"),
        (lambda x: np.cos(x) + 1e-3 * (x - rt.stop_gradient(x)), "second order"),
    ],
    ids=["scaled", "one element", "curvature"],
)
def test_the_checker_rejects_a_slightly_wrong_rule(rule, order):
    x = np.linspace(-1, 2, 6)
    check_gradients(sine_with_rule(np.cos), x)
    with pytest.raises(AssertionError, match=order):
        check_gradients(sine_with_rule(rule), x)
