from typing import Any, Final, final

import numpy as np

from opruntime.ir.kernel import Buffer
from opruntime.ir.symbolic import Expr

@final
class DeviceAddress:
    arena_offset: Final[int]
    ptr: Final[int]
    size: Final[int]
    dtype: Final[np.dtype[Any]]
    format: Final[str]
    owner: Final[object]

@final
class SizeTable:
    expressions: list[Expr]
    known: dict[Expr, Any]
    def position(self, expression: Any) -> int: ...
    def assign(self, positions: list[int], values: tuple[int, ...]) -> None: ...
    def at(self, position: int) -> int: ...
    def value(self, size: Any) -> Any: ...

def point_at(slot: DeviceAddress, ptr: int, owner: object) -> None: ...
def set_size(slot: DeviceAddress, size: int) -> None: ...
def slot_of(buffer: Buffer) -> DeviceAddress: ...
