"""The forms in which a user can give a kernel."""

import ctypes
import re
import sys
from typing import Any

from opruntime.ir.custom import CudaSource

_ENTRY = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\s*\([^)]*\)\s*)?(\w+)\s*\(")


def c_address(kernel: Any) -> int | None:
    """The address of a function of ctypes, cffi or `numba.cfunc`. None for anything else."""
    if isinstance(kernel, ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return ctypes.cast(kernel, ctypes.c_void_p).value or 0
    if type(kernel).__module__ == "_cffi_backend":
        return int(sys.modules["_cffi_backend"].FFI().cast("uintptr_t", kernel))
    return int(kernel.address) if type(kernel).__name__ == "CFunc" else None


def cuda_source(name: str, kernel: Any) -> Any:
    """A `RawKernel` as it is. In source, the kernel is the one named as the op, or else the only one."""
    if isinstance(kernel, getattr(sys.modules.get("cupy"), "RawKernel", ())):
        return kernel
    if not isinstance(kernel, str):
        raise TypeError(f"{name}: cuda must be CUDA source or a cupy.RawKernel, not a {type(kernel).__name__}")
    entries = _ENTRY.findall(kernel)
    if name not in entries and len(entries) != 1:
        raise ValueError(f"{name}: the CUDA source must have one __global__ function, or one named {name}: {entries}")
    return CudaSource(kernel, name if name in entries else entries[0])
