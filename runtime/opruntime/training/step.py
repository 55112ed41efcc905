"""A Trainer's step, and the mistakes in one that would let a job run to its end and be of no use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from opruntime import trees
from opruntime.errors import DeviceError, is_from_signal
from opruntime.jit.function import Jitted, JittedMethod, jit
from opruntime.training.feed import Batch
from opruntime.training.leaves import is_numeric
from opruntime.training.objects import data_of
from opruntime.training.state import JobState


def jitted_in(function: Callable[..., Any]) -> Jitted | None:
    found = function.func if isinstance(function, JittedMethod) else function
    return found if isinstance(found, Jitted) else None


class Step:
    """`call(state, *batch)` takes one step, with the graphs of `jitted`."""

    def __init__(self, function: Callable[..., Any], job: JobState, *, must_exchange: bool) -> None:
        given = jitted_in(function)
        self.jitted = given or jit(function, device=job.device.name)
        self.call: Any = function if given else self.jitted
        self._job = job
        self._must_exchange = must_exchange and any(map(is_numeric, trees.leaves(data_of(job.tree))))

    @contextmanager
    def checking_first(self, batch: Batch, results: list[Any]) -> Iterator[None]:
        """Surrounds the first step of a run, whose result goes into `results`."""
        ranks = self._job.ranks if self._must_exchange else None
        if ranks is not None:
            before, is_traced = ranks.exchanges_seen, False
            try:
                is_traced = self.call.graph(self._job.tree, *batch) is not None
            except Exception as error:  # a step that cannot be traced shows what it does only by running
                if is_from_signal(error):
                    raise
            if is_traced and ranks.exchanges_seen == before:
                raise _divergence(ranks.size)
            self._must_exchange, before = not is_traced, ranks.meetings
        yield
        if ranks is not None and self._must_exchange and ranks.meetings == before:
            raise _divergence(ranks.size)
        self._must_exchange = False
        _refuse_returned_state(results[0], self._job.tree)
        self._refuse_other_device()

    def _refuse_other_device(self) -> None:
        """A step that the user jitted follows its batches, and a checkpoint would then miss its random state."""
        own = self._job.device
        for executor in self.jitted._executors()[:1]:
            if (other := executor.graph.device) is not own:
                raise DeviceError(f"the step ran on {other.name}, not {own.name}; give Trainer device={other.name!r}")

    def raise_late_faults(self) -> None:
        for executor in self.jitted._executors():
            executor.wait()


def _divergence(size: int) -> RuntimeError:
    return RuntimeError(
        f"the step exchanges nothing, so the {size} ranks would train different models and only rank 0's would be "
        "saved. Call rt.distributed.mean on its gradients. For independent runs, give Trainer distributed=False and "
        "each rank a file of its own; for a step that exchanges only now and then, or by mpi4py, distributed=True."
    )


def _refuse_returned_state(result: Any, state: Any) -> None:
    """A step written for JAX would otherwise run to the end and learn nothing."""

    def shapes(tree: Any) -> dict[Any, Any]:
        return {path: getattr(leaf, "shape", ()) for path, leaf in trees.leaves_by_path(data_of(tree)).items()}

    if isinstance(result, float | int) or getattr(result, "shape", None) == ():
        return
    wanted = shapes(state)
    parts = [result, *[part for _, part in trees.children(result) or ()]]
    if any(wanted.values()) and wanted in map(shapes, parts):
        raise TypeError("the step returns a state, which Trainer would not use; update it in place and return the loss")
