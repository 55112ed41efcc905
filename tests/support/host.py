"""Runs a step plainly on the host and jitted on a device, and demands the same outcome."""

import copy

import numpy as np

import opruntime as rt
from opruntime import trees
from support.arrays import to_device, to_host


def floats(*shape, dtype=np.float64):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def positive_definite(*shape):
    root = floats(*shape, shape[-1])
    return root @ np.swapaxes(root, -1, -2) + shape[-1] * np.eye(shape[-1])


def assert_same(got, want):
    got, want = trees.leaves_by_path(to_host(got)), trees.leaves_by_path(want)
    assert got.keys() == want.keys()
    for path, leaf in want.items():
        if leaf is None or isinstance(leaf, str):
            assert got[path] == leaf
        else:
            tolerance = 1e-4 if np.asarray(leaf).dtype in (np.float32, np.complex64) else 1e-9
            np.testing.assert_allclose(got[path], leaf, tolerance, tolerance, err_msg=str(path), strict=True)


def check(step, *calls, device="cpu", plain=None, **options):
    """Each of `calls` is a tuple of arguments. The results and the arguments afterwards must agree."""
    jitted = rt.jit(step, **options)
    for arguments in calls:
        mine, theirs = to_device(arguments, device), copy.deepcopy(arguments)
        assert_same((jitted(*mine), mine), ((plain or step)(*theirs), theirs))
    return jitted


def finite_differences(function, x, step=1e-6):
    gradient = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        nudge = np.zeros_like(x)
        nudge[index] = step
        gradient[index] = (function(x + nudge) - function(x - nudge)) / (2 * step)
    return gradient
