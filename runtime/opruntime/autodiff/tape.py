"""The tape. Its backward pass applies primitives, so it is recorded under `jit` and by outer tapes.

Note [Other threads]. A tape records the primitives of its own thread. What another thread computes meanwhile from a
tracked value is a stray: the tape tracks it too, with an entry that has no gradient. So a loss that depends on a stray
is refused, while a thread that merely uses the same weights is left alone, and the tape keeps none of its arrays.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

from opruntime.autodiff._backward import Entries, kept, outline, run_backward
from opruntime.autodiff.invariance import without_idle_maxima
from opruntime.errors import Line, TraceError, at_line
from opruntime.ir.graph import Node, Primitive, Value
from opruntime.primitives._dispatch import open_tapes, tapes_abroad
from opruntime.primitives.dispatch import Recorder, state, using
from opruntime.primitives.views import IDENTITY, STOP_GRADIENT

__all__ = ["GradientTape", "hidden_from", "kept", "outline"]


class _Stray(Primitive):
    name = "work on another thread"
    foldable = False

    def saves(self, position: int, *attributes: Any) -> Sequence[int]:
        return ()

    def backward(self, cotangents: Sequence[Value | None], positions: Sequence[int], node: Node) -> list[Any]:
        raise stray_error(node.line)


def stray_error(line: Line | None) -> TraceError:
    problem = at_line("The gradient would have to go through an op that another thread ran", line)
    return TraceError(f"{problem}. Compute the loss on one thread, or use rt.stop_gradient.")


_STRAY = _Stray()


def _forget_other_threads() -> None:
    for tape in tapes_abroad():
        open_tapes.remove(tape)


os.register_at_fork(after_in_child=_forget_other_threads)


class GradientTape(Entries):
    """Records, while it is in `state.tapes`, the primitives that act on values derived from the watched ones."""

    is_reverse = True  # it keeps what it sees for a backward pass
    was_read = False  # whether a tracked value has been turned into Python numbers
    refusal: Exception | None = None  # of a conversion. It stands even if the code that asked, like brentq, goes on
    arguments: Sequence[Any] = ()  # the `Argument` sources, whose originals it does not watch

    def watch(self, value: Value) -> None:
        self.tracked.add(value.serial)

    @contextmanager
    def open_to_threads(self) -> Iterator[None]:
        """In the block, the tape learns of other threads' work."""
        self.thread = get_ident()
        self.peers: set[int] = set()  # the threads that take gradients of their own, and may read the results
        try:
            open_tapes.append(self)
            yield
        finally:
            if self in open_tapes:
                open_tapes.remove(self)

    def record_stray(
        self, primitive: Primitive, operands: tuple[Value, ...], attributes: tuple[Any, ...], outputs: tuple[Value, ...]
    ) -> None:
        if state.tapes:
            self.peers.add(get_ident())
        if primitive is not STOP_GRADIENT and any(operand.serial in self.tracked for operand in operands):
            self.enter(IDENTITY if primitive is IDENTITY else _STRAY, operands, (), outputs)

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
