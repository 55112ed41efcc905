"""`KernelGraph`: the kernels of a step, in the order in which they run."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from opruntime.backends import get_device
from opruntime.backends._slots import SizeTable
from opruntime.backends.base import Array, KernelMod
from opruntime.errors import user_line
from opruntime.ir.graph import Graph
from opruntime.ir.symbolic import Expr, traced_value
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.arena import Arena
from opruntime.kernels.convert import convert
from opruntime.kernels.declarations import Declarations, DeclaredInput, DeclaredNode
from opruntime.kernels.dot import draw
from opruntime.kernels.nodes import KernelNode, NodeOutput, op_name
from opruntime.kernels.plan import Plan


class KernelGraph:
    """Traced by `f.graph(*args)`, or built by hand with `add_input`, `add_node` and `set_outputs`."""

    # Traces declared nodes for some inputs. `hand_built`, which knows NumPy's functions, installs it.
    _trace_declarations: ClassVar[Callable[..., Graph | None]]

    def __init__(self, device: str = "cpu") -> None:
        self._start(Arena(get_device(device)), None)

    @classmethod
    def _of(cls, graph: Graph, arena: Arena) -> "KernelGraph":
        self = cls.__new__(cls)
        self._start(arena, graph)
        self._inputs = [KernelNode("input", name) for _, _, name in graph.inputs]
        return self

    def _start(self, arena: Arena, graph: Graph | None) -> None:
        self._inputs: list[KernelNode] = []
        self.outputs: list[NodeOutput] = []
        self._arena = arena
        self._device = arena.device
        self._source = graph  # waits here until its kernels are selected
        self._declared = Declarations() if graph is None else None
        self._nodes: list[KernelNode] = []
        self._plan: Plan | None = None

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
        return sum(stage.bytes for stage in self._plan.stages) if self._plan else 0

    def add_input(
        self,
        shape: Sequence[int | str | None] | None,
        dtype: Any = np.float32,
        *,
        name: str | None = None,
        device_dtype: Any = None,
    ) -> KernelNode:
        """A size of None or a name is unknown, as is the rank if `shape` is None.

        Kernels see the input as `device_dtype`, which by default is `dtype`.
        """
        declared = self._edit()
        node = KernelNode("input", f"input{len(self._inputs)}" if name is None else str(name), user_line())
        declared.inputs[node] = DeclaredInput.checked(shape, dtype, device_dtype)
        self._inputs.append(node)
        return node

    def add_node(
        self, op: str | Callable[..., Any], inputs: Sequence[Any], *, name: str | None = None, **attributes: Any
    ) -> KernelNode:
        """`op(*inputs, **attributes)`, where `op` is a NumPy function, its name, or an op from `define_op`."""
        declared = self._edit()
        function = getattr(np, op, None) if isinstance(op, str) else op
        if not callable(function):
            raise ValueError(f"add_node: {op!r} is not a NumPy function or the name of one")
        label = op if isinstance(op, str) else getattr(op, "__name__", type(op).__name__)
        node = KernelNode(label, f"node{len(declared.nodes)}" if name is None else str(name), user_line())
        listed = [inputs] if isinstance(inputs, KernelNode | NodeOutput) else list(inputs)
        declared.add(node, DeclaredNode(function, listed, attributes))
        return node

    def add_dependency(self, before: KernelNode, after: KernelNode) -> None:
        """Make `after` run later than `before`, though it reads nothing from it."""
        self._edit().order(before, after)

    def set_outputs(self, *outputs: Any) -> None:
        """Nodes or `node.output(i)`, as arguments or as one list."""
        listed = outputs[0] if len(outputs) == 1 and type(outputs[0]) in (list, tuple) else outputs
        self.outputs = self._edit().outputs = [self._edit().output_of(item) for item in listed]

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with each output's shape, dtype, format and arena offset."""
        cache_graph_op_runtime_info(self)
        if self._plan is None:
            raise ValueError("to_dot: the graph's kernels depend on its inputs; run it once first")
        return draw(self._inputs, self._nodes, self._results, self._declared)

    def _edit(self) -> Declarations:
        if self._declared is None:
            raise TypeError("a traced KernelGraph cannot be changed; start a new one with KernelGraph()")
        with self._arena.lock:
            self._plan = None
        return self._declared

    @property
    def _parameters(self) -> list[Expr]:
        assert self._plan is not None
        return self._plan.parameters

    def _retrace(self, arrays: Sequence[Array]) -> None:
        """Select a hand-built graph's kernels anew, for these inputs."""
        self._plan = None
        self._source = KernelGraph._trace_declarations(self._declared, self._device, arrays)
        cache_graph_op_runtime_info(self)

    def _select_kernels(self) -> SizeTable | None:
        """Fill the execution order. None if that is done already, or has to wait for the inputs' shapes."""
        if self._plan is not None:
            return None
        declared, device = self._declared, self._device
        graph = self._source or KernelGraph._trace_declarations(declared, device, None)
        if graph is None:
            return None
        lowered, specs = convert(graph, device, (lambda a, b: a.line is b.line) if declared else None)
        self._source, self._guards, self._faults = None, graph.guards, lowered.faults
        self._results = lowered.results
        self._written = [given.value in graph.writes for given in graph.inputs]
        self._sizes = SizeTable()
        for node, ref in zip(self._inputs, lowered.inputs, strict=True):
            node._writes = [ref]
        kernels = iter(device.kernels([spec for spec in specs if spec.op != "host"]))
        own_nodes = declared.nodes_of(specs) if declared else {}
        self._nodes = []
        for spec in specs:
            kernel = KernelMod() if spec.op == "host" else next(kernels)
            if kernel.work != 0:
                node = own_nodes.get(spec) or KernelNode(op_name(spec), f"kernel{len(self._nodes)}", spec.line)
                node._take(spec, kernel, device, self._sizes)
                self._nodes.append(node)
        if declared is None:
            writers = {ref.buffer: NodeOutput(n, i) for n in self._nodes for i, ref in enumerate(n._writes)}
            self.outputs = [writers[ref.buffer] for ref in self._results if ref.buffer in writers]
        return self._sizes

    def _place_buffers(self) -> None:
        inputs = [node._writes[0] for node in self._inputs]
        plan = Plan(inputs, self._nodes, self._results, self._sizes, self._arena)
        self._examples = traced_value(tuple(plan.parameters))
        if self._declared is None or not plan.parameters:
            self._sizes.known.update(zip(plan.parameters, self._examples, strict=True))
            plan.resize(plan.stages[0])
        self._plan = plan
