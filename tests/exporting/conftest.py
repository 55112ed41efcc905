import numpy as np
import pytest

import opruntime as rt


class Exported:
    """A checked model file, and ONNX Runtime's session for it."""

    def __init__(self, path):
        import onnx
        import onnxruntime

        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options)
        self.graph = onnx.load(path, load_external_data=False).graph

    def __call__(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, map(np.asarray, arrays), strict=True)))

    @property
    def inputs(self):
        return {info.name: info.shape for info in self.session.get_inputs()}

    @property
    def outputs(self):
        return {info.name: info.shape for info in self.session.get_outputs()}

    @property
    def ops(self):
        return [node.op_type for node in self.graph.node]


@pytest.fixture
def path(tmp_path):
    pytest.importorskip("onnx.helper")
    return tmp_path / "model.onnx"


@pytest.fixture
def exported(path):
    pytest.importorskip("onnxruntime")

    def export(function, *arguments, **keywords):
        rt.onnx.export(function, keywords or arguments, path)
        return Exported(path)

    return export
