"""Roughly what a call costs, in nanoseconds, by counts alone. A clock would let chance decide how sums round."""

from opruntime.ir.graph import Graph
from opruntime.ir.symbolic import hint, product
from opruntime.jit._dispatcher import Block

# Plain Python and NumPy. The tracer adds up NumPy's calls.
OPERATION, _ELEMENTS_IN_A_NANOSECOND = 15, 10
# A replay.
_BLOCK, _VALUE, _CHECK, _FINISHING_STEP = 350, 15, 18, 35
_GRAPH, _INPUT, _OUTPUT, _LAUNCH = 400, 40, 140, 20
INTERPRETED_OPERATION = 600

_SAMPLED_NODES = 256


def gain_of(block: Block, graph: Graph, operations: int, numpy_time: int, values: int) -> int:
    """What a run of the block saves over plain NumPy."""
    stride = len(graph.nodes) // _SAMPLED_NODES + 1
    elements = stride * sum(hint(product(value.shape)) for node in graph.nodes[::stride] for value in node.outputs)
    plain = OPERATION * operations + numpy_time + elements // _ELEMENTS_IN_A_NANOSECOND
    replay = _BLOCK + _VALUE * values + _CHECK * len(block.check.steps) + _FINISHING_STEP * len(block.finish.steps)
    if block.executor is not None:
        replay += _GRAPH + _INPUT * len(block.inputs) + _OUTPUT * len(graph.outputs)
        replay += _LAUNCH * len(block.executor.graph.execution_order)
    return plain - replay * 8 // 7  # in doubt, plain Python is the safer
