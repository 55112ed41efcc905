"""What replays a stretch of launches: a CUDA graph if there can be one, or else the launches one by one.

Note [Loose and fixed addresses]
A CUDA graph holds addresses, and a plain launch does not. So a binding starts loose: kernels work on the caller's
arrays and on fresh results, wherever those lie. Once it has been asked to capture enough launches to be worth a
CUDA graph, it is fixed from the next run on: an input that has been seen to move is staged through a buffer, and
results are copied out of buffers. The loose run shows which inputs move, and warms up cuBLAS outside any capture.
"""

import warnings
from collections.abc import Callable

from opruntime.backends._arguments import PackedArguments
from opruntime.backends.base import Stream
from opruntime.backends.cuda import driver
from opruntime.backends.cuda.collective import ONE_BY_ONE, Exchange
from opruntime.backends.cuda.stream import CudaStream, Launches, Operation
from opruntime.errors import DeviceError
from opruntime.ir.collective import digest

_FEWEST_LAUNCHES_IN_GRAPH = 3  # fewer cost less than a graph with its copies in and out
_MOST_FAILED_CAPTURES = 3


class _Recorder(list[tuple[Operation, PackedArguments]]):
    def launch(self, function: Operation, arguments: PackedArguments) -> None:
        self.append((function, arguments))


class Replays:
    """Makes those of one binding, and holds what they share."""

    def __init__(self, stream: CudaStream) -> None:
        self.stream = stream
        self.wants_graphs = self.is_fixed = False
        self.generation = 0  # changes whenever earlier captures have become invalid
        self._failed_captures = 0

    def capture(self, walk: Callable[[Stream], None]) -> Callable[[], None]:
        # The walk ends before the CUDA capture begins, so nothing that it does can invalidate that.
        walk(launches := _Recorder())
        for operation, _ in launches:  # if memory runs out, nothing has been written yet
            self.stream.provide_memory(operation)
        has_exchanges = any(type(operation) is Exchange for operation, _ in launches)
        replay = (_JointReplay if has_exchanges else _Replay)(self, launches)
        self.wants_graphs |= replay.is_worth_a_graph and self._failed_captures < _MOST_FAILED_CAPTURES
        return replay.run

    def try_capture(self, launches: Launches) -> driver.Graph | None:
        """Another thread can invalidate a capture, by waiting for the device. A later run tries again."""
        try:
            graph = self.stream.capture(launches)
        except DeviceError as error:
            self._failed_captures += 1
            if self._failed_captures == _MOST_FAILED_CAPTURES:
                self.wants_graphs = False
                warnings.warn(f"kernels are launched one by one, as captures keep failing: {error}", stacklevel=1)
            return None
        self._failed_captures = 0
        return graph

    def invalidate_graphs(self) -> None:
        if self.is_fixed:
            self.generation += 1


class _Replay:
    def __init__(self, owner: Replays, launches: Launches) -> None:
        self.is_worth_a_graph = len(launches) >= _FEWEST_LAUNCHES_IN_GRAPH
        self._owner, self._launches = owner, launches
        self._graph: driver.Graph | None = None
        self._generation = -1

    def run(self) -> None:
        owner = self._owner
        if not (self.is_worth_a_graph and owner.is_fixed):
            return self._one_by_one()
        if self._graph is None or self._generation != owner.generation:
            self._capture()
        return self._one_by_one() if self._graph is None else driver.launch_graph(self._graph, owner.stream.current)

    def _capture(self) -> None:
        self._graph = None
        self._graph, self._generation = self._owner.try_capture(self._launches), self._owner.generation

    def _one_by_one(self) -> None:
        for operation, arguments in self._launches:
            self._owner.stream.launch(operation, arguments)


class _JointReplay(_Replay):
    """NCCL wants all ranks to capture together, and then to launch the graphs of that one capture or none.

    A rank may have traced again, or seen an input move, on its own. So at the meeting for the first exchange, each
    offers a digest of all the exchanges that its graph would hold, and the number of the capture that it has.
    """

    def __init__(self, owner: Replays, launches: Launches) -> None:
        super().__init__(owner, launches)
        exchanges = [(operation, given.resolve()) for operation, given in launches if type(operation) is Exchange]
        purposes = [exchange.purpose(words) for exchange, words in exchanges]
        self._first, self._purpose = exchanges[0][0], purposes[0]
        self._digest = digest("".join(purposes))
        self._capture_number = 0

    def run(self) -> None:
        if not (self.is_worth_a_graph and self._owner.is_fixed and self._first.is_capturable):
            return self._one_by_one()
        ranks = self._first.ranks
        has_graph = self._graph is not None and self._generation == self._owner.generation
        offer = (self._digest, self._capture_number if has_graph else 0)
        digests, numbers = map(set, zip(*ranks.meet(self._purpose, offer), strict=True))
        if len(digests) == 1 and 0 in numbers:
            self._capture()
            self._capture_number = ranks.meetings
            if ONE_BY_ONE in ranks.meet(self._purpose, ONE_BY_ONE if self._graph is None else offer):
                self._graph = None
            numbers = {self._capture_number}
        if len(digests) == len(numbers) == 1 and self._graph is not None:
            return driver.launch_graph(self._graph, self._owner.stream.current)
        self._first.has_met = True
        return self._one_by_one()
