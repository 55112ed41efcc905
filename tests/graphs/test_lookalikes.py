"""Values that are equal in Python, or print alike, share neither a trace nor a literal."""

import numpy as np
import pytest

import opruntime as rt


@pytest.mark.parametrize("keys", [([1], [1.0]), ([0.0], [-0.0]), ([(1, 2)], [(True, 2)]), ([0, 8], [8, 0])])
def test_equal_sets_as_the_keys_of_a_dict(keys):
    step = rt.jit(lambda x, table: (x + 1, [member for key in table for member in key]))
    for key in map(frozenset, keys * 2):
        assert repr(step(np.ones(2), {key: 0})[1]) == repr(list(key))


@pytest.mark.parametrize(
    "dtypes",
    [
        (np.dtype(int), np.dtype(int, metadata={"unit": "m"}), np.dtype(int, metadata={"unit": "s"})),
        (np.dtype([("a", "f4")]), np.dtype([("a", "f4")], align=True)),
    ],
)
def test_equal_dtypes(dtypes):
    step = rt.jit(lambda x, dtype: (x + 1, dtype))
    for dtype in dtypes * 2:
        found = step(np.ones(2), dtype)[1]
        assert (found.metadata, found.isalignedstruct) == (dtype.metadata, dtype.isalignedstruct)


@pytest.mark.parametrize("kind", [float, np.float16, np.float32, np.float64])
def test_the_signs_of_nan(kind):
    def step(x):
        return np.copysign(x, kind("nan")).tolist(), np.copysign(x, -kind("nan")).tolist()

    assert rt.jit(step)(np.ones(1)) == step(rt.asarray(np.ones(1))) == ([1], [-1])
