"""Small ONNX models for tests, and what ONNX Runtime makes of them."""

import io
import warnings

import numpy as np
import pytest

from support.arrays import to_device, to_host

pytest.importorskip("onnx.helper")  # without the package, `onnx` alone would find the folder of these tests

import onnx


def parsed(graph, opset=18, functions="", **initializers):
    """A model from ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} model {graph} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def from_torch(module, *inputs, opset=17, dynamic=(), **options):
    """`dynamic` lists the axes of the first input that may change."""
    torch, file = pytest.importorskip("torch"), io.BytesIO()
    names = [f"x{position}" for position in range(len(inputs))]
    options |= {"input_names": names, "dynamic_axes": {"x0": list(dynamic)}, "opset_version": opset, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, tuple(map(torch.from_numpy, inputs)), file, **options)
    return onnx.load_from_string(file.getvalue())


def reference(model):
    """A function that runs a model, or a model's file, in ONNX Runtime."""
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString() if hasattr(model, "graph") else model, options)
    return lambda *inputs: session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


def assert_agrees(model, expected, *inputs, device="cpu", atol=1e-5):
    outputs = to_host(model(*to_device(list(inputs), device)))
    for found, wanted in zip(outputs, expected(*inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=atol, strict=True)


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)
