"""`Trainer`: a step, its state, and the loop and checkpoints around them."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from opruntime import distributed
from opruntime.calls.jit import Jitted, JittedMethod, jit
from opruntime.distributed.job import current_job
from opruntime.kernels.graph import KernelGraph
from opruntime.training.feed import Feed
from opruntime.training.files import FilePath
from opruntime.training.loop import Loop
from opruntime.training.losses import Losses
from opruntime.training.signals import Signals
from opruntime.training.state import JobState, latest_graph


class Trainer:
    """Runs `step(state, *batch)`, which updates `state` in place and returns its loss.

    `state` is a tree of arrays, or a function that makes one. `device` is by default where those arrays are.
    In a job of several ranks, all start from rank 0's state.
    """

    def __init__(self, step: Callable[..., Any], state: Any, *, device: str | None = None) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function, not a {type(step).__name__}")
        distributed.rank()  # it chooses this rank's GPU
        given = step.func if isinstance(step, JittedMethod) else step
        self._job = job = JobState(state, device or (given._device if isinstance(given, Jitted) else None))
        self._jitted = given if isinstance(given, Jitted) else jit(step, device=job.device.name)
        self._step = step if given is self._jitted else self._jitted
        self._unfinished: Feed | None = None
        self.losses: list[Any] = []  # of the latest run, even if it raised
        self.graphs = Graphs(
            init=lambda: job.init_graph,
            compute=partial(latest_graph, self._jitted, job.device),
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

    def run(self, batches: Iterable[Any], steps: int | None = None, *, prefetch: bool = True) -> list[Any]:
        """Take a step for each batch, or for the first `steps` of them, and return the losses.

        A tuple or list is the step's arguments, and any other batch is its one argument. The iterator runs ahead of
        the steps unless `prefetch` is false, which one that reads or changes the state needs.
        """
        if steps is not None and operator.index(steps) < 0:
            raise ValueError(f"steps must be at least 0, not {steps}")
        feed = self._unfinished if self._unfinished and self._unfinished.iterator is batches else Feed(batches)
        losses = Losses(_expected_steps(batches, steps))
        self.losses = losses.values
        try:
            loop = Loop(partial(self._step, self.state), self._jitted, self._job, feed, losses)
            loop.run(steps, prefetch=prefetch)
        finally:
            self._unfinished = feed if feed.ready and feed.iterator is batches else None
        return self.losses

    def save(self, path: FilePath) -> None:
        """Write the state, the random state and the step count to one file. Only rank 0 does so."""
        if distributed.rank() == 0:
            self._job.save(path)
            if missed := self._job.written_outside(self._jitted):
                problem = f"the step updates {', '.join(missed)}, which the checkpoint leaves out"
                warnings.warn(f"{problem}; keep all that a resumed run needs in the state", RuntimeWarning, 2)

    def restore(self, path: FilePath) -> None:
        """Go back to a checkpoint, in the state's own memory. Every rank must call it, and rank 0 reads the file."""
        try:
            values = self._job.read(path) if distributed.rank() == 0 else None
        except Exception as error:
            kind = next((kind for kind in (FileNotFoundError, OSError) if isinstance(error, kind)), ValueError)
            _from_rank_0(kind(str(error)))
            raise
        numbers = _from_rank_0(values and self._job.numbers_in(values))
        if isinstance(numbers, Exception):
            raise numbers
        with Signals() as signals:
            signals.hold()
            self._job.restore(values, numbers)
        self._unfinished = None


def _from_rank_0(outcome: Any) -> Any:
    """What came of reading a checkpoint."""
    job = current_job()
    if job is None:
        return outcome
    job.meet("Trainer.restore")
    return job.gather(outcome)[0]


def _expected_steps(batches: Any, steps: int | None) -> int | None:
    try:
        length = len(batches)
    except TypeError:
        return steps
    return length if steps is None else min(length, steps)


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
