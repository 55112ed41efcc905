"""The tape. Its backward pass applies primitives, so it is recorded under `jit` and by outer tapes."""

from collections.abc import Sequence
from typing import Any

from opruntime.autodiff._backward import Entries, kept, outline, run_backward
from opruntime.autodiff.invariance import without_idle_maxima
from opruntime.ir.graph import Value
from opruntime.primitives.dispatch import Recorder, state, using

__all__ = ["GradientTape", "hidden_from", "kept", "outline"]


class GradientTape(Entries):
    """Records, while it is in `state.tapes`, the primitives that act on values derived from the watched ones."""

    depth = 1  # how many gradients it records for; a traced branch stands in for all that are being taken
    was_read = False  # whether a tracked value has been turned into Python numbers
    arguments: Sequence[Any] = ()  # the `Argument` sources, whose originals it does not watch

    def watch(self, value: Value) -> None:
        self.tracked.add(value.serial)

    def __enter__(self) -> "GradientTape":
        state.tapes = (*state.tapes, self)
        return self

    def __exit__(self, *error: object) -> None:
        state.tapes = tuple([tape for tape in state.tapes if tape is not self])

    def backward(
        self, seeds: Sequence[tuple[Value, Value]], watched: Sequence[Value], *, once: bool = False, zeros: bool = True
    ) -> list[Any]:
        """The cotangent of each watched value, given (output, its cotangent) pairs.

        `once` frees the tape meanwhile. Without `zeros`, a value that no cotangent reaches gets None.
        """
        entries = self.entries if once else self.entries.copy()
        if isinstance(state.context, Recorder):  # eagerly, the proof would cost more than it saves
            entries = without_idle_maxima(entries, {output.serial for output, _ in seeds})
        outer_tapes = state.tapes
        try:
            return run_backward(entries, seeds, watched, zeros)
        finally:
            state.tapes = outer_tapes  # Ctrl-C may have kept a rule from removing a tape of its own


def hidden_from(tape: Any) -> using:
    return using(state.context, tuple([other for other in state.tapes if other is not tape]))
