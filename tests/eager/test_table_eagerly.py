"""Every row of the op table on eager Tensors, against NumPy."""

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import Outcome, assert_same_outcome, outcome_of
from ops.rows import EMPTY_SIZES, STRIDES
from ops.table import all_rows
from support.arrays import map_leaves


def as_numpy(leaf):
    if not isinstance(leaf, rt.Tensor):
        return leaf
    return np.asarray(leaf)[()] if leaf._is_scalar else np.asarray(leaf)


def eager_outcome(row, arguments):
    tensors = map_leaves(lambda leaf: rt.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, arguments)
    _, result, error = outcome_of(row.function, tensors)
    return Outcome(arguments, map_leaves(as_numpy, result), error)


@pytest.mark.parametrize(("turn", "row"), list(enumerate(all_rows())), ids=lambda row: getattr(row, "name", ""))
def test_row_matches_numpy(turn, row):
    """The second call has other values, and meets what the first one cached."""
    rotating = {"dtype": row.dtypes[turn % len(row.dtypes)], "strides": list(STRIDES)[turn % len(STRIDES)]}
    other = rotating if turn % 4 else {"sizes": EMPTY_SIZES}
    for variant in [{}, {"seed": 1}, *[other] * (not row.raises)]:
        want = outcome_of(row.function, row.sample(**variant))
        assert_same_outcome(eager_outcome(row, row.sample(**variant)), want, row)
