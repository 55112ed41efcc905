"""The values of one tile, and the places in memory where they lie."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opruntime.backends.cpu.loops.nest import Operand
from opruntime.ir.kernel import Level


class Span(NamedTuple):
    """Along which of the tile's axes something varies."""

    inner: bool = False
    outer: bool = False


@dataclass(eq=False, repr=False, slots=True)
class Place:
    """What a view shows: an operand, a constant, or else a slot of scratch memory."""

    itemsize: int
    span: Span
    operand: Operand | None = None
    constant: bytes | None = None


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """One operation on a tile. With no arguments it is no work at all: its value is in its place already."""

    op: str
    dtype: np.dtype[Any]
    arguments: list["Value"]
    span: Span
    level: Level
    detail: Any = None
    floats: np.dtype[Any] | None = None  # those of the chain that it can join
    place: Place | None = None  # it has none if it never leaves its chain
    users: list["Value"] = field(default_factory=list)

    def __post_init__(self) -> None:
        for argument in self.arguments:
            argument.users.append(self)

    def varies_within(self, chain: Span) -> bool:
        """Whether it differs from lane to lane. A chain that spans only the outer axis runs along that."""
        return self.span.inner or (self.span.outer and not chain.inner)


class Stage(NamedTuple):
    """Steps that run once, for each tile of rows, or for each chunk of those. A step is a chain, or one other value."""

    level: Level
    steps: list[list[Value]]
