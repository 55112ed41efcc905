"""Run a NumPy or CuPy training step at native speed, unedited."""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING

from opruntime import ops as _ops  # noqa: F401 - it gives Tensor its methods
from opruntime.backends._slots import DeviceAddress
from opruntime.errors import DeviceError, TraceError
from opruntime.executor import Executor
from opruntime.kernels._runtime_info import OpRuntimeInfo, cache_graph_op_runtime_info
from opruntime.tracing.autocast import autocast
from opruntime.tracing.eager import asarray
from opruntime.tracing.op_cache import op_cache_clear, op_cache_info
from opruntime.tracing.tensor import Tensor
from opruntime.transforms.gradients import grad, stop_gradient, value_and_grad, vjp

if _TYPE_CHECKING:
    from opruntime import distributed as distributed
    from opruntime import nn as nn
    from opruntime import onnx as onnx
    from opruntime import optim as optim
    from opruntime import random as random
    from opruntime import tree as tree
    from opruntime.custom_ops import define_op
    from opruntime.hand_built import KernelGraph
    from opruntime.jit.function import jit
    from opruntime.training import Trainer, load, save
    from opruntime.transforms.branches import cond
    from opruntime.transforms.custom import custom_vjp
    from opruntime.transforms.jacobians import hessian, jacfwd, jacrev, jvp
    from opruntime.transforms.loops import while_loop
    from opruntime.transforms.mapping import vmap
    from opruntime.transforms.recomputation import recompute
    from opruntime.transforms.scans import scan

__version__ = "0.2.0"

# `rt.jit` is the function. Its package takes that name only when it is first loaded.
_importlib.import_module("opruntime.jit")
del globals()["jit"]

# These load at first use, since some need an extra and all would slow the import.
_SUBMODULES = ("distributed", "nn", "onnx", "optim", "random", "tree")
_HOMES = {
    "KernelGraph": "hand_built",
    "Trainer": "training",
    "cond": "transforms.branches",
    "custom_vjp": "transforms.custom",
    "define_op": "custom_ops",
    "hessian": "transforms.jacobians",
    "jacfwd": "transforms.jacobians",
    "jacrev": "transforms.jacobians",
    "jit": "jit.function",
    "jvp": "transforms.jacobians",
    "load": "training",
    "recompute": "transforms.recomputation",
    "save": "training",
    "scan": "transforms.scans",
    "vmap": "transforms.mapping",
    "while_loop": "transforms.loops",
}

__all__ = [
    "DeviceAddress",
    "DeviceError",
    "Executor",
    "KernelGraph",
    "OpRuntimeInfo",
    "Tensor",
    "TraceError",
    "Trainer",
    "asarray",
    "autocast",
    "cache_graph_op_runtime_info",
    "cond",
    "custom_vjp",
    "define_op",
    "grad",
    "hessian",
    "jacfwd",
    "jacrev",
    "jit",
    "jvp",
    "load",
    "op_cache_clear",
    "op_cache_info",
    "recompute",
    "save",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]


def _submodule(name: str) -> object:
    return _importlib.import_module(f"opruntime.{name}")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return _submodule(name)
    if name in _HOMES:
        return globals().setdefault(name, getattr(_submodule(_HOMES[name]), name))
    raise AttributeError(f"module 'opruntime' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
