"""Drawings of kernel graphs, in Graphviz's language."""

from collections.abc import Collection, Sequence
from typing import Any

from opruntime.ir.kernel import Buffer, Ref
from opruntime.kernels.nodes import KernelNode

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"} | dict.fromkeys(map(chr, range(32)), " "))


def _label(*lines: str) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'


def _describe_output(info: Any, index: int, ref: Ref) -> str:
    try:
        shape = info.output_shape(index)
    except LookupError:
        shape = ref.shape
    offset = info.output_device_address(index).arena_offset
    place = ref.buffer.home.name.lower() if offset < 0 else f"arena offset {offset}"
    return f"{shape} {info.output_type(index)} {info.output_format(index)}, {place}"


def draw(
    inputs: Sequence[KernelNode],
    kernels: Sequence[KernelNode],
    results: Sequence[Ref],
    declared: Collection[KernelNode],
) -> str:
    """The `declared` nodes are those of a hand-built graph."""
    no_ops = [node for node in declared if node.runtime_info is None]
    names = {node: f"n{index}" for index, node in enumerate([*inputs, *kernels, *no_ops])}
    lines = ["digraph KernelGraph {", "  node [shape=box];"]
    edges: dict[str, None] = {}
    writers: dict[Buffer, list[KernelNode]] = {}
    for node in [*inputs, *kernels]:
        outputs = [_describe_output(node.runtime_info, index, ref) for index, ref in enumerate(node.spec.outputs)]
        lines.append(f"  {names[node]} [label={_label(f'{node.name}: {node.op}', *outputs)}];")
        sources = [writer for ref in node.spec.inputs for writer in writers.get(ref.buffer, ())]
        if node in declared:
            sources = [s for s in sources if s not in declared and s not in inputs]
        edges.update({f"  {names[source]} -> {names[node]};": None for source in sources})
        for ref in node.spec.outputs:
            writers.setdefault(ref.buffer, []).append(node)
    for node in no_ops:
        lines.append(f"  {names[node]} [label={_label(f'{node.name}: {node.op}', 'no-op')}, style=dashed];")
    for index, ref in enumerate(results):
        lines.append(f'  r{index} [label="output {index}", shape=ellipse];')
        edges.update({f"  {names[source]} -> r{index};": None for source in writers.get(ref.buffer, ())})
    edges.update({f"  {names[p]} -> {names[n]};": None for n in declared for p in n.producers})
    edges.update({f"  {names[a]} -> {names[b]} [style=dotted];": None for b in [*inputs, *declared] for a in b.awaited})
    return "\n".join([*lines, *edges, "}"]) + "\n"
