"""The nodes of a kernel graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opruntime.backends.base import KernelMod
from opruntime.errors import Line
from opruntime.ir.kernel import KernelSpec, Ref
from opruntime.ir.symbolic import Expr, expressions_in
from opruntime.kernels._runtime_info import OpRuntimeInfo


class KernelNode:
    """A graph input, or a step of the execution order. `runtime_info` is None until it is cached, and on a no-op."""

    spec: KernelSpec  # what it computes, once its kernel is selected
    kernel: KernelMod  # and how
    reads_sizes = False  # from the device, so that the host knows only bounds on its shapes
    # In a hand-built graph: the nodes that it reads, those that it only runs after, and the dtype that an input takes.
    producers: tuple["KernelNode", ...] = ()
    awaited: tuple["KernelNode", ...] = ()
    dtype: Any = None
    device_dtype: Any = None
    parts: Sequence["KernelNode"] = ()  # the nodes of a small loop, which its one kernel runs

    def __init__(self, op: str, name: str, line: Line | None = None) -> None:
        self.op = op
        self.name = name
        self.line = line
        self.runtime_info: OpRuntimeInfo = None  # type: ignore[assignment]

    @property
    def is_host(self) -> bool:
        """Whether it calls back into Python, and so splits the replay."""
        return hasattr(self, "spec") and self.spec.is_host

    def output(self, index: int) -> "NodeOutput":
        """One output of a node that has several, as an input for `add_node` or `set_outputs`."""
        return NodeOutput(self, index)

    def sizes(self) -> list[Expr]:
        """Every size expression that decides what it launches, or which memory it sees."""
        words = [word for launch in self.kernel.launches for word in launch.words if type(word) is not int]
        sizes = [item.layout if type(item) is Ref else item for item in (*words, *self.spec.inputs, *self.spec.outputs)]
        return expressions_in((self.kernel.work, *sizes))

    def __repr__(self) -> str:
        return f"<KernelNode {self.name}: {self.op}>"


class NodeOutput(NamedTuple):
    node: KernelNode
    position: int


def op_name(spec: KernelSpec) -> str:
    """As in "matmul", "tanh" or "fused(add, tanh)"."""
    return _joined(tuple(spec.names))


@lru_cache(maxsize=256)
def _joined(given: tuple[str, ...]) -> str:
    names = [name for name in dict.fromkeys(given) if name != "copy"] or ["copy"]
    return names[0] if len(names) == 1 else f"fused({', '.join(names)})"
