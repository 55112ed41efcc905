"""Winograd's method agrees with the direct one in float64, also where mixing a tile's pixels would not."""

import numpy as np
import pytest

import opruntime as rt
from opruntime.backends.cpu import convolution
from opruntime.backends.cpu.library import kernel
from support.layers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def at_any_size(monkeypatch):
    suits = convolution._suits_winograd

    def forced(images, weights, sweeps):
        outputs = 64 if isinstance(weights.shape[1], int) else weights.shape[1]
        large = [sweep._replace(windows=1024) for sweep in sweeps]
        return suits(images._replace(shape=(1,)), weights._replace(shape=(weights.shape[0], outputs, 64)), large)

    monkeypatch.setattr(convolution, "_suits_winograd", forced)


def with_gradients(function):
    def step(cotangent, *arrays):
        value, pullback = rt.vjp(function, *arrays)
        return value, *pullback(cotangent)

    return step


def launches(jitted, *arguments):
    own = kernel("winograd_float32"), kernel("winograd_weight_gradient_float32")
    nodes = jitted.graph(*arguments).execution_order
    return sum(launch.function in own for node in nodes for launch in node.kernel.launches)


def both_ways(step, arrays, count):
    jitted = rt.jit(step)
    assert launches(jitted, *arrays) == count
    exact = rt.jit(step)(*[array.astype(np.float64) for array in arrays])
    return zip(jitted(*arrays), [array.astype(np.float32) for array in exact], strict=True)


def padded(x, w):
    return rt.nn.conv2d(x, w, padding=1)


@pytest.mark.parametrize(
    ("image", "outputs", "padding"),
    [
        ((1, 2, 3, 3), 3, 0),
        ((3, 16, 8, 8), 16, 1),
        ((2, 5, 10, 6), 33, 0),
        ((7, 35, 13, 18), 50, (1, 2)),
        ((1, 20, 9, 700), 24, 1),  # a row of tiles in several spans
        ((9, 130, 11, 12), 150, 1),  # threads share out the sums of the gradient
        ((2, 8, 2, 1), 8, 3),
    ],
    ids=str,
)
def test_values_and_gradients(image, outputs, padding, at_any_size):
    def layer(x, w, bias):
        return rt.nn.conv2d(x, w, bias, padding=padding)

    x, w, bias = normal(image, (outputs, image[1], 3, 3), (outputs,), dtype=np.float32)
    (cotangent,) = normal(layer(x, w, bias).shape, dtype=np.float32, seed=1)
    channels_last = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    for images in (np.maximum(x, 0), channels_last, channels_last[:, :, ::-1]):
        for found, expected in both_ways(with_gradients(layer), [cotangent, images, w, bias], 3):
            assert_close(found, expected)


@pytest.mark.parametrize("outputs", [16, 21])
def test_a_batch_norm_a_residual_and_a_rectifier_go_into_the_kernel(outputs, at_any_size):
    def block(x, w, residual, mean, variance, gain, bias):
        return [rt.nn.relu(rt.nn.batch_norm(padded(x, w), mean, variance**2 + 1, gain, bias) + residual)]

    shapes = [(4, 9, 14, 8), (outputs, 9, 3, 3), (4, outputs, 14, 8), *[(outputs,)] * 4]
    arrays = normal(*shapes, dtype=np.float32)
    arrays[0][1, 2, 3, 4] = np.nan  # so some tiles are computed directly
    assert not any("relu" in node.op for node in rt.jit(block).graph(*arrays).execution_order)
    ((found, _),) = both_ways(block, arrays, 1)
    assert_close(found, block(*[array.astype(np.float64) for array in arrays])[0].astype(np.float32))


@pytest.mark.parametrize("number", [np.nan, np.inf, -1e30, 1e9, 3e5, 1e4])
def test_an_outlier_reaches_only_the_windows_that_hold_it(number, at_any_size):
    x, w, cotangent = normal((2, 16, 14, 13), (20, 16, 3, 3), (2, 20, 14, 13), dtype=np.float32)
    for image, row, column in [(0, 0, 0), (0, 6, 5), (1, 3, 8), (1, 13, 12)]:
        x[image, 3, row, column] = number
        cotangent[image, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2] = 0
    (out, expected), *gradients = both_ways(with_gradients(padded), [cotangent, x, w], 3)
    np.testing.assert_allclose(out, expected, rtol=1e-2, atol=2e-3)
    for found, expected in gradients:
        np.testing.assert_allclose(found, expected, rtol=0, atol=3e-2)


def test_windows_of_zeros_give_zeros(at_any_size):
    x, w = normal((1, 16, 20, 20), (16, 16, 3, 3), dtype=np.float32)
    x[:, :, 5:15, 2:11] = 0
    assert not rt.jit(padded)(x, w)[:, :, 6:14, 3:10].any()


def test_one_trace_serves_other_sizes_and_constant_weights():
    (w,) = normal((32, 32, 3, 3), dtype=np.float32)
    numbers = w.tolist()
    step = rt.jit(lambda x: padded(x, np.array(numbers, np.float32)), dynamic=False)
    resizable = rt.jit(padded)
    for shape in [(4, 32, 16, 16), (6, 32, 20, 24), (2, 32, 5, 7), (9, 32, 31, 3)]:
        (x,) = normal(shape, dtype=np.float32)
        expected = padded(x.astype(np.float64), w.astype(np.float64)).astype(np.float32)
        assert_close(step(x), expected)
        assert_close(resizable(x, w), expected)
    assert launches(resizable, x, w) == 1 and resizable.cache_info().traces == 2
    assert launches(step, np.ones((4, 32, 16, 16), np.float32)) == 1


def test_it_is_left_out_where_it_would_not_pay():
    for image, outputs in [((64, 3, 32, 32), 16), ((1, 512, 7, 7), 512)]:
        assert launches(rt.jit(padded), np.ones(image, np.float32), np.ones((outputs, image[1], 3, 3), np.float32)) == 0
