"""The backward pass of a traced function, as graphs that eager gradients run."""

from collections.abc import Callable, Sequence
from typing import Any

from opruntime.backends.base import Device
from opruntime.executor import Executor
from opruntime.ir.graph import Input, Node, Primitive, Value
from opruntime.ir.layout import row_major
from opruntime.ir.symbolic import compile_expressions, evaluate, expressions_in, symbols_of
from opruntime.kernels.arena import Arena
from opruntime.passes.simplify import has_effect, needed_nodes
from opruntime.pipeline import build
from opruntime.primitives.dispatch import Recorder, apply_many, is_tracing, state, using
from opruntime.primitives.views import full
from opruntime.tracing._eager import layout_of
from opruntime.tracing.eager_values import array_in, copied, held

MOST_GRAPHS = 16

Pattern = tuple[tuple[bool, ...], tuple[int, ...]]  # the outputs that have a cotangent, the inputs that need one


class Backward:
    """`nodes` compute `gradients` from `cotangents` and from `residuals`, which are values of the forward graph."""

    def __init__(self, nodes: list[Node], cotangents: list[Value], gradients: list[Value], device: Device) -> None:
        self.nodes = needed_nodes(nodes, gradients, has_effect)
        self.cotangents, self.gradients = cotangents, gradients
        made = {*cotangents, *(output for node in self.nodes for output in node.outputs)}
        used = dict.fromkeys([*(operand for node in self.nodes for operand in node.operands), *gradients])
        self.residuals = [value for value in used if value not in made and value.array is None]
        sizes = (*[value.shape for value in (*used, *made)], *[node.attributes for node in self.nodes])
        self.symbols = sorted(symbols_of(expressions_in(sizes)), key=lambda symbol: symbol.serial)
        self._arena = Arena(device)
        self._graphs: dict[Pattern, tuple[Executor, Callable[..., tuple[Any, ...]]]] = {}

    def run(
        self,
        residuals: Sequence[Value],
        numbers: Sequence[Any],
        cotangents: Sequence[Value | None],
        positions: Sequence[int],
    ) -> list[Value | None]:
        if state.tapes or is_tracing():  # the pullback is being differentiated or mapped
            values = dict(zip(self.symbols, numbers, strict=True))
            return self._apply(residuals, cotangents, positions, lambda sizes: evaluate(sizes, values.get))  # type: ignore[arg-type]
        pattern = tuple([cotangent is not None for cotangent in cotangents]), tuple(positions)
        arrays = [array_in(value) for value in (*residuals, *filter(None, cotangents))]
        arrays = [array if layout_of(array).is_row_major() else copied(array) for array in arrays]
        with self._arena.lock:
            if pattern not in self._graphs:
                if len(self._graphs) >= MOST_GRAPHS:
                    self._graphs.clear()
                self._graphs[pattern] = self._build(*pattern)
            executor, parameters_for = self._graphs[pattern]
            parameters = parameters_for(*numbers)
            return list(map(held, executor.call(arrays, parameters)))

    def _build(self, present: Sequence[bool], positions: Sequence[int]) -> tuple[Executor, Callable[..., Any]]:
        residuals = [Value(value.shape, value.dtype) for value in self.residuals]
        cotangents = [
            Value(x.shape, x.dtype) if given else None for x, given in zip(self.cotangents, present, strict=True)
        ]
        recorder = Recorder()
        recorder.has_symbols = True
        with using(recorder):
            found = self._apply(residuals, cotangents, positions, lambda sizes: sizes)
            wanted = [self.gradients[position] for position in positions]
            recorder.graph.outputs = [
                x or full(like.shape, 0, like.dtype) for x, like in zip(found, wanted, strict=True)
            ]
        inputs = (*residuals, *filter(None, cotangents))
        recorder.graph.inputs = [Input(value, row_major(value.shape).strides, "") for value in inputs]
        executor = build(recorder.graph, self._arena.device, arena=self._arena)
        return executor, compile_expressions(self.symbols, executor.graph.parameters)

    def _apply(
        self,
        residuals: Sequence[Value],
        cotangents: Sequence[Value | None],
        positions: Sequence[int],
        sized: Callable[[Any], Any],
    ) -> list[Value | None]:
        """What follows from missing cotangents alone is left out: as a product with zero it could be NaN."""
        values: dict[Value, Value | None] = dict(zip(self.residuals, residuals, strict=True))
        values.update(zip(self.cotangents, cotangents, strict=True))
        linear = set(self.cotangents)
        outer_line = state.line
        try:
            for node in self.nodes:
                sources = [values[operand] for operand in node.operands if operand in linear]
                linear.update(node.outputs if sources else ())
                if sources and not any(sources):
                    values.update(dict.fromkeys(node.outputs))
                    continue
                state.line = node.line
                operands = tuple([values.get(x, x) or full(sized(x.shape), 0, x.dtype) for x in node.operands])
                values.update(
                    zip(node.outputs, apply_many(node.primitive, operands, *sized(node.attributes)), strict=True)
                )
        finally:
            state.line = outer_line
        return [values.get(self.gradients[position], self.gradients[position]) for position in positions]


class CompiledCall(Primitive):
    """One run of a forward graph, as an eager tape sees it."""

    name = "jit"
    foldable = False

    def __init__(self, backward: Backward, residuals: Sequence[Value], numbers: Sequence[Any]) -> None:
        self._backward, self._residuals, self._numbers = backward, residuals, numbers

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        return self._backward.run(self._residuals, self._numbers, cotangents, positions)
