"""The derivatives of a program, from which those of branches and loops are built. See Note [Replays]."""

from collections.abc import Container, Sequence

from opruntime.autodiff.tangents import TangentTape
from opruntime.autodiff.tape import GradientTape, hidden_from
from opruntime.control_flow.programs import Program, Replay, distinct
from opruntime.control_flow.through_views import Shortcuts
from opruntime.errors import trace_error
from opruntime.ir.graph import Node, Value
from opruntime.ir.symbolic import hint, product
from opruntime.primitives.dispatch import is_tracing, state
from opruntime.primitives.views import SLICE

_SMALL_PART = 4


def is_small_slice(node: Node) -> bool:
    """Whether keeping it for the backward pass beats keeping the whole array."""
    if node.primitive is not SLICE:
        return False
    return _SMALL_PART * hint(product(node.outputs[0].shape)) < hint(product(node.operands[0].shape))


def with_tangents(
    program: Program, inputs: Sequence[Value], tangents: Sequence[Value | None], wanted: Container[int]
) -> tuple[list[Value], list[Value | None]]:
    """The outputs, and the tangents of those at the `wanted` places."""
    inputs, tape = distinct(inputs), TangentTape()
    for value, tangent in zip(inputs, tangents, strict=True):
        if tangent:
            tape.seed(value, tangent)
    with tape:
        outputs = Replay(program)(inputs)
    return outputs, [tape.tangent_of(x) if place in wanted else None for place, x in enumerate(outputs)]


class Taped(Replay):
    """A replay under a gradient tape of its own. A node whose outputs are `known` is only noted there, and not run."""

    def __init__(self, program: Program, known: dict[Value, Value] | None = None) -> None:
        super().__init__(program)
        self.tape, self._known, self._shortcuts = GradientTape(), known, Shortcuts()

    def gradients(
        self,
        inputs: Sequence[Value],
        watched: Sequence[int],
        cotangents: Sequence[Value | None],
        sums: dict[int, Value] | None = None,
    ) -> dict[int, Value | None]:
        """The cotangents of the inputs at the `watched` places, added to any `sums` so far."""
        own = {x for x, now in zip(self.program.inputs, inputs, strict=True) if x is not now}
        own.update(x for node in self.program.nodes for x in node.outputs)
        inputs = distinct(inputs)
        with self.tape as tape:
            for place in watched:
                tape.watch(inputs[place])
            outputs = self(inputs)
        seeds = [(inputs[place], total) for place, total in (sums or {}).items()]
        seeds += [(output, cotangent) for output, cotangent in zip(outputs, cotangents, strict=True) if cotangent]
        nodes = state.context.graph.nodes if is_tracing() else []
        start = len(nodes)
        found = tape.backward(seeds, [inputs[place] for place in watched], once=True, zeros=False)
        if any(x in own and not x.constant for node in nodes[start:] for x in node.operands):
            problem = "A gradient rule uses a value of a loop's body or of a branch that is not among its residuals"
            raise trace_error(problem, "Have `fwd` return it, as an array.")
        return dict(zip(watched, found, strict=True))

    def outputs_of(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        known, step = self._known or {}, (node.primitive, tuple(operands), node.attributes)
        is_known = self._known is not None and not node.primitive.defines and all(x in known for x in node.outputs)
        shortcut = self._shortcuts.for_tape(step)
        if is_known or shortcut:
            with hidden_from(self.tape):
                outputs = distinct([known[x] for x in node.outputs] if is_known else super().outputs_of(node, operands))
            self.tape.record(*(shortcut or step), tuple(outputs))
        else:
            outputs = list(super().outputs_of(node, operands))
        self._shortcuts.note(step, outputs)
        return outputs


def refuse_second_run(name: str, nodes: Sequence[Node], program: Program) -> None:
    """`nodes` come from a replay of `program`."""
    own = {node.primitive for node in program.nodes}
    for node in nodes:
        if node.primitive.effect and node.primitive in own:
            problem = f"the gradient of {name} would run {node.primitive.name} a second time"
            raise NotImplementedError(f"{problem}, so call that before the {name}")
