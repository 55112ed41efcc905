from typing import Any

from opruntime.errors import Line
from opruntime.ir.kernel import Buffer, Ref
from opruntime.ir.symbolic import Shape

class Statement:
    op: str
    name: str
    inputs: list[Ref]
    outputs: list[Ref]
    detail: Any
    line: Line | None
    shape: Shape | None
    row_rank: int | None
    reads: list[Ref]
    write: Ref
    def __init__(
        self, op: str, name: str, inputs: list[Ref], outputs: list[Ref], detail: Any, line: Line | None
    ) -> None: ...
    def loop_over(self, reads: list[Ref], write: Ref, axes: list[int] | None = None) -> Statement: ...

class Uses:
    reads: dict[Buffer, list[int]]
    writes: dict[Buffer, list[int]]
    def __init__(self, statements: list[Statement]) -> None: ...

def row_major_strides(shape: Shape) -> Shape: ...
def memory_order(ref: Ref) -> list[int]: ...
def same_elements(a: Ref, b: Ref) -> bool: ...
def are_disjoint(a: Ref, b: Ref) -> bool: ...
