"""The executor: the one place that decides what is launched. Replay is this walk, captured."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from opruntime.backends._slots import slot_of
from opruntime.backends.base import Array, Fault, Stream
from opruntime.errors import AssumptionFailed, at_line
from opruntime.ir.kernel import Home
from opruntime.ir.symbolic import Expr, Symbol, evaluate
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.graph import KernelGraph
from opruntime.kernels.host_step import HostStep
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.plan import Plan, Stage
from opruntime.kernels.run_arguments import prepare

Step = Callable[[], None]

KEPT_SHAPES = 128


def _remember(cache: dict[Any, Any], key: Any, entry: Any) -> None:
    cache[key] = entry
    if len(cache) > KEPT_SHAPES:
        del cache[next(iter(cache))]


def _key_maker(atoms: list[Expr]) -> Callable[[dict[Expr, Any]], Hashable]:
    """What turns the known values into a key. Floats go by their repr, which tells 0.0 from -0.0 and matches NaN."""
    if not atoms:
        return lambda known: ()
    values = itemgetter(*atoms)
    return values if all(atom.kind is int for atom in atoms) else lambda known: repr(values(known))


class Segment:
    """One host node, or a stretch of kernels between two, with what replays it for each recent shape."""

    def __init__(self, nodes: list[KernelNode], plan: Plan) -> None:
        self.nodes = nodes
        self.is_host = nodes[0].is_host
        self.steps: dict[Hashable, Step | int] = {}  # or how often that shape has been walked
        atoms = []
        if plan.parameters or len(plan.stages) > 1:
            buffers = [b for n in nodes for b in [*n._workspaces, *(ref.buffer for ref in n._reads + n._writes)]]
            stages = {plan.stage_of(buffer.count) for buffer in buffers if buffer.home is Home.ARENA}
            sizes = [size for node in nodes for size in node._expressions()]
            atoms = plan.atoms(sizes + [atom for stage in stages for atom in stage.layout_atoms])
            own = plan.stage_after.get(nodes[0])
            atoms = [atom for atom in atoms if plan.stage_of(atom) is not own]
        self.is_static = not atoms
        self.key = _key_maker(atoms)


class Executor:
    """Runs a `KernelGraph` on its cached addresses. With `replay=False` it walks the graph on every run."""

    def __init__(self, graph: KernelGraph, *, replay: bool = True) -> None:
        if not isinstance(graph, KernelGraph):
            raise TypeError(f"Executor takes a KernelGraph, not {type(graph).__name__}")
        self.graph = graph
        self.replay = replay
        self._ready: dict[tuple[Any, ...], Callable[[list[Array]], list[Array]]] = {}
        self._resizes = 0
        self._defers_faults = False  # whether a GPU's fault may wait for this executor's next run
        self._seen: dict[tuple[Any, ...], None] = {}
        self._segments: list[Segment] = []
        self._plan: Plan = None  # type: ignore[assignment]
        cache_graph_op_runtime_info(graph)
        graph._arena.users.add(self)

    def run(self, *arrays: Array) -> list[Array]:
        """The graph's outputs for these inputs. They belong to the caller."""
        with self.graph._arena.lock:
            prepared, parameters = prepare(self.graph, arrays)
            try:
                results = self._call(prepared, parameters)
            except AssumptionFailed as error:
                if self.graph._declared is None:
                    raise ValueError(f"the graph does not fit these values: {error}") from None
                self.graph._retrace(prepared)
                prepared, parameters = prepare(self.graph, arrays)
                results = self._call(prepared, parameters)
            for array, copy, written in zip(arrays, prepared, self.graph._written, strict=True):
                if written and copy is not array:
                    array[...] = copy
            return results

    def _walk(self, nodes: Sequence[KernelNode], stream: Stream) -> None:
        """Launch each node that has work, in order."""
        sizes = self._plan.sizes
        for node in nodes:
            if node._work < 0 or sizes.at(node._work):
                for function, arguments in node._launches:
                    stream.launch(function, arguments)

    def _call(self, arrays: list[Array], parameters: tuple[Any, ...] | None = None) -> list[Array]:
        """`run` for a caller that has checked the arrays, and holds the arena's lock."""
        if self._plan is not self.graph._plan:
            self._attach()
        plan, binding = self._plan, self._binding
        if parameters is None:
            parameters = self.graph._examples
        plan.sizes.known.update(zip(plan.parameters, parameters, strict=True))
        plan.resize(plan.stages[0])
        if plan.stages[0].current not in self._seen:
            self._resizes += bool(self._seen)
            _remember(self._seen, plan.stages[0].current, None)
        try:
            binding.enter(arrays)
            self._place_results(plan.stages[0])
            steps = [self._run_segment(segment) for segment in self._segments]
            if self.graph._faults and not self._defers_faults:
                binding.wait()
            results = binding.leave()
        except BaseException as error:
            binding.abandon()
            if isinstance(error, Fault):
                raise self._error_for(error) from None
            raise
        if self._may_shortcut and None not in steps:
            self._offer_shortcut(parameters, steps)  # type: ignore[arg-type]
        return results

    def _call_quickly(self, arrays: list[Array], parameters: tuple[Any, ...]) -> list[Array]:
        """`_call`, by the shortcut for these parameters if there is one. It leaves `runtime_info` as it was."""
        whole_run = self._ready.get(parameters)
        return whole_run(arrays) if whole_run else self._call(arrays, parameters)

    def _late_sizes(self) -> dict[Symbol, Any]:
        """What the last run found for each late symbol."""
        known = self._plan.sizes.known
        return {symbol: known[symbol] for node in self._plan.stage_after for symbol in node._spec.attributes[0].defines}

    def _arena_moved(self) -> None:
        self._drop_captures()
        if self.graph._plan is not None:
            self.graph._plan.forget_addresses()

    def _drop_captures(self) -> None:
        self._ready.clear()
        for segment in self._segments:
            segment.steps.clear()

    def _attach(self) -> None:
        graph, plan = self.graph, self.graph._plan
        assert plan is not None
        inputs = [slot_of(node._writes[0].buffer) for node in graph.inputs]
        results = [slot_of(ref.buffer) for ref in plan.results]
        self._binding = graph._device.binding(inputs, graph._written, results, graph._arena)
        self._generation = self._binding.generation
        stretches = groupby(graph._nodes, lambda node: node.is_host and node)
        self._segments = [Segment(list(nodes), plan) for _, nodes in stretches]
        self._may_shortcut = self.replay and len(plan.stages) == 1 and all(p.kind is int for p in plan.parameters)
        self._ready.clear()
        self._plan = plan

    def _place_results(self, stage: Stage) -> None:
        for index in stage.results:
            self._binding.place_result(index, self._plan.sizes.value(self._plan.results[index].shape))

    def _found_sizes(self, node: KernelNode, values: Sequence[Any]) -> None:
        stage = self._plan.stage_after[node]
        self._plan.sizes.known.update(zip(node._spec.attributes[0].defines, values, strict=True))
        try:
            self._plan.resize(stage)
            if stage.results:
                self._place_results(stage)
        except (ArithmeticError, MemoryError, ValueError):
            self._check_assumptions(stage)  # a size such as `n - 3` may make sense only where they hold
            raise

    def _check_assumptions(self, stage: Stage) -> None:
        """Run, ahead of their turn, the checks of what the trace assumed about the sizes of this stage."""
        for call, sizes in (node._spec.attributes for node in self.graph._nodes if node.is_host):
            if call.meaning[:1] == ("assume",) and self._plan.stage_of(*sizes) is stage:
                call.function(*evaluate(sizes, self._plan.sizes.known.get))

    def _run_segment(self, segment: Segment) -> Step | None:
        """Replay the segment, capturing it first if that is due, or else walk it. Returns what replays it."""
        plan, binding = self._plan, self._binding
        if binding.generation != self._generation:
            self._generation = binding.generation
            self._drop_captures()
        key = segment.key(plan.sizes.known)
        step = segment.steps.pop(key, 0)
        if not isinstance(step, int):
            segment.steps[key] = step  # it is now the most recent
        elif segment.is_host:
            found_sizes = self._found_sizes if segment.nodes[0] in plan.stage_after else None
            step = HostStep(segment.nodes[0], plan.sizes, self.graph._device, binding.wait, found_sizes)
            _remember(segment.steps, key, step)
        elif self.replay and (segment.is_static or step >= self.graph._device.runs_before_capture):
            step = binding.capture(partial(self._walk, segment.nodes))
            _remember(segment.steps, key, step)
        else:
            _remember(segment.steps, key, step + 1)
            self._walk(segment.nodes, binding.stream)
            return None
        step()
        return step

    def _offer_shortcut(self, parameters: tuple[Any, ...], steps: list[Step]) -> None:
        shapes = [self._plan.sizes.value(ref.shape) for ref in self._plan.results]
        otherwise = partial(Executor._call, weakref.proxy(self), parameters=parameters)
        whole_run = self._binding.whole_run(steps, shapes, otherwise)
        if whole_run is not None:
            _remember(self._ready, parameters, partial(self._checked, whole_run) if self.graph._faults else whole_run)

    def _checked(self, whole_run: Callable[[list[Array]], list[Array]], arrays: list[Array]) -> list[Array]:
        try:
            return whole_run(arrays)
        except Fault as fault:
            raise self._error_for(fault) from None

    def _error_for(self, fault: Fault) -> Exception:
        code, index, size = fault.args
        kind, message, line = self.graph._faults[code - 1]
        return kind(at_line(message.format(index=index, size=size), line))
