"""One iteration of a loop, traced by itself or on trial."""

from collections.abc import Mapping, Sequence
from types import CellType
from typing import Any

from opruntime.ir.graph import Value
from opruntime.ir.symbolic import expressions_in, symbols_of
from opruntime.jit.interpreter import Frame
from opruntime.jit.rolling import flow
from opruntime.jit.rolling.gains import Gain
from opruntime.jit.rolling.samples import Sample
from opruntime.jit.rolling.trials import Exit, Spot, Trial, run_until
from opruntime.jit.stand_ins import Cursor
from opruntime.jit.tracer import Tracer
from opruntime.tracing.ranges import Counter


def iterate(t: Tracer, frame: Frame, extent: range) -> Exit:
    """Trace from just after the loop's head to just after it again. A run that leaves the loop comes there too."""
    way_out, outer = Exit(*flow.exit_of(frame.code, extent), frame.stack[:], t.made(CellType(False))), t.exits
    t.exits = outer | {(frame, extent.start): way_out}
    try:
        run_until(t, frame, (extent.start,), extent)
    finally:
        t.exits = outer
    frame.pc += 1
    return way_out


class Iteration:
    """One iteration, on trial. With a `counter` it is any iteration, and otherwise the next."""

    way_out: Exit

    def __init__(self, t: Tracer, frame: Frame, extent: range, carried: Sequence[Value] = ()) -> None:
        self._t, self._frame, self._extent = t, frame, extent
        self.trial = Trial(t, frame, carried)
        self.counter: Counter | None = None
        self.has_forked = False
        self.limiter: Cursor | None = None  # if only a run finds whether it has another item
        self.ends: dict[Spot, Sample] = {}
        self.gains: dict[int, Gain] = {}  # by the id of the list
        self.operations = self.numpy_time = 0
        self._serial = Counter().serial

    def run(self) -> None:
        t = self._t
        operations, numpy_time = t.operations, t.numpy_time
        t.iterations.append(self)
        try:
            self.way_out = iterate(t, self._frame, self._extent)
        finally:
            t.iterations.pop()
            self.operations, self.numpy_time = t.operations - operations, t.numpy_time - numpy_time
            t.numpy_time = numpy_time

    def note_changes(self, spots: Sequence[Spot], stand_ins: Mapping[int, int]) -> None:
        """`stand_ins` has, by id, how many entries each list was given that only stand for its last ones."""
        t = self._t
        changed, growths = self.trial.changes(self.way_out)
        self.ends = {spot: Sample(t, spot.get(t)) for spot in dict.fromkeys([*spots, *changed])}
        gains = [Gain(t, self.trial, owner, added[stand_ins.get(id(owner), 0) :]) for owner, added in growths]
        self.gains = {id(gain.owner): gain for gain in gains if gain.entries}

    def is_fixed(self, item: Any) -> bool:
        """Whether the sizes in it are the same in each iteration."""
        return all(symbol.serial < self._serial or not symbol.is_late for symbol in symbols_of(expressions_in(item)))
