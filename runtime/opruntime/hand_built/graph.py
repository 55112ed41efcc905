"""`rt.KernelGraph`: a kernel graph that can be edited, and that traces its nodes whenever it needs kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.backends.base import Array
from opruntime.hand_built.nodes import DeclaredInput, DeclaredNode, in_order
from opruntime.hand_built.tracing import trace_declarations
from opruntime.ir.graph import Graph
from opruntime.kernels._runtime_info import cache_graph_op_runtime_info
from opruntime.kernels.arena import Arena
from opruntime.kernels.graph import KernelGraph
from opruntime.kernels.nodes import KernelNode, NodeOutput


class _PublicType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """To a user, a traced graph is an `rt.KernelGraph` too."""
        return issubclass(type(instance), KernelGraph if cls is HandBuiltGraph else cls)


class HandBuiltGraph(KernelGraph, metaclass=_PublicType):
    """Built with `add_input`, `add_node` and `set_outputs`."""

    _may_share = staticmethod(lambda statement, other: statement.line is other.line)
    _has_real_examples = False

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(Graph(), Arena(get_device(device)))
        self._wanted: list[KernelNode | NodeOutput] = []
        self._examples: Sequence[Array] | None = None  # while it is traced for a run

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
        node = DeclaredInput(f"input{len(self._inputs)}" if name is None else str(name), shape, dtype, device_dtype)
        self._edit()
        self._inputs.append(node)
        return node

    def add_node(
        self, op: str | Callable[..., Any], inputs: Sequence[Any], *, name: str | None = None, **attributes: Any
    ) -> KernelNode:
        """`op(*inputs, **attributes)`, where `op` is a NumPy function, its name, or an op from `define_op`."""
        listed = [inputs] if isinstance(inputs, KernelNode | NodeOutput) else list(inputs)
        node = DeclaredNode(op, f"node{len(self._declared)}" if name is None else str(name), listed, attributes)
        self._edit(*node.producers)
        self._declared[node] = None
        return node

    def add_dependency(self, before: KernelNode, after: KernelNode) -> None:
        """Make `after` run later than `before`, though it reads nothing from it."""
        earlier, later = self._edit(before, after)
        later.node.awaited += (earlier.node,)

    def set_outputs(self, *outputs: Any) -> None:
        """`node.output(i)`, or nodes, each of which means all its outputs. As arguments or as one list."""
        listed = outputs[0] if len(outputs) == 1 and type(outputs[0]) in (list, tuple) else outputs
        self.outputs, self._wanted = self._edit(*listed), list(listed)

    def _edit(self, *items: Any) -> list[NodeOutput]:
        """Drop the kernels, for a change that concerns these nodes or outputs."""
        outputs = [item if isinstance(item, NodeOutput) else NodeOutput(item, 0) for item in items]
        for node, _ in outputs:
            if not isinstance(node, KernelNode) or not (node in self._declared or node in self._inputs):
                raise ValueError(f"{node!r} is not a node of this graph")
        with self.arena.lock:
            self.plan = None  # type: ignore[assignment]
        return outputs

    def select_kernels(self) -> list[KernelNode] | None:
        order = [node for node in in_order([*self._inputs, *self._declared]) if node in self._declared]
        if (traced := trace_declarations(self._inputs, order, self._wanted, self.device, self._examples)) is None:
            return None
        self._source, outputs = traced
        nodes, self.outputs = super().select_kernels(), outputs
        return nodes

    def retrace(self, arrays: Sequence[Array]) -> bool:
        self.plan, self._examples = None, arrays  # type: ignore[assignment]
        try:
            cache_graph_op_runtime_info(self)
        finally:
            self._examples = None
        return True
