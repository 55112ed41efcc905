"""Tracing for the length of one eager call, since branches, loops and batches are transformed as graphs.

Nothing is kept for the next call. So whatever is not mapped or carried may be read, as in plain Python.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime import models
from opruntime.backends import device_of, get_device, is_cuda_array
from opruntime.backends.base import Array, Device
from opruntime.control_flow.programs import Program, Replay
from opruntime.control_flow.regions import Shadow
from opruntime.errors import AssumptionFailed, trace_error
from opruntime.ir.graph import Graph, Input, Node, Primitive, Value
from opruntime.ir.symbolic import Size
from opruntime.passes.simplify import needed_nodes
from opruntime.pipeline import build
from opruntime.primitives.control import Branch
from opruntime.primitives.dispatch import apply_many, is_tracing, is_tracked, state, using
from opruntime.primitives.views import CARRIED, concatenate, full, reshape
from opruntime.tracing import random_state
from opruntime.tracing._eager import layout_of
from opruntime.tracing.eager import eager, plain
from opruntime.tracing.eager_values import array_in, example_of, held
from opruntime.tracing.tensor import Storage, Tensor, as_tensor, handle, is_tensor, read, wrap, write
from opruntime.tracing.trace import Trace


def staged(function: Callable[[], Any]) -> Any:
    """The tree that `function` gives, which is run in a trace: the current one, if there is one."""
    if is_tracing():
        return function()
    stage = _Stage()
    with stage.open():
        tree = function()
        outputs = {path: read(leaf) for path, leaf in models.leaves_by_path(tree).items() if is_tensor(leaf)}
    found = dict(zip(outputs, stage.run(list(outputs.values())), strict=True))

    def handed_back(path: tuple[Any, ...], leaf: Any) -> Any:
        if path not in found:
            return leaf
        tensor = wrap(found[path], scalar=leaf._is_scalar)
        return tensor if state.tapes or stage.has_met_tensor else plain(tensor)

    return models.map_with_paths(handed_back, tree)


def staged_values(function: Callable[[], Sequence[Value | None]]) -> list[Value | None]:
    """`staged`, for a rule."""
    if is_tracing():
        return list(function())
    stage = _Stage()
    with stage.open():
        outputs = function()
    found = iter(stage.run(list(filter(None, outputs))))
    return [output and next(found) for output in outputs]


class _Stage(Trace):
    is_for_one_call = True

    def __init__(self) -> None:
        super().__init__(get_device("cpu"))
        self.has_met_tensor = False
        self._inputs: dict[Value, Value] = {}  # by the eager value, with which each shares its serial
        self._stand_ins: dict[Storage, tuple[Storage, Value]] = {}  # with the value that each began with
        self._captured: dict[int, tuple[Array, Tensor]] = {}

    def open(self) -> using:
        return using(self, tuple(map(Shadow, state.tapes)))

    def _input_for(self, value: Value) -> Value:
        if value not in self._inputs:
            array = array_in(value)
            if is_cuda_array(array):
                self._move_to(device_of(array))
            own = self._inputs[value] = value.holding(None)
            own.constant = False
            self.arrays[own] = self.device.upload(array)
        return self._inputs[value]

    def _own(self, value: Value) -> Value:
        """A tape from before the stage holds eager values."""
        return value if value.array is None or (value.constant and not value.borrowed) else self._input_for(value)

    def _move_to(self, device: Device) -> None:
        if device is not self.device and self.device.name != "cpu":
            raise ValueError(f"the arrays are on two devices, {self.device.name} and {device.name}")
        if device is not self.device:
            self.device, self.arrays = device, {value: device.upload(x) for value, x in self.arrays.items()}

    def apply(self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...]) -> Any:
        return super().apply(primitive, tuple(map(self._own, operands)), attributes)

    def adopt(self, storage: Storage) -> Storage:
        if storage not in self._stand_ins:
            if storage.owner is not eager:
                return self.adopt(eager.adopt(storage))
            self.has_met_tensor |= not storage.is_plain
            stand_in = Storage(self._input_for(storage.value), storage.layout)
            stand_in.owner = self
            self._stand_ins[storage] = stand_in, stand_in.value
        return self._stand_ins[storage][0]

    def argument(self, array: Array) -> Tensor:
        if id(array) not in self._captured:
            with using(eager):
                self._captured[id(array)] = array, as_tensor(array)
        tensor = self._captured[id(array)][1]
        return handle(self.adopt(tensor._storage), writeable=tensor._writeable)

    def capture(self, array: Array) -> Tensor:
        if id(array) in self._captured or random_state.is_state(array):
            return self.argument(array)
        if not is_cuda_array(array):
            return super().capture(array)
        tensor = self.argument(array.copy())  # the function may go on to change it
        tensor._writeable = False
        return tensor

    def from_cupy(self, tensor: Tensor) -> Tensor:
        if self.device.name == "cpu":
            self._move_to(get_device("cuda"))
        return tensor

    def _is_readable(self, value: Value) -> bool:
        nodes = needed_nodes(self.graph.nodes, [value], lambda node: False)
        is_recorded = value.node is None or value.constant or bool(nodes)
        return is_recorded and not any(node.primitive is CARRIED or node.primitive.effect for node in nodes)

    def _read(self, value: Value) -> np.ndarray[Any, Any]:
        (array,) = self.evaluate([self._own(value)])
        return np.asarray(device_of(array).download(array))

    def contents_for_python(self, value: Value) -> np.ndarray[Any, Any]:
        if not self._is_readable(value):
            problem = (
                "Python reads a value that differs among the examples of rt.vmap, or the iterations of a loop in it"
            )
            raise trace_error(problem, "Use np.where, rt.cond or rt.while_loop, or return the value.")
        return self._read(value)

    def size_from(self, value: Value, *, nonnegative: bool = True) -> Size:
        if state.context is self and self._is_readable(value):
            return int(self._read(value))
        return super().size_from(value, nonnegative=nonnegative)

    def run(self, outputs: Sequence[Value]) -> list[Value]:
        """In eager mode again: compute `outputs`, and do the writes."""
        written = {storage: own.value for storage, (own, first) in self._stand_ins.items() if own.value is not first}
        outputs = [*map(self._own, outputs), *written.values()]
        program = Program.of(self.graph.nodes, outputs, list(self._inputs.values()))
        try:
            if any(node.primitive.subgraphs for node in program.nodes) and not any(map(is_tracked, program.inputs)):
                found = self._compiled(program)
            else:
                given = {own: self._placed(value) for value, own in self._inputs.items()}
                found = _Eagerly(program)([given.get(value, value) for value in program.inputs])
        except AssumptionFailed as error:
            raise ValueError(f"vmap: the examples do not all give one shape: {error}") from None
        found = [eager.detached(value) if value.borrowed else value for value in found]
        for storage, value in zip(written, found[len(found) - len(written) :], strict=True):
            write(handle(storage), value)
        return found[: len(found) - len(written)]

    def _placed(self, value: Value) -> Value:
        """On the stage's device, for which its library calls were prepared."""
        if not value.constant:
            return value
        placed = value.holding(self.arrays[self._inputs[value]])
        placed.constant, placed.borrowed = False, value.borrowed
        return placed

    def _compiled(self, program: Program) -> list[Value]:
        arrays = [self.arrays[value] for value in program.inputs]
        inputs = [Input(x, layout_of(array).strides, "") for x, array in zip(program.inputs, arrays, strict=True)]
        executor = build(Graph(inputs, program.graph().nodes, program.outputs), self.device, replay=True)
        return [held(array) for array in executor.call(arrays, executor.graph.examples)]


class _Eagerly(Replay):
    """Op by op, in sight of the tapes. Python takes the branches and the loops."""

    def outputs_of(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        control: Any = node.primitive
        if not control.subgraphs:
            return apply_many(control, tuple(operands), *example_of(node.attributes))
        if isinstance(node.primitive, Branch):
            return _Eagerly(control.arms[0 if eager.contents(operands[0]) else 1])(operands[1:])
        (going, *given), width = operands, control.width
        rows = [place for place in range(width, len(node.outputs)) if node.outputs[place] in self.program.last_uses]
        wanted = [*control.body.outputs[: 1 + width], *[control.body.outputs[place + 1] for place in rows]]
        body, length = _Eagerly(control.body.giving(wanted)), example_of(control.length)
        iterations: list[list[Value]] = []
        while eager.contents(going) if length is None else len(iterations) < length:
            going, *results = body(given)
            given[:width] = results[:width]
            iterations.append([reshape(row, (1, *row.shape)) for row in results[width:]])
        for symbol in control.defines:
            symbol.example = len(iterations)
        outputs = [*given[:width], *node.outputs[width:]]
        for column, place in enumerate(rows):
            parts, own = [iteration[column] for iteration in iterations], node.outputs[place]
            outputs[place] = concatenate(parts, 0) if parts else full(example_of(own.shape), 0, own.dtype)
        return outputs
