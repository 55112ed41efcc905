import numpy as np
import pytest

import opruntime as rt
from opruntime.nn import sliding
from support.arrays import to_device, to_host
from support.host import assert_same
from support.layers import assert_close, by_torch, check, check_step, normal, with_gradients

CASES = {
    "plain": ((2, 3, 6, 7), (5, 3, 3, 3), {}),
    "uneven": ((2, 4, 9, 8), (6, 4, 3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1)}),
    "stride and dilation share a factor": ((1, 2, 13, 12), (3, 2, 3, 3), {"stride": (4, 2), "dilation": 2}),
    "same": ((2, 2, 6, 5), (3, 2, 4, 3), {"padding": "same", "dilation": (1, 2)}),
    "pointwise": ((2, 8, 4, 3), (16, 8, 1, 1), {"padding": "valid"}),
    "pointwise with a stride": ((2, 5, 5, 6), (4, 5, 1, 1), {"stride": 2}),
    "windows of padding alone": ((1, 2, 3, 3), (2, 2, 2, 2), {"padding": 3}),
    "grouped": ((2, 10, 5, 5), (12, 5, 3, 3), {"padding": 1, "groups": 2}),
    "depthwise": ((2, 11, 6, 5), (11, 1, 3, 3), {"padding": 1, "stride": (1, 2), "groups": 11}),
    "depthwise with a multiplier": ((2, 3, 5, 5), (6, 1, 3, 2), {"groups": 3}),
    "unbatched": ((3, 5, 5), (2, 3, 5, 5), {}),
    "empty batch": ((0, 3, 5, 5), (2, 3, 3, 3), {}),
}


def conv2d(**options):
    return lambda nn, x, weight, bias: nn.conv2d(x, weight, bias, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
def test_conv2d_matches_torch(case, device):
    image, weight, options = CASES[case]
    check(conv2d(**options), normal(image, weight, weight[:1], dtype=np.float32), device=device)


def test_images_may_have_any_strides(device):
    x, weight, bias = normal((2, 7, 12, 3), (3, 3, 3, 4), (4,), dtype=np.float32)
    x = x.transpose(0, 3, 1, 2)
    for images in (x, x[:, :, ::-1, ::2], x[:, ::-1]):
        check(conv2d(), [images, weight.T, bias], device=device)


@pytest.mark.parametrize("rank", [1, 3])
def test_other_ranks_and_transposed_convolution(rank, device):
    options = {"strides": (2,) * rank, "dilations": (1,) * rank, "groups": 2}

    def ours(nn, x, weight, bias):
        y = sliding.convolve(x, weight, pads=[(1, 1)] * rank, **options)
        return sliding.convolve_transposed(y, weight, bias, pads=[(0, -1)] * rank, **options)

    def theirs(nn, x, weight, bias):
        y = getattr(nn, f"conv{rank}d")(x, weight, None, 2, 1, 1, 2)
        return getattr(nn, f"conv_transpose{rank}d")(y, weight, bias, 2, 0, 1, 2)

    check(ours, normal((2, 8, *(5, 4, 6)[:rank]), (10, 4, *(3, 2, 3)[:rank]), (8,)), device=device, reference=theirs)


def test_one_graph_serves_every_size(device):
    def net(nn, x, weight, bias):
        y = nn.conv2d(x, weight, bias, stride=2, padding=1)
        return nn.avg_pool2d(nn.max_pool2d(y, 2, 1), 3, 2, 1, ceil_mode=True)

    step = rt.jit(with_gradients(net))
    traces = []
    for batch, height, width in [(2, 9, 14), (3, 14, 21), (4, 19, 27), (6, 23, 16), (9, 8, 35), (5, 30, 11)]:
        check_step(step, net, normal((batch, 3, height, width), (4, 3, 3, 3), (4,)), device=device)
        traces.append(step.cache_info().traces)
    assert traces[2] == traces[-1]


def test_channels_may_change_too():
    function = conv2d(groups=2, stride=2)
    for step in (rt.jit(with_gradients(function), dynamic=True), with_gradients(function)):
        for inputs, outputs in [(3, 5), (4, 9), (2, 17), (5, 3), (7, 11), (1, 1)]:
            check_step(step, function, normal((2, 2 * inputs, 7, 7), (2 * outputs, inputs, 3, 3), (2 * outputs,)))


def test_gradients_of_gradients(device):
    torch = pytest.importorskip("torch")

    def loss(nn, x, weight):
        y = nn.conv2d(x, weight, stride=2, padding=1)
        return (nn.avg_pool2d(nn.max_pool2d(y * y, 2, 1), 2) ** 2).sum()

    def ours(nn, x, weight):
        first, second = rt.grad(lambda *primals: loss(nn, *primals), (0, 1))(x, weight)
        return (first**2).sum() + (second**2).sum()

    def theirs(nn, x, weight):
        first, second = torch.autograd.grad(loss(nn, x, weight), (x, weight), create_graph=True)
        return (first**2).sum() + (second**2).sum()

    check(ours, normal((2, 2, 9, 8), (3, 2, 3, 3)), device=device, reference=theirs)


def test_autocast_rounds_the_operands(device):
    arrays = normal((2, 3, 5, 5), (4, 3, 3, 3), (4,), dtype=np.float32)
    rounded = [array.astype(np.float16).astype(np.float32) for array in arrays[:2]]
    value, cotangent, gradients = by_torch(conv2d(), [*rounded, arrays[2]])
    step = rt.jit(with_gradients(rt.autocast(np.float16)(conv2d())))
    found, *found_gradients = to_host(step(*to_device((cotangent, arrays, []), device)))
    assert_close(found, value)
    for actual, expected in zip(found_gradients, gradients, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


def test_a_nan_reaches_only_the_windows_that_hold_it():
    x, weight = normal((1, 5, 6, 6), (5, 1, 3, 3))
    x[0, 4, 0, 0] = np.nan
    assert np.argwhere(np.isnan(rt.nn.conv2d(x, weight, groups=5))).tolist() == [[0, 4, 0, 0]]


@pytest.mark.parametrize(
    ("image", "weight", "options", "message"),
    [
        ((1, 3, 5, 5), (4, 2, 3, 3), {}, r"takes 2 channels, but the input \(1, 3, 5, 5\) has 3"),
        ((5, 5), (4, 1, 3, 3), {}, r"shaped \(N, C, H, W\) or \(C, H, W\), not \(5, 5\)"),
        ((1, 3, 5, 5), (4, 3, 3), {}, "weight must have 4 axes"),
        ((1, 3, 2, 5), (4, 3, 3, 3), {}, r"spans \(3, 3\), which is more than the padded input's \(2, 5\)"),
        ((1, 3, 0, 5), (4, 3, 1, 1), {"padding": 1}, "only the batch may be empty"),
        ((1, 3, 5, 5), (4, 1, 3, 3), {"groups": 3}, "groups=3 must divide"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"stride": 0}, "stride must be 2 positive integers"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"stride": (1, 1, 1)}, "stride must be one integer or two"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"padding": -1}, "padding must not be negative"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"padding": "full"}, "'valid', 'same' or integers"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"padding": "same", "stride": 2}, "needs a stride of 1"),
        ((1, 3, 5, 5), (4, 3, 3, 3), {"bias": np.zeros(3)}, r"bias must have shape \(4,\), not \(3,\)"),
    ],
)
def test_bad_shapes_are_named(image, weight, options, message):
    with pytest.raises(ValueError, match=f"conv2d: .*{message}"):
        rt.nn.conv2d(np.zeros(image), np.zeros(weight), **options)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_gpu_unfolds_a_large_batch_in_parts(cuda, monkeypatch, groups):
    limit = 2 * (5 * 4 * 10 * 9) * 8  # two images
    monkeypatch.setattr("opruntime.backends.cuda.convolution._MOST_UNFOLDED_BYTES", limit)

    def step(x, weight, bias):
        def loss(x, weight, bias):
            y = rt.nn.conv2d(x, weight, bias, padding=1, groups=groups)
            return (np.maximum(rt.nn.conv2d(y, weight, padding=1, groups=groups) + y, 0) ** 2).sum()

        return rt.value_and_grad(loss, (0, 1, 2))(x, weight, bias)

    for dynamic, batches in ((False, [5]), (True, [7, 2, 9])):
        jitted = rt.jit(step, device="cuda", dynamic=dynamic)
        for batch in batches:
            arguments = normal((batch, 10, 5, 4), (10, 10 // groups, 3, 3), (10,), dtype=np.float64)
            assert_same(jitted(*arguments), step(*arguments))
        if not dynamic:
            workspaces = [b for node in jitted.graph(*arguments).execution_order for b in node.kernel.workspaces]
            assert max(buffer.count * buffer.dtype.itemsize for buffer in workspaces) == limit
