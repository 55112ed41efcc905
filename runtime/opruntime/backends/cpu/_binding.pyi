from collections.abc import Callable, Sequence

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Binding

def address(array: np.ndarray) -> int: ...
def view(
    owner: object, address: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray: ...

CpuBinding: Callable[[Sequence[DeviceAddress], Sequence[DeviceAddress], int], Binding]
