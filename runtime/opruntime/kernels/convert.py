"""From a graph to the kernels that compute it on one device."""

import os

from opruntime.backends.base import Device
from opruntime.ir.graph import Graph
from opruntime.ir.kernel import KernelSpec
from opruntime.passes.buffers import Program, assign_buffers
from opruntime.passes.convolutions import fuse_into_convolutions
from opruntime.passes.epilogues import fuse_epilogues
from opruntime.passes.fusion import Policy, fuse
from opruntime.passes.loops import kernel_specs
from opruntime.passes.products import improve_products
from opruntime.passes.recomputation import recompute_cheap_values


def convert(graph: Graph, device: Device, may_share: Policy | None = None) -> tuple[Program, list[KernelSpec]]:
    """`may_share` limits fusion to the statements that it allows in one kernel."""
    if os.environ.get("OPRUNTIME_FUSE") == "0":
        may_share = lambda statement, other: False  # noqa: E731
    if may_share is None:
        graph = recompute_cheap_values(fuse_epilogues(fuse_into_convolutions(graph), device.has_epilogues))
    program = assign_buffers(graph, device)
    statements = program.statements if may_share else improve_products(program.statements)
    groups = fuse(statements, device.max_loop_operands, may_share)
    program.statements = []
    return program, kernel_specs(groups, 1 if may_share else device.max_kernel_loops, device.max_loop_operands)
