"""The CUDA back end: kernels compiled by NVRTC, matrix products by cuBLAS, and replay by CUDA graph."""

import threading

from opruntime import launcher
from opruntime.backends.base import Device
from opruntime.errors import DeviceError

_devices: dict[int, Device] = {}
_opening = threading.Lock()


def open_device(index: int | None) -> Device:
    """The GPU with this index, or the current one. A rank that has not yet used a GPU first moves to its own."""
    if index in _devices:
        return _devices[index]
    try:
        import cupy  # noqa: F401
    except ImportError as error:
        raise DeviceError(
            f"the GPU needs CuPy, which could not be imported ({error}). Install it with `pip install "
            '"opruntime[cuda13]"`, or "opruntime[cuda12]" if `nvidia-smi` shows CUDA 12.'
        ) from error
    from opruntime.backends.cuda import driver
    from opruntime.backends.cuda.device import CudaDevice

    count = driver.device_count()
    if index is None:
        if not _devices and launcher.local_rank() and driver.is_untouched():
            driver.use_device(launcher.local_rank() % count)
        index = driver.current_device()
    if index >= count:
        raise DeviceError(f"there is no cuda:{index}; this process sees {count} GPU(s), numbered from 0")
    with _opening:
        if index not in _devices:
            _devices[index] = CudaDevice(index)
        return _devices[index]
