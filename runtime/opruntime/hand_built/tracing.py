"""Traces the nodes of a hand-built graph, so that they mean what NumPy's functions mean."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from opruntime.backends.base import Array, Device
from opruntime.ir.graph import Graph, Value
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import Shape, Size, Symbol
from opruntime.jit.libraries import rule_for_call
from opruntime.kernels.nodes import KernelNode, NodeOutput
from opruntime.primitives.dispatch import state
from opruntime.primitives.host import LibraryCall
from opruntime.primitives.views import INDEX, concatenate, empty, reshape, size_value
from opruntime.tracing.scalars import Symbolic, as_size
from opruntime.tracing.tensor import as_tensor, check_dtype, on_host, read, wrap
from opruntime.tracing.trace import Trace

_STAND_IN_SIZE = 64  # for an unknown size before the first run; the guards catch what depends on it


class _DeclaredTrace(Trace):
    has_read_inputs = False  # as it does to learn an axis, or the shapes of a library's results

    def evaluate(self, values: Sequence[Value]) -> list[Array]:
        self.has_read_inputs |= not (values and all(value.constant for value in values))
        return super().evaluate(values)


def trace_declarations(
    inputs: Sequence[Any], order: Sequence[Any], wanted: Sequence[Any], device: Device, arrays: Sequence[Array] | None
) -> tuple[Graph, list[NodeOutput]] | None:
    """The graph for these arrays, and its outputs. Without them, None if it cannot be made before they are known."""
    if not wanted:
        raise ValueError("the graph has no outputs; call set_outputs first")
    trace, shapes = _DeclaredTrace(device), [node.shape for node in inputs]
    if arrays is not None:
        return _trace(inputs, order, wanted, trace, [np.array(on_host(x), order="C") for x in arrays])
    if None in shapes:
        return None
    guessed = [tuple(n if isinstance(n, int) else _STAND_IN_SIZE for n in shape) for shape in shapes]
    ones = [np.ones((), node.device_dtype) for node in inputs]
    try:
        return _trace(inputs, order, wanted, trace, list(map(np.broadcast_to, ones, guessed)))
    except (ValueError, IndexError):
        if guessed == shapes and not trace.has_read_inputs:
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


def _outputs_of(result: Any) -> Sequence[Any]:
    """A tuple of Python integers is a shape, and so one array."""
    if type(result) is tuple and all(type(item) in (int, Symbolic) for item in result):
        sizes = [reshape(size_value(as_size(item)), (1,)) for item in result]
        return [wrap(concatenate(sizes, 0) if sizes else empty((0,), INDEX))]
    return result if isinstance(result, list | tuple) else [result]


def _drawing(function: Any) -> Any:
    """A method of a random generator draws on each run. Any other function is left as it is."""
    generator = getattr(function, "__self__", None)
    if not type(generator).__module__.startswith("numpy.random"):
        return function

    def draw(*arguments: Any, **keywords: Any) -> Any:
        example = np.asarray(getattr(copy.deepcopy(generator), function.__name__)(*arguments, **keywords))
        run = lambda: [np.asarray(function(*arguments, **keywords))]  # noqa: E731
        types = [(example.shape, example.dtype)]
        return wrap(LibraryCall(function.__name__, run, types, effect=True, rehearsal=lambda: [example])([])[0])

    return draw


def _trace(
    inputs: Sequence[Any], order: Sequence[Any], wanted: Sequence[Any], trace: Trace, examples: Sequence[Array]
) -> tuple[Graph, list[NodeOutput]]:
    results: dict[KernelNode, Sequence[Any]] = {}
    named: dict[str, Symbol] = {}

    def resolved(item: Any) -> Any:
        if isinstance(item, KernelNode):
            if len(results[item]) != 1:
                raise ValueError(f"{item.name} has {len(results[item])} outputs; choose one with .output(i)")
            item = item.output(0)
        if not isinstance(item, NodeOutput):
            return type(item)(map(resolved, item)) if type(item) in (list, tuple) else item
        if not 0 <= item.position < len(results[item.node]):
            raise IndexError(f"{item.node.name} has {len(results[item.node])} outputs, and no output {item.position}")
        return results[item.node][item.position]

    with trace:
        for node, example in zip(inputs, examples, strict=True):
            check_dtype(node.device_dtype)
            layout = row_major(_symbolic_shape(node.name, node.shape, example.shape, named))
            results[node] = [trace.add_input(example, node.name, layout)]
        trace.has_symbols = bool(named)
        try:
            for node in order:
                trace.recorded.clear()  # every declared node runs, even one that repeats another
                state.line = node.line
                function = rule_for_call(node.function) or _drawing(node.function)  # NumPy would not dispatch `zeros`
                attributes = {key: resolved(item) for key, item in node.attributes.items()}
                results[node] = _outputs_of(function(*resolved(node.inputs), **attributes))
        finally:
            state.line = None
        outputs = [
            output
            for item in wanted
            for output in ([item] if isinstance(item, NodeOutput) else map(item.output, range(len(results[item]))))
        ]
        return trace.finish([read(as_tensor(resolved(output))) for output in outputs]), outputs
