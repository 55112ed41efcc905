"""The sizes and addresses of one kernel graph, for the shapes at hand.

A resize reruns no pass. It evaluates the graph's size expressions and lays the buffers out again,
in stages: stage 0 from the call's parameters, and one more after each node that finds late sizes.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from opruntime.backends._slots import SizeTable, point_at, set_size, slot_of
from opruntime.errors import too_big
from opruntime.ir.kernel import Buffer, Home, Ref
from opruntime.ir.symbolic import Expr, Polynomial, Size, Symbol, compile_expressions, expressions_in, parts
from opruntime.kernels._planner import MemoryPlanner
from opruntime.kernels._replay import Placement, Placements, ShapeCache
from opruntime.kernels.arena import Arena
from opruntime.kernels.nodes import KernelNode
from opruntime.primitives.host import SizeGuard

_buffer_of = attrgetter("buffer")


class Stage(Placements):
    """The sizes that become known together, and the buffers and results that have those sizes."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.positions: list[int] = []  # in the size table
        self.lifetimes: list[tuple[Buffer, int, int]] = []
        self.outside_arena: list[Buffer] = []
        self.results: list[tuple[int, Ref]] = []

    def prepare(self, plan: "Plan") -> None:
        expressions = [plan.sizes.expressions[position] for position in self.positions]
        shapes = [size for _, ref in self.results for size in ref.shape]
        super().__init__(plan.atoms(expressions + shapes), plan.sizes.known)
        self.layout_atoms = plan.atoms([buffer.count for buffer, _, _ in self.lifetimes])
        self.evaluate = compile_expressions(self.atoms, expressions) if expressions else None
        self.planner = MemoryPlanner([(slot_of(b), b.count, i, j) for b, i, j in self.lifetimes], plan.sizes)
        self.slots = [slot_of(buffer) for buffer in [*self.outside_arena, *(b for b, _, _ in self.lifetimes)]]

    def lay_out(self, plan: "Plan") -> Placement:
        """What `select` does for sizes that it has not seen lately."""
        sizes = plan.sizes
        try:
            if self.evaluate is not None:
                sizes.assign(self.positions, self.evaluate(*[sizes.known[atom] for atom in self.atoms]))
            for buffer in self.outside_arena:
                set_size(buffer.slot, sizes.at(sizes.position(buffer.count)) * buffer.dtype.itemsize)
            needed = self.planner.lay_out()
        except OverflowError as error:
            raise too_big("an array of these sizes") from error
        if self.lifetimes:
            block = plan.arena.reserve(self.index, needed)
            self.planner.place(plan.arena.device.address(block), block)
        if self.index == 0:
            plan.count_shape()
        results = tuple([(index, sizes.value(ref.shape)) for index, ref in self.results])
        return Placement(self.slots, sizes, self.positions, results, needed)


class Plan:
    """`parameters` are the expressions whose values a call supplies."""

    def __init__(
        self, inputs: Sequence[Ref], nodes: Sequence[KernelNode], results: Sequence[Ref], sizes: SizeTable, arena: Arena
    ) -> None:
        self.sizes, self.arena, self.results = sizes, arena, results
        self.stages = [Stage(0)]
        self.late_symbols: dict[Symbol, int] = {}  # with the stage of each
        self._calls = [node.spec.attributes for node in nodes if node.spec.op == "host"]
        for primitive, _ in self._calls:
            if not self.late_symbols.keys() >= set(primitive.defines):  # a branch's gradient repeats its nodes
                self.late_symbols.update(dict.fromkeys(primitive.defines, len(self.stages)))
                self.stages.append(Stage(len(self.stages)))
        self._sort_buffers(lifetimes_in(_steps(nodes), [*inputs, *results]))
        for index, ref in enumerate(results):
            self.stage_of(*ref.shape).results.append((index, ref))
        for position, expression in enumerate(sizes.expressions):
            self.stage_of(expression).positions.append(position)
        for stage in self.stages:
            stage.prepare(self)
        layouts = dict.fromkeys([ref.layout for ref in (*inputs, *results)])
        described = expressions_in((*layouts, *[given for _, given in self._calls]))
        if sizes.expressions or described or self._calls:
            described += [size for node in nodes for size in node.sizes()]
        self.parameters = [a for a in self.atoms(sizes.expressions + described) if a not in self.late_symbols]
        self.resize_count = -1
        self._seen = ShapeCache(self.stages[0].atoms, sizes.known)
        arena.users.add(self)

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

    @property
    def bytes(self) -> int:
        return sum(stage.current.bytes for stage in self.stages if stage.current)

    def stage_of(self, *sizes: Size) -> Stage:
        symbols = [symbol for size in sizes if isinstance(size, Expr) for symbol in size.symbols]
        return self.stages[max([self.late_symbols.get(symbol, 0) for symbol in symbols], default=0)]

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

    def atoms_of(self, nodes: Sequence[KernelNode]) -> list[Expr]:
        """Those that decide the sizes and the arena addresses of these nodes."""
        if not (self.parameters or self.late_symbols):
            return []
        buffers = [buffer for node in _steps(nodes) for buffer in _buffers(node) if buffer.home is Home.ARENA]
        stages = {self.stage_of(buffer.count) for buffer in buffers}
        layouts = [atom for stage in stages for atom in stage.layout_atoms]
        return self.atoms([size for node in nodes for size in node.sizes()] + layouts)

    def count_shape(self) -> None:
        if not self._seen.get():
            self._seen.put(True)
            self.resize_count += 1

    def check_guards(self, stage: Stage) -> None:
        """Run, ahead of their place, the checks of what the trace assumed about the sizes of this stage."""
        for primitive, _ in self._calls:
            if isinstance(primitive, SizeGuard) and self.stage_of(primitive.expression) is stage:
                primitive.run(self.sizes.value(primitive.expression))

    def arena_moved(self) -> None:
        for stage in self.stages:
            stage.clear()


def _buffers(node: KernelNode) -> list[Buffer]:
    return [*map(_buffer_of, node.spec.inputs), *map(_buffer_of, node.spec.outputs), *node.kernel.workspaces]


def _steps(nodes: Sequence[KernelNode]) -> list[KernelNode]:
    """With the parts of each small loop, between two mentions of its own node."""
    return [step for node in nodes for step in ((node, *node.parts, node) if node.parts else (node,))]


def lifetimes_in(nodes: Sequence[KernelNode], ends: Sequence[Ref]) -> dict[Buffer, list[int]]:
    """The first and the last node that need each buffer, in the order of the first."""
    lifetimes = {ref.buffer: [0, len(nodes)] for ref in ends}
    jumps: dict[Any, int] = {}
    for index, node in enumerate(nodes):
        for buffer in _buffers(node):
            lifetimes.setdefault(buffer, [index, index])[1] = index
        if node.spec.op == "jump":
            label, target, *_ = node.spec.attributes
            if target in jumps:  # what enters a loop is needed again by its next iteration
                for span in [lifetimes[x] for inner in nodes[jumps[target] : index] for x in _buffers(inner)]:
                    if span[0] <= jumps[target]:
                        span[1] = max(span[1], index)
            jumps[label] = index
    return lifetimes
