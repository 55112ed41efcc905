"""Runs a row's function in NumPy and another way, and demands the same outcome."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from support.arrays import map_leaves

_TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-11}  # by the bytes of a real number
_EXCEPTIONS = (np.exceptions.AxisError, IndexError, ZeroDivisionError, OverflowError, ValueError, TypeError)


class Outcome(NamedTuple):
    arguments: tuple  # after the call
    result: Any = None
    error: Exception | None = None


def outcome_of(function, arguments):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return Outcome(arguments, function(*arguments))
        except _EXCEPTIONS as error:
            return Outcome(arguments, error=error)


def arrays_in(tree):
    found = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, np.ndarray) else None, tree)
    return found


def assert_same(got, want, tolerance=1, *, scalars=True, where="result"):
    """Values, dtypes, shapes and, if `scalars`, whether each is an array, a NumPy scalar or a Python one."""
    if isinstance(want, list | tuple):
        assert isinstance(got, list if isinstance(want, list) else tuple), f"{where}: {got!r}, not {want!r}"
        assert len(got) == len(want), f"{where}: {len(got)} items, not {len(want)}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, tolerance, scalars=scalars, where=f"{where}[{index}]")
        return
    if not isinstance(want, np.ndarray | np.generic | int | float | complex):
        assert got == want, f"{where}: {got!r}, not {want!r}"
        return
    if scalars:
        kinds = [(isinstance(item, np.ndarray), isinstance(item, np.generic)) for item in (got, want)]
        assert kinds[0] == kinds[1], f"{where}: {type(got)}, not {type(want)}"
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{where}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    if np.array_equal(got, want):
        return
    if want.dtype.kind in "fc":
        bound = tolerance * _TOLERANCES[want.real.itemsize]
        np.testing.assert_allclose(got, want, rtol=bound, atol=bound, err_msg=where)
    else:
        np.testing.assert_array_equal(got, want, err_msg=where)


def _axis_order(array):
    axes = [axis for axis in range(array.ndim) if array.shape[axis] > 1 and array.strides[axis]]
    return sorted(axes, key=lambda axis: -abs(array.strides[axis]))


def _layouts(outcome):
    return [
        {
            "axes, outermost first": _axis_order(result),
            "row-major": result.flags.c_contiguous,
            "column-major": result.flags.f_contiguous,
            "writeable": result.flags.writeable,
            "shares with": [np.shares_memory(result, argument) for argument in arrays_in(outcome.arguments)],
        }
        for result in arrays_in(outcome.result)
        if result.size
    ]


def assert_same_outcome(got, want, row, *, on_host=True):
    if want.error is not None:
        expected = next(kind for kind in _EXCEPTIONS if isinstance(want.error, kind))
        if not isinstance(got.error, expected):
            raise AssertionError(f"NumPy raises {want.error!r}, but got {got.error or got.result!r}") from got.error
        return
    if got.error is not None:
        raise got.error
    assert_same(got.result, want.result, row.tolerance, scalars=on_host)
    assert_same(got.arguments, want.arguments, row.tolerance, scalars=on_host, where="arguments")
    if row.layout and on_host:
        assert _layouts(got) == _layouts(want), f"layouts: {_layouts(got)}, not {_layouts(want)}"
