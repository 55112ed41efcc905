"""Splits an execution order at the nodes that Python runs, on array views of the cached addresses."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from opruntime.backends import device_of
from opruntime.backends._slots import slot_of
from opruntime.backends.base import Array, Binding
from opruntime.errors import AssumptionFailed, at_line
from opruntime.ir.kernel import Home, Jump, KernelSpec, Ref
from opruntime.ir.symbolic import compile_expressions
from opruntime.kernels._replay import Segment
from opruntime.kernels.nodes import KernelNode
from opruntime.kernels.plan import Plan
from opruntime.primitives.host import Allocate


def split(order: list[KernelNode], plan: Plan, binding: Binding, *, captures: bool) -> list[Segment]:
    """Each node that the host runs is a segment, and so is each stretch of launches between two of them."""
    on_host = {at for at, node in enumerate(order) if node.is_host or (node.spec.op == "jump" and not captures)}
    segments: list[Segment] = []
    jumps = {}
    for start, stop in pairwise(sorted({0, len(order), *on_host, *[at + 1 for at in on_host]})):
        nodes, spec = order[start:stop], order[start].spec
        atoms = plan.atoms_of(nodes)
        bind: Any = None
        if spec.op == "host" and isinstance(spec.attributes[0], Allocate):
            bind = partial(_bind_allocation, spec, plan, binding)
        elif spec.op == "host":
            call = _HostCall(nodes[0], plan, binding)
            bind = call.bind
            if call.primitive.defines:  # it finds its own sizes too late for a key
                atoms = [atom for atom in atoms if plan.stage_of(atom) is not call.stage]
        elif start in on_host:
            bind, jumps[len(segments)] = partial(_bind_jump, spec, plan, binding), Jump(*spec.attributes)
        segments.append(Segment(nodes, atoms, plan.sizes.known, bind))
    places = {jump.label: at for at, jump in jumps.items()}
    for at, jump in jumps.items():
        segments[at].target = places[jump.target]
    return segments


def _viewer(ref: Ref, plan: Plan) -> Callable[[], Array]:
    """What gives an array over `ref` in the current plan, wherever its input or result lies by then."""
    slot, dtype, device = slot_of(ref.buffer), ref.dtype, plan.arena.device
    shape, strides, offset = plan.sizes.value((ref.shape, ref.strides, ref.offset))
    strides = tuple([stride * dtype.itemsize for stride in strides])

    def view() -> Array:
        if 0 in shape:
            return device.xp.empty(shape, dtype)
        return device.view(slot.owner, slot.ptr + offset * dtype.itemsize, dtype, shape, strides)

    if ref.buffer.home in (Home.INPUT, Home.RESULT):
        return view
    fixed = view()
    return lambda: fixed


def _bind_jump(spec: KernelSpec, plan: Plan, binding: Binding) -> Callable[[], bool]:
    """What tells, in the current plan, whether the jump is taken."""
    condition = _viewer(spec.inputs[0], plan) if spec.inputs else lambda: True
    when, waits = Jump(*spec.attributes).when, bool(spec.inputs) or spec.after_check

    def is_taken() -> bool:
        if waits:
            binding.wait()
        return bool(condition()) is when

    return is_taken


def _bind_allocation(spec: KernelSpec, plan: Plan, binding: Binding) -> Callable[[], None]:
    table, ranks = _viewer(spec.inputs[0], plan)(), spec.attributes[0].ranks
    ends = pairwise(accumulate(ranks.values(), initial=0))
    shapes = [(index, table[start:stop]) for index, (start, stop) in zip(ranks, ends, strict=True)]

    def allocate() -> None:
        for index, shape in shapes:
            binding.place_result(index, tuple(shape.tolist()))

    return allocate


class _HostCall:
    """A node of a `HostPrimitive`."""

    def __init__(self, node: KernelNode, plan: Plan, binding: Binding) -> None:
        self.node, self.plan, self.binding = node, plan, binding
        self.primitive, self.sizes = node.spec.attributes
        self.atoms = plan.atoms(self.sizes)
        self.evaluate: Any = self.atoms and compile_expressions(self.atoms, self.sizes)
        self.stage = plan.stage_of(*self.primitive.defines)

    def bind(self) -> Callable[[], None]:
        """What runs it in the current plan."""
        primitive, plan, spec, wait = self.primitive, self.plan, self.node.spec, self.binding.wait
        inputs = [_viewer(ref, plan) for ref in spec.inputs]
        fixed = [] if primitive.defines else [_viewer(ref, plan) for ref in spec.outputs]

        def run() -> None:
            wait()
            sizes = self.evaluate(*map(plan.sizes.known.get, self.atoms)) if self.atoms else self.sizes
            results, outputs = primitive.run(*[view() for view in inputs], *sizes), fixed
            if primitive.defines:
                self._define(results[len(spec.outputs) :])
                outputs = [_viewer(ref, plan) for ref in spec.outputs]
            for view, result in zip(outputs, results, strict=False):
                self._store(result, view())

        return run

    def _define(self, numbers: Sequence[Any]) -> None:
        """Take the late sizes, and lay out what depends on them."""
        self.plan.sizes.known.update(zip(self.primitive.defines, numbers, strict=True))
        try:
            for index, shape in self.stage.select(self.plan).results:
                self.binding.place_result(index, shape)
        except (ArithmeticError, MemoryError, ValueError):
            self.plan.check_guards(self.stage)  # a size such as `n - 3` may make sense only where they hold
            raise

    def _store(self, result: Array, target: Array) -> None:
        if result.shape != target.shape or result.dtype != target.dtype:
            problem = f"{self.primitive.name} gave {result.dtype}{result.shape}, not {target.dtype}{target.shape}"
            raise (AssumptionFailed if self.primitive.assumes else ValueError)(at_line(problem, self.node.line))
        device = self.plan.arena.device
        target[...] = result if device_of(result) is device else device.upload(result)
