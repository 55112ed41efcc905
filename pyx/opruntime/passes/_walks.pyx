"""Walks over all the nodes of a graph, which several passes share."""

from opruntime.ir._reuse cimport Reuses
from opruntime.ir._values cimport Node, Value, new_node

from opruntime.primitives.views import IDENTITY, STOP_GRADIENT


def needed_nodes(nodes, values, must_run, known=()):
    """The nodes that must run or that `values` depend on, short of the `known` values."""
    cdef set wanted = set(values)
    cdef list needed = []
    cdef bint knows_some = bool(known)
    cdef Node node
    for node in reversed(nodes):
        if _is_any_in(node.outputs, wanted) or must_run(node):
            needed.append(node)
            for operand in node.operands:
                if not (knows_some and operand in known):
                    wanted.add(operand)
    return needed[::-1]


cdef inline bint _is_any_in(tuple values, container) except -1:
    for value in values:
        if value in container:
            return True
    return False


cpdef Node with_operands(Node node, tuple operands):
    cdef Node twin = new_node(node.primitive, operands, node.attributes, node.line)
    twin.outputs = node.outputs
    return twin


def merged_nodes(list nodes not None, dict replacements not None):
    """With `replacements` in place, and without aliases and repeats, whose outputs join the replacements."""
    cdef dict seen = {}
    cdef list merged = []
    cdef Node node, twin
    cdef Reuses reuses = Reuses()
    aliases = IDENTITY, STOP_GRADIENT
    for node in nodes:
        if replacements and _is_any_in(node.operands, replacements):
            node = with_operands(node, tuple([replacements.get(x, x) for x in node.operands]))
        primitive = node.primitive
        if primitive is aliases[0] or primitive is aliases[1]:
            replacements.setdefault(node.outputs[0], node.operands[0])
            continue
        twin = seen.setdefault((primitive, node.operands, node.attributes), node) if primitive.mergeable else node
        if twin is not node and node.outputs:
            was_refused = node.outputs[0].node is node and twin.outputs[0].node is twin  # both are as they were traced
            if not reuses.admit(twin, (<Value>node.outputs[0]).serial, was_refused):
                twin = seen[primitive, node.operands, node.attributes] = node
        if twin is node:
            merged.append(node)
        else:
            replacements.update(zip(node.outputs, [replacements.get(x, x) for x in twin.outputs]))
    return merged


def constant_nodes(list nodes not None):
    cdef Node node
    return [node for node in nodes if node.outputs and (<Value>node.outputs[0]).constant]


def nodes_using(list nodes not None, values):
    cdef Node node
    return [node for node in nodes if _is_any_in(node.operands, values)]


def nodes_of(graph, set primitives not None):
    cdef Node node
    return [node for node in <list?>graph.nodes if node.primitive in primitives]


def operands_of(graph):
    cdef Node node
    return [operand for node in <list?>graph.nodes for operand in node.operands]


def primitives_of(graph):
    cdef Node node
    return {node.primitive for node in <list?>graph.nodes}


def unlink(list nodes not None):
    """Make values forget their nodes, so that all go with the last reference and need no collection."""
    cdef Node node
    cdef Value value
    for node in nodes:
        for value in node.outputs:
            if value.node is node:
                value.node = None
