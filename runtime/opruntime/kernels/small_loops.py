"""Makes one node of each loop whose kernels are so small that launching them would take most of its time."""

from collections.abc import Mapping

from opruntime.backends.base import Device
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Symbol, hint, product, symbols_of
from opruntime.kernels.nodes import KernelNode

_MOST_ELEMENTS = 1 << 15  # in an iteration. A larger loop keeps its nodes, which a profile then shows


def _elements(spec: KernelSpec) -> int:
    if spec.op == "fused":
        return sum([hint(product(loop.shape)) for loop in spec.attributes])
    refs = (
        [] if spec.op in ("jump", "save") else spec.inputs[:1] if spec.op == "scatter" else spec.inputs + spec.outputs
    )
    return sum([hint(product(ref.shape)) for ref in refs])


def _is_small(nodes: list[KernelNode]) -> bool:
    can_run = not any(node.is_host or node.spec.exchanges for node in nodes)
    return can_run and sum([_elements(node.spec) for node in nodes]) <= _MOST_ELEMENTS


def join_small_loops(
    nodes: list[KernelNode], device: Device, cells: Mapping[Symbol, Ref], overflow: int
) -> list[KernelNode]:
    ends = {node.spec.attributes[1]: at + 1 for at, node in enumerate(nodes) if node.spec.names == ["repeat"]}
    joined: list[KernelNode] = []
    at = 0
    while at < len(nodes):
        node = nodes[at]
        end = ends.get(node.spec.attributes[0], 0) if node.spec.op == "jump" else 0
        if end and _is_small(nodes[at:end]):
            node = _joined(nodes[at:end], device, cells, overflow)
        joined.append(node)
        at += len(node.parts) or 1
    return joined


def _joined(parts: list[KernelNode], device: Device, cells: Mapping[Symbol, Ref], overflow: int) -> KernelNode:
    first = parts[0]
    written = {ref.buffer for part in parts for ref in part.spec.outputs}
    read = {ref.buffer: None for part in parts for ref in part.spec.inputs if ref.buffer not in written}
    node = KernelNode(first.op, first.name, first.line)
    inputs = [Ref(buffer, (buffer.count,), (1,)) for buffer in read]
    used = symbols_of(size for part in parts for size in part.sizes())
    inputs += [cell for symbol, cell in cells.items() if symbol in used and cell.buffer not in written]
    node.spec = KernelSpec("program", inputs, first.spec.outputs, line=first.line, names=first.spec.names)
    node.kernel = device.program_kernel([(part.spec, part.kernel) for part in parts], cells, overflow)
    node.parts = parts
    return node
