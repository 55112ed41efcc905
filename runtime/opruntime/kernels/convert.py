"""From a graph to the kernels that compute it on one device."""

import os

from opruntime.backends.base import Device
from opruntime.ir.graph import Graph
from opruntime.ir.kernel import KernelSpec
from opruntime.passes.buffers import LoweredGraph, assign_buffers
from opruntime.passes.epilogues import fuse_epilogues
from opruntime.passes.fusion import Policy, fuse
from opruntime.passes.launches import gather_loops, loop_small_products
from opruntime.passes.loops import kernel_specs
from opruntime.passes.products import improve_products
from opruntime.passes.recomputation import recompute_cheap_values
from opruntime.primitives.views import BARRIER


def convert(graph: Graph, device: Device, may_share: Policy | None = None) -> tuple[LoweredGraph, list[KernelSpec]]:
    """`may_share` limits fusion to the statements that it allows in one kernel."""
    if os.environ.get("OPRUNTIME_FUSE") == "0":
        may_share = lambda statement, other: False  # noqa: E731
    if may_share is None:
        if any(node.primitive.image_operands for node in graph.nodes):
            from opruntime.passes.convolutions import fuse_into_convolutions  # most steps never load it

            graph = fuse_into_convolutions(graph)
        graph = recompute_cheap_values(fuse_epilogues(graph, device.has_epilogues))
    lowered = assign_buffers(graph, device)
    statements = lowered.statements if may_share else improve_products(lowered.statements)
    # These passes keep values for longer, which is what a user of `recompute` has asked us not to do.
    saves_launches = (
        device.has_costly_launches and not may_share and all(n.primitive is not BARRIER for n in graph.nodes)
    )
    groups = fuse(
        loop_small_products(statements) if saves_launches else statements, device.max_loop_operands, may_share
    )
    lowered.statements = []
    if saves_launches:
        specs = kernel_specs(groups, 1, device.max_loop_operands)
        return lowered, gather_loops(specs, device.max_kernel_loops, 6 * device.max_loop_operands)
    return lowered, kernel_specs(groups, 1 if may_share else device.max_kernel_loops, device.max_loop_operands)
