"""The real CuPy and NVRTC with no GPU, over a stand-in for the driver, cuBLAS and cuRAND.

It shows all that passes between opruntime and CuPy, and interprets the PTX that NVRTC makes of each kernel. Work runs
at once, so it shows nothing of the order of streams. cuSOLVER, cuFFT, cuSPARSE and NCCL are missing, and so are the
kernels that CuPy ships compiled: CUB's, and those of `cupy.random.Generator`. It needs x86-64 Linux and g++ 12.
"""

import ctypes
import functools
import importlib
import math
import os
import sys
from contextlib import contextmanager

import numpy as np

from support.native import CACHE
from support.stand_in import libraries, redirection

_DEVICE_TAG = 1 << 47  # as in memory.h
_driver = None


def install():
    """From now on, CuPy in this process runs over the stand-in."""
    global _driver
    if is_installed():
        return
    if "cupy" in sys.modules:
        raise RuntimeError("CuPy was imported before the stand-in driver was installed")
    os.environ.update(CUPY_COMPILE_WITH_PTX="1", CUPY_ACCELERATORS="")
    os.environ.setdefault("CUPY_CACHE_DIR", str(CACHE / "cupy-ptx"))
    os.environ.setdefault("OPRUNTIME_CACHE_DIR", str(CACHE / "ptx"))
    _driver = libraries.load()
    redirection.redirect_runtime(importlib.import_module("cupy_backends.cuda.api.runtime"), _driver)

    from cupy.cuda import nvrtc, thrust

    # The back end's kernels are still assembled, but it is their PTX that is loaded.
    nvrtc.getCUBIN = functools.wraps(nvrtc.getCUBIN)(lambda program: nvrtc.getPTX(program))
    thrust.sort, thrust.argsort = _sort, _argsort


def is_installed():
    return _driver is not None


def lacks(error):
    """Whether CuPy raised this ImportError for one of the libraries that have no stand-in."""
    return is_installed() and any(name in str(error) for name in ("libnvJitLink", "libcusolver", "libcufft"))


@contextmanager
def dry():
    """Launches and copies do nothing meanwhile, so that only the host's side takes time."""
    flag = ctypes.c_bool.in_dll(_driver, "stand_in_is_dry")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False


def _on_host(address, dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address & ~_DEVICE_TAG))


def _sort(dtype, data, keys, shape):
    _on_host(data, dtype, shape).sort(kind="stable")


def _argsort(dtype, indices, data, keys, shape):
    _on_host(indices, np.int64, shape)[...] = _on_host(data, dtype, shape).argsort(kind="stable")
