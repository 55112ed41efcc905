"""One call of `Trainer.run`.

Each batch is read just before its step, as in a bare loop. With `prefetch`, reading and stepping take turns of several
batches, and if reading is slow the steps move to a helper thread and the two overlap. The iterator always stays on the
caller's thread, with its open connections, its current GPU and its Ctrl-C.
"""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from opruntime.primitives.dispatch import state as thread_state
from opruntime.tracing.autocast import autocast
from opruntime.training.feed import Batch, Feed, arguments_of
from opruntime.training.losses import Losses
from opruntime.training.signals import Signals
from opruntime.training.state import JobState
from opruntime.training.step import Step

_LONGEST_TURN_SECONDS = 0.02  # how long Ctrl-C may have to wait, unless one step takes longer
_MOST_STEPS_IN_TURN = 16  # more batches would push the state out of the cache
_READING_WORTH_A_THREAD_SECONDS = 0.001
_NO_LIMIT = 2**62


class Schedule(NamedTuple):
    steps: int | None
    epochs: int | None
    callback: Callable[[], Any] | None
    every: int | None  # steps; None for each epoch


class Loop:
    def __init__(self, step: Step, job: JobState, feed: Feed, losses: Losses, *, prefetch: bool) -> None:
        self._step, self._job, self._feed, self._losses = step, job, feed, losses
        self._prefetches = prefetch and (job.ranks is None or job.ranks.allows_threads)
        self._signals = Signals()
        self._helper: ThreadPoolExecutor | None = None
        self._cleanup = ExitStack()
        self._reading_seconds, self._turn = 0.0, 1

    def run(self, schedule: Schedule) -> None:
        with self._signals, closing(self._losses), self._cleanup:
            self._signals.hold()
            self._follow(schedule)
            self._step.raise_late_faults()
            self._job.share()

    def _follow(self, schedule: Schedule) -> None:
        feed, done, (steps, epochs, callback, every) = self._feed, self._losses.values, schedule
        last_step = _NO_LIMIT if steps is None else steps
        last_epoch = _NO_LIMIT if epochs is None else feed.epoch + epochs
        while len(done) < last_step and epochs != 0:
            if feed.iterator is None:
                if feed.epoch >= last_epoch or (steps is None and epochs is None and done):
                    return
                with self._signals.reading():
                    has_batches = feed.begin_epoch()
                if not has_batches:
                    return _warn_of_shortfall(schedule, len(done), last_epoch - feed.epoch)
            before, count = len(done), last_step - len(done)
            if every is not None:
                count = min(count, every - self._job.step_count % every)
            self._take(count)
            has_stepped, is_over = len(done) > before, len(done) - before < count
            if is_over:
                feed.raise_failure()
                feed.iterator = None
            if every is not None:
                is_due = has_stepped and not is_over and self._job.step_count % every == 0
            else:  # the last batch of a loader that has a length shows the end without another read
                is_due = has_stepped if feed.used == feed.length else is_over
            if callback is not None and is_due and self._asks_to_stop(callback):
                return

    def _asks_to_stop(self, callback: Callable[[], Any]) -> bool:
        self._step.raise_late_faults()
        self._losses.settle()
        self._job.share()
        self._signals.release()
        answer = callback()
        self._signals.hold()
        is_yes = isinstance(answer, bool | np.bool_) and bool(answer)
        return is_yes if self._job.ranks is None else any(self._job.ranks.gather(is_yes))

    def _take(self, count: int) -> None:
        """`count` steps, or as many as the epoch has left."""
        feed, done = self._feed, self._losses.values
        end = len(done) + count
        batches = chain(self._ready(), map(arguments_of, feed.iterator or () if feed.failure is None else ()))
        if not done:
            for batch in self._read_singly(batches, 1):
                with self._step.checking_first(batch, done):
                    self._take_steps([batch])
                self._between_steps()
            if not done:
                return
        if self._prefetches:
            self._take_turns(end)
        else:
            self._take_steps(self._read_singly(batches, end - len(done)), self._between_steps)

    def _ready(self) -> Iterator[Batch]:
        """Each batch leaves `ready` only when it is asked for, so those after a failed step stay."""
        while self._feed.ready:
            yield self._feed.ready.popleft()

    def _read_singly(self, batches: Iterator[Batch], count: int) -> Iterator[Batch]:
        signals = self._signals
        signals.is_reading = True
        for batch in islice(batches, count):
            signals.is_reading = False
            yield batch
            signals.is_reading = True
        signals.is_reading = False

    def _take_steps(self, batches: Iterable[Batch], after_each: Callable[[], None] | None = None) -> None:
        job, feed, step, keep = self._job, self._feed, self._step.call, self._losses.keep
        lock, key, offset = job.lock, job.random.key, 0 if job.ranks is None else job.ranks.rank
        for batch in batches:
            with lock:
                feed.used += 1
                if offset:  # a stream for each rank, though all hold the one key that rank 0 saves
                    key += offset
                try:
                    keep(step(job.tree, *batch))
                finally:
                    if offset:
                        key -= offset
                job.step_count += 1
            if after_each is not None:
                after_each()

    def _between_steps(self) -> None:
        """A handler may save, for which rank 0 needs to know where the others are."""
        self._losses.report()
        is_pending, ranks = bool(self._signals.pending), self._job.ranks
        if ranks is not None and any(flag for flag, _ in ranks.meet("the end of a Trainer's step", (is_pending, 0))):
            self._job.share()
        if is_pending:
            self._signals.release()
            self._signals.hold()

    def _take_turns(self, end: int) -> None:
        ready, done = self._feed.ready, self._losses.values
        has_more = self._read(min(self._turn, end - len(done)) - len(ready))
        while ready and len(done) < end:
            start, count = time.perf_counter(), min(self._turn, len(ready), end - len(done))
            wanted = (min(self._turn, end - len(done) - count) - (len(ready) - count)) * has_more
            if self._is_overlap_worthwhile():
                self._helper = self._helper or self._cleanup.enter_context(ThreadPoolExecutor(1, "opruntime-steps"))
                steps = self._helper.submit(autocast(thread_state.autocast)(self._take_steps), self._turn_of(count))
                has_more &= self._read(wanted)
                steps.result()
            else:
                self._take_steps(self._turn_of(count))
                has_more &= self._read(wanted)
            self._between_steps()
            if self._job.ranks is None:  # ranks must meet after the same steps, whatever their clocks say
                fitting = _LONGEST_TURN_SECONDS * count / max(time.perf_counter() - start, 1e-9)
                self._turn = max(1, min(int(fitting), _MOST_STEPS_IN_TURN))

    def _turn_of(self, count: int) -> Iterator[Batch]:
        return islice(self._ready(), count)

    def _read(self, count: int) -> bool:
        start = time.perf_counter()
        with self._signals.reading():
            has_more = self._feed.read_ahead(max(count, 0))
        self._reading_seconds = time.perf_counter() - start
        return has_more

    def _is_overlap_worthwhile(self) -> bool:
        """A GPU works on while the host reads, without a thread."""
        return self._reading_seconds > _READING_WORTH_A_THREAD_SECONDS and self._job.device.name == "cpu"


def _warn_of_shortfall(schedule: Schedule, steps: int, epochs_left: int) -> None:
    if schedule.steps is None and schedule.epochs is None:
        return
    wanted = f"{schedule.steps} steps" if schedule.epochs is None else f"{epochs_left} more epochs"
    remedy = "An iterator cannot start again; give a list, a loader or a function of the epoch"
    warnings.warn(f"the batches ran out after {steps} steps, short of {wanted}. {remedy}.", RuntimeWarning, 5)
