"""The stages from a traced graph to its executor, in order."""

from typing import Any

import numpy as np

from opruntime.backends import device_of, get_device, is_cuda_array
from opruntime.backends.base import Device
from opruntime.executor import Executor
from opruntime.ir.graph import Graph, Node, Primitive, Value, concrete
from opruntime.kernels.arena import Arena
from opruntime.kernels.graph import KernelGraph
from opruntime.passes._walks import primitives_of
from opruntime.passes.idle_results import drop_idle_results
from opruntime.passes.simplify import drop_dead_work, fold_constants, merge_common_work, producers_of
from opruntime.primitives.control import with_subgraphs
from opruntime.primitives.dispatch import without_collection
from opruntime.primitives.elementwise import add, divide, multiply, negative, subtract
from opruntime.primitives.views import RESHAPE

_EXACT: dict[Primitive, np.ufunc] = {each: each.ufunc for each in (add, subtract, multiply, divide, negative)}
_EXACT_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int64)))


def build(
    graph: Graph,
    device: Device,
    *,
    arena: Arena | None = None,
    replay: bool = True,
    simplify: bool = True,
    defer_faults: bool = False,
) -> Executor:
    """`arena` is shared with other graphs, whose runs must then not overlap with this one's."""
    with without_collection():
        graph = simplified(graph) if simplify else drop_idle_results(graph, keep_sizes=True)
        kernels = KernelGraph(graph, arena or Arena(device), reports_sizes=not simplify)
        return Executor(kernels, replay=replay, defer_faults=defer_faults)


def simplified(graph: Graph) -> Graph:
    graph = drop_dead_work(drop_idle_results(graph))
    graph = drop_dead_work(merge_common_work(graph, fold_constants(graph, run_constants)))
    if any(primitive.subgraphs for primitive in primitives_of(graph)):
        graph.nodes = [with_subgraphs(node, simplified) if node.primitive.subgraphs else node for node in graph.nodes]
    return graph


def run_constants(values: list[Value]) -> list[np.ndarray[Any, Any]]:
    """The contents of constant values, computed on the CPU."""
    if not values:
        return []
    nodes = producers_of(values)
    if all(map(_is_exact_on_scalars, nodes)) and all(value.array is None for value in values):
        return _by_numpy(nodes, values)
    used = [*values, *(operand for node in nodes for operand in node.operands)]
    on_host = {x: concrete(device_of(x.array).download(x.array)) for x in used if is_cuda_array(x.array)}
    graph = merge_common_work(Graph(nodes=nodes, outputs=values), on_host)
    return build(graph, get_device("cpu"), replay=False, simplify=False).call([], ())


def _is_exact_on_scalars(node: Node) -> bool:
    """Whether NumPy gives a kernel's bits for it. Most graphs fold only a few such ops, which need no build."""
    is_scalar = all(x.shape.count(1) == x.ndim and x.dtype in _EXACT_DTYPES for x in node.operands + node.outputs)
    is_on_host = all(x.array is None or isinstance(x.array, np.generic) for x in node.operands)
    return is_scalar and is_on_host and (node.primitive in _EXACT or node.primitive is RESHAPE)


def _by_numpy(nodes: list[Node], values: list[Value]) -> list[np.ndarray[Any, Any]]:
    known: dict[Value, Any] = {}
    with np.errstate(all="ignore"):
        for node in nodes:
            operands = [known.get(x, x.array) for x in node.operands]
            known[node.outputs[0]] = operands[0] if node.primitive is RESHAPE else _EXACT[node.primitive](*operands)
    return [np.full(value.shape, known[value]) for value in values]
