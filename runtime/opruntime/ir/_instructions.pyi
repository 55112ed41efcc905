from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import numpy as np

class Level(IntEnum):
    SCALAR = 0
    ROW = 1
    ELEMENT = 2

class Instruction:
    op: str
    dtype: np.dtype[Any]
    arguments: tuple[int, ...]
    detail: Any
    level: Level
    def __init__(
        self, op: str, dtype: np.dtype[Any], arguments: tuple[int, ...], detail: Any, level: Level
    ) -> None: ...
    def _replace(self, **changes: Any) -> Instruction: ...
    def __iter__(self) -> Iterator[Any]: ...
