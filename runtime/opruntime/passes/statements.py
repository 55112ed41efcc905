"""Statements: work on buffers, in order, before it is fused into kernels."""

from collections.abc import Callable

from opruntime.ir.kernel import Home
from opruntime.passes._statements import Statement as Statement
from opruntime.passes._statements import are_disjoint as are_disjoint
from opruntime.passes._statements import memory_order as memory_order
from opruntime.passes._statements import row_major_strides as row_major_strides
from opruntime.passes._statements import same_elements as same_elements

COMPUTED = (Home.LITERAL, Home.SIZE, Home.IOTA)

Policy = Callable[[Statement, Statement], bool]  # whether a statement may share a loop with that one
