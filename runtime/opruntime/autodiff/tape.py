"""The tape. Its backward pass applies primitives, so it is recorded under `jit` and by outer tapes."""

from collections.abc import Sequence

from opruntime._backward import Entries, kept, outline, run_backward
from opruntime.ir.graph import Value
from opruntime.primitives.dispatch import state

__all__ = ["Tape", "kept", "outline"]


class Tape(Entries):
    """Records, while it is in `state.tapes`, the primitives that act on values derived from the watched ones."""

    def watch(self, value: Value) -> None:
        self.tracked.add(value.serial)

    def __enter__(self) -> "Tape":
        state.tapes = (*state.tapes, self)
        return self

    def __exit__(self, *error: object) -> None:
        state.tapes = tuple([tape for tape in state.tapes if tape is not self])

    def backward(
        self, seeds: Sequence[tuple[Value, Value]], watched: Sequence[Value], *, once: bool = False
    ) -> list[Value]:
        """The cotangent of each watched value, given (output, its cotangent) pairs. `once` frees the tape meanwhile."""
        return run_backward(self.entries if once else self.entries.copy(), seeds, watched)
