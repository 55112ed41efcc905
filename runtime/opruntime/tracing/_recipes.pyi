from collections.abc import Callable
from typing import Any

import numpy as np

from opruntime.ir.graph import Primitive, Value
from opruntime.primitives.views import Path
from opruntime.tracing.tensor import Tensor

RECIPES: Any

class Recipe:
    def __init__(
        self, constants: list[Value], steps: list[tuple[Primitive, tuple[int, ...], tuple[Any, ...]]]
    ) -> None: ...

class CallRecipe:
    def __init__(
        self,
        recipe: Recipe,
        loads: tuple[tuple[int, np.dtype[Any] | None], ...],
        written: tuple[int, Path, int] | None,
        write: Callable[[Tensor, Value], None],
        result: Tensor | None,
        source: int,
        slot: int,
        is_argument: bool,
    ) -> None: ...

def shortcut(
    rule: Callable[..., Any], rehearse: Callable[..., CallRecipe | None], arithmetic: bool
) -> Callable[..., Any]: ...
