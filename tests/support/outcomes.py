"""Runs something twice, plain and under a `jit`, and demands the same outcome."""

import contextlib
import io

import numpy as np

from opruntime.backends import is_cuda_array


def assert_same(got, want, where="result", *, single=False):
    """`single` allows float32 rounding in float64 values, for programs that mix the two."""
    if isinstance(want, dict):
        assert type(got) is type(want) and list(got) == list(want), f"{where}: {got!r}, not {want!r}"
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]", single=single)
    elif isinstance(want, list | tuple):
        assert type(got) is type(want) and len(got) == len(want), f"{where}: {got!r}, not {want!r}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{where}[{index}]", single=single)
    elif want is None or isinstance(want, str | type):
        assert got == want, f"{where}: {got!r}, not {want!r}"
    elif hasattr(want, "__dict__"):
        assert_same(vars(got), vars(want), where, single=single)
    else:
        _assert_same_numbers(got, want, where, single)


def _assert_same_numbers(got, want, where, single):
    if is_cuda_array(got):  # CuPy has 0-d arrays where NumPy has scalars
        got = got.get()
    else:
        assert type(got) is type(want), f"{where}: {type(got)}, not {type(want)}"
    got, want = np.asarray(got), np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{where}: {got!r}, not {want!r}"
    if want.dtype.kind in "fc":
        tolerance = 1e-8 if want.dtype == np.float64 and not single else 1e-3
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance / 100, err_msg=where)
    else:
        np.testing.assert_array_equal(got, want, err_msg=where)


def _observed(case, jit):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return case(jit), printed.getvalue()


def check_case(case, jit):
    """A case takes a `jit` and returns what it saw. That and what it prints must be as with no jit at all.

    Returns the functions that it jitted.
    """
    made = []

    def recording(function):
        made.append(jit(function))
        return made[-1]

    assert_same(_observed(case, recording), _observed(case, lambda function: function))
    return made


def outcome(function, *arguments):
    """What it returns, or else the type of what it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return type(error)


def cases_in(module):
    """The module's own public functions."""
    functions = [item for name, item in vars(module).items() if name[0] != "_" and hasattr(item, "__code__")]
    return [function for function in functions if function.__module__ == module.__name__]
