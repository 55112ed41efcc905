"""What the author of a hand-built graph has declared."""

import heapq
import operator
from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from opruntime import trees
from opruntime.ir.kernel import KernelSpec
from opruntime.kernels.nodes import KernelNode, NodeOutput


class DeclaredInput(NamedTuple):
    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any]
    device_dtype: np.dtype[Any]

    @classmethod
    def checked(cls, shape: Sequence[int | str | None] | None, dtype: Any, device_dtype: Any) -> "DeclaredInput":
        sizes = (
            None if shape is None else tuple(n if n is None or isinstance(n, str) else operator.index(n) for n in shape)
        )
        if any(isinstance(size, int) and size < 0 for size in sizes or ()):
            raise ValueError(f"add_input: the shape {sizes} has a negative size; write None for an unknown one")
        return cls(sizes, np.dtype(dtype), np.dtype(dtype if device_dtype is None else device_dtype))


class DeclaredNode(NamedTuple):
    function: Callable[..., Any]
    inputs: list[Any]
    attributes: dict[str, Any]


class Declarations:
    def __init__(self) -> None:
        self.inputs: dict[KernelNode, DeclaredInput] = {}
        self.nodes: dict[KernelNode, DeclaredNode] = {}
        self.producers: dict[KernelNode, list[KernelNode]] = {}
        self.dependencies: list[tuple[KernelNode, KernelNode]] = []
        self.outputs: list[KernelNode | NodeOutput] = []
        self.results: list[NodeOutput] = []  # what those stood for in the last trace

    def output_of(self, item: Any) -> NodeOutput:
        output = item if isinstance(item, NodeOutput) else NodeOutput(item, 0)
        if not isinstance(output.node, KernelNode) or not (output.node in self.nodes or output.node in self.inputs):
            raise ValueError(f"{output.node!r} is not a node of this graph")
        return output

    def add(self, node: KernelNode, declared: DeclaredNode) -> None:
        used = [leaf for leaf in trees.leaves(declared.inputs) if isinstance(leaf, KernelNode)]
        self.producers[node] = [self.output_of(leaf).node for leaf in used]
        self.nodes[node] = declared

    def order(self, before: KernelNode, after: KernelNode) -> None:
        self.dependencies.append((self.output_of(before).node, self.output_of(after).node))

    def in_order(self) -> list[KernelNode]:
        """The nodes as they were added, but for what the dependencies demand."""
        sorter = TopologicalSorter(self.producers)
        for before, after in self.dependencies:
            sorter.add(after, before)
        try:
            sorter.prepare()
        except CycleError as error:
            raise ValueError(f"the graph has a cycle: {' -> '.join(node.name for node in error.args[1])}") from None
        rank = {node: index for index, node in enumerate([*self.inputs, *self.nodes])}
        ready: list[tuple[int, KernelNode]] = []
        order = []
        while sorter.is_active():
            for node in sorter.get_ready():
                heapq.heappush(ready, (rank[node], node))
            order.append(heapq.heappop(ready)[1])
            sorter.done(order[-1])
        return [node for node in order if node in self.nodes]

    def nodes_of(self, specs: Sequence[KernelSpec]) -> dict[KernelSpec, KernelNode]:
        """A declared node is the last kernel that came from it. Its `line` object tells which those are."""
        last = {id(spec.line): spec for spec in specs}
        for node in self.nodes:
            node.runtime_info = None  # type: ignore[assignment]
        return {last[id(node.line)]: node for node in self.nodes if id(node.line) in last}
