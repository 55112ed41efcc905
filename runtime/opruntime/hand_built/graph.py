"""`rt.KernelGraph`: a kernel graph that can be edited, and that traces its nodes whenever it needs kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opruntime.backends import get_device
from opruntime.backends._slots import SizeTable
from opruntime.backends.base import Array
from opruntime.errors import user_line
from opruntime.hand_built.declarations import Declarations, DeclaredInput, DeclaredNode
from opruntime.hand_built.tracing import trace_declarations
from opruntime.ir.graph import Graph
from opruntime.ir.kernel import KernelSpec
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

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(Graph(), Arena(get_device(device)))
        self._declared, self._source = Declarations(), None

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
        node = KernelNode("input", f"input{len(self._inputs)}" if name is None else str(name), user_line())
        self._edit().inputs[node] = DeclaredInput.checked(shape, dtype, device_dtype)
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
        """`node.output(i)`, or nodes, each of which means all its outputs. As arguments or as one list."""
        listed = outputs[0] if len(outputs) == 1 and type(outputs[0]) in (list, tuple) else outputs
        self.outputs = [self._edit().output_of(item) for item in listed]
        self._edit().outputs = list(listed)

    def _edit(self) -> Declarations:
        with self.arena.lock:
            self.plan = None  # type: ignore[assignment]
        return self._declared

    def select_kernels(self) -> list[KernelNode] | None:
        self._source = self._source or trace_declarations(self._declared, self.device, None)
        if self._source is None:
            return None
        nodes = super().select_kernels()
        self.outputs = self._declared.results
        return nodes

    def place_buffers(self, sizes: SizeTable, *, is_example_real: bool = False) -> None:
        super().place_buffers(sizes, is_example_real=is_example_real)

    def input_dtypes(self, node: KernelNode) -> tuple[np.dtype[Any], np.dtype[Any]]:
        return self._declared.inputs[node][1:]

    def retrace(self, arrays: Sequence[Array]) -> bool:
        self.plan = None  # type: ignore[assignment]
        self._source = trace_declarations(self._declared, self.device, arrays)
        cache_graph_op_runtime_info(self)
        return True

    def _nodes_for(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, KernelNode]:
        return self._declared.nodes_of(specs)

    def _declared_edges(self) -> tuple[dict[KernelNode, list[KernelNode]], list[tuple[KernelNode, KernelNode]]]:
        return self._declared.producers, self._declared.dependencies
