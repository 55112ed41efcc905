"""One call of `Trainer.run`.

Note: turns
Reading and stepping take turns. A turn of steps is one C loop over the jitted function, which is compiled too, so
no bytecode runs between its steps. If reading is slow, the steps move to a helper thread and the two overlap. The
iterator always stays on the caller's thread, with its open connections, its current GPU and its Ctrl-C.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import starmap
from typing import Any

from opruntime import distributed, trees
from opruntime.calls.jit import Jitted
from opruntime.distributed.job import current_job
from opruntime.errors import DeviceError
from opruntime.primitives.dispatch import state as thread_state
from opruntime.tracing.autocast import autocast
from opruntime.tracing.random_state import get_words
from opruntime.training.feed import Feed
from opruntime.training.losses import Losses
from opruntime.training.signals import Signals
from opruntime.training.state import JobState

_LONGEST_TURN_SECONDS = 0.02  # how long Ctrl-C may have to wait, unless one step takes longer
_MOST_STEPS_IN_TURN = 16  # more batches would push the state out of the cache
_READING_WORTH_A_THREAD_SECONDS = 0.001


class Loop:
    """`step(*batch)` takes one step, with the graphs of `jitted`."""

    def __init__(self, step: Callable[..., Any], jitted: Jitted, job: JobState, feed: Feed, losses: Losses) -> None:
        self._step, self._jitted, self._job, self._feed, self._losses = step, jitted, job, feed, losses
        self._rank = distributed.rank()
        self._signals = Signals()
        self._helper: ThreadPoolExecutor | None = None
        self._cleanup = ExitStack()
        self._reading_seconds = 0.0

    def run(self, steps: int | None, *, prefetch: bool) -> None:
        self._feed.limit_to(steps)
        with self._signals, closing(self._losses), self._cleanup:
            if steps != 0:
                self._take_turns(sys.maxsize if steps is None else steps, prefetch)
            self._raise_late_faults()
        if not self._feed.ready:
            self._feed.raise_failure()

    def _take_turns(self, steps: int, prefetch: bool) -> None:
        ready, done = self._feed.ready, self._losses.values
        job = current_job()
        prefetch = self._start() and prefetch and (job is None or job.allows_threads)
        self._read_up_to(size := 1)
        while ready and len(done) < steps:
            start, count = time.perf_counter(), min(size, len(ready), steps - len(done))
            if prefetch and self._is_overlap_worthwhile():
                self._step_while_reading(count, size)
            else:
                self._step_here(count)
                self._read_up_to(size)
            self._losses.report()
            if prefetch:
                fitting = _LONGEST_TURN_SECONDS * count / max(time.perf_counter() - start, 1e-9)
                size = max(1, min(int(fitting), _MOST_STEPS_IN_TURN))

    def _start(self) -> bool:
        """Take the first step by itself, and say whether the iterator may run ahead.

        It may not if it might share a generator with the step, as the order of their draws would depend on timing.
        """
        words = get_words(self._job.device)
        self._read_up_to(1)
        if not self._feed.ready:
            return False
        has_drawn = words != get_words(self._job.device)
        self._step_here(1)
        _refuse_returned_state(self._losses.values[0], self._job.tree)
        self._refuse_other_device()
        return not (has_drawn or self._may_draw_on_host())

    def _read_up_to(self, size: int) -> None:
        self._read(size - len(self._feed.ready))

    def _read(self, count: int) -> None:
        start = time.perf_counter()
        self._feed.read(max(count, 0))
        self._reading_seconds = time.perf_counter() - start

    def _step_here(self, count: int) -> None:
        self._signals.hold()
        self._take_steps(count)
        self._signals.release()

    def _take_steps(self, count: int) -> None:
        job, before = self._job, len(self._losses.values)
        with job.lock:
            key = job.random.key
            if self._rank:  # a stream for each rank, though all hold the one key that rank 0 saves
                key += self._rank
            try:
                self._losses.collect(starmap(self._step, self._feed.taking(count)))
            finally:
                job.step_count += len(self._losses.values) - before
                if self._rank:
                    key -= self._rank

    def _is_overlap_worthwhile(self) -> bool:
        """A GPU works on while the host reads, without a thread."""
        return self._reading_seconds > _READING_WORTH_A_THREAD_SECONDS and self._job.device.name == "cpu"

    def _step_while_reading(self, count: int, size: int) -> None:
        if self._helper is None:
            self._helper = self._cleanup.enter_context(ThreadPoolExecutor(1, "opruntime-steps"))
        unused = len(self._feed.ready) - count
        self._signals.hold()
        steps = self._helper.submit(autocast(thread_state.autocast)(self._take_steps), count)
        self._signals.release()
        self._read(size - unused)
        self._signals.hold()
        steps.result()
        self._signals.release()

    def _may_draw_on_host(self) -> bool:
        entries = self._jitted._entries
        specs = [node.spec for entry in entries for node in entry.executor.graph.execution_order]
        return not entries or any(s.op == "host" and s.attributes[0].effect and not s.exchanges for s in specs)

    def _refuse_other_device(self) -> None:
        """A step that the user jitted follows its batches, and a checkpoint would then miss its random state."""
        own = self._job.device
        for entry in self._jitted._entries[:1]:
            if (other := entry.executor.graph.device) is not own:
                raise DeviceError(f"the step ran on {other.name}, not {own.name}; give Trainer device={other.name!r}")

    def _raise_late_faults(self) -> None:
        for entry in self._jitted._entries:
            entry.executor.wait()


def _refuse_returned_state(result: Any, state: Any) -> None:
    """A step written for JAX would otherwise run to the end and learn nothing."""

    def shapes(tree: Any) -> dict[Any, Any]:
        return {path: getattr(leaf, "shape", ()) for path, leaf in trees.leaves_by_path(tree).items()}

    if isinstance(result, float | int) or getattr(result, "shape", None) == ():
        return
    wanted = shapes(state)
    parts = [result, *[part for _, part in trees.children(result) or ()]]
    if any(wanted.values()) and wanted in map(shapes, parts):
        raise TypeError("the step returns a state, which Trainer would not use; update it in place and return the loss")
