"""`jit`, and the functions that it returns."""

import functools
import os
import re
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from opruntime.backends.base import Device
from opruntime.calls.differentiated import NotOneEntry
from opruntime.calls.entries import Job, trace_call
from opruntime.calls.guards.history import History
from opruntime.calls.guards.overlaps import copy_with_strides
from opruntime.calls.guards.reasons import library_nodes, reason_for_miss
from opruntime.errors import AssumptionFailed, trace_error, user_line
from opruntime.executor import Executor
from opruntime.ir.graph import Graph
from opruntime.jit._dispatcher import Dispatcher, Entry
from opruntime.kernels.arena import Arena
from opruntime.kernels.graph import KernelGraph
from opruntime.pipeline import build
from opruntime.primitives.dispatch import state
from opruntime.tracing.eager import eager

if TYPE_CHECKING:
    from opruntime.profiling import Profile

MOST_ENTRIES = 64
TRACES_BEFORE_WARNING = 12
_KEPT_REASONS = 100


class CacheInfo(NamedTuple):
    hits: int  # calls that needed no trace
    traces: int
    resizes: int  # new shapes that needed no trace
    size: int  # graphs kept


def _is_on(switch: str) -> bool:
    return os.environ.get(switch, "0") not in ("", "0")


class Jitted(Dispatcher):
    """A function that is traced when it is first called, and replayed after that."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], device: str | None, replay: bool, dynamic: bool | None) -> None:
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._device, self._replay, self._dynamic = device, replay, dynamic
        self._eager = eager
        self._is_disabled, self._is_checked = _is_on("OPRUNTIME_DISABLE"), _is_on("OPRUNTIME_CHECK")
        self._diverted = self._is_disabled or self._is_checked
        self._has_warned = False
        self.cache_clear()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else JittedMethod(self, instance)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"

    def __reduce__(self) -> Any:
        """By name where it decorates a definition, as a function is; else as a new `jit` of its function."""
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is self:
            return self.__qualname__
        return Jitted, (self.__wrapped__, self._device, self._replay, self._dynamic)

    def graph(self, *arguments: Any, **keywords: Any) -> KernelGraph:
        """The graph for this call, with memory of its own, ready to run but not run."""
        entry, _ = self._trace_aside(arguments, keywords)
        graph: KernelGraph = entry.executor.graph
        return graph

    def profile(self, *arguments: Any, **keywords: Any) -> "Profile":
        """The time that each kernel takes in this call. It runs on copies of the arrays that the step writes."""
        from opruntime.profiling import profile  # most programs never need it

        entry, registers = self._trace_aside(arguments, keywords)
        inputs = zip(entry.inputs, entry.executor.graph.written, strict=True)
        arrays = [copy_with_strides(registers[at]) if is_written else registers[at] for at, is_written in inputs]
        try:
            return profile(entry.executor, arrays, registers[entry.parameters])
        finally:
            if entry.rewind is not None:
                entry.rewind()

    def cache_info(self) -> CacheInfo:
        resizes = self._past_resizes + sum(entry.executor.graph.resize_count for entry in self._entries[:])
        return CacheInfo(self._hits, self._traces, resizes, len(self._entries))

    def cache_clear(self) -> None:
        """Forget every trace, and what they taught about sizes and scalars that change."""
        self._exclusively(self._forget)

    def explain(self) -> str:
        """Why each trace happened, and which of its nodes call a library."""
        return "\n".join(self._reasons) or f"{self.__name__} has not been traced"

    def _forget(self) -> None:
        self._entries = []
        self._fits_one_entry = True
        self._hits = self._traces = self._past_resizes = 0
        self._history = History(self._dynamic)
        self._arenas: dict[Device, Arena] = {}
        self._reasons: deque[str] = deque(maxlen=_KEPT_REASONS)

    def _call_plainly(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if self._is_disabled or state.context is not eager:
            return self.__wrapped__(*arguments, **keywords)
        if state.tapes:
            return self._call_differentiated(arguments, keywords)
        from opruntime.calls.checking import checked_call  # few need it, and all would wait for its import

        return checked_call(self.__wrapped__, self._call_compiled, arguments, keywords)

    def _call_differentiated(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """One entry on the tape, unless gradients are nested or the function cannot be that."""
        if len(state.tapes) == 1 and self._fits_one_entry:
            try:
                return self._call_compiled(arguments, keywords)
            except NotOneEntry:
                self._fits_one_entry = False
        return self.__wrapped__(*arguments, **keywords)

    def _call_unseen(self, arguments: tuple[Any, ...], keywords: dict[str, Any], failure: str | None) -> Any:
        """Trace a call that no entry fits, and run it. `failure` is the assumption that stopped one midway."""
        for _ in range(2):
            self._history.library_shapes_vary |= failure is not None
            reason = failure or reason_for_miss(self._entries, arguments, keywords, self._history)
            job = Job(self.__wrapped__, arguments, keywords, self._history, self._device, self._build)
            entry, registers = trace_call(job)
            self._keep(entry, reason)
            try:
                return entry.run(registers)
            except AssumptionFailed as error:
                failure = str(error)
        raise trace_error(f"A size changes between tracing the step and running it: {failure}", "Use a mask instead.")

    def _build(self, graph: Graph, device: Device) -> Executor:
        if device not in self._arenas:
            self._arenas[device] = Arena(device)
        # Waiting for the GPU after each step would leave it idle between steps.
        return build(graph, device, arena=self._arenas[device], replay=self._replay, defer_faults=True)

    def _keep(self, entry: Entry, reason: str) -> None:
        self._traces += 1
        self._reasons.append("\n  ".join([f"trace {self._traces}: {reason}", *library_nodes(entry)]))
        self._entries.insert(0, entry)
        if len(self._entries) > MOST_ENTRIES:
            self._past_resizes += self._entries.pop().executor.graph.resize_count
        if self._traces >= TRACES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            message = f"{self.__name__} has been traced {self._traces} times, this time because {reason}"
            filename, line = user_line() or (__file__, 0)
            warnings.warn_explicit(f"{message}. Its explain() lists each reason.", RuntimeWarning, filename, line)

    def _trace_aside(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Entry, list[Any]]:
        """A trace that shares nothing with the cache."""
        history = History(self._dynamic)
        build_alone = functools.partial(build, replay=self._replay)
        job = Job(self.__wrapped__, arguments, keywords, history, self._device, build_alone, True)
        return self._exclusively(trace_call, job)


class JittedMethod(functools.partial):
    """A jitted function with its `self`."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in ("graph", "profile") else found


@overload
def jit(
    fn: Callable[..., Any], *, device: str | None = None, replay: bool = True, dynamic: bool | None = None
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, replay: bool = True, dynamic: bool | None = None
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    fn: Callable[..., Any] | None = None, *, device: str | None = None, replay: bool = True, dynamic: bool | None = None
) -> Any:
    """Trace `fn` when it is first called, and replay that for the calls that follow.

    `device` is "cpu", "cuda" or "cuda:N"; by default it is where the arguments are. With `replay=False` every
    call walks the graph in Python. With `dynamic=None` a size or Python scalar becomes a run-time value once it
    is seen to change; True makes those of the arguments so from the start, and False never does.
    """
    if device is not None and not (isinstance(device, str) and re.fullmatch(r"cpu|cuda(:[0-9]+)?", device)):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if fn is None:
        return functools.partial(jit, device=device, replay=replay, dynamic=dynamic)
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(jit(fn.__func__, device=device, replay=replay, dynamic=dynamic))
    if not callable(fn):
        raise TypeError(f"jit takes a function, not {type(fn).__name__}")
    return Jitted(fn, device, replay, dynamic)
