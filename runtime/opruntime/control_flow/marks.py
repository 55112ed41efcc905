"""What `rt.custom_vjp` and `rt.recompute` tell a tape, as nodes of a region, so that a replay can tell its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opruntime.autodiff.journal import journalled
from opruntime.autodiff.tape import hidden_from
from opruntime.control_flow.regions import Shadow
from opruntime.ir.graph import ArrayType, Primitive, Value
from opruntime.primitives.dispatch import apply, state
from opruntime.primitives.views import IDENTITY


class Mark(Primitive):
    """It has no outputs and no effect, so no graph that runs keeps it."""

    name = "mark"
    mergeable = foldable = False

    def infer(self, operands: tuple[Value, ...], *attributes: Any) -> Sequence[ArrayType]:
        return []


BEGIN_RECOMPUTE, END_RECOMPUTE = Mark(), Mark()


class RuleMark(Mark):
    """Its operands are those of `attach_rule`: the rule's own, then the copies, then the outputs."""

    def __init__(self, rule: Primitive, copies: int, outputs: int) -> None:
        self.rule, self._copies, self._outputs = rule, copies, outputs

    def split(self, operands: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value], Sequence[Value]]:
        end = len(operands) - self._outputs
        return operands[: end - self._copies], operands[end - self._copies : end], operands[end:]


def attach_rule(
    rule: Primitive, tape: Any, operands: Sequence[Value], copies: Sequence[Value], count: int
) -> tuple[Value, ...]:
    """New names for `count` results, whose gradient on `tape` is by `rule`.

    `operands` begin with the arguments and then those results, which were computed from `copies` of the arguments
    that the tape does not track.
    """
    with hidden_from(tape):
        outputs = tuple([apply(IDENTITY, (result,)) for result in operands[len(copies) :][:count]])
    if tape is not None and outputs:
        tape.record(rule, tuple(operands), (), outputs)
        if type(tape) is Shadow:
            state.context.apply(RuleMark(rule, len(copies), count), (*operands, *copies, *outputs), ())
    return outputs


@contextmanager
def recomputing() -> Iterator[None]:
    """The innermost gradient computes the block's values again instead of keeping them."""
    tape = next((tape for tape in reversed(state.tapes) if tape.is_reverse), None)
    if type(tape) is Shadow:
        state.context.apply(BEGIN_RECOMPUTE, (), ())
        try:
            yield
        finally:
            state.context.apply(END_RECOMPUTE, (), ())
    elif tape is not None and tape.journal is None:
        with journalled(tape):
            yield
    else:
        yield
