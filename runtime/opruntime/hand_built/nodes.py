"""The nodes that the author of a hand-built graph declares."""

import heapq
import operator
from collections.abc import Callable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from opruntime import trees
from opruntime.errors import user_line
from opruntime.kernels.nodes import KernelNode


class DeclaredInput(KernelNode):
    def __init__(self, name: str, shape: Sequence[int | str | None] | None, dtype: Any, device_dtype: Any) -> None:
        super().__init__("input", name, user_line())
        self.shape = (
            None if shape is None else tuple(n if isinstance(n, str | None) else operator.index(n) for n in shape)
        )
        if any(isinstance(size, int) and size < 0 for size in self.shape or ()):
            raise ValueError(f"add_input: the shape {self.shape} has a negative size; write None for an unknown one")
        self.dtype, self.device_dtype = np.dtype(dtype), np.dtype(dtype if device_dtype is None else device_dtype)


class DeclaredNode(KernelNode):
    def __init__(self, op: str | Callable[..., Any], name: str, inputs: list[Any], attributes: dict[str, Any]) -> None:
        super().__init__(op if isinstance(op, str) else getattr(op, "__name__", type(op).__name__), name, user_line())
        self.function: Any = getattr(np, op, None) if isinstance(op, str) else op
        if not callable(self.function):
            raise ValueError(f"add_node: {op!r} is not a NumPy function or the name of one")
        self.inputs, self.attributes = inputs, attributes
        self.producers = tuple([leaf for leaf in trees.leaves(inputs) if isinstance(leaf, KernelNode)])


def in_order(nodes: Sequence[KernelNode]) -> list[KernelNode]:
    """As they are, but for what the dependencies demand."""
    sorter = TopologicalSorter({node: node.producers + node.awaited for node in nodes})
    try:
        sorter.prepare()
    except CycleError as error:
        raise ValueError(f"the graph has a cycle: {' -> '.join(node.name for node in error.args[1])}") from None
    rank = {node: index for index, node in enumerate(nodes)}
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, rank[node])
        order.append(nodes[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order
