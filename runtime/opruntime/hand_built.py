"""Traces the nodes of a hand-built graph, so that they mean what NumPy's functions mean."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.backends.base import Device
from opruntime.ir.graph import Graph, Value
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Shape, Size, Symbol
from opruntime.kernels.declarations import Declarations
from opruntime.kernels.graph import KernelGraph
from opruntime.kernels.nodes import KernelNode, NodeOutput
from opruntime.primitives.dispatch import state
from opruntime.tracing.tensor import as_tensor, check_dtype, read
from opruntime.tracing.trace import Trace

_STAND_IN_SIZE = 64  # for an unknown size before the first run; the guards catch what depends on it


def trace_declarations(
    declared: Declarations, device: Device, shapes: Sequence[tuple[int, ...]] | None
) -> Graph | None:
    """The graph for inputs of these shapes. Without shapes, None if it cannot be made before they are known."""
    order = declared.in_order()
    if not declared.outputs:
        raise ValueError("the graph has no outputs; call set_outputs first")
    if shapes is not None:
        return _trace(declared, order, device, shapes)
    wanted = [given.shape for given in declared.inputs.values()]
    if any(shape is None for shape in wanted):
        return None
    guessed = [tuple(n if isinstance(n, int) else _STAND_IN_SIZE for n in shape or ()) for shape in wanted]
    try:
        return _trace(declared, order, device, guessed)
    except ValueError:
        if guessed == wanted:
            raise
        return None


def _symbolic_shape(name: str, wanted: Any, shape: tuple[int, ...], named: dict[str, Symbol]) -> Shape:
    wanted = (None,) * len(shape) if wanted is None else wanted
    sizes: list[Size] = []
    for axis, (size, found) in enumerate(zip(wanted, shape, strict=False)):
        label = f"{name}.shape[{axis}]" if size is None else size
        sizes.append(size if isinstance(size, int) else named.setdefault(label, Symbol(label, found)))
    if len(wanted) != len(shape) or tuple(getattr(size, "example", size) for size in sizes) != shape:
        raise ValueError(f"{name} was declared with shape {wanted}, which {shape} does not fit")
    return tuple(sizes)


def _trace(declared: Declarations, order: list[KernelNode], device: Device, shapes: Sequence[tuple[int, ...]]) -> Graph:
    results: dict[KernelNode, Sequence[Any]] = {}
    named: dict[str, Symbol] = {}

    def resolved(item: Any) -> Any:
        if isinstance(item, KernelNode):
            item = item.output(0)
        if not isinstance(item, NodeOutput):
            return type(item)(map(resolved, item)) if type(item) in (list, tuple) else item
        if not 0 <= item.position < len(results[item.node]):
            raise IndexError(f"{item.node.name} has {len(results[item.node])} outputs, and no output {item.position}")
        return results[item.node][item.position]

    with Trace(device) as trace:
        for (node, given), shape in zip(declared.inputs.items(), shapes, strict=True):
            check_dtype(given.device_dtype)
            layout = row_major(_symbolic_shape(node.name, given.shape, shape, named))
            example = np.broadcast_to(np.ones((), given.device_dtype), shape)
            results[node] = [trace.add_input(example, node.name, layout)]
        trace.has_symbols = bool(named)
        try:
            for node in order:
                function, inputs, attributes = declared.nodes[node]
                trace.recorded.clear()  # every declared node runs, even one that repeats another
                state.line = node.line
                result = function(*resolved(inputs), **{key: resolved(item) for key, item in attributes.items()})
                results[node] = result if isinstance(result, list | tuple) else [result]
        finally:
            state.line = None
        outputs: list[Value] = [read(as_tensor(resolved(output))) for output in declared.outputs]
        return trace.finish(outputs)


KernelGraph._trace_declarations = trace_declarations
