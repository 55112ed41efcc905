from collections.abc import Sequence

import numpy as np

from opruntime.backends._slots import DeviceAddress
from opruntime.backends.base import Binding

def address(array: np.ndarray) -> int: ...
def view(
    owner: object, start: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray: ...

class CpuBinding(Binding):
    def __init__(self, inputs: Sequence[DeviceAddress], results: Sequence[DeviceAddress], set_sharing: int) -> None: ...
