"""Random mixtures of everything that an index can hold, read and written, against NumPy."""

import numpy as np
import pytest

import opruntime as rt
from ops.comparing import assert_same_outcome, outcome_of
from ops.rows import STRIDES, Row


def random_item(rng, size):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-size - 2, size + 3))

    makers = [
        lambda: int(rng.integers(-size, size + 1)),
        lambda: np.int64(rng.integers(-size, max(size, 1))),
        lambda: slice(bound(), bound(), rng.choice([None, None, 2, -1, -3])),
        lambda: slice(bound(), bound()),
        lambda: slice(None),
        lambda: rng.integers(-size, max(size, 1), [(), (2,), (2,), (3, 1)][rng.integers(4)]),
        lambda: rng.random(size) < 0.5,
        lambda: [None, None, ..., True][rng.integers(4)],
    ]
    return makers[rng.integers(len(makers))]()


def random_case(seed):
    """An array, and a key whose slices are spelt as lists, so that their bounds can become symbolic."""
    rng = np.random.default_rng(seed)
    shape = rng.choice([0, 1, 2, 3, 4, 5], rng.integers(1, 5), p=[0.04, 0.16, 0.2, 0.2, 0.2, 0.2])
    items = [random_item(rng, int(size)) for size in shape[: rng.integers(1, 5)]]
    key = [[item.start, item.stop, item.step] if isinstance(item, slice) else item for item in items]
    return list(STRIDES.values())[seed % 4](rng.standard_normal(shape)), ["..." if k is ... else k for k in key]


def read_then_write(x, items):
    key = tuple(slice(*item) if isinstance(item, list) else ... if isinstance(item, str) else item for item in items)
    before = x[key].copy()
    x[key] = 2 * before + 1
    x[key] -= 3
    return before, x[key].reshape(-1).sum()


@pytest.mark.parametrize(("dynamic", "seeds"), [(False, range(60)), (True, range(60, 120))])
def test_random_keys_match_numpy(dynamic, seeds):
    row, valid = Row(read_then_write), 0
    for seed in seeds:
        want = outcome_of(read_then_write, random_case(seed))
        got = outcome_of(rt.jit(read_then_write, dynamic=dynamic), random_case(seed))
        try:
            assert_same_outcome(got, want, row)
        except Exception as error:
            error.add_note(f"seed {seed}: shape {want.arguments[0].shape}, key {want.arguments[1]}")
            raise
        valid += want.error is None
    assert valid > len(seeds) / 2
