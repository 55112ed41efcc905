"""Every row of the op table under `rt.vmap`, against a loop, and under `rt.jvp`, against its gradient."""

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import arrays_in, assert_same, outcome_of
from ops.table import all_rows
from support.differences import Problem

EXAMPLES = 3
ROWS = [row for row in all_rows() if not row.raises]


def numbers_in(tree):
    return [leaf for leaf in rt.tree.leaves(tree) if isinstance(leaf, np.ndarray | np.generic | int | float | complex)]


def check_mapped(row, axes):
    """`axes` has, for each array among the row's arguments, 0, -1 or None."""
    template = row.sample()
    places = {id(array): place for place, array in enumerate(arrays_in(template))}

    def function(*arrays):
        arguments = rt.tree.map(
            lambda leaf: np.array(arrays[places[id(leaf)]]) if id(leaf) in places else leaf, template
        )
        return numbers_in([row.function(*arguments), arguments])

    columns = list(zip(*[arrays_in(row.sample(seed=seed)) for seed in range(EXAMPLES)], strict=True))
    columns = [column[:1] * EXAMPLES if axis is None else column for column, axis in zip(columns, axes, strict=True)]
    outcomes = [outcome_of(function, example) for example in zip(*columns, strict=True)]
    if any(outcome.error for outcome in outcomes) or any(len({x.shape for x in column}) > 1 for column in columns):
        return False
    given = [column[0] if axis is None else np.stack(column, axis) for column, axis in zip(columns, axes, strict=True)]
    try:
        got = rt.vmap(function, tuple(axes), axis_size=EXAMPLES)(*given)
    except rt.TraceError as error:  # what depends on values in its shape cannot be stacked
        assert "cannot be stacked" in str(error)
        return True
    want = [np.stack(parts) for parts in zip(*[outcome.result for outcome in outcomes], strict=True)]
    assert_same(got, want, row.tolerance)
    return True


@pytest.mark.parametrize("row", ROWS, ids=repr)
def test_row_is_mapped_as_by_a_loop(row):
    count = len(arrays_in(row.sample()))
    patterns = [[0] * count]
    if count > 1:
        patterns += [[-1] + [None] * (count - 1), [None] * (count - 1) + [0]]
    assert any([check_mapped(row, axes) for axes in patterns])  # noqa: C419 - each is a check


@pytest.mark.parametrize("row", [row for row in ROWS if row.grad], ids=repr)
def test_row_has_the_tangent_of_its_gradient(row):
    problem = Problem(row.function, *row.sample("float64"))
    want = sum(np.sum(x * y) for x, y in zip(rt.grad(problem.loss)(problem.point), problem.first, strict=True))
    np.testing.assert_allclose(rt.jvp(problem.loss, (problem.point,), (problem.first,))[1], want, rtol=1e-9, atol=1e-9)
