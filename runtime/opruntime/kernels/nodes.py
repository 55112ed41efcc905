"""The nodes of a kernel graph."""

from typing import Any, NamedTuple

from opruntime.backends._arguments import PackedArguments
from opruntime.backends._slots import SizeTable
from opruntime.backends.base import Device, KernelMod
from opruntime.errors import Line
from opruntime.ir.kernel import Buffer, KernelSpec, Ref
from opruntime.ir.symbolic import Expr, expressions_in
from opruntime.kernels._runtime_info import OpRuntimeInfo


class KernelNode:
    """A graph input, or a step of the execution order. `runtime_info` is None until it is cached, and on a no-op."""

    _spec: KernelSpec
    _kernel: KernelMod

    def __init__(self, op: str, name: str, line: Line | None = None) -> None:
        self.op = op
        self.name = name
        self.line = line
        self.runtime_info: OpRuntimeInfo | None = None
        self._reads: list[Ref] = []
        self._writes: list[Ref] = []
        self._workspaces: list[Buffer] = []
        self._launches: list[tuple[Any, PackedArguments]] = []
        self._work = -1  # where the size table says whether there is work, if that varies

    @property
    def is_host(self) -> bool:
        """Whether it calls back into Python, and so splits the replay."""
        return hasattr(self, "_spec") and self._spec.op == "host"

    def output(self, index: int) -> "NodeOutput":
        """One output of a node that has several, as an input for `add_node` or `set_outputs`."""
        return NodeOutput(self, index)

    def _take(self, spec: KernelSpec, kernel: KernelMod, device: Device, sizes: SizeTable) -> None:
        self._spec, self._kernel = spec, kernel
        self._reads, self._writes, self._workspaces = spec.inputs, spec.outputs, kernel.workspaces
        launches = [*map(device.zero_fill, kernel.zeroed), *kernel.launches]
        self._launches = [(function, PackedArguments(words, sizes)) for function, words in launches]
        self._work = sizes.position(kernel.work) if isinstance(kernel.work, Expr) else -1

    def _expressions(self) -> list[Expr]:
        """Every size expression that decides what it does."""
        refs = self._reads + self._writes
        words = [word for launch in self._kernel.launches for word in launch.words if type(word) is not int]
        found = expressions_in((self._kernel.work, *words, *refs))
        return found + expressions_in(self._spec.attributes[1]) if self.is_host else found

    def __repr__(self) -> str:
        return f"<KernelNode {self.name}: {self.op}>"


class NodeOutput(NamedTuple):
    node: KernelNode
    position: int


def op_name(spec: KernelSpec) -> str:
    """As in "matmul", "tanh" or "fused(add, tanh)"."""
    names = [name for name in dict.fromkeys(spec.names) if name != "copy"] or ["copy"]
    return names[0] if len(names) == 1 else f"fused({', '.join(names)})"
