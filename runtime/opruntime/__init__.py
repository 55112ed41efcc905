"""Run a NumPy or CuPy training step at native speed, unedited."""

from opruntime import ops as _ops  # noqa: F401 - it gives Tensor its methods
from opruntime.autodiff.transforms import grad, stop_gradient, value_and_grad, vjp
from opruntime.errors import DeviceError, TraceError
from opruntime.tracing.autocast import autocast
from opruntime.tracing.eager import asarray
from opruntime.tracing.op_cache import op_cache_clear, op_cache_info
from opruntime.tracing.tensor import Tensor

__all__ = [
    "DeviceError",
    "Tensor",
    "TraceError",
    "asarray",
    "autocast",
    "grad",
    "op_cache_clear",
    "op_cache_info",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
