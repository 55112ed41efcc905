"""The executor: the one place that decides what is launched. Replay is its walk, captured."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from opruntime.backends._slots import slot_of
from opruntime.backends.base import Array, Fault, Stream
from opruntime.errors import AssumptionFailed
from opruntime.kernels._replay import Replayer, Segment
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.graph import KernelGraph
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.run_arguments import checked_arguments
from opruntime.kernels.segments import split


class Executor:
    """Runs a `KernelGraph` on its cached addresses. With `replay=False` it walks the graph on every run.

    With `defer_faults` a run on a GPU does not wait for its index checks, and the next run or `wait` raises for them.
    """

    replayer: Replayer = None  # type: ignore[assignment]  # until the graph has kernels

    def __init__(self, graph: KernelGraph, *, replay: bool = True, defer_faults: bool = False) -> None:
        if not isinstance(graph, KernelGraph):
            raise TypeError(f"Executor takes a KernelGraph, not {type(graph).__name__}")
        self.graph, self.replay, self._defer_faults = graph, replay, defer_faults
        cache_graph_op_runtime_info(graph)
        self._attach()

    def walk(self, nodes: Sequence[KernelNode], stream: Stream) -> None:
        """Launch each node that has work, in order."""
        for node in nodes:
            info = node.runtime_info
            if info.work_size:
                for function, arguments in info.launches:
                    stream.launch(function, arguments)

    def prepare(self, segment: Segment, walks: int) -> Callable[[], bool | None]:
        """What runs a segment that has no replay for these sizes yet, and has been walked so often for them."""
        if segment.bind_host is not None:
            return segment.put(segment.bind_host())
        if self.replay and (not segment.atoms or walks >= self.graph.device.runs_before_capture):
            return segment.put(self.binding.capture(partial(self.walk, segment.nodes)))
        segment.put(walks + 1)
        return partial(self.walk, segment.nodes, self.binding.stream)

    def call(self, arrays: list[Array], parameters: tuple[Any, ...]) -> list[Array]:
        """`run`, for a caller that has checked the arrays and has the arena to itself."""
        return self.replayer.run(self, arrays, parameters)

    def run(self, *arrays: Array) -> list[Array]:
        """The graph's outputs for these inputs. They belong to the caller."""
        with self.graph.arena.lock:
            prepared, parameters = checked_arguments(self.graph, arrays)
            self._attach()
            try:
                results = self.call(prepared, parameters)
            except AssumptionFailed as error:
                if not self.graph.retrace(prepared):
                    raise ValueError(f"the graph does not fit these values: {error}") from None
                prepared, parameters = checked_arguments(self.graph, arrays)
                self._attach()
                results = self.call(prepared, parameters)
            for array, copy, written in zip(arrays, prepared, self.graph.written, strict=True):
                if written and copy is not array:
                    array[...] = copy
            return results

    def wait(self) -> None:
        """Raise for a check that has failed in the runs so far."""
        try:
            if self.graph.checks:
                self.binding.wait()
        except Fault as fault:
            raise self.graph.error_for(fault) from None

    def _attach(self) -> None:
        """A hand-built graph gets a new plan whenever it is edited or traced again."""
        graph, plan = self.graph, self.graph.plan
        if plan is None or (self.replayer is not None and self.replayer.plan is plan):
            return
        inputs = [node.runtime_info.output_device_address(0) for node in graph.inputs]
        results = [slot_of(ref.buffer) for ref in plan.results]
        self.binding = graph.device.binding(inputs, graph.written, results, graph.arena)
        waits = graph.has_guards or (bool(graph.checks) and not self._defer_faults)
        segments = split(graph.execution_order, plan, self.binding, captures=self.replay)
        self.replayer = Replayer(plan, self.binding, segments, waits)
        graph.arena.users.add(self.replayer)
