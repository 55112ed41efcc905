"""The tracer that decides which loops roll. See Note [Rolling] in `loops.py`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opruntime.errors import DeviceError, LimitError, at_line, is_from_signal
from opruntime.ir.symbolic import Expr, Size, hint, symbols_of
from opruntime.jit._steps import ABSENT
from opruntime.jit.calls import CallTracer
from opruntime.jit.interpreter import Frame, Raised
from opruntime.jit.places import Place, Stop, Unlike
from opruntime.jit.rolling import either, flow, identities, lists
from opruntime.jit.rolling.bodies import Body
from opruntime.jit.rolling.forks import fork
from opruntime.jit.rolling.iterations import iterate
from opruntime.jit.rolling.iterators import ends_quietly, items_expected, items_left
from opruntime.jit.rolling.loops import Roller
from opruntime.jit.stand_ins import Bound, Cursor, Either
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import logical_not
from opruntime.tracing.held_numbers import value_of
from opruntime.tracing.ranges import Counter, is_late, is_nonnegative, split
from opruntime.tracing.trace import SizeMustBeStatic

# Work is counted in nodes. Unrolled iterations fuse with each other, so rolling has to save enough of the first call.
_LEAST_WORK = 250
_WORK_FOR_FEW_ITERATIONS = 2000
_MOST_UNROLLED_WORK = 10_000  # a GPU waits at each iteration of a `Loop`, so it unrolls up to this
_WORK_FOR_A_LOOP = 200
_FEWEST_ITERATIONS = 4
_OPERATIONS_FOR_A_NODE = 16
_MOST_PEELED = _TRIALS_FOR_A_LOOP = 3
_UNCOUNTED = -(2**62)  # operations of a frame: a plain run does more, so no count leads it to the block's end


@dataclass
class _Visit:
    work: int  # of the trace, when the loop began
    iterations: int = 0
    may_roll: bool = True


def _has_room(gap: Size, counter: Counter | None) -> bool:
    """The end of its iterator shortens even a loop that nothing else may."""
    if counter is None:
        return is_nonnegative(gap)
    outer, counter.may_shorten = counter.may_shorten, True
    try:
        return is_nonnegative(gap, shortens=True)
    finally:
        counter.may_shorten = outer


class RollingTracer(CallTracer):
    fewest_iterations = 16

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._work_of_loops = 0
        self.unrolled_notes: list[str] = []  # for `explain`
        self._visits: dict[tuple[Frame, int], _Visit] = {}
        self._unrolled: set[Any] = set()  # the loops that have failed to roll, by the calls that lead to each

    def _work(self) -> int:
        return len(self.trace.graph.nodes) + self.operations // _OPERATIONS_FOR_A_NODE + self._work_of_loops

    def enter_loop(self, frame: Frame) -> None:
        self._visits.pop((frame, frame.pc + 1), None)

    def begin_iteration(self, frame: Frame, is_for: bool) -> None:
        visit = self._visits.get((frame, frame.pc)) or self._visits.setdefault((frame, frame.pc), _Visit(self._work()))
        done, visit.iterations = visit.iterations, visit.iterations + 1
        remaining = items_expected(frame.stack[-1]) if is_for else None
        if remaining == 0:
            return
        expected = done if remaining is None else hint(remaining)
        work = expected * (self._work() - visit.work) // max(done, 1)
        if visit.may_roll and self.trace.history.rolls:
            least = self._least_work(frame, remaining, expected)
            is_unseen = not done and (least <= _LEAST_WORK or expected >= self.fewest_iterations)
            is_left = not done and self._may_be_left(frame, is_for)
            if (work >= least or is_unseen or is_left) and self._rolled(
                frame, visit, (least - work) / max(expected, 1)
            ):
                return
        if self.may_stop and done > 1 and is_for and work > _MOST_UNROLLED_WORK:
            self.stop_at = self.number + 1  # from there on, each iteration is a block

    def _least_work(self, frame: Frame, remaining: Size | None, expected: int) -> float:
        """For which a loop rolls. It is traced again for each iteration of the loops around it."""
        if is_late(remaining):
            return 0
        if expected < (2 if isinstance(remaining, Expr) else _FEWEST_ITERATIONS):
            return math.inf
        if self.trace.device.name != "cpu":
            return _MOST_UNROLLED_WORK
        if isinstance(remaining, Expr):
            return 0  # or each new length would need a trace
        held = [item for outer in self.frames for item in outer.stack if type(item) in (Cursor, zip)]
        around = [items_left(item) or 0 for item in held if not (frame.stack and item is frame.stack[-1])]
        repeats = math.prod(_TRIALS_FOR_A_LOOP if is_late(size) else hint(size) + 1 for size in around)
        return min(
            _WORK_FOR_FEW_ITERATIONS / max(repeats, 1), _LEAST_WORK if expected >= self.fewest_iterations else math.inf
        )

    def _may_be_left(self, frame: Frame, is_for: bool) -> bool:
        """A branch on a value can leave only a loop that rolls, or else a block."""
        extent = flow.loops_of(frame.code).get(frame.pc - 1) if self.is_rolling or not is_for else None
        return bool(extent and self.trace.device.name == "cpu" and flow.may_be_left(frame.code, extent))

    def _rolled(self, frame: Frame, visit: _Visit, least: float) -> bool:
        """Roll the loop, unless an iteration proves to be less than `least` work, and to have no branch on a value."""
        extent = flow.loops_of(frame.code).get(frame.pc - 1)
        route = *[(outer.code, outer.pc) for outer in self.frames], *[not x.counter for x in self.iterations]
        visit.may_roll = False
        if not extent or flow.yields(frame.code, extent) or route in self._unrolled:
            return False
        if not self.depth:  # it counts as an operation, so that a block can be made to end before it
            if self.stop_at == self.number + 1:
                return False
            self.number += 1
        is_for, has_left = frame.code.instructions[extent.start][1], False
        with self._rolling():
            for peeled in range(_MOST_PEELED + 1):
                roller = Roller(self, frame, extent, has_left)
                remaining = items_left(frame.stack[-1]) if is_for else None
                try:
                    before = self._work()
                    roller.try_next()
                    work = self._work() - before + len(roller.next.trial.region.nodes)
                    if work < least and not (peeled or roller.next.has_forked):
                        visit.may_roll = True
                        return False
                    body = roller.body(has_peeled=peeled > 0)
                    if body.may_leave and is_for and not ends_quietly(frame.stack[-1]):
                        raise Stop
                    following = body.record(remaining)
                except BaseException as error:
                    if not self._is_failure(error):
                        raise
                    if type(error) is Unlike and roller.may_peel and peeled < _MOST_PEELED:
                        self._note_rolled(frame)  # since its branches are merged
                        has_left = iterate(self, frame, extent).is_taken
                        continue
                    if has_left is not False or (self.iterations and is_late(remaining)):
                        raise Unlike if type(error) is Unlike else Stop(str(error)) from None  # nor can it be unrolled
                    if not self.iterations and (remaining is not None or roller.next.has_forked):
                        reason = str(error) if isinstance(error, Stop) else ""
                        note = at_line("loop not rolled", frame.code.lines[extent.start + 1])
                        self.unrolled_notes.append(f"{note}, for {reason or 'iterations that are not alike'}")
                    break
                self._finish(frame, extent, body, following)
                return True
        self._unrolled.add(route)
        return False

    def _note_rolled(self, frame: Frame) -> None:
        self.trace.history.has_rolled = True
        frame.operations = _UNCOUNTED

    def _finish(self, frame: Frame, extent: range, body: Body, following: int) -> None:
        self._note_rolled(frame)
        self._work_of_loops += _WORK_FOR_A_LOOP
        body.finish()
        if any(iterate(self, frame, extent).is_taken is not False for _ in range(following)):
            raise Stop("a loop that is left early")
        self._visits[frame, frame.pc], way_out = _Visit(self._work()), body.iteration.way_out
        if body.may_leave:
            frame.pc, frame.stack[:] = way_out.pc, frame.stack[: len(frame.stack) - way_out.dropped]
        else:
            frame.pc = extent.start  # the rest may be another loop

    def _is_failure(self, error: BaseException) -> bool:
        if is_from_signal(error) or is_from_signal(error.__cause__):
            return False
        is_ours = isinstance(error, DeviceError | LimitError | SizeMustBeStatic)
        return (isinstance(error, Stop | Raised | Exception) and not is_ours) or id(error) in self.opaque

    @contextmanager
    def _rolling(self) -> Iterator[None]:
        trace = self.trace
        outer = trace.is_rolling, trace.guards_numbers, trace.may_stop, state.line
        state.line = self.line()
        trace.is_rolling, trace.guards_numbers, trace.may_stop = True, not trace.history.has_failed, False
        self.depth += 1
        self.watching(self)  # so that `call_watching` is asked at all
        self.is_undone = False
        try:
            yield
        except Raised as raised:
            raise Stop from raised.args[0]
        finally:
            self.depth -= 1
            trace.is_rolling, trace.guards_numbers, trace.may_stop, state.line = outer

    def has_item(self, cursor: Cursor) -> bool:
        gap = items_left(cursor) - 1  # type: ignore[operator]
        if not (self.is_rolling and is_late(gap)):
            return super().has_item(cursor)
        iteration = self.iterations[-1] if self.iterations else None
        counter = iteration.counter if iteration else None
        is_own = counter is not None and counter in symbols_of([gap])
        if self.natively(_has_room, [gap, counter if is_own else None]):
            return True
        if self.natively(is_nonnegative, [-gap - 1]):
            return False
        line = split(gap, counter) if counter else (-1, gap)
        is_first = iteration is not None and not iteration.limiter and (counter is None or counter.count is None)
        if not (iteration and is_first and line and line[0] == -1 and is_late(line[1]) and iteration.is_fixed(line)):
            raise Unlike if is_own else Stop("a loop whose length only a run finds")
        iteration.limiter = cursor
        if counter:
            counter.count, counter.upper_bound = line[1] + 1, line[1]
        return True

    def fork(self, frame: Frame, truth: Any, target: int, is_jump: bool) -> Frame | None:
        for iteration in self.iterations:
            iteration.has_forked = True
        condition = value_of(truth.expr)
        return fork(self, frame, condition if is_jump else logical_not(condition), target)

    def before_use(self, item: Any) -> None:
        if type(item) is list:
            lists.put_items_in(self, item)
        elif type(item) is not Place or id(item) in self.growths or lists.Rows in map(type, self.heap.appended(item)):
            raise Stop if type(item) in (Place, Either) else Unlike

    def before_comparing_identities(self, a: Any, b: Any) -> None:
        identities.check_comparison(self, a, b)

    def call_watching(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function = self.value(function)
        if type(function) is Bound and function.function is list.append:
            function, operands = list.append, [function.owner, *operands]
        identities.check_call(self, function, operands)
        shown = [x.shown if type(x) is Place and x.shown is not ABSENT else x for x in operands]
        is_on_list = shown and type(shown[0]) in (list, Place) and id(shown[0]) in self.watched
        result = lists.operate(self, function, shown[0], operands[1:], keywords) if is_on_list else NotImplemented
        if result is not NotImplemented:
            return result
        if function is zip or function is enumerate:
            operands = [self._iterable(x) for x in operands]
        if Either in map(type, operands):
            operands = either.as_scalars(self, function, shown)
        if Either not in map(type, operands) or not either.looks_at_numbers(function, shown):
            return self.call(function, operands, keywords)
        if self.may_stop:
            raise Stop
        with self._rolling():
            return either.call_with_both(self, function, shown, keywords)

    def _iterable(self, item: Any) -> Any:
        is_watched = type(item) is list and id(item) in self.watched
        found = lists.operate(self, iter, item, (), {}) if is_watched else NotImplemented
        return item if found is NotImplemented else found
