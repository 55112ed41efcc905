"""What a back end is asked to run: buffers, references into them, and kernel specifications.

Any size, stride or offset here may be an expression, and may turn out to be 0 or 1. A kernel takes
them as arguments, so one kernel serves every shape.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opruntime.errors import Line
from opruntime.ir._instructions import Instruction as Instruction
from opruntime.ir._instructions import Level as Level
from opruntime.ir._refs import Buffer as Buffer
from opruntime.ir._refs import Home as Home
from opruntime.ir._refs import Ref as Ref
from opruntime.ir.symbolic import Shape


class Loop(NamedTuple):
    """A fused program over every index of `shape`.

    The first `row_rank` axes number the rows and the rest run along a row. A plain elementwise loop
    and a reduction of everything both have one row. A store may hit the very element that a load of
    the same index reads, and loads always yield what was there before the loop. No other overlap occurs,
    and no store goes to a buffer that the loop gathers from.
    """

    shape: Shape
    row_rank: int
    instructions: tuple[Instruction, ...]


class Jump(NamedTuple):
    """If its 0-d boolean input is `when`, the run goes on after the jump labelled `target`. No input counts as true."""

    label: int
    target: int
    when: bool
    is_host: bool  # the device cannot capture it, or a host node lies in its branch or loop


@dataclass(eq=False, repr=False, slots=True)
class KernelSpec:
    """One node of the execution order.

    | op           | inputs                | outputs   | attributes |
    |--------------|-----------------------|-----------|------------|
    | fused        | what the loops load   | and store | the `Loop`s, independent of each other |
    | matmul       | a, b, maybe an addend | c         | (relu,): c = a @ b + addend, then maximum(c, 0) if relu |
    | pack         | b                     | panels    | b as the device's products read it: see ir/panels.py |
    | gather       | x, k indices          | out       | out[i..., j...] = x[index0[i...], ..., j...] |
    | scatter      | values, k indices     | x         | (combine,): x[index0[i...], ..., j...] <- values[i..., j...] |
    | scan         | x                     | out       | (ufunc name,): accumulate along the last axis |
    | argsort      | x                     | out       | stable, along the last axis, NaN last, int64 |
    | searchsorted | sorted (1-d), x       | out       | (right,): int64 |
    | linalg       | matrices              | results   | (a `Routine` of `backends/cpu/linalg.py`, its fault code) |
    | jump         | maybe a condition     |           | a `Jump` |
    | save         | array, part, indices  | journal   | keep what the part holds, or `part[indices]` if it has any |
    | forget       |                       | journals  | empty them; see Note [Journals] in `passes/journals.py` |
    | side_by_side | what a loop reads     | and writes | (its specs, parts, steps): see passes/side_by_side.py |
    | host         | the operands          | results   | (the primitive, its sizes); no back end sees it |

    matmul: all operands have the same leading batch axes, and any strides; one of c's last two
    strides is 1. The addend has c's shape and dtype, and may be c itself. b's panels may come last.
    Inputs are float32, float64,
    or on a device with `half_matmul` float16 or bfloat16 (accumulated in float32). There it may have TF32 as a
    second attribute.
    gather, scatter: x has any strides. A device that `gathers_in_loops` sees no gather kernel.
    The indices are int64, in range, and of one shape. `combine` is
    None (the last write wins), add, multiply, maximum or minimum. Every other operand here is row-major,
    but see `Device.repeats_scattered_slices`.
    Other primitives reach the back end under their own name, with their own attributes. Those of
    convolution and pooling are described in `primitives/convolution.py` and `primitives/pooling.py`, and those of
    attention in `ir/attention.py`.
    """

    op: str
    inputs: list[Ref]
    outputs: list[Ref]
    attributes: tuple[Any, ...] = ()
    line: Line | None = None
    after_check: bool = False  # an earlier kernel may have faulted
    names: list[str] = field(default_factory=list)  # of the ops that it computes
    was_opaque: bool = False  # it is a host node or does the work of one, so it may end the run

    @property
    def is_host(self) -> bool:
        return self.op == "host" or (type(self.attributes) is Jump and self.attributes.is_host)

    @property
    def exchanges(self) -> bool:
        return self.op == "collective" or (self.op == "host" and self.attributes[0].exchanges)
