"""Images lie in NHWC between convolutions, and nobody outside the graph sees that."""

import ctypes

import numpy as np
import pytest

import opruntime as rt
from opruntime import nn
from support.arrays import to_device, to_host
from support.layers import assert_close, by_torch, check, normal


def block(nn, x, first, second, gain, shift):
    y = nn.relu(nn.batch_norm(nn.conv2d(x, first, padding=1), None, None, gain, shift, training=True))
    y = nn.max_pool2d(y, 2)
    return nn.avg_pool2d(nn.gelu(nn.conv2d(y, second, padding=1) * y), 2)


def block_arrays():
    return normal((2, 3, 8, 12), (5, 3, 3, 3), (5, 5, 3, 3), (5,), (5,))


def outputs_of(graph):
    for node in graph.execution_order:
        info = node.runtime_info
        for i in range(info.output_count):
            assert info.output_tensor_size(i) == np.prod(info.output_shape(i)) * info.output_type(i).itemsize
            yield node.op, info.output_shape(i), info.output_format(i)


def image_formats(graph):
    return [(op, format) for op, shape, format in outputs_of(graph) if len(shape) == 4 and shape[0] == 2]


def test_a_region_converts_only_at_its_edge(device):
    graph = rt.jit(lambda *arrays: block(nn, *arrays)).graph(*to_device(block_arrays(), device))
    *inside, result = image_formats(graph)
    assert {"conv", "max_pool", "sum_pool"} < {op for op, _ in inside}
    assert {format for _, format in inside} == {"NHWC"}
    assert result[1] == "ND"
    assert "copy" not in [node.op for node in graph.execution_order]
    assert "NHWC" in graph.to_dot()


def test_the_backward_pass_and_dropout_stay_in_the_region():
    def loss(weights, x):
        y = nn.dropout(block(nn, x, *weights))
        return (nn.conv2d(y, weights[1], padding=1).reshape(2, -1) ** 2).sum()

    x, *weights = block_arrays()
    formats = image_formats(rt.jit(rt.grad(loss)).graph(weights, x))
    assert {"conv_transpose", "max_pool_gradient", "sum_pool_gradient"} < {op for op, _ in formats}
    assert sum(format != "NHWC" for _, format in formats) <= 1  # the flattened output


def test_a_concatenation_stays_in_the_region(device):
    def net(nn, x, weight, join=np.concatenate):
        y = nn.conv2d(x, weight)
        return nn.max_pool2d(join([y, -y[:, 1:3]], 1), 2)

    arrays = normal((2, 3, 6, 6), (4, 3, 3, 3))
    graph = rt.jit(lambda *arrays: net(nn, *arrays)).graph(*to_device(arrays, device))
    assert {format for _, format in image_formats(graph)[:-1]} == {"NHWC"}
    check(net, arrays, device=device, reference=lambda *given: net(*given, join=pytest.importorskip("torch").cat))


def test_the_region_matches_torch(device):
    check(block, block_arrays(), device=device)


def test_the_bytes_lie_as_the_format_says():
    x, weight = normal((2, 3, 5, 6), (4, 3, 2, 2))
    graph = rt.jit(nn.conv2d).graph(x, weight)
    (result,) = rt.Executor(graph).run(x, weight)
    info = graph.execution_order[0].runtime_info
    assert (info.output_format(0), info.output_shape(0)) == ("NHWC", (2, 4, 4, 5))
    stored = ctypes.string_at(info.output_device_address(0).ptr, info.output_tensor_size(0))
    assert result.flags.c_contiguous and stored == result.transpose(0, 2, 3, 1).tobytes()


def test_a_step_sees_row_major_images():
    def step(x, weight):
        y = nn.conv2d(x, weight)
        y.reshape(-1)[1] = 7  # a view, as it is of any new array
        return y

    x, weight = normal((2, 3, 5, 6), (4, 3, 2, 2))
    np.testing.assert_array_equal(rt.jit(step)(x, weight), step(x, weight))
    assert step(x, weight)[0, 0, 0, 1] == 7


def test_a_convolution_takes_in_its_bias_residual_and_rectifier(device):
    def net(nn, x, weight, bias):
        y = nn.relu(nn.conv2d(x, weight, padding=1) + bias.reshape(-1, 1, 1))
        return nn.relu(nn.conv2d(y, weight, bias, padding=1) + y)

    arrays = normal((2, 90, 3, 3), (90, 90, 3, 3), (90,))
    step = rt.jit(lambda *arrays: net(nn, *arrays))
    assert [node.op for node in step.graph(*to_device(arrays, device)).execution_order] == ["conv", "conv", "copy"]
    assert_close(to_host(step(*to_device(arrays, device))), by_torch(net, arrays)[0])


def test_constant_weights_take_in_a_batch_norm(device):
    def net(nn, x, weight, bias, mean, root, gain, shift):
        return nn.relu(nn.batch_norm(nn.conv2d(x, weight, bias, stride=2), mean, root * root, gain, shift))

    def constants():
        return np.sin(np.arange(135.0)).reshape(5, 3, 3, 3), *np.cos(np.arange(25.0)).reshape(5, 5)

    (x,) = normal((2, 3, 7, 7))
    step = rt.jit(lambda x: net(nn, x, *constants()))
    assert [node.op for node in step.graph(to_device(x, device)).execution_order] == ["conv", "copy"]
    assert_close(to_host(step(to_device(x, device))), by_torch(net, [x], constants())[0])
