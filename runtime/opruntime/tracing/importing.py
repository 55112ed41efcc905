"""Other libraries' arrays as NumPy's or CuPy's."""

import sys
from importlib import import_module
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.backends.base import Array
from opruntime.errors import type_name
from opruntime.tracing.tensor import is_array

_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def imported(item: Any) -> Array:
    """A NumPy or CuPy array, over the item's own memory if it has any to share."""
    if is_array(item):
        return item
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(item, torch.Tensor) and item.dtype == torch.bfloat16 and not item.requires_grad:
        return imported(item.view(torch.int16)).view(bfloat16("a tensor"))  # NumPy's DLPack lacks that dtype
    if hasattr(item, "__dlpack_device__"):
        return _through_dlpack(item)
    return get_device("cuda").xp.asarray(item) if hasattr(item, "__cuda_array_interface__") else np.asarray(item)


def _through_dlpack(item: Any) -> Array:
    kind, number = item.__dlpack_device__()
    if kind in _DLPACK_CUDA:
        return get_device(f"cuda:{number}").xp.from_dlpack(item)
    try:
        array = np.from_dlpack(item)
    except (RuntimeError, BufferError) as error:
        if "dtype" not in str(error):
            raise
        problem = f"NumPy cannot take a {type_name(item)} of dtype {getattr(item, 'dtype', 'unknown')}"
        raise TypeError(f"{problem}; convert it to float32 first") from error
    if array.flags.writeable or not hasattr(item, "__array__"):
        return array
    other = np.asarray(item)  # NumPy 2.1 takes all DLPack memory for read-only
    return other if other.ctypes.data == array.ctypes.data else array


def bfloat16(user: str) -> np.dtype[Any]:
    try:
        return np.dtype(import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise ImportError(f"{user} is bfloat16, which needs ml_dtypes: pip install ml_dtypes") from None
