"""`KernelGraph`: the kernels of a step, in the order in which they run."""

from collections.abc import Sequence
from typing import Any, NoReturn

from opruntime.backends._slots import SizeTable
from opruntime.backends.base import Array, Fault, KernelMod
from opruntime.errors import AssumptionFailed, TraceError, at_line
from opruntime.ir.graph import Graph
from opruntime.ir.kernel import Home, KernelSpec, Ref
from opruntime.ir.symbolic import Expr, Symbol, traced_value
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.arena import Arena
from opruntime.kernels.convert import convert
from opruntime.kernels.nodes import KernelNode, NodeOutput, op_name
from opruntime.kernels.plan import Plan
from opruntime.passes.buffers import Check
from opruntime.passes.statements import Policy


class KernelGraph:
    """What `cache_graph_op_runtime_info` makes of a traced graph. `hand_built/` extends it with editing."""

    plan: Plan = None  # type: ignore[assignment]  # until the runtime info is cached
    written: list[bool]  # for each input
    examples: tuple[Any, ...]  # the parameters' values in the traced call
    _may_share: Policy | None = None
    _has_real_examples = True  # or else its symbolic sizes wait for a run

    def __init__(self, source: Graph, arena: Arena, *, reports_sizes: bool = True) -> None:
        self.arena, self.device = arena, arena.device
        self._reports_sizes = reports_sizes  # whether `late_sizes` must have them all
        self.outputs: list[NodeOutput] = []
        self._source: Graph | None = source
        self._inputs = [KernelNode("input", name) for _, _, name in source.inputs]
        self._nodes: list[KernelNode] = []
        self._declared: dict[KernelNode, None] = {}  # the nodes that were added by hand

    @property
    def inputs(self) -> list[KernelNode]:
        return self._inputs[:]

    @property
    def execution_order(self) -> list[KernelNode]:
        """The nodes that launch."""
        cache_graph_op_runtime_info(self)
        return self._nodes[:]

    @property
    def arena_size(self) -> int:
        """The bytes that intermediates and workspaces take in the current plan."""
        cache_graph_op_runtime_info(self)
        return self.plan.bytes if self.plan else 0

    @property
    def parameters(self) -> list[Expr]:
        """The sizes and Python scalars whose values each run is given."""
        return self.plan.parameters

    @property
    def resize_count(self) -> int:
        return self.plan.resize_count

    def late_sizes(self) -> dict[Symbol, Any]:
        """What the last run found for each late symbol that it reached."""
        known = self.plan.sizes.known
        return {symbol: known[symbol] for symbol in self.plan.late_symbols if symbol in known}

    def error_for(self, error: Exception, has_exchanged: bool = False) -> Exception:
        """What the caller sees of a failed check. A run that has met other ranks cannot be tried again."""
        if isinstance(error, Fault):
            code, index, size = error.args
            kind, message, line = self.checks[code - 1]
            error = kind(at_line(message.format(index=index, size=size), line))
        if has_exchanged and isinstance(error, AssumptionFailed):
            problem = f"A size or a branch changed after an exchange between ranks, which cannot be repeated: {error}"
            return TraceError(f"{problem}. Split the step in two after the exchange.")
        return error

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with each output's shape, dtype, format and arena offset."""
        from opruntime.kernels.dot import draw  # most programs never need it

        cache_graph_op_runtime_info(self)
        if self.plan is None:
            raise ValueError("to_dot: the graph's kernels depend on its inputs; run it once first")
        return draw(self._inputs, self._nodes, self._results, self._declared)

    def select_kernels(self) -> list[KernelNode] | None:
        """The inputs and the execution order, each with its spec and kernel. None if that must wait for a run."""
        graph, device, self._source = self._source, self.device, None
        assert graph is not None
        lowered, specs = convert(graph, device, self._may_share, device.reads_sizes and not self._reports_sizes)
        self.guards, self.checks, self._results = graph.guards, lowered.checks, lowered.results
        self.written = [given.value in graph.writes for given in graph.inputs]
        self.undoers = [device.undoer(ref) for spec in specs[-1:] if spec.op == "forget" for ref in spec.outputs]
        self.has_guards = any(spec.names == ["guard"] for spec in specs)
        for node, ref in zip(self._inputs, lowered.inputs, strict=True):
            node.spec, node.kernel = KernelSpec("input", [], [ref]), KernelMod()
        launched = [spec for spec in specs if not spec.is_host]
        kernels = dict(zip(launched, device.kernels(launched), strict=True))
        # A declared node is the last kernel that came from it. Its `line` object tells which those are.
        last = {id(spec.line): spec for spec in specs} if self._declared else {}
        own_nodes, self._nodes = {last.get(id(node.line)): node for node in self._declared}, []
        for node in self._declared:
            node.runtime_info = None  # type: ignore[assignment]
        for spec in specs:
            kernel = kernels.get(spec) or KernelMod()
            if kernel.work != 0:
                node = own_nodes.get(spec) or KernelNode(op_name(spec), f"kernel{len(self._nodes)}", spec.line)
                if kernel.zeroed:
                    kernel.launches[:0] = map(device.zero_fill, kernel.zeroed)
                node.spec, node.kernel = spec, kernel
                self._nodes.append(node)
        if any(spec.op == "jump" or spec.names == ["read_size"] for spec in specs):
            self._leave_less_to_host(lowered.inputs)
        writers = {
            ref.buffer: NodeOutput(node, index)
            for node in self._nodes
            for index, ref in enumerate(node.spec.outputs)
            if ref.buffer.home is Home.RESULT
        }
        self.outputs = [writers[ref.buffer] for ref in self._results if ref.buffer in writers]
        return self._inputs + self._nodes

    def _leave_less_to_host(self, inputs: list[Ref]) -> None:
        from opruntime.kernels import device_sizes, small_loops  # most steps never load them

        device, cells = self.device, {}
        if device.reads_sizes and not self._reports_sizes:
            cells = device_sizes.keep_sizes_on_device(self._nodes, inputs, self._results, self.checks, device)
        if cells:
            self.checks.append(Check(OverflowError, "a size does not fit in 64 bits", None))
        if device.joins_small_loops:
            self._nodes = small_loops.join_small_loops(self._nodes, device, cells, len(self.checks))
        if cells:
            device_sizes.read_sizes_at_launch(self._nodes, device, cells, len(self.checks))

    def place_buffers(self, sizes: SizeTable) -> None:
        plan = Plan([node.spec.outputs[0] for node in self._inputs], self._nodes, self._results, sizes, self.arena)
        self.examples = traced_value(tuple(plan.parameters))
        if self._has_real_examples or not plan.parameters:
            sizes.known.update(zip(plan.parameters, self.examples, strict=True))
            plan.stages[0].select(plan)
        self.plan = plan

    def retrace(self, arrays: Sequence[Array]) -> bool:
        """Select the kernels anew, for inputs that the present ones do not fit. False if that cannot be done."""
        return False

    def _refuse_change(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("a traced KernelGraph cannot be changed; start a new one with KernelGraph()")

    add_input: Any = _refuse_change
    add_node = add_dependency = set_outputs = add_input
