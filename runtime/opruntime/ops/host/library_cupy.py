"""CuPy's ufuncs and elementwise kernels on tensors. They ignore NumPy's protocols, but heed a hook of their own."""

from typing import Any

import numpy as np

from opruntime.ops.host.library import call_library
from opruntime.ops.registry import implements
from opruntime.tracing.protocols import Overrides
from opruntime.tracing.tensor import as_tensor, is_array


def numpy_ufunc_for(kernel: Any) -> np.ufunc | None:
    """The NumPy twin of a CuPy ufunc."""
    name = kernel.__name__.removeprefix("cupy_") if type(kernel).__name__ in ("ufunc", "_GUFunc") else ""
    twin = getattr(np, name, None)
    return twin if isinstance(twin, np.ufunc) else None


def apply_ufunc(ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: Any) -> Any:
    """The result is a tensor whatever the inputs are. Given a CuPy array, NumPy would hand the call back to CuPy."""
    inputs = tuple([as_tensor(item) if is_array(item) else item for item in inputs])
    if not any(isinstance(item, Overrides) for item in inputs):
        inputs = (as_tensor(inputs[0]), *inputs[1:])
    return getattr(ufunc, method)(*inputs, **keywords)


@implements(method="__cupy_override_elementwise_kernel__")
def _apply_kernel(_tensor: Any, kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
    ufunc = numpy_ufunc_for(kernel)
    if ufunc is None:
        return call_library(kernel, arguments, keywords)
    return apply_ufunc(ufunc, "__call__", *arguments, **keywords)
