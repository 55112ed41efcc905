"""`Trainer`: a step, its state, and the loop and checkpoints around them."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from opruntime.distributed.job import current_job
from opruntime.kernels.graph import KernelGraph
from opruntime.training import checkpoints
from opruntime.training.feed import Feed
from opruntime.training.files import FilePath
from opruntime.training.loop import Loop, Schedule
from opruntime.training.losses import Losses
from opruntime.training.state import JobState, latest_graph
from opruntime.training.step import Step, jitted_in


class Trainer:
    """Runs `step(state, *batch)`, which updates `state` in place and returns its loss.

    `state` is a tree of arrays, or a function that makes one. `device` is by default where those arrays are.
    The ranks of an MPI job all start from rank 0's state, and the step must exchange something. With
    `distributed=True` that is taken on trust, and with False each rank is a job of its own.
    """

    def __init__(
        self, step: Callable[..., Any], state: Any, *, device: str | None = None, distributed: bool | None = None
    ) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not a {type(step).__name__}")
        ranks, given = current_job(), jitted_in(step)  # the first chooses this rank's GPU
        device = device or (given._device if given else None)
        self._job = job = JobState(step, state, device, None if distributed is False else ranks)
        self._step = Step(step, job, must_exchange=distributed is None)
        self._running: Feed | None = None
        self.losses: list[Any] = []  # of the latest run, even if it raised

    def __getstate__(self) -> dict[str, Any]:
        """A copy that a callback makes is not running."""
        return vars(self) | {"_running": None}

    @property
    def graphs(self) -> "Graphs":
        job = self._job
        return Graphs(
            init=lambda: job.init_graph,
            compute=partial(latest_graph, self._step.jitted, job.device),
            save=job.save_graph,
            restore=job.restore_graph,
            broadcast=job.broadcast_graph,
        )

    @property
    def state(self) -> Any:
        return self._job.tree

    @property
    def step_count(self) -> int:
        """The steps finished so far, those before a restored checkpoint included."""
        return self._job.step_count

    @property
    def epoch(self) -> int:
        """The passes finished over the latest batches, those before a restored checkpoint included."""
        feed, bookmark = self._job.feed, self._job.bookmark
        return feed.epoch if feed is not None else bookmark["epoch"] if bookmark else 0

    def run(
        self,
        batches: Iterable[Any] | Callable[[int], Iterable[Any]],
        steps: int | None = None,
        *,
        epochs: int | None = None,
        callback: Callable[["Trainer"], Any] | None = None,
        every: int | None = None,
        prefetch: bool = False,
    ) -> list[Any]:
        """Take `steps` more steps or finish `epochs` more passes, by default one, and return the losses.

        A tuple or list is the step's arguments, and any other batch is its one argument. The same `batches` go on
        where they stopped. `callback(trainer)` is called after each epoch, or whenever `step_count` is a multiple of
        `every`, and ends the run by returning True. With `prefetch` the batches are read ahead of the steps, so
        they must not depend on those.
        """
        for name, number, least in [("steps", steps, 0), ("epochs", epochs, 0), ("every", every, 1)]:
            if number is not None:
                _check_count(name, number, least)
        if not callable(callback) and (callback is not None or every is not None):
            raise TypeError(f"callback must be a function that takes the trainer, not {callback!r}")
        if self._running is not None:
            raise RuntimeError("this Trainer is running already; to validate, call a jitted function")
        feed = self._running = self._job.feed_for(batches)
        try:
            losses = Losses(_expected_steps(feed, steps, epochs))
            self.losses = losses.values
            loop = Loop(self._step, self._job, feed, losses, prefetch=prefetch)
            loop.run(Schedule(steps, epochs, callback and partial(callback, self), every))
        finally:
            self._running = None
        return self.losses

    def save(self, path: FilePath, *, allow_nan: bool = False) -> None:
        """Write all that the job needs in order to go on to one file. Only rank 0 does so.

        A state that holds NaN does not replace a file, unless `allow_nan` is true.
        """
        if self._job.rank == 0:
            checkpoints.save(self._job, path, allow_nan=allow_nan)

    def restore(self, path: FilePath) -> None:
        """Go back to a checkpoint, in the state's own memory. Every rank must call it, and rank 0 reads the file."""
        checkpoints.restore(self._job, path)
        if self._running is not None:  # a run that is under way goes on with its next batch
            self._job.feed, self._job.bookmark = self._running, None


def _check_count(name: str, number: Any, least: int) -> None:
    try:
        count = operator.index(number)
    except TypeError:
        advice = "; give inputs and targets together, as batches of (x, y)" if isinstance(number, Iterable) else ""
        raise TypeError(f"{name} must be an integer, not {type(number).__name__}{advice}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")


def _expected_steps(feed: Feed, steps: int | None, epochs: int | None) -> int | None:
    if feed.length is None or (steps is not None and epochs is None):
        return steps
    left = max(feed.length * (1 if epochs is None else epochs) - (feed.used if feed.epoch < feed.begun else 0), 0)
    return left if steps is None else min(left, steps)


class Graphs(Mapping[str, KernelGraph]):
    """A job's graphs, by key or as attributes. `compute` is the latest step's, so it is empty before the first."""

    def __init__(self, **getters: Callable[[], KernelGraph]) -> None:
        self._getters = getters

    def __getitem__(self, name: str) -> KernelGraph:
        return self._getters[name]()

    def __getattr__(self, name: str) -> KernelGraph:
        if name.startswith("_") or name not in self._getters:
            raise AttributeError(f"a job has no graph called {name!r}")
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._getters)

    def __len__(self) -> int:
        return len(self._getters)
