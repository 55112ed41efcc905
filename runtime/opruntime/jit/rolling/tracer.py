"""The tracer that decides which loops roll. See Note [Rolling] in `loops.py`."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import NoneType
from typing import Any

import numpy as np

from opruntime.errors import DeviceError, LimitError, is_from_signal
from opruntime.ir.symbolic import Size, hint
from opruntime.jit._steps import ABSENT
from opruntime.jit.calls import CallTracer
from opruntime.jit.interpreter import Frame, Generator, Raised
from opruntime.jit.operations import modulo, modulo_in_place
from opruntime.jit.places import Place, Stop, Unbuildable, Unlike
from opruntime.jit.rolling import flow, lists
from opruntime.jit.rolling.forks import fork, merge
from opruntime.jit.rolling.loops import Roller, iterate
from opruntime.jit.rolling.samples import memories_of
from opruntime.jit.stand_ins import Bound, Cursor, Either
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import logical_not
from opruntime.tracing.held_numbers import value_of
from opruntime.tracing.ranges import is_late, is_nonnegative, split
from opruntime.tracing.tensor import Tensor
from opruntime.tracing.trace import SizeMustBeStatic

# Work is counted in nodes. Unrolled iterations fuse with each other, so rolling has to save enough of the first call.
_LEAST_WORK = 250
_WORK_FOR_FEW_ITERATIONS = 2000
_MOST_UNROLLED_WORK = 10_000  # a GPU waits at each iteration of a `Loop`, so it unrolls up to this
_FEWEST_ITERATIONS = 4
_OPERATIONS_FOR_A_NODE = 16
_MOST_PEELED = 3
_ASK_FOR_IDENTITY = (id, np.shares_memory, np.may_share_memory)
_SAME_FOR_EITHER = frozenset(
    getattr(operator, f"{prefix}{name}")
    for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne")
    for prefix in ("", "i")
    if hasattr(operator, f"{prefix}{name}")
)


@dataclass
class _Visit:
    work: int  # of the trace, when the loop began
    iterations: int = 0
    may_roll: bool = True


def _remaining(item: Any) -> Size | None:
    """How many items an iterator has left, as far as that shows."""
    if type(item) is Cursor:
        return (
            item.size - item.position
            if item.size is not None
            else _remaining(item.source)
            if item.apparent_type is enumerate
            else 0
        )
    if type(item) is zip:
        return min(filter(lambda size: size is not None, map(_remaining, item.__reduce__()[1])), key=hint, default=None)  # type: ignore[arg-type]
    if type(item) is Generator and item.frame:
        found = [_remaining(part) for part in (*item.frame.stack, *item.frame.slots[:1]) if type(part) in (Cursor, zip)]
        return max(filter(None, found), key=hint, default=None)
    return 0 if type(item) is Place else None


def _computes(function: Any, operands: list[Any]) -> bool:
    """Whether it looks at a number that it is given. The others only pass it on."""
    if function is operator.setitem:
        return type(operands[2]) is not Either or type(operands[0]) is Tensor
    if any(function is other for other in (operator.call, operator.is_)):
        return False
    is_numeric = type(function) is np.ufunc or getattr(function, "__module__", None) in ("_operator", "math", "numpy")
    return is_numeric or any(function is other for other in (abs, float, int, bool, min, max, modulo, modulo_in_place))


class RollingTracer(CallTracer):
    fewest_iterations = 16

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._visits: dict[tuple[Frame, int], _Visit] = {}
        self._unrolled: set[Any] = set()  # the loops that have failed to roll, by the calls that lead to each

    def _work(self) -> int:
        return len(self.trace.graph.nodes) + self.operations // _OPERATIONS_FOR_A_NODE

    def enter_loop(self, frame: Frame) -> None:
        self._visits.pop((frame, frame.pc + 1), None)

    def begin_iteration(self, frame: Frame, is_for: bool) -> None:
        visit = self._visits.get((frame, frame.pc)) or self._visits.setdefault((frame, frame.pc), _Visit(self._work()))
        done, visit.iterations = visit.iterations, visit.iterations + 1
        remaining = _remaining(frame.stack[-1]) if is_for else None
        is_unknown = remaining is not None and is_late(remaining)
        expected = done if remaining is None else hint(remaining)
        if expected < 2 and not is_unknown:
            return
        least = 0 if is_unknown else self._least_work(expected, type(remaining) not in (int, NoneType))
        work = expected * (self._work() - visit.work) // max(done, 1)
        is_due = work >= least or (not done and expected >= self.fewest_iterations)
        if is_due and visit.may_roll and self._rolled(frame, visit, (least - work) / max(expected, 1), is_unknown):
            self._visits[frame, frame.pc] = _Visit(self._work())
            frame.pc -= 1  # the rest may be another loop
        elif self.may_stop and done > 1 and remaining is not None and work > _MOST_UNROLLED_WORK:
            self.stop_at = self.number + 1  # from there on, each iteration is a block

    def _least_work(self, iterations: int, may_change: bool) -> float:
        """For which a loop rolls."""
        if self.trace.device.name != "cpu":
            return _MOST_UNROLLED_WORK if iterations >= _FEWEST_ITERATIONS else math.inf
        if may_change or iterations >= self.fewest_iterations:
            return 0 if may_change else _LEAST_WORK
        return _WORK_FOR_FEW_ITERATIONS if iterations >= _FEWEST_ITERATIONS else math.inf

    def _rolled(self, frame: Frame, visit: _Visit, least: float, is_unknown: bool) -> bool:
        """Roll the loop, unless an iteration proves to be `least` work or less."""
        extent = flow.loops_of(frame.code).get(frame.pc - 1)
        route = tuple([(outer.code, outer.pc) for outer in self.frames])
        visit.may_roll = False
        if not self.trace.history.rolls or not extent or flow.yields(frame.code, extent) or route in self._unrolled:
            return False
        with self._rolling():
            for peeled in range(_MOST_PEELED + 1):
                roller = Roller(self, frame, extent)
                try:
                    roller.try_next()
                    work = len(roller.next.trial.region.nodes) + roller.next.operations / _OPERATIONS_FOR_A_NODE
                    if work < least and not (peeled or roller.next.has_forked):
                        visit.may_roll = True
                        return False
                    following = roller.roll(has_peeled=peeled > 0)
                except BaseException as error:
                    if roller.has_recorded or not self._is_failure(error):
                        raise
                    if type(error) is Unlike and roller.has_run and roller.next.is_sure and peeled < _MOST_PEELED:
                        iterate(self, frame, extent)
                        continue
                    if is_unknown and self.iterations:
                        raise  # it cannot be unrolled either
                    break
                self.trace.history.has_rolled = True
                for _ in range(following):
                    iterate(self, frame, extent)
                return True
        self._unrolled.add(route)
        return False

    def _is_failure(self, error: BaseException) -> bool:
        if is_from_signal(error) or is_from_signal(error.__cause__):
            return False
        is_ours = isinstance(error, DeviceError | LimitError | SizeMustBeStatic)
        return (isinstance(error, Stop | Raised | Exception) and not is_ours) or id(error) in self.opaque

    @contextmanager
    def _rolling(self) -> Iterator[None]:
        trace, frame = self.trace, self.frames[-1]
        outer = trace.is_rolling, trace.guards_numbers, trace.may_stop, state.line
        state.line = self.line()
        trace.is_rolling, trace.guards_numbers, trace.may_stop = True, not trace.history.has_failed, False
        self.depth += 1
        self.watching(self)  # so that `call_watching` is asked at all
        self.is_undone = False
        frame.operations = -(2**62)  # a plain run does more of them, so no count leads it to the block's end
        try:
            yield
        except Raised as raised:
            raise Stop from raised.args[0]
        finally:
            self.depth -= 1
            trace.is_rolling, trace.guards_numbers, trace.may_stop, state.line = outer

    def has_item(self, cursor: Cursor) -> bool:
        gap = cursor.size - cursor.position - 1  # type: ignore[operator]
        if not (self.is_rolling and is_late(gap)):
            return super().has_item(cursor)
        iteration = self.iterations[-1] if self.iterations else None
        counter = iteration and iteration.counter
        is_first = iteration is not None and (counter is None or counter.count is None) and not iteration.limiters
        if self.natively(partial(is_nonnegative, shortens=counter is not None and counter in gap.symbols), [gap]):
            return True
        if self.natively(is_nonnegative, [-gap - 1]):
            return False
        line = split(gap, counter) if counter else (-1, gap)
        if not is_first or line is None or line[0] != -1 or not is_late(line[1]) or not iteration.is_fixed(line):
            raise Unlike if counter and counter in gap.symbols else Stop("a loop whose length only a run finds")
        iteration.is_sure = False
        iteration.limiters.append(cursor)
        if counter:
            counter.count = line[1] + 1
        return True

    def fork(self, frame: Frame, truth: Any, target: int, is_jump: bool) -> Frame | None:
        for iteration in self.iterations:
            iteration.has_forked = True
        condition = value_of(truth.expr)
        return fork(self, frame, condition if is_jump else logical_not(condition), target)

    def before_use(self, item: Any) -> None:
        if type(item) is list:
            lists.put_items_in(self, item)
        elif type(item) is not Place or id(item) in self.growths:
            raise Stop if type(item) in (Place, Either) else Unlike

    def call_watching(self, function: Any, operands: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function = self.value(function)
        if type(function) is Bound and function.function is list.append:
            function, operands = list.append, [function.owner, *operands]
        if self.is_rolling and any(function is asking for asking in _ASK_FOR_IDENTITY):
            raise Stop
        shown = [x.shown if type(x) is Place and x.shown is not ABSENT else x for x in operands]
        is_on_list = shown and type(shown[0]) in (list, Place) and id(shown[0]) in self.watched
        result = lists.operate(self, function, shown[0], operands[1:], keywords) if is_on_list else NotImplemented
        if result is not NotImplemented:
            return result
        if function is zip or function is enumerate:
            operands = [self._iterable(x) for x in operands]
        if Either in map(type, operands):
            return self._call_with_either(function, shown, keywords)
        return self.call(function, operands, keywords)

    def _iterable(self, item: Any) -> Any:
        found = (
            lists.operate(self, iter, item, (), {})
            if type(item) is list and id(item) in self.watched
            else NotImplemented
        )
        return item if found is NotImplemented else found

    def _call_with_either(self, function: Any, operands: list[Any], keywords: dict[str, Any]) -> Any:
        place = next(index for index, x in enumerate(operands) if type(x) is Either)
        either = operands[place]

        def given(item: Any) -> list[Any]:
            return [item if x is either else x for x in operands]

        other = operands[1 - place] if len(operands) == 2 and function in _SAME_FOR_EITHER else None
        other = operands[0] if function is operator.setitem and place == 2 else other
        if (
            type(other) is not Either
            and type(other := self.value(other)) is Tensor
            and other.dtype == either.tensor.dtype
        ):
            return self.call(function, given(either.tensor), keywords)  # NumPy converts the number to that dtype first
        if not _computes(function, operands):
            return self.call(function, operands, keywords)
        if self.may_stop:
            raise Stop
        frame = self.frames[-1]

        def arm(item: Any) -> None:
            result = self.call_watching(function, given(item), keywords)
            frame.stack.append(self.run(result) if type(result) is Frame else result)

        with self._rolling():
            merge(
                self, frame, value_of(either.is_number.expr), [partial(arm, either.number), partial(arm, either.tensor)]
            )
        return frame.stack.pop()

    def check_merged_arrays(self, built: Sequence[Tensor]) -> None:
        """A merged array is built as a copy, which will not do if the array that it may be outlives the block too."""
        storages = {tensor._storage for tensor in built}
        for tensor in built:
            for merged in [x._storage for x in memories_of(tensor, None) if x._storage in self.merged_arrays][:1]:
                sources = [x._storage for x in memories_of(tensor, None) if x._storage is not merged]
                if any(source.origin is not None or source in storages for source in sources):
                    raise Unbuildable(tensor, self.merged_arrays[merged])
