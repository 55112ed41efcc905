"""rt.nn's layers, their gradients, and loaded models, exported and run at another size."""

import numpy as np
import pytest

import opruntime as rt
from opruntime import nn, trees
from opruntime.nn.sliding import convolve_transposed


def sample(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def weight(x, *shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=x.dtype).reshape(shape) ** 3


def upsampled(x, w):
    return convolve_transposed(x, w, weight(x, 4), strides=(2, 2), pads=((1, 0), (0, 1)), dilations=(1, 1), groups=2)


IMAGE_LAYERS = {
    "conv": (
        "Conv",
        lambda x, w: nn.conv2d(x, w, weight(x, 4), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
    ),
    "transposed": ("ConvTranspose", lambda x, w: upsampled(x, w)),
    "max": ("MaxPool", lambda x, w: nn.max_pool2d(x, 3, 2, 1, ceil_mode=True) * w.sum()),
    "average": ("AveragePool", lambda x, w: nn.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False) * w.sum()),
    "softmax": ("Softmax", lambda x, w: nn.softmax(x, 1) * w.sum()),
    "norms": ("Erf", lambda x, w: nn.gelu(nn.layer_norm(x, x.shape[1:])) * w.sum()),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", IMAGE_LAYERS)
def test_a_layer_and_its_gradient(exported, name, dtype):
    op, layer = IMAGE_LAYERS[name]
    w = sample(4, 2, 3, 2, dtype=dtype)

    def both(x, w):
        return layer(x, w), rt.grad(lambda x, w: np.sin(layer(x, w)).sum(), argnums=(0, 1))(x, w)

    model = exported(both, sample(1, 4, 7, 6, dtype=dtype), w)
    assert op in model.ops or dtype == "float64"
    x = sample(3, 4, 10, 9, dtype=dtype)
    tolerance = 2000 * np.finfo(dtype).eps
    for got, want in zip(model(x, w), trees.leaves(rt.jit(both)(x, w)), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def test_softmax_of_infinities_and_nan(exported):
    def softmax(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    x = np.array([[0, -np.inf, 1], [np.nan, 0, 1], [-np.inf] * 3, [np.inf, 0, 1]], "float32")
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(exported(softmax, x)(x)[0], softmax(x), atol=1e-7)


def test_dropout_is_refused_by_name(path):
    with pytest.raises(rt.TraceError, match="turn dropout off"):
        rt.onnx.export(lambda x: nn.dropout(x, 0.5), (sample(3),), path)


def test_a_fine_tuned_model_keeps_its_names_and_takes_its_new_weights(exported, path):
    w = sample(4, 3)
    exported(lambda features: {"scores": np.tanh(features @ w)}, sample(2, 4))
    loaded, x = rt.onnx.load(path, training=True), sample(5, 4)
    gradients = rt.grad(lambda: loaded(x)[0].sum(), wrt=loaded.parameters)()
    for name, parameter in loaded.parameters.items():
        parameter -= 0.1 * gradients[name]
    model = exported(loaded, sample(2, 4))
    assert (list(model.inputs), list(model.outputs)) == (["features"], ["scores"])
    assert [tensor.name for tensor in model.graph.initializer] == list(loaded.parameters)
    np.testing.assert_allclose(model(x)[0], loaded(x)[0], atol=1e-6)
    assert not np.allclose(model(x)[0], np.tanh(x @ w), atol=1e-2)


def test_a_model_in_training_is_exported_for_inference(exported):
    from onnx import parser

    text = """<ir_version: 8, opset_import: ["": 18]>
    g (float[N, 2] x) => (float[N, 2] y) <float[2] s = {2, 3}, float[2] m = {0, 1}, float[2] v = {4, 4}> {
        h = BatchNormalization(x, s, s, m, v)
        y = Dropout(h)
    }"""
    loaded, x = rt.onnx.load(parser.parse_model(text), training=True), sample(6, 2)
    loaded(x)
    mean, variance = (np.asarray(loaded.buffers[name]) for name in "mv")
    assert mean[0] != 0
    want = ((x - mean) / np.sqrt(variance + 1e-5) + 1) * [2, 3]
    np.testing.assert_allclose(exported(loaded, x[:2])(x)[0], want, rtol=1e-5)
