"""Run and fine-tune ONNX models, and export traced functions to ONNX."""

from importlib.util import find_spec as _find_spec

if _find_spec("onnx") is None:
    raise ImportError('opruntime.onnx needs the onnx package: install the extra, pip install "opruntime[onnx]"')

from opruntime.onnx import backend
from opruntime.onnx.exporting import export
from opruntime.onnx.model import Model, load
from opruntime.onnx.registry import register

__all__ = ["Model", "backend", "export", "load", "register"]
