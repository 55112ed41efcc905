"""What replays a stretch of launches: a CUDA graph if there can be one, or else the launches one by one."""

from collections.abc import Callable
from typing import Protocol

from opruntime.backends.cuda import driver
from opruntime.backends.cuda.collective import ONE_BY_ONE, Exchange
from opruntime.backends.cuda.stream import CudaStream, Launches
from opruntime.ir.collective import digest

_FEWEST_LAUNCHES_IN_GRAPH = 3  # fewer cost less than a graph with its copies in and out


class Owner(Protocol):
    """The binding."""

    stream: CudaStream
    generation: int
    is_fixed: bool

    def try_capture(self, launches: Launches) -> driver.Graph | None: ...


def replay_for(binding: Owner, launches: Launches) -> tuple[Callable[[], None], bool]:
    """And whether it would use a CUDA graph, once the binding's addresses are fixed."""
    has_exchanges = any(type(operation) is Exchange for operation, _ in launches)
    replay = (_JointReplay if has_exchanges else _Replay)(binding, launches)
    return replay, replay.is_worth_a_graph


def graph_of(step: Callable[[], None]) -> driver.Graph | None:
    """The CUDA graph, if launching it is all that `step` does."""
    return step._graph if type(step) is _Replay and step._has_graph() else None


class _Replay:
    def __init__(self, binding: Owner, launches: Launches) -> None:
        self.is_worth_a_graph = len(launches) >= _FEWEST_LAUNCHES_IN_GRAPH
        self._binding, self._launches = binding, launches
        self._graph: driver.Graph | None = None
        self._generation = -1

    def __call__(self) -> None:
        binding = self._binding
        if not (self.is_worth_a_graph and binding.is_fixed):
            return self._one_by_one()
        if not self._has_graph():
            self._capture()
        return self._launch()

    def _has_graph(self) -> bool:
        return self._graph is not None and self._generation == self._binding.generation

    def _capture(self) -> None:
        self._graph = None
        self._graph, self._generation = self._binding.try_capture(self._launches), self._binding.generation

    def _launch(self) -> None:
        if self._graph is None:
            self._one_by_one()
        else:
            driver.launch_graph(self._graph, self._binding.stream.current)

    def _one_by_one(self) -> None:
        for operation, arguments in self._launches:
            self._binding.stream.launch(operation, arguments)


class _JointReplay(_Replay):
    """NCCL wants all ranks to capture together, and then to launch the graphs of that one capture or none.

    A rank may have traced again, or seen an input move, on its own. So at the meeting for the first exchange, each
    offers a digest of all the exchanges that its graph would hold, and the number of the capture that it has.
    """

    def __init__(self, binding: Owner, launches: Launches) -> None:
        super().__init__(binding, launches)
        exchanges = [(operation, given.resolve()) for operation, given in launches if type(operation) is Exchange]
        purposes = [exchange.purpose(words) for exchange, words in exchanges]
        self._first, self._purpose = exchanges[0][0], purposes[0]
        self._digest = digest("".join(purposes))
        self._capture_number = 0

    def __call__(self) -> None:
        if not (self.is_worth_a_graph and self._binding.is_fixed and self._first.is_capturable):
            return self._one_by_one()
        ranks = self._first.ranks
        offer = (self._digest, self._capture_number if self._has_graph() else 0)
        digests, numbers = map(set, zip(*ranks.meet(self._purpose, offer), strict=True))
        if len(digests) == 1 and 0 in numbers:
            self._capture()
            self._capture_number = ranks.meetings
            if ONE_BY_ONE in ranks.meet(self._purpose, offer if self._has_graph() else ONE_BY_ONE):
                self._graph = None
            numbers = {self._capture_number}
        if len(digests) == len(numbers) == 1 and self._graph is not None:
            return self._launch()
        self._first.has_met = True
        return self._one_by_one()
