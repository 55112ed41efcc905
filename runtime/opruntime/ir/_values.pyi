from typing import Any

import numpy as np

from opruntime.errors import Line
from opruntime.ir.graph import Primitive
from opruntime.ir.symbolic import Shape

class Value:
    shape: Shape
    dtype: np.dtype[Any]
    node: Node | None
    array: Any
    serial: int
    constant: bool
    borrowed: bool
    unwritten: int
    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], node: Node | None = None, constant: bool = False
    ) -> None: ...
    @property
    def ndim(self) -> int: ...
    def holding(self, array: Any) -> Value: ...

class Node:
    primitive: Primitive
    operands: tuple[Value, ...]
    attributes: tuple[Any, ...]
    line: Line | None
    outputs: tuple[Value, ...]
    def __init__(
        self,
        primitive: Primitive,
        operands: tuple[Value, ...],
        attributes: tuple[Any, ...],
        line: Line | None,
        outputs: tuple[Value, ...] = (),
    ) -> None: ...
