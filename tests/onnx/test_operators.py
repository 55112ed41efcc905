"""Attributes, opsets and dtypes that ONNX's node cases leave out, against ONNX Runtime or exact values."""

import numpy as np
import pytest

import opruntime as rt
from support.onnx_models import assert_agrees, floats, ints, parsed, reference


def one_node(node, opset=19, dtype="float", rank=3, **constants):
    before, after = (", ".join("?" * rank),) * 2
    return parsed(f"({dtype}[{before}] x) => ({dtype}[{after}] y) {{ y = {node} }}", opset, **constants)


@pytest.mark.parametrize("dilation", [1, 2])
def test_an_average_does_not_count_what_its_last_window_overhangs(dilation):
    options = "kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1, count_include_pad = 1"
    model = one_node(f"AveragePool<{options}, dilations = [{dilation}]>(x)")
    for length in (7, 8):
        assert_agrees(rt.onnx.load(model), reference(model), floats(1, 2, length))


@pytest.mark.parametrize("scale", [0.6, 1.1, 1.2, 1.3])
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("Resize(x, scales)", 10),
        ("Resize(x, , scales)", 19),
        ('Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales)', 19),
    ],
)
def test_the_nearest_element_at_a_scale_that_float32_rounds(node, opset, scale):
    model = one_node(node, opset, scales=np.float32([1, 1.5, scale]))
    assert_agrees(rt.onnx.load(model), reference(model), floats(1, 3, 30))


def test_softmax_in_float16_rounds_once():
    model, x = rt.onnx.load(one_node("Softmax(x)", dtype="float16", rank=1)), np.float16(3 * floats(99))
    powers = np.exp(np.float64(x))
    np.testing.assert_array_max_ulp(model(x)[0], np.float16(powers / powers.sum()), 1)
    assert (model(np.zeros(2**17, np.float16))[0] == 2.0**-17).all()


def test_a_power_in_float16_does_not_round_its_exponent():
    model = rt.onnx.load(one_node("Pow(x, odd)", dtype="float16", rank=1, odd=np.array(2049)))
    assert model(np.float16([-1]))[0].tolist() == [-1]


def test_a_mean_in_float16_does_not_overflow():
    assert rt.onnx.load(one_node("Mean(x, x)", dtype="float16", rank=1))(np.float16([60000]))[0].tolist() == [60000]


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("float", np.float32)])
def test_mean_variance_normalization_keeps_its_dtype_and_its_digits(name, dtype):
    model = rt.onnx.load(one_node("MeanVarianceNormalization<axes = [0]>(x)", dtype=name, rank=1))
    np.testing.assert_array_equal(model(dtype([9992, 10008]))[0], dtype([-1, 1]), strict=True)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "nodes",
    [
        'zeros = Sub(x, x) y = ScatterElements<axis = 2, reduction = "add">(zeros, places, x)',
        "column = Transpose<perm = [0, 2, 1]>(x) wide = Expand(column, square) y = Col2Im(wide, image, block)",
    ],
)
def test_scattered_sums_in_half_precision_round_once(nodes, name):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.float16
    constants = {"places": np.zeros((1, 1, 3), np.int64), "square": ints(1, 3, 3), "image": ints(5), "block": ints(3)}
    model = rt.onnx.load(parsed(f"({name}[1, 1, 3] x) => ({name}[1, 1, n] y) {{ {nodes} }}", **constants))
    big = 256 if name == "bfloat16" else 2048  # adding 1 to it changes nothing
    (y,) = model(np.array([[[big, 1, 1]]], dtype))
    assert (y.dtype, float(y.max())) == (dtype, big + 2)


def test_a_sample_outside_the_image_is_zero_whatever_is_at_the_edge():
    model = rt.onnx.load(one_node("GridSample(x, grid)", rank=4, grid=np.float32([[[[5, 0], [-5, 0], [0, np.inf]]]])))
    assert model(np.float32([[[[np.nan, np.inf]]]]))[0].tolist() == [[[[0, 0, 0]]]]


def test_hardmax_of_nothing():
    model = one_node("Hardmax(x)", rank=2)
    assert_agrees(rt.onnx.load(model), reference(model), floats(2, 0))


def test_a_real_signal_may_lack_its_last_axis():
    graph = "(float[1, 16] x) => (float[1, 4, 4, 2] y) { y = STFT(x, step, window) }"
    model = parsed(graph, step=np.array(3), window=floats(6))
    assert_agrees(rt.onnx.load(model), reference(model), floats(1, 16))
    with pytest.raises(ValueError, match="real and imaginary"):
        rt.onnx.load(one_node("DFT(x)"))(floats(1, 4, 3))


def test_the_spectrum_of_a_real_signal_is_exactly_real_at_both_ends():
    x = floats(50, 20, 1)
    (spectrum,) = rt.onnx.load(one_node("DFT<onesided = 1>(x)"))(x)
    np.testing.assert_allclose(spectrum[..., 0] + 1j * spectrum[..., 1], np.fft.fft(x[..., 0])[:, :11], atol=1e-5)
    assert not spectrum[:, [0, 10], 1].any()
