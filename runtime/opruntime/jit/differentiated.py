"""A jitted function that is called while an eager gradient is being taken.

It is traced under a tape of its own, which watches every floating Tensor that it reaches. The forward graph
returns the residuals too, and each call ends by putting one entry on the caller's tape.
"""

from typing import Any, Self

import numpy as np

from opruntime.autodiff.compiled import Backward, CompiledCall
from opruntime.autodiff.tape import GradientTape
from opruntime.errors import TraceError
from opruntime.ir.graph import Value
from opruntime.jit.array_results import ArrayResults
from opruntime.jit.block_trace import BlockTrace
from opruntime.jit.places import Place, RunPlainly
from opruntime.jit.tracer import Tracer
from opruntime.primitives.dispatch import note, shown, state
from opruntime.primitives.views import COMMIT
from opruntime.tracing.eager import array_of, note_write
from opruntime.tracing.eager_values import held
from opruntime.tracing.tensor import Storage, Tensor, handle, read, storage_of, wrap


class NotOneEntry(RunPlainly):
    """The function has to be differentiated op by op."""


def _is_real(tensor: Tensor) -> bool:
    return tensor.dtype.kind not in "biuc"


class DifferentiatedTrace(BlockTrace):
    def __enter__(self) -> Self:
        super().__enter__()
        self.takes_tensors = True
        self._tape = GradientTape()
        self._live: dict[Storage, int] = {}  # for each watched input, the register of the caller's Tensor
        state.tapes = (self._tape,)
        return self

    def tensor(self, place: Place) -> Tensor:
        tensor = super().tensor(place)
        self._watch(tensor._storage, place)
        return tensor

    def adopt(self, storage: Storage) -> Storage:
        stand_in = super().adopt(storage)
        if stand_in not in self._live:
            self._watch(stand_in, self.script.constant(handle(storage)))
        return stand_in

    def _watch(self, stand_in: Storage, place: Place) -> None:
        if place.value.dtype.kind == "c":
            raise NotOneEntry
        if _is_real(place.value) and stand_in.origin is not None:
            self._live[stand_in] = place.register
            self._tape.watch(stand_in.origin)

    def add_backward(self, t: Tracer, results: ArrayResults) -> None:
        """Once the function's results are known: trace its backward pass, and end each call with `_note_call`."""
        tracked = self._tape.tracked
        if any(s.value.serial in tracked and s not in self._live for s in self._input_storages):
            raise NotOneEntry  # the gradient would go through a plain array
        made = [(x, register) for x, register in results.tensors() if storage_of(x).value.serial in tracked]
        if not all(_is_real(tensor) for tensor, _ in made):
            raise NotOneEntry
        inputs = list(self._live)
        written = [place for place, storage in enumerate(inputs) if storage.value is not storage.origin]
        outputs = [read(tensor) for tensor, _ in made] + [inputs[place].value for place in written]
        state.tapes, seen = (), (t.state_reads, len(t.heap.effects))
        t.script.steps, finish = t.script.checks, t.script.steps
        backward = self._trace_backward(outputs, [storage.origin for storage in inputs if storage.origin])
        t.script.steps = finish
        # A rule of the user's would read state when the backward pass runs, and not now.
        if seen != (t.state_reads, len(t.heap.effects)) or any(symbol.is_late for symbol in backward.symbols):
            raise NotOneEntry
        groups = [
            list(self._live.values()),
            [register for _, register in made],
            [results.register_for(wrap(value), as_tensor=True) for value in backward.residuals],
            [results.number(symbol) for symbol in backward.symbols],
        ]
        constants = [self.script.constant(item).register for item in (backward, written)]
        self.script.call(_note_call, [*constants, *map(results.tuple_of, groups)])

    def _trace_backward(self, outputs: list[Value], inputs: list[Value]) -> Backward:
        cotangents = [Value(output.shape, output.dtype) for output in outputs]
        for cotangent in cotangents:  # a library call in a rule is tried on the traced call's values
            self.arrays[cotangent] = np.broadcast_to(np.ones((), cotangent.dtype), shown(cotangent.shape))
        start, recorded, self.recorded = len(self.graph.nodes), self.recorded, {}
        try:
            gradients = self._tape.backward(list(zip(outputs, cotangents, strict=True)), inputs)
        except (NotImplementedError, TraceError):  # op by op, the caller may not need that rule
            raise NotOneEntry from None
        nodes, self.recorded = self.graph.nodes[start:], recorded
        del self.graph.nodes[start:]
        if any(node.primitive is COMMIT for node in nodes):
            raise NotOneEntry
        return Backward(nodes, cotangents, gradients, self.device)


def _note_call(
    backward: Backward,
    written: list[int],
    inputs: tuple[Tensor, ...],
    results: tuple[Tensor, ...],
    residuals: tuple[Tensor, ...],
    numbers: tuple[Any, ...],
) -> None:
    changed = [held(array_of(inputs[place]), borrowed=True) for place in written]
    call = CompiledCall(backward, [read(tensor) for tensor in residuals], numbers)
    note(call, tuple(map(read, inputs)), (), (*map(read, results), *changed))
    for place, value in zip(written, changed, strict=True):
        storage = inputs[place]._storage
        note_write(storage, inputs[place]._path, value)
        if storage.on_write is not None:
            storage.on_write(storage)
