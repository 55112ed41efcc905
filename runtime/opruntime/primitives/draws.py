"""Draws from NumPy's bit generators, on the CPU.

Note [Draws]. A generator's state is an array like any other: the words that its compiled object holds. A draw is a
pure function from that array to the next one and the numbers. So draws keep their order, a loop carries the state, a
recomputation gets the same numbers, and a run that fails leaves the generator as it was, all by the rules for arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from opruntime.errors import trace_error
from opruntime.ir.graph import ArrayType, Node, Primitive, Value
from opruntime.ir.symbolic import Shape, Size


@dataclass(frozen=True)
class Sampler:
    bit_generator: type
    kernel: str  # `draw_<kernel>` of pyx/kernels/draws.cpp
    function: str  # what that calls of NumPy's C interface, if anything
    option: bool
    dtype: np.dtype[Any]


class _Draw(Primitive):
    """Operands: the state, then the parameters, which are 0-d or else row-major. Attributes: a `Sampler` and a shape.

    It gives the next state and the numbers. The last parameter of a polar normal is the spare one, which it gives too.
    """

    name = "draw"
    overwrites_first = True

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        sampler: Sampler = attributes[0]
        shape: Shape = attributes[1]
        state, *spare = [(x.shape, x.dtype) for x in operands[:1] + operands[-1:] * (sampler.kernel == "polar_normal")]
        return [state, (shape, sampler.dtype), *spare]

    def batch(self, operands: Sequence[Value], node: Node, size: Size) -> NoReturn:
        problem = "A draw from NumPy depends on a value that differs among the examples of rt.vmap"
        raise trace_error(problem, "Draw beforehand, and map over the numbers.")


DRAW = _Draw()
