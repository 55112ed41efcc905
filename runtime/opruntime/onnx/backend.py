"""The standard `onnx.backend` interface. This module can be given to `onnx.backend.test.BackendTest`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opruntime.backends import device_of, get_device
from opruntime.errors import DeviceError
from opruntime.onnx.model import Model, load

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _as_array(item: Any) -> Any:
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


class _Prepared(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list of arrays, a dict of them by name, or one array."""
        if isinstance(inputs, Mapping):
            outputs = self._model(**{name: _as_array(item) for name, item in inputs.items()})
        else:
            outputs = self._model(*map(_as_array, inputs if isinstance(inputs, list | tuple) else [inputs]))
        return self._outputs(*[device_of(output).download(output) for output in outputs])


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
        return _Prepared(load(model, device=device.lower()))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device)
        except (NotImplementedError, DeviceError):
            return False
        return True

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(_as_array(item)) for name, item in given.items()}
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        graph = onnx.helper.make_graph([node], "node", declared, outputs)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, opset)])
        return cls.run_model(model, arrays, device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(device.lower())
        except (DeviceError, ValueError):
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
