"""What surrounds the user's function while it is traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from opruntime.calls.call_trace import CallTrace
from opruntime.calls.deferred import call_without_rebinding, refuse_stale_reads
from opruntime.calls.guards.surroundings import Surroundings
from opruntime.calls.interception.modules import Watching, watch_modules
from opruntime.calls.interception.redirections import redirected_to
from opruntime.calls.state.walk import Walk
from opruntime.errors import TraceError, at_line, is_library_frame, unsteady
from opruntime.ops.host.draws_streams import watching_draws


@contextmanager
def running(trace: CallTrace, walk: Walk, function: Any) -> Iterator[None]:
    """Call the step inside this, once `walk` has entered it and its arguments."""
    trace.places, trace.real_state = walk.places, walk.variables.real_values
    trace.call_region = partial(call_without_rebinding, walk.variables)
    trace.check_kernel = partial(refuse_stale_reads, trace, walk)
    trace.start()
    with (
        trace.allocations,
        Watching(function),
        redirected_to(_Listener(trace, walk)),
        watching_draws(trace),
        _refusing_handled_errors(),
    ):
        yield
    walk.open_bypassed_containers()


class _Listener(Surroundings):
    def __init__(self, trace: CallTrace, walk: Walk) -> None:
        super().__init__(trace.recipe, walk.variables.user_code)
        self._trace, self._walk = trace, walk

    def imports(self, load: Callable[[], ModuleType], is_loaded: bool) -> ModuleType:
        if is_loaded:
            module = load()
        else:
            with self._trace.outside():
                module = load()
            watch_modules()
        if getattr(module, "__name__", "builtins") in self._user_code:
            self._walk.enter(self._recipe.constant(module, module.__name__))
        return module


@contextmanager
def _refusing_handled_errors() -> Iterator[None]:
    """If the plain step would not raise an error on every call, the graph must not take its `except` for ever."""
    errors: list[Exception] = []
    outer, unsteady.errors = unsteady.errors, errors
    try:
        yield
    finally:
        unsteady.errors = outer
    for error in errors:
        handler = error.__traceback__  # it starts at the frame that caught the error
        if handler is None or is_library_frame(handler.tb_frame):
            continue
        if isinstance(error, TraceError):
            raise error
        line = handler.tb_frame.f_code.co_filename, handler.tb_lineno
        problem = at_line(f"The step catches a {type(error).__name__} that other values might not raise", line)
        raise TraceError(f"{problem}. Catch it outside the step, or choose with rt.cond.") from error
