"""Index checks of eager ops on a GPU. The op returns at once, and its failure is raised by the thread's next read."""

import linecache
import threading

from opruntime.backends.base import Array, Device
from opruntime.errors import user_line
from opruntime.executor import Executor
from opruntime.primitives.dispatch import state
from opruntime.primitives.elementwise import CHECK_INDEX
from opruntime.tracing.op_cache import cache

_MOST_PENDING = 256


class _Pending(threading.local):
    def __init__(self) -> None:
        self.checks: dict[Executor, type[Exception]] = {}  # in order, with what each raises
        self.failure: Exception | None = None  # the first that has been found and not yet raised


_pending = _Pending()


def launch_check(error: type[Exception], message: str, device: Device, arrays: list[Array]) -> list[Array]:
    """The message names the line and the thread, so each of those has a graph, and a status word, of its own."""
    attributes = error, message + _origin().replace("{", "{{").replace("}", "}}")
    with cache:
        launch = cache.launch_for(CHECK_INDEX, attributes, device, arrays)
        _pending.checks[launch.executor] = error
        try:
            results = launch.run(arrays)
        except error as failure:  # of an earlier run, and this one has not started
            _pending.failure = _pending.failure or failure
            results = launch.run(arrays)
        if len(_pending.checks) > _MOST_PENDING:
            _collect()
    return results


def _origin() -> str:
    line, thread = state.line or user_line(), threading.current_thread()
    places = [] if thread is threading.main_thread() else [f"thread {thread.name}"]
    if line is not None:
        places.append(f"{line[0]}, line {line[1]}: {linecache.getline(*line).strip()}")
    return f", in an earlier indexing op or check on the GPU ({', '.join(places)})"


def _collect() -> None:
    checks, _pending.checks = _pending.checks, {}
    with cache:
        for executor, error in checks.items():
            try:
                executor.wait()
            except error as failure:
                _pending.failure = _pending.failure or failure


def raise_failed_check() -> None:
    """Wait for the checks that this thread has launched, if there are any."""
    if _pending.checks:
        _collect()
    if _pending.failure is not None:
        failure, _pending.failure = _pending.failure, None
        raise failure.with_traceback(None)
