from typing import Any

import numpy as np

from opruntime.errors import Line
from opruntime.ir.graph import Primitive, Value

class State:
    context: Any
    tapes: tuple[Any, ...]
    line: Line | None
    autocast: np.dtype[Any] | None
    @property
    def is_differentiating(self) -> bool: ...

state: State
open_tapes: list[Any]

def set_default_context(context: Any) -> None: ...
def tapes_abroad() -> list[Any]: ...
def apply(primitive: Primitive, operands: tuple[Value, ...], *attributes: Any) -> Value: ...
def apply_many(primitive: Primitive, operands: tuple[Value, ...], *attributes: Any) -> tuple[Value, ...]: ...
def note(
    primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
) -> None: ...
def record_node(
    recorder: Any, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]
) -> tuple[Value, ...]: ...
def literal(number: Any, dtype: np.dtype[Any]) -> Value: ...
