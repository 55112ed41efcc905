from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.ir.graph import Value
from opruntime.ir.layout import Layout
from opruntime.ir.symbolic import Expr, Shape
from opruntime.primitives.views import Path
from opruntime.tracing.tensor import Tensor

class Storage:
    value: Value
    layout: Layout
    origin: Value | None
    owner: Any
    on_write: Callable[[Storage], None] | None
    unless_written: tuple[Expr, ...]
    sources: Sequence[Any]
    is_exposed: bool
    is_plain: bool
    def __init__(self, value: Value, layout: Layout, origin: Value | None = None) -> None: ...

class Handle:
    _storage: Storage
    _path: Path
    _layout: Layout
    _dtype: np.dtype[Any]
    _is_scalar: bool
    _writeable: bool

def set_tensor_type(kind: type[Handle]) -> None: ...
def handle(storage: Storage, path: Path = (), layout: Layout | None = None, *, writeable: bool = True) -> Tensor: ...
def dense_layout(shape: Shape, order: Sequence[int] | None = None) -> Layout: ...
def wrap(value: Value, *, scalar: bool = False, order: Sequence[int] | None = None) -> Tensor: ...
def storage_of(tensor: Handle) -> Storage: ...
def read(tensor: Handle) -> Value: ...
