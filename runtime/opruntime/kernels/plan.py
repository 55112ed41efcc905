"""The sizes and addresses of one kernel graph, for the shapes at hand.

A resize reruns no pass. It evaluates the graph's size expressions and lays the buffers out again,
in stages: stage 0 from the call's parameters, and one more after each node that finds late sizes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from opruntime.backends._slots import SizeTable, point_at, set_size, slot_of
from opruntime.ir.kernel import Buffer, Home, Ref
from opruntime.ir.symbolic import Expr, Polynomial, Size, Symbol, compile_expressions, expressions_in, parts
from opruntime.kernels._planner import MemoryPlanner
from opruntime.kernels.arena import Arena
from opruntime.kernels.nodes import KernelNode


class Stage:
    """The sizes that become known together, and the buffers and results that have those sizes."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.positions: list[int] = []  # in the size table
        self.lifetimes: list[tuple[Buffer, int, int]] = []
        self.outside_arena: list[Buffer] = []
        self.results: list[int] = []
        self.current: tuple[Any, ...] | None = None  # the values of `atoms` that it is laid out for
        self.bytes = 0

    def prepare(self, plan: "Plan") -> None:
        expressions = [plan.sizes.expressions[position] for position in self.positions]
        self.atoms = plan.atoms(expressions)
        self.layout_atoms = plan.atoms([buffer.count for buffer, _, _ in self.lifetimes])
        self.evaluate = compile_expressions(self.atoms, expressions) if expressions else None
        self.planner = MemoryPlanner(
            [(slot_of(b), b.count, first, last) for b, first, last in self.lifetimes], plan.sizes
        )


class Plan:
    """`parameters` are the expressions whose values a call supplies."""

    def __init__(
        self, inputs: Sequence[Ref], nodes: Sequence[KernelNode], results: Sequence[Ref], sizes: SizeTable, arena: Arena
    ) -> None:
        self.sizes = sizes
        self.arena = arena
        self.results = results
        self.stages = [Stage(0)]
        self.stage_after: dict[KernelNode, Stage] = {}
        self._symbol_stages: dict[Symbol, int] = {}
        for node in nodes:
            if node.is_host and (symbols := node._spec.attributes[0].defines):
                self._symbol_stages.update(dict.fromkeys(symbols, len(self.stages)))
                self.stage_after[node] = Stage(len(self.stages))
                self.stages.append(self.stage_after[node])
        self._sort_buffers(_lifetimes(nodes, [*inputs, *results]))
        for index, ref in enumerate(results):
            self.stage_of(*expressions_in(ref.shape)).results.append(index)
        for position, expression in enumerate(sizes.expressions):
            self.stage_of(expression).positions.append(position)
        for stage in self.stages:
            stage.prepare(self)
        described = expressions_in((*inputs, *results))
        if sizes.expressions or described or any(node.is_host for node in nodes):
            described += [size for node in nodes for size in node._expressions()]
        self.parameters = [a for a in self.atoms(sizes.expressions + described) if a not in self._symbol_stages]

    def _sort_buffers(self, lifetimes: dict[Buffer, list[int]]) -> None:
        device = self.arena.device
        for buffer, (first, last) in lifetimes.items():
            stage = self.stages[0]
            if isinstance(buffer.count, Expr):
                self.sizes.position(buffer.count)
                stage = self.stage_of(buffer.count)
            if buffer.home is Home.ARENA:
                stage.lifetimes.append((buffer, first, last))
            elif buffer.home is Home.CONSTANT:
                contents = device.constant(buffer.contents)
                point_at(slot_of(buffer), device.address(contents), contents)
            elif isinstance(buffer.count, Expr):
                stage.outside_arena.append(buffer)

    def stage_of(self, *sizes: Size) -> Stage:
        symbols = [symbol for size in sizes if isinstance(size, Expr) for symbol in size.symbols]
        return self.stages[max([self._symbol_stages.get(symbol, 0) for symbol in symbols], default=0)]

    def atoms(self, sizes: Iterable[Size]) -> list[Expr]:
        """The parameters and late symbols that these sizes are made of.

        A parameter is as large as it can be, so that `t % 8` makes eight plans and not one for every `t`.
        """
        found: dict[Expr, None] = {}
        pending = [size for size in dict.fromkeys(sizes) if isinstance(size, Expr)]
        while pending:
            size = pending.pop()
            if isinstance(size, Polynomial) or (self.stage_of(size).index and not isinstance(size, Symbol)):
                pending += parts(size)
            else:
                found[size] = None
        return list(found)

    def resize(self, stage: Stage) -> None:
        """Bring the stage up to date with `sizes.known`."""
        known = self.sizes.known
        values = tuple([known[atom] for atom in stage.atoms])
        if values == stage.current:
            return
        stage.current = None
        if stage.evaluate is not None:
            self.sizes.assign(stage.positions, stage.evaluate(*values))
        for buffer in stage.outside_arena:
            set_size(buffer.slot, self.sizes.at(self.sizes.position(buffer.count)) * buffer.dtype.itemsize)
        stage.bytes = stage.planner.lay_out()
        if stage.lifetimes:
            block = self.arena.reserve(stage.index, stage.bytes)
            stage.planner.place(self.arena.device.address(block), block)
        stage.current = values

    def forget_addresses(self) -> None:
        for stage in self.stages:
            stage.current = None


def _lifetimes(nodes: Sequence[KernelNode], ends: Sequence[Ref]) -> dict[Buffer, list[int]]:
    """The first and the last node that touch each buffer."""
    lifetimes = {ref.buffer: [0, len(nodes)] for ref in ends}
    for index, node in enumerate(nodes):
        for buffer in [ref.buffer for ref in node._reads + node._writes] + node._workspaces:
            lifetimes.setdefault(buffer, [index, index])[1] = index
    return lifetimes
