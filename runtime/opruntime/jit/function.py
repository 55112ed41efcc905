"""`jit`, and the functions that it returns."""

import functools
import linecache
import math
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from opruntime.backends.base import Device
from opruntime.errors import DeviceError, LimitError, Line, TraceError, at_line, is_from_signal, user_line
from opruntime.executor import Executor
from opruntime.ir.graph import Graph
from opruntime.jit._dispatcher import Block, Dispatcher, Point
from opruntime.jit.blocks import Job, trace_block
from opruntime.jit.misses import reason_for_miss
from opruntime.jit.packages import package_of
from opruntime.jit.places import Obstacle
from opruntime.jit.points import finish_plainly, first_point
from opruntime.jit.symbols import History
from opruntime.jit.under_gradient import call_under_gradient
from opruntime.kernels.arena import Arena
from opruntime.kernels.graph import KernelGraph
from opruntime.pipeline import build
from opruntime.primitives.dispatch import state
from opruntime.tracing.eager import eager

if TYPE_CHECKING:
    from opruntime.profiling import Profile

MOST_BLOCKS = 64  # at one point
FREE_TRACES = 12  # calls that trace at one point; the k-th beyond those takes k * k replays
MISSES_BEFORE_GIVING_UP = 32
_MOST_POINTS = 1024
_FREE_LOSSES, _HITS_FOR_A_LOSS = 4, 8
_GREAT_LOSS = 20_000_000  # nanoseconds, which count as two losses
_SETTLING_TRACES = 3  # in which counters become run-time values, and dtypes settle
_FREE_IDLE_OPERATIONS, _IDLE_OPERATIONS_FOR_A_HIT = 30_000, 100  # in all traces, for there to be one beyond those
_KEPT_REASONS = 100


class CacheInfo(NamedTuple):
    hits: int  # calls that replayed, and ran none of the step's own Python
    traces: int  # calls that traced
    resizes: int  # new shapes that needed no trace
    size: int  # graphs kept


def _is_on(switch: str) -> bool:
    return os.environ.get(switch, "0") not in ("", "0")


class Jitted(Dispatcher):
    """A function that is traced when it is first called, and replayed after that."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(
        self, function: Callable[..., Any], device: str | None, replay: bool, dynamic: bool | None, strict: bool
    ) -> None:
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._function, self._package = function, package_of(getattr(function, "func", function))
        self._device, self._replay, self._dynamic, self._strict = device, replay, dynamic, strict
        self._is_disabled, self._is_checked = _is_on("OPRUNTIME_DISABLE"), _is_on("OPRUNTIME_CHECK")
        self._has_warned = False
        self.cache_clear()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else JittedMethod(self, instance)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        """By name where it decorates a definition, as a function is; else as a new `jit` of its function.

        A worker that does not import the main script, as joblib's do not, could not find a name there.
        """
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is self and not (self.__module__ == "__main__" and _pickles_by_value()):
            return self.__qualname__
        return Jitted, (self.__wrapped__, self._device, self._replay, self._dynamic, self._strict)

    def graph(self, *arguments: Any, **keywords: Any) -> KernelGraph:
        """The one graph for this call, with memory of its own, ready to run but not run."""
        graph: KernelGraph = self._trace_aside(arguments, keywords).executor.graph
        return graph

    def profile(self, *arguments: Any, **keywords: Any) -> "Profile":
        """The time that each part of this call takes."""
        from opruntime.jit.timing import profile_call  # most programs never need it

        return profile_call(self, arguments, keywords)

    def cache_info(self) -> CacheInfo:
        executors = self._executors()
        resizes = self._past_resizes + sum(executor.graph.resize_count for executor in executors)
        return CacheInfo(self._hits, self._traces, resizes, len(executors))

    def cache_clear(self) -> None:
        """Forget every trace, and what they taught about sizes and scalars that change."""
        self._exclusively(self._forget)

    def explain(self) -> str:
        """Why each trace happened, what it leaves to the host, and what runs as plain Python."""
        return "\n".join([*self._reasons, *self._problems]) or f"{self.__name__} has not been traced"

    def _forget(self) -> None:
        self._drop_blocks()
        self._is_plain = False
        self._is_diverted = self._is_disabled or self._is_checked or self._strict
        self._fits_one_entry = True
        self._hits = self._traces = self._past_resizes = self._losses = 0
        self._history = History(self._dynamic)
        self._reasons: deque[str] = deque(maxlen=_KEPT_REASONS)
        self._problems: dict[str, None] = {}

    def _drop_blocks(self) -> None:
        self._start = first_point()
        self._points: dict[Any, Point] = {}
        self._arenas: dict[Device, Arena] = {}

    def _executors(self) -> list[Executor]:
        """Of the blocks kept, from the start of the call on, and the most recently used first."""
        points = [self._start, *list(self._points.values())]
        return [block.executor for point in points for block in point.blocks[:] if block.executor]

    def _call_diverted(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if state.context is not eager or (not state.tapes and (self._is_disabled or self._is_plain)):
            return call_under_gradient(self._function, arguments, keywords)
        if not (state.tapes or self._is_checked):
            return self._call_strictly(arguments, keywords)
        if not state.tapes:
            from opruntime.jit.checking import checked_call  # few need it, and all would wait for its import

            return checked_call(self, arguments, keywords)
        is_one_gradient = len(state.tapes) == 1 and state.tapes[0].is_reverse
        if is_one_gradient and self._fits_one_entry and not (self._is_disabled or self._is_plain):
            return self._call_compiled(arguments, keywords)  # one entry on the tape
        return call_under_gradient(self._function, arguments, keywords)

    def _call_strictly(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Until a call has replayed to its end. Copying what every call writes would cost more than replaying gains."""
        from opruntime.jit.undoing import Undoing

        try:
            result = self._call_compiled(arguments, keywords, undoing := Undoing())
        except TraceError:
            undoing.undo()
            raise
        self._is_diverted = not self._hits
        return result

    def _finish_plainly(self, point: Point, values: list[Any], error: BaseException | None, is_from_call: bool) -> Any:
        """The result, and the nanoseconds that it has lost to plain Python."""
        try:
            if point.frames.positions[-1].pc and not (self._strict and type(error) is TraceError):
                return finish_plainly(point, values, error, is_from_call)
            if error is not None:
                raise error
            return call_under_gradient(*values), 0
        finally:
            del error  # or its traceback would hold it

    def _may_repeat(self, block: Block, error: Exception) -> bool:
        """Whether plain Python can take over from the start of a block that has failed, to raise in the right place."""
        is_late = type(error) is IndexError and block.executor and block.executor.graph.device.name != "cpu"
        may_have_written = isinstance(error, MemoryError | DeviceError)  # any kernel can meet those
        return not (block.has_effects or is_late or may_have_written or is_from_signal(error))

    def _trace(self, point: Point, values: list[Any], failure: str | None, call: int) -> Block | None:
        """A block for values that none at `point` fits. None if the call has to go on as plain Python."""
        if self._is_spent(point, call):
            point.misses += 1
            if point.misses == 1 or self._strict:
                reason = failure or reason_for_miss(point, values)[0]
                self._notice(
                    f"it has been traced {max(point.traces, len(point.blocks))} times, and now {reason}", None, False
                )
            if point.misses >= MISSES_BEFORE_GIVING_UP:
                self._give_up()
            return None
        point.traces, point.last_traced = point.traces + (point.last_traced != call), call
        reason, is_decision = (failure, False) if failure else reason_for_miss(point, values)
        self._history.changed_decisions += is_decision
        self._history.has_failed |= failure is not None
        job = Job(point, values, self._history, self._package, self._device, self._build, self._points)
        job.is_single = bool(state.tapes)
        try:
            block = trace_block(job)
        except Obstacle as signal:
            if state.tapes:
                self._problems[f"differentiated op by op: {signal.problem}"] = None
                self._fits_one_entry = False
            elif signal.args[0] is not None:
                self._notice(signal.problem, signal.line, False)
                self._give_up()
            return None
        except Exception as error:
            if isinstance(error, DeviceError | LimitError | MemoryError | Warning) or is_from_signal(error):
                raise
            if type(error) is not ValueError or point.traces > 1:  # NumPy may refuse this call too, as it does a size
                self._notice(f"a fault in opruntime, {error!r}", None, False)
                self._give_up()
            return None
        if block.fallback is not None and self._strict and not block.fallback[2]:
            self._notice(*block.fallback)
        heading = [f"trace {call}: {reason}"] if point.blocks or point is self._start else []
        for line in heading + [f"  {line}" for line in block.summary or ()]:
            if not self._reasons or line != self._reasons[-1]:
                self._reasons.append(line)
        point.blocks.insert(0, block)
        if len(point.blocks) > MOST_BLOCKS and (dropped := point.blocks.pop().executor):
            self._past_resizes += dropped.graph.resize_count
        return block

    def _is_spent(self, point: Point, call: int) -> bool:
        if len(self._points) > _MOST_POINTS:
            return True
        if self._strict and not point.blocks:
            return False
        is_wasteful = self._history.idle_operations > _FREE_IDLE_OPERATIONS + _IDLE_OPERATIONS_FOR_A_HIT * self._hits
        if is_wasteful and call > _SETTLING_TRACES and point.blocks and not self._strict:
            return True
        if point.last_traced == call:  # a loop may come by with each layer of a model
            return len(point.blocks) >= MOST_BLOCKS
        return point.traces >= FREE_TRACES + math.isqrt(point.hits)

    def _note_loss(self, nanoseconds: int) -> None:
        self._losses += 1 + (nanoseconds > _GREAT_LOSS)
        if self._losses >= _FREE_LOSSES + self._hits // _HITS_FOR_A_LOSS and not (self._strict or self._is_plain):
            self._notice("it has more calls for the host than array work, so replaying it gains nothing", None, False)
            self._give_up()

    def _give_up(self) -> None:
        self._is_plain = True
        self._drop_blocks()

    def _notice(self, problem: str, line: Line | None, is_error: bool) -> None:
        source = linecache.getline(*line).strip() if line else ""
        reason = at_line(problem, line) + (f": `{source}`" if source else "")
        if self._strict:
            raise TraceError(f"{self.__name__} cannot be replayed: {reason}")
        self._problems[f"plain Python: {reason}"] = None
        if not self._has_warned:
            self._has_warned = True
            message = f"{self.__name__} runs as plain Python, in whole or in part: {reason}. See its explain()."
            warnings.warn_explicit(message, RuntimeWarning, *(line or user_line() or (__file__, 0)))

    def _build(self, graph: Graph, device: Device) -> Executor:
        if device not in self._arenas:
            self._arenas[device] = Arena(device)
        # Waiting for the GPU after each step would leave it idle between steps.
        return build(graph, device, arena=self._arenas[device], replay=self._replay, defer_faults=True)

    def _trace_aside(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Block:
        """The whole call as one block, which shares nothing with the cache."""
        values, alone = [self._function, arguments, keywords], functools.partial(build, replay=self._replay)
        job = Job(first_point(), values, History(self._dynamic), self._package, self._device, alone)
        job.is_single = job.keeps_unused_arguments = True
        try:
            return self._exclusively(trace_block, job)
        except Obstacle as signal:
            raise signal.as_error(f"{self.__name__} is not one graph") from None


def _pickles_by_value() -> bool:
    """Whether cloudpickle is what asks. Python's own pickle could not find the undecorated function by its name."""
    return str(sys._getframe(2).f_globals.get("__name__")).rpartition(".")[2].startswith("cloudpickle")


class JittedMethod(functools.partial):
    """A jitted function with its `self`."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in ("graph", "profile") else found


@overload
def jit(
    fn: Callable[..., Any],
    *,
    device: str | None = None,
    replay: bool = True,
    dynamic: bool | None = None,
    strict: bool = False,
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, replay: bool = True, dynamic: bool | None = None, strict: bool = False
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    device: str | None = None,
    replay: bool = True,
    dynamic: bool | None = None,
    strict: bool = False,
) -> Any:
    """Trace `fn` when it is first called, and replay that for the calls that follow.

    `device` is "cpu", "cuda" or "cuda:N"; by default it is where the arguments are. With `replay=False` every
    call walks the graph in Python. With `dynamic=None` a size or Python scalar becomes a run-time value once it
    is seen to change; True makes those of the arguments so from the start, and False never does. With `strict`,
    what would run as plain Python raises `TraceError`.
    """
    if device is not None and not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:[0-9]+)?", device)):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    again = functools.partial(jit, device=device, replay=replay, dynamic=dynamic, strict=strict)
    if fn is None:
        return again
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(again(fn.__func__))
    if not callable(fn):
        raise TypeError(f"jit takes a function, not {type(fn).__name__}")
    return Jitted(fn, device, replay, dynamic, strict)
