"""Every row of the op table on eager Tensors, against NumPy."""

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import Outcome, assert_same_outcome, outcome_of
from ops.table import all_rows, families
from support import simulated
from support.arrays import map_leaves, to_device, to_host


def as_numpy(leaf):
    if not isinstance(leaf, rt.Tensor):
        return leaf
    return np.asarray(leaf)[()] if leaf._is_scalar else np.asarray(leaf)


def eager_outcome(row, arguments):
    tensors = map_leaves(lambda leaf: rt.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, arguments)
    _, result, error = outcome_of(row.function, tensors)
    return Outcome(arguments, map_leaves(as_numpy, result), error)


@pytest.mark.parametrize("row", all_rows(), ids=repr)
def test_row_matches_numpy(row):
    """Later calls have other values, and meet what earlier ones cached: graphs, and from the fourth on, recipes."""
    for variant in [{}, *[{"seed": seed} for seed in range(1, 5)], *([] if row.raises else row.variants()[1:])]:
        want = outcome_of(row.function, row.sample(**variant))
        assert variant or isinstance(want.error, row.raises or type(None))
        assert_same_outcome(eager_outcome(row, row.sample(**variant)), want, row)


@pytest.mark.parametrize("family", ["shaping", "joining", "indexing"])
def test_views_and_writes_match_numpy_on_the_gpu(cuda, family):
    """Eager mode makes these itself. It shares all other kernels with `jit`. The simulator takes a sample."""
    rows = [row for row in families()[family] if row.cuda and "float32" in row.dtypes and not row.raises]
    assert rows
    for row in rows[:: 3 if simulated.is_installed() else 1]:
        arguments = to_device(row.sample("float32"), "cuda")
        tensors = map_leaves(lambda leaf: rt.asarray(leaf) if isinstance(leaf, cuda.ndarray) else leaf, arguments)
        result = map_leaves(as_numpy, row.function(*tensors))
        want = outcome_of(row.function, row.sample("float32"))
        assert_same_outcome(Outcome(to_host(arguments), result), want, row, on_host=False)
