from typing import Any

import numpy as np

from opruntime.ir.kernel import Instruction

class Place:
    itemsize: int

class Value:
    op: str
    dtype: np.dtype[Any]
    arguments: list[Value]
    span: int
    place: Place | None
    def varies_within(self, chain: int) -> bool: ...
    def loaded(self) -> Value: ...

def chain_dtypes(instructions: tuple[Instruction, ...]) -> list[np.dtype[Any] | None]: ...
