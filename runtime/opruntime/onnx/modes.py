"""The mode that a file was saved in gives way to the one that it is loaded in, unless its graph depends on it."""

from collections.abc import Container, Iterable, Iterator

from onnx import GraphProto, NodeProto

from opruntime.onnx.limits import check_depth


def graphs_in(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(nodes: Iterable[NodeProto], depth: int) -> set[str]:
    check_depth(depth)
    names: set[str] = set()
    for node in nodes:
        names.update(node.input)
        for graph in graphs_in(node):
            names |= names_read(graph.node, depth + 1) | {output.name for output in graph.output}
    return names - {""}


def without_saved_mode(node: NodeProto, constants: Container[str], used: set[str]) -> NodeProto:
    """A Dropout keeps a mode that is computed, and a BatchNormalization one whose statistics are `used`."""
    if node.op_type == "Dropout" and len(node.input) == 3 and node.input[2] in constants:
        inputs, outputs = node.input[:2], node.output[:]
    elif node.op_type == "BatchNormalization" and used.isdisjoint(node.output[1:]):
        inputs, outputs = node.input[:], node.output[:1]
    else:
        return node
    kept = [attribute for attribute in node.attribute if attribute.name != "training_mode"]
    return NodeProto(op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=kept)
