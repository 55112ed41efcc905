"""Convolution and pooling at sizes that reach the kernels' chunks, blocks and threads, on each instruction set."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opruntime as rt
from support.layers import assert_close, normal

CONVOLUTIONS = {  # the images, the weights, then the stride, padding and groups
    "many windows": ((5, 1, 28, 28), (16, 1, 3, 3), 1, 1, 1),
    "many weights": ((1, 100, 4, 5), (70, 100, 3, 3), 1, 1, 1),
    "many of both": ((3, 32, 20, 19), (80, 32, 3, 3), 2, 1, 1),
    "a long run": ((1, 1600, 3, 2), (8, 1600, 1, 1), 1, 0, 1),
    "a large kernel": ((2, 2, 14, 15), (32, 2, 13, 13), 1, 0, 1),
    "groups": ((2, 36, 9, 9), (42, 18, 2, 2), 1, 0, 2),
    "depthwise": ((3, 83, 20, 20), (83, 1, 3, 3), 1, 0, 83),
}


def windows_of(x, width, stride, padding, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    return sliding_window_view(padded, (width, width), (2, 3))[:, :, ::stride, ::stride]


def assert_same(function, composed, arrays):
    """The value is NumPy's. The gradients are those of the composed ops, which share no kernel with `function`."""
    expected = composed(*arrays)
    (cotangent,) = normal(expected.shape, dtype=expected.dtype, seed=1)

    def step(*arrays):
        value, pullback = rt.vjp(function, *arrays)
        return value, pullback(cotangent)

    value, gradients = rt.jit(step)(*arrays)
    assert_close(value, expected)
    for actual, wanted in zip(gradients, rt.vjp(composed, *arrays)[1](cotangent), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(case, dtype):
    image, weight, stride, padding, groups = CONVOLUTIONS[case]

    def composed(x, w):
        windows = windows_of(x, w.shape[2], stride, padding)
        grouped = windows.reshape(len(x), groups, -1, *windows.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
        return np.einsum("ngchwij,gmcij->ngmhw", *grouped, optimize=True).reshape(len(x), -1, *windows.shape[2:4])

    assert_same(
        lambda x, w: rt.nn.conv2d(x, w, None, stride, padding, 1, groups), composed, normal(image, weight, dtype=dtype)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pooling(dtype):
    assert_same(
        lambda x: rt.nn.max_pool2d(x, 3, 2, 1) + rt.nn.avg_pool2d(x, 3, 2, 1),
        lambda x: windows_of(x, 3, 2, 1, -np.inf).max((4, 5)) + windows_of(x, 3, 2, 1).mean((4, 5)),
        normal((3, 35, 20, 21), dtype=dtype),
    )


@pytest.mark.parametrize("size", [2**30, 2**31, 2**32, 2**61])
def test_windows_whose_bytes_cannot_be_counted_are_refused(size):
    x, w = normal((1, 8, 4, 4), (2, 8, 2, 2))
    with pytest.raises(MemoryError):
        rt.nn.max_pool2d(x, size, size, size // 2)
    with pytest.raises(MemoryError):
        rt.nn.conv2d(x, w, stride=size, padding=size)
    with pytest.raises(MemoryError):
        rt.jit(rt.grad(lambda w, x: rt.nn.conv2d(x, w, stride=size, padding=size).sum()))(w, x)
