"""From a graph to the kernels that compute it on one device, in the order in which they run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from opruntime.backends.base import Device
from opruntime.errors import AssumptionFailed
from opruntime.ir.graph import Composite, Graph, Input, Value
from opruntime.ir.kernel import Home, Instruction, Jump, KernelSpec, Level, Loop, Ref
from opruntime.passes._fusion import fuse
from opruntime.passes._loops import kernel_specs
from opruntime.passes._recomputation import recompute_cheap_values
from opruntime.passes._walks import nodes_of, primitives_of
from opruntime.passes.buffers import Check, LoweredGraph, assign_buffers
from opruntime.passes.early_checks import check_before_writing
from opruntime.passes.epilogues import fuse_epilogues
from opruntime.passes.formulas import spell_out
from opruntime.passes.journals import with_journals
from opruntime.passes.launches import gather_loops, loop_small_products
from opruntime.passes.packing import pack_shared_operands
from opruntime.passes.products import improve_products
from opruntime.passes.statements import Policy
from opruntime.primitives.control import Branch, Control, Guard
from opruntime.primitives.control import Loop as ControlLoop
from opruntime.primitives.host import LibraryCall
from opruntime.primitives.matmul import MATMUL
from opruntime.primitives.reductions import REDUCTIONS
from opruntime.primitives.views import BARRIER, INDEX


def convert(
    graph: Graph, device: Device, may_share: Policy | None = None, reads_sizes: bool = False
) -> tuple[LoweredGraph, list[KernelSpec]]:
    """`may_share` limits fusion to the statements that it allows in one kernel.

    `reads_sizes` says that late sizes will stay on the device where they can.
    """
    if os.environ.get("OPRUNTIME_FUSE") == "0":
        may_share = lambda statement, other: False  # noqa: E731
    lowered, specs = _Converter(device, may_share, reads_sizes).convert(graph)
    if device.panel_bytes and not may_share:
        specs = pack_shared_operands(specs, device.panel_bytes)
    if graph.writes and device.undoes_writes:
        specs = with_journals(specs, lowered.inputs)
    is_checked = False
    for spec in specs:
        spec.after_check = is_checked
        is_checked = is_checked or "check_index" in spec.names or "guard" in spec.names
    return lowered, specs


def _may_hold_attention(graph: Graph, shortest: int) -> bool:
    """Whether products take and give something of the shape of a maximum's operand, which is large enough."""
    shapes = {node.operands[0].shape for node in nodes_of(graph, {REDUCTIONS["maximum"]})}
    peaked = {shape for shape in shapes if all(type(size) is not int or size >= shortest for size in shape[-2:])}
    products = nodes_of(graph, {MATMUL}) if peaked else []
    return bool(peaked & {node.operands[0].shape for node in products} & {node.outputs[0].shape for node in products})


class _Converter:
    """The passes see a guard, a branch or a loop as a host node. Afterwards its own kernels take that node's place."""

    def __init__(self, device: Device, may_share: Policy | None, reads_sizes: bool) -> None:
        self.device, self.may_share = device, may_share
        self.may_view_rows, self.views_rows = reads_sizes and not may_share, False
        self.checks: list[Check] = []
        self.labels = count()

    def convert(self, graph: Graph, places: Sequence[Ref] | None = None) -> tuple[LoweredGraph, list[KernelSpec]]:
        lowered, specs = self._run_passes(graph, places)
        return lowered, [part for spec in specs for part in (self._parts(spec) if spec.op == "host" else (spec,))]

    def _run_passes(self, graph: Graph, places: Sequence[Ref] | None) -> tuple[LoweredGraph, list[KernelSpec]]:
        device, may_share = self.device, self.may_share
        primitives = primitives_of(graph)
        if any(isinstance(primitive, Composite) for primitive in primitives):
            graph = spell_out(graph, device.has_kernel)
        if any(isinstance(primitive, Control) for primitive in primitives):
            from opruntime.passes.loop_motion import move_out_of_loops  # most steps never load these
            from opruntime.passes.loop_rows import carry_rows

            graph = carry_rows(graph if may_share else move_out_of_loops(graph), device.xp)
        if self.views_rows:
            from opruntime.passes.row_views import view_rows  # nor this

            graph = view_rows(graph)
        if may_share is None:
            if any(primitive.image_operands for primitive in primitives):
                from opruntime.passes.convolutions import fuse_into_convolutions  # nor this

                graph = fuse_into_convolutions(graph)
            if MATMUL in primitives and _may_hold_attention(graph, device.shortest_blocked_attention):
                from opruntime.passes.attention import fuse_attention  # nor this

                graph = fuse_attention(graph, device.shortest_blocked_attention)
            graph = recompute_cheap_values(fuse_epilogues(graph, device.has_epilogues))
        lowered = assign_buffers(graph if may_share else check_before_writing(graph), device, self.checks, places)
        statements = lowered.statements if may_share else improve_products(lowered.statements)
        # These passes keep values for longer, which is what a user of `recompute` has asked us not to do.
        saves_launches = device.has_costly_launches and not may_share and BARRIER not in primitives
        groups = fuse(
            loop_small_products(statements) if saves_launches else statements, device.max_loop_operands, may_share
        )
        lowered.statements = []
        if saves_launches:
            specs = kernel_specs(groups, 1, device.max_loop_operands)
            return lowered, gather_loops(specs, device.max_kernel_loops, 6 * device.max_loop_operands)
        return lowered, kernel_specs(groups, 1 if may_share else device.max_kernel_loops, device.max_loop_operands)

    def _parts(self, spec: KernelSpec) -> list[KernelSpec]:
        primitive = spec.attributes[0]
        if isinstance(primitive, Guard):
            spec = self._guard(spec, primitive)
        elif isinstance(primitive, LibraryCall) and primitive.routine and self.device.name == "cpu":
            spec = self._linalg(spec, primitive.routine)
        if not isinstance(primitive, Control):
            spec.was_opaque = True
            return [spec]
        condition, *operands = spec.inputs
        is_branch = isinstance(primitive, Branch)
        outer = self.views_rows
        if self.may_view_rows and not is_branch:
            from opruntime.passes.row_views import suits_row_views  # most steps never load it

            self.views_rows = suits_row_views(primitive.subgraphs[0])
        bodies = [self._inlined(graph, operands, spec.outputs, is_branch) for graph in primitive.subgraphs]
        self.views_rows = outer
        on_host = not self.device.captures_jumps or any(part.is_host for body in bodies for part in body)
        start, middle, end = (next(self.labels) for _ in range(3))

        def jump(name: str, tested: list[Ref], label: int, target: int, when: bool) -> KernelSpec:
            return KernelSpec("jump", tested, [], Jump(label, target, when, on_host), spec.line, names=[name])

        first = jump(primitive.name, [condition], start, middle, False)
        if is_branch:
            otherwise, last = jump("else", [], middle, end, True), jump("end", [], end, end, False)
            return [first, *bodies[0], otherwise, *bodies[1], last]
        first.outputs = spec.outputs  # what it carries is live from here
        specs = [first, *bodies[0], jump("repeat", [condition], middle, start, True)]
        iterations = primitive.iterations if isinstance(primitive, ControlLoop) else None
        if iterations is None or self.may_share or not any(part.op == "matmul" for part in specs):
            return specs
        from opruntime.passes.side_by_side import side_by_side  # most steps never load it

        return side_by_side(specs, iterations, self.device.loop_threads, self.device.panel_bytes)

    def _inlined(self, graph: Graph, operands: list[Ref], outputs: list[Ref], is_branch: bool) -> list[KernelSpec]:
        """To a subgraph, the memory of the graph around it is the caller's, and its outputs are writes to that."""
        own = outputs if is_branch else outputs[:1]  # a loop's other outputs are its first operands
        inputs = [*[Input(Value(ref.shape, ref.dtype), ref.strides, "") for ref in own], *graph.inputs]
        writes = {given.value: output for given, output in zip(inputs, graph.outputs, strict=False)}
        homes = {ref.buffer: ref.buffer.home for ref in own + operands if ref.buffer.home is not Home.CONSTANT}
        for buffer in homes:
            buffer.home = Home.INPUT
        specs = self.convert(Graph(inputs, graph.nodes, writes=writes), own + operands)[1]
        for buffer, home in homes.items():
            buffer.home = home
        return specs

    def _linalg(self, spec: KernelSpec, name: str) -> KernelSpec:
        from opruntime.backends.cpu.linalg import routine_for  # most steps never load it

        if (routine := routine_for(name, spec.inputs + spec.outputs)) is None:
            return spec
        if routine.failure:
            self.checks.append(Check(np.linalg.LinAlgError, routine.failure, spec.line))
        fault_code = len(self.checks) if routine.failure else 0
        return replace(spec, op="linalg", attributes=(routine, fault_code))

    def _guard(self, spec: KernelSpec, guard: Guard) -> KernelSpec:
        """0 is a valid index for the size 1 alone. In a launch of its own, it keeps its order among the checks."""
        message = guard.message.replace("{", "{{").replace("}", "}}")
        self.checks.append(Check(partial(AssumptionFailed, guard=guard.label), message, spec.line))
        steps = [
            ("load", np.dtype(bool), (), spec.inputs[0]),
            ("cast", INDEX, (0,), None),
            ("literal", INDEX, (), INDEX.type(0)),
            ("check_index", INDEX, (2, 1), len(self.checks)),
        ]
        loop = Loop((), 0, tuple([Instruction(*step, Level.SCALAR) for step in steps]))
        return KernelSpec("fused", spec.inputs, [], (loop,), spec.line, names=["guard"])
